"""The names of what is measured in a document. Each is its column in an array of [document, measure]."""

(
    CHARACTERS,
    # Gopher's repetition
    REPEATED_PARAGRAPHS,
    CHARACTERS_IN_REPEATED_PARAGRAPHS,
    REPEATED_LINES,
    CHARACTERS_IN_REPEATED_LINES,
    # Gopher's quality
    WORDS,
    MEAN_WORD_LENGTH,
    HASHES_A_WORD,
    ELLIPSES_A_WORD,
    BULLET_LINES,
    ELLIPSIS_LINES,
    WORDS_WITH_LETTERS,
    STOP_WORDS,
    # C4
    LOREM_IPSUM_LINES,
    CURLY_BRACKET_LINES,
    SENTENCES,
    # FineWeb
    FILLED_LINES,
    PUNCTUATED_LINES,
    SHORT_LINES,
    CHARACTERS_IN_REPEATED_FILLED_LINES,
    NEWLINES_A_WORD,
    # Plus n: the share of characters in the commonest n-gram, or from `FIRST_REPEATED_GRAM` on in all repeated ones.
    GRAMS,
) = range(22)

FIRST_REPEATED_GRAM, LONGEST_GRAM = 5, 10
COUNT = GRAMS + LONGEST_GRAM + 1
