"""The Modelfile with which Ollama imports a GGUF file.

Ollama does not run the file's Jinja template. It wants one in Go's language, and without it guesses from a list or
sends the bare prompt. So the Jinja template writes conversations of placeholders here, and what stands between them
becomes the Go template.
"""

import json
import logging
import re
from typing import NamedTuple

from headrace.chat.template import RefusedError
from headrace.errors import SettingsError
from tpu_jobs.llama_cpp.gguf_file import Described
from tpu_jobs.llama_cpp.vocabulary import Vocabulary, vocabulary_of

log = logging.getLogger(__name__)

_SYSTEM, _FIRST_MESSAGE = "\U0010fe00", 0x10FE01  # for private use
_ANY_MESSAGE = re.compile("[\U0010fe01-\U0010feff]")
_SAMPLING = {"temperature": "temperature", "top_k": "top_k", "top_p": "top_p", "repetition_penalty": "repeat_penalty"}
_NO_TEMPLATE = "This model's chat template could not be put in Ollama's form. Add a TEMPLATE to the Modelfile."
_OTHER_YARN = "Ollama 0.24 computes Qwen3 with YaRN differently from training. llama.cpp does not."


class _Frame(NamedTuple):
    """What stands before each kind of message, and after the last. Any of it may hold the system message."""

    only_question: str
    first_question: str
    answer: str
    question: str
    last_question: str
    end: str

    def around(self, questions: int) -> list[str]:
        if questions == 1:
            return [self.only_question, self.end]
        middle = [self.answer, self.question] * (questions - 2)
        return [self.first_question, *middle, self.answer, self.last_question, self.end]


def _frame(vocabulary: Vocabulary, with_system: bool) -> _Frame | None:
    """None for a template that has no such pattern, such as one that numbers the turns."""

    def around(questions: int) -> list[str]:
        assert vocabulary.chat
        said = [chr(_FIRST_MESSAGE + at) for at in range(2 * questions - 1)]
        messages = [{"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(said)]
        system = [{"role": "system", "content": _SYSTEM}] if with_system else []
        text = vocabulary.chat.render([*system, *messages], prompts=True)
        text = vocabulary.missing_space + text.removeprefix(vocabulary.added_bos)
        return _ANY_MESSAGE.split(text) if _ANY_MESSAGE.findall(text) == said else []

    short, long = around(1), around(3)
    if not short or not long:
        return None
    frame = _Frame(short[0], long[0], long[1], long[2], long[4], long[5])
    return frame if all(frame.around(count) == around(count) for count in range(1, 5)) else None


def _frames(vocabulary: Vocabulary) -> tuple[_Frame, _Frame] | None:
    """With a system message, and without."""
    try:
        plain = _frame(vocabulary, with_system=False)
    except RefusedError:
        return None
    if not plain:
        return None
    try:
        with_system = _frame(vocabulary, with_system=True)
    except RefusedError:  # a Go template cannot refuse, so the message leads the first question
        only, first = (f"{each}{_SYSTEM}\n\n" for each in (plain.only_question, plain.first_question))
        with_system = plain._replace(only_question=only, first_question=first)
    return (with_system, plain) if with_system else None


def _in_go(text: str) -> str:
    """As string constants, in which neither Go's braces nor a Modelfile's quotes mean anything."""

    def escaped(character: str) -> str:
        if character.isprintable() and character not in '"\\':
            return character
        return {"\n": r"\n", "\\": r"\\", '"': r"\x22"}.get(character, f"\\U{ord(character):08x}")

    parts = ("".join(map(escaped, part)) for part in text.split(_SYSTEM))
    return "{{ $.System }}".join(f'{{{{ "{part}" }}}}' if part else "" for part in parts)


def _go_template(with_system: _Frame, plain: _Frame) -> str:
    def either(text: str, without: str) -> str:
        if text == without:
            return _in_go(text)
        return "{{ if $.System }}" + _in_go(text) + "{{ else }}" + _in_go(without) + "{{ end }}"

    only, first, answer, question, last, end = map(either, with_system, plain)
    lines = [
        "{{- $first := true }}",
        "{{- range $at, $message := .Messages }}",
        "{{- $last := eq (len (slice $.Messages $at)) 1 }}",
        '{{- if eq .Role "assistant" }}' + answer + "{{ .Content }}",
        '{{- else if ne .Role "system" }}',
        "{{- if and $first $last }}" + only,
        "{{- else if $first }}" + first,
        "{{- else if $last }}" + last,
        "{{- else }}" + question,
        "{{- end }}{{ .Content }}{{ $first = false }}",
        "{{- if $last }}" + end + "{{ end }}",
        "{{- end }}",
        "{{- end }}",
    ]
    return "\n".join(lines)


def modelfile(model: Described, gguf_name: str) -> str:
    """For the folder in which the file `gguf_name` lies."""
    if not gguf_name.isprintable():
        raise SettingsError(f"A Modelfile cannot name the file {gguf_name!r}. Choose a name of printable characters.")
    vocabulary = vocabulary_of(model.tokenizer, model.files, model.shape.vocab_size)
    lines = [f"FROM ./{gguf_name}"]
    if not vocabulary.chat:
        lines.append("TEMPLATE {{ .Prompt }}")
    elif frames := _frames(vocabulary):
        lines.append(f'TEMPLATE """{_go_template(*frames)}"""')
    else:
        log.warning("%s", _NO_TEMPLATE)
        lines.append(f"# {_NO_TEMPLATE}")
    if model.shape.family == "qwen3" and (rope := model.shape.rope_scaling) and rope.rope_type == "yarn":
        log.warning("%s", _OTHER_YARN)
        lines.append(f"# {_OTHER_YARN}")
    for stop in vocabulary.stops:
        if stop := stop.partition('"""')[0]:  # a Modelfile has no escapes
            quotes = '"""' if '"' in stop or "\n" in stop else '"'
            lines.append(f"PARAMETER stop {quotes}{stop}{quotes}")
    # Ollama would otherwise penalize repeats, which the model's makers did not ask for.
    sampling = {"repetition_penalty": 1.0} | json.loads(model.files.get("generation_config.json", b"{}"))
    for ours, theirs in _SAMPLING.items():
        if type(sampling.get(ours)) in (int, float):
            lines.append(f"PARAMETER {theirs} {sampling[ours]}")
    return "\n".join(lines) + "\n"
