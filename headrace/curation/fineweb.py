"""What FineWeb's own rules measure (Penedo et al., 2024)."""

from typing import Any

from headrace.curation import measures
from headrace.curation.characters import CODE, ENDS_SENTENCE
from headrace.curation.lines import NEWLINE, count_repeats, parts_between, stripped
from headrace.formats.machine import compiled

_SHORT_LINE = 30
_RETURN = 13


@compiled
def measure_lines(text: Any, breaks: Any, words: Any, out: Any) -> None:
    lines = parts_between(text, breaks, 0, len(text), 1)
    filled = punctuated = short = newlines = 0
    for line in range(len(lines)):
        start, stop = lines[line, 0], lines[line, 1]
        if stripped(text, start, stop)[0] < stop:
            stop -= text[stop - 1] & CODE == _RETURN  # else no line that was saved on Windows would end in punctuation
            lines[filled, 0], lines[filled, 1] = start, stop
            filled += 1
            punctuated += text[stop - 1] & ENDS_SENTENCE != 0
            short += stop - start <= _SHORT_LINE
    for at in breaks:
        newlines += text[at] & CODE == NEWLINE
    out[measures.FILLED_LINES] = filled
    out[measures.PUNCTUATED_LINES] = punctuated / max(filled, 1)
    out[measures.SHORT_LINES] = short / max(filled, 1)
    repeated = count_repeats(text, lines[:filled])[1]
    out[measures.CHARACTERS_IN_REPEATED_FILLED_LINES] = repeated / max(len(text) - newlines, 1)
    out[measures.NEWLINES_A_WORD] = newlines / max(len(words), 1)
