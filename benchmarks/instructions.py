"""Instructions whose answers a rule can check, in the manner of IFEval. They are model-written."""

import re

from benchmarks.chat_tuning import answers_of

_MOST_TOKENS = 64
_TOPICS = "rivers", "music", "bread", "winter", "trains", "gardens", "coffee", "football", "islands", "clocks"
_STOP = "<stop>"  # after an answer that the model ended
# For each, a pattern that the answer has to hold. {} is the topic.
_RULES = {
    "Write exactly one sentence about {}.": r"^[^.!?]*[.!?][^.!?]*<stop>",
    "Give a numbered list of three facts about {}.": r"(?s)1\..*2\.",
    "Write a question about {}. End with a question mark.": r'\?"?<stop>',
    'Write a short sentence that uses the word "{}".': r"(?is){}.*<stop>",
    "Answer with yes or no: do some people like {}?": r"(?i)^(yes|no)\b",
    'Write a Python function that prints "{}".': r"(?s)def .*{}",
    "Write a poem about {} with at least three lines.": r".\n+.+\n+.",
    'Write a letter about {}. Start with "Dear".': r"^Dear",
    "Describe {} in under 25 words.": r"^(\S+\s+){3,23}\S+<stop>",
    "List some kinds of {} as bullet points.": r"(?ms)^\s*[-*] .*^\s*[-*] ",
}
COUNT = len(_RULES) * len(_TOPICS)


def followed_by(model: str) -> set[str]:
    """The instructions that it follows, as transformers has it answer."""
    rules = {asked.format(topic): rule.replace("{}", topic) for asked, rule in _RULES.items() for topic in _TOPICS}
    answers = (text.strip() + _STOP * stopped for text, stopped in answers_of(model, [*rules], _MOST_TOKENS))
    return {asked for (asked, rule), answer in zip(rules.items(), answers, strict=True) if re.search(rule, answer)}
