"""Instructions whose answers a rule can check, in the manner of IFEval. They are model-written."""

import re
from collections.abc import Callable, Iterable

MOST_TOKENS = 64
TOPICS = (  # noqa: SIM905
    "rivers music bread winter trains gardens coffee football islands clocks "
    "castles dancing rice autumn airplanes beaches soup cricket volcanoes mirrors "
    "dogs theatre oranges snow trucks libraries chocolate swimming caves maps"
).split()
# Defaults are chosen on these, and checked on those above.
OTHER_TOPICS = (  # noqa: SIM905
    "bridges painting cheese summer bicycles forests tea chess deserts lamps "
    "horses cinema apples rain ships museums honey tennis mountains books"
).split()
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


def followed(answer: Callable[[list[str]], Iterable[tuple[str, bool]]], topics: list[str]) -> set[str]:
    """`answer` gives a model's text for each instruction, and whether it stopped after it."""
    rules = {asked.format(topic): rule.replace("{}", topic) for asked, rule in _RULES.items() for topic in topics}
    answers = (text.strip() + _STOP * stopped for text, stopped in answer([*rules]))
    return {asked for (asked, rule), said in zip(rules.items(), answers, strict=True) if re.search(rule, said)}
