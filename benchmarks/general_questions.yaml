# Model-written questions, each with a word that a right answer has. No default was chosen on them.
What is the capital of Spain?: madrid
What is the capital of China?: beijing
What is the capital of Greece?: athens
What is the capital of Portugal?: lisbon
What is the capital of South Korea?: seoul
What is the capital of Poland?: warsaw
Which planet is closest to the sun?: mercury
Which planet is famous for its rings?: saturn
Which galaxy do we live in?: milky
Who wrote Hamlet?: shakespeare
Who wrote the Harry Potter books?: rowling
Who wrote War and Peace?: tolstoy
Who proposed the theory of evolution?: darwin
Who discovered penicillin?: fleming
Who founded Microsoft?: gates
Who sculpted the statue of David?: michelangelo
Who was the Greek god of the sea?: poseidon
In which city is the Eiffel Tower?: paris
In which country are the pyramids of Giza?: egypt
In which country is Machu Picchu?: peru
In which city is the Colosseum?: rome
On which continent is Argentina?: america
On which continent is Thailand?: asia
Which country is the largest by area?: russia
Which ocean lies between Europe and America?: atlantic
Which language is spoken in Austria?: german
Which language is spoken in Egypt?: arabic
What is the currency of India?: rupee
What is the currency of the United Kingdom?: pound
Which country does sushi come from?: japan
What is cheese made from?: milk
What is chocolate made from?: coc
What is guacamole made from?: avocado
What do pandas eat?: bamboo
What does a caterpillar turn into?: butterfl
What is a baby cat called?: kitten
Which animal is the tallest?: giraffe
Which animal is the largest on Earth?: whale
What do fish breathe with?: gill
Which gas do humans need to breathe?: oxygen
Which organ do we breathe with?: lung
What is the hardest natural material?: diamond
Which force pulls things to the ground?: gravit
What does a thermometer measure?: temperature
What colour is blood?: red
What colour is snow?: white
What is the opposite of fast?: slow
What is the opposite of dark?: light
Which day comes after Monday?: tuesday
What is the first month of the year?: january
In which month is Christmas?: december
What does DNA stand for?: deoxyribonucleic
What does HTML stand for?: markup
What does NASA stand for?: aeronautics
What does RAM stand for?: random
Write a Python function that squares a number.: def
How do I print text in Python?: print
Which sport does Lionel Messi play?: football
Which band sang Hey Jude?: beatles
In which year did the First World War begin?: "1914"
