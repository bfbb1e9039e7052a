"""A tokenizer, its chat template and its stop tokens as llama.cpp takes them.

A GGUF file holds no rules for splitting text. It names one of those that are built into llama.cpp, so a tokenizer is
accepted only if its own rules are known to be one of them.
"""

import json
import re
from typing import Any, NamedTuple, NoReturn

import tokenizers
from sentencepiece import sentencepiece_model_pb2

from headrace.chat.encoder import ChatEncoder
from headrace.errors import SettingsError, option
from headrace.tokenizers.chat_files import chat_settings_beside
from headrace.tokenizers.conversion import as_huggingface
from headrace.tokenizers.options import TokenizerType
from headrace.tokenizers.tiktoken import SPLIT_PATTERN
from headrace.tokenizers.tokenizer import Tokenizer, with_chat

Json = dict[str, Any]

_NORMAL, _CONTROL, _ADDED, _UNUSED, _BYTE = 1, 3, 4, 5, 6  # GGUF's kinds of token
_SPACE = "\u2581"
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")  # llama.cpp stops at each, and takes no list

_QWEN_PATTERN = SPLIT_PATTERN.replace(r"\p{N}{1,3}", r"\p{N}")
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_PATTERN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The steps, as `_in_short` writes them, and whether a word that is a token skips the merges.
_BYTE_LEVEL_RULES = {
    (("words as bytes",), False): "gpt-2",
    (("digits", "words as bytes"), False): "smollm",
    ((SPLIT_PATTERN, "bytes"), True): "llama-bpe",
    ((SPLIT_PATTERN, "bytes"), False): "dbrx",
    ((_QWEN_PATTERN, "bytes"), False): "qwen2",
    (("NFC", _QWEN_PATTERN, "bytes"), False): "qwen2",  # llama.cpp leaves NFC out, and nearly all text is in it
    ((_TEKKEN_PATTERN, "bytes"), True): "tekken",
}
# Where a tokenizer of SentencePiece's kind puts a space of its own.
_SPACE_RULES = {
    ("mark spaces",): "never",
    ("mark spaces", "cut at spaces"): "never",  # Gemma's, which finds none left to cut at
    ("space never",): "never",
    ("space first",): "first",
    ("mark spaces", "space first"): "first",
    ("prepend", "mark spaces"): "after each marker",
}
_STEPS: dict[str, Json] = {
    "NFC": {"type": "NFC"},
    "digits": {"type": "Digits", "individual_digits": True},
    "bytes": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
    "words as bytes": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
    "prepend": {"type": "Prepend", "prepend": _SPACE},
    "mark spaces": {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
    "cut at spaces": {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False},
    "space first": {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "first", "split": False},
    "space never": {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "never", "split": False},
}


class Vocabulary(NamedTuple):
    metadata: Json
    """By GGUF's keys."""
    chat: ChatEncoder | None
    added_bos: str
    """What llama.cpp puts before every prompt, if anything."""
    missing_space: str
    """What the tokenizer puts before a conversation and llama.cpp does not, so that a template has to."""
    stops: list[str]
    cautions: list[str]


def _refuse(reason: str) -> NoReturn:
    raise SettingsError(
        f"llama.cpp would read text differently from this model's tokenizer, which {reason}. Export with "
        f"{option('format')} safetensors. For GGUF, train with tokenizer_algorithm=bpe, or with a tokenizer_path "
        "like that of Llama, Mistral, Qwen, Gemma, SmolLM2 or GPT-2."
    )


def _in_short(step: Json | None) -> list[str]:
    """A normalizer or pre-tokenizer as the names of its steps. One that splits by a pattern is that pattern."""
    if step is None:
        return []
    if step["type"] == "Sequence":
        parts = step.get("normalizers", []) + step.get("pretokenizers", [])
        return [name for each in parts for name in _in_short(each)]
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
        return [step["pattern"].get("Regex", "Split")]
    return [next((name for name, known in _STEPS.items() if known.items() <= step.items()), step["type"])]


def _as_json(tokenizer: Tokenizer) -> Json:
    if tokenizer.type == TokenizerType.SENTENCEPIECE:
        proto = sentencepiece_model_pb2.ModelProto.FromString(tokenizer.content)
        if proto.trainer_spec.model_type != proto.trainer_spec.BPE:
            _refuse(f"is a {proto.trainer_spec.ModelType.Name(proto.trainer_spec.model_type).lower()} model")
        if proto.normalizer_spec.precompiled_charsmap or proto.normalizer_spec.remove_extra_whitespaces:
            _refuse("normalizes characters or white space")
        if any(piece.type in (piece.USER_DEFINED, piece.UNUSED) for piece in proto.pieces):
            _refuse("is a SentencePiece file with user-defined or unused pieces")
    content: Json = json.loads(as_huggingface(tokenizer, for_chat=True).to_str())
    model = content["model"]
    if model["type"] != "BPE":
        _refuse(f"is a {model['type'].lower()} model")
    if model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        _refuse("marks the parts of a word")
    for each in content["added_tokens"]:
        if each["lstrip"] or each["rstrip"] or each["single_word"]:
            _refuse(f"looks at what stands around {each['content']!r}")
    return content


def _tokens(content: Json, size: int, ends: list[int]) -> tuple[list[str], list[int]]:
    """The text and the kind of each of the model's ids."""
    model = content["model"]
    texts, kinds = [f"<|padding {id}|>" for id in range(size)], [_UNUSED] * size
    for text, id in model["vocab"].items():
        texts[id], kinds[id] = text, _BYTE if model["byte_fallback"] and _BYTE_TOKEN.fullmatch(text) else _NORMAL
    for each in content["added_tokens"]:
        id, text = each["id"], each["content"]
        if each["special"] or id in ends:
            texts[id], kinds[id] = text, _CONTROL
        # Gemma lists its runs of spaces here too. llama.cpp would print an added token's marks as they stand.
        elif not (model["byte_fallback"] and _SPACE in text and text in model["vocab"]):
            texts[id], kinds[id] = text, _ADDED
    if len({*texts}) < size or any("\0" in text for text in texts):
        _refuse("has a token twice, or one with a NUL character")
    return texts, kinds


def _scores(model: Json, texts: list[str], kinds: list[int]) -> list[float]:
    """Here llama.cpp has no merges: it joins any two neighbours that make a token, the best score first."""
    known = model["vocab"]
    if not all(f"<0x{byte:02X}>" in known or (byte < 128 and chr(byte) in known) for byte in range(256)):
        _refuse("cannot spell every character in bytes")
    ranks = {(left, right): rank for rank, (left, right) in enumerate(model["merges"])}
    normal = {text for text, kind in zip(texts, kinds, strict=True) if kind == _NORMAL}
    for text in normal:
        for at in range(1, len(text)):
            if text[:at] in normal and text[at:] in normal and (text[:at], text[at:]) not in ranks:
                _refuse("falls back on bytes as SentencePiece does, but merges in another way")
    earliest = {left + right: rank for (left, right), rank in reversed(ranks.items())}
    return [-float(earliest.get(text, len(ranks))) for text in texts]


def _adds_bos(files: dict[str, bytes], bos_id: int | None) -> bool:
    ids = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"]).encode("").ids
    return bos_id is not None and bool(ids[:1] == [bos_id])


def _with_its_tokens(template: str, named: dict[str, str], given: dict[str, str]) -> str:
    """llama.cpp gives a template only BOS and EOS, and some text for BOS even where there is none."""
    wanted = dict.fromkeys(given, "") | named
    used = {*re.findall(r"\w+", template)}
    lacking = {name: text for name, text in wanted.items() if name in used and given.get(name) != text}
    lines = (f"{{% set {name} = {json.dumps(text, ensure_ascii=False)} %}}\n" for name, text in lacking.items())
    return "".join(lines) + template


def vocabulary_of(tokenizer: Tokenizer, files: dict[str, bytes], size: int) -> Vocabulary:
    """`files` are those of a Hugging Face folder, and `size` is the model's, which may be padded."""
    content, settings = _as_json(tokenizer), chat_settings_beside(files.get)
    chat = ChatEncoder(with_chat(tokenizer, **dict(settings))) if settings.template else None
    every_end = (tokenizer.eos_id, chat.end_id if chat else None, *settings.stop_ids)
    ends = [id for id in dict.fromkeys(every_end) if id is not None and 0 <= id < size]
    if not ends:
        _refuse("has no EOS, where llama.cpp would take an ordinary token for one")
    texts, kinds = _tokens(content, size, ends)
    bos_id = ends[0] if tokenizer.bos_id is None else tokenizer.bos_id
    opening = chat.render([{"role": "user", "content": "?"}], prompts=True) if chat else ""
    # In a conversation, the template alone says whether BOS comes first. llama.cpp never puts it twice.
    adds_bos = _adds_bos(files, tokenizer.bos_id) and (not chat or opening.startswith(texts[bos_id]))
    keys: Json = {"tokens": texts, "token_type": kinds, "bos_token_id": bos_id, "add_bos_token": adds_bos}
    keys |= dict(zip(_END_KEYS, ends, strict=False)) | {"add_eos_token": False}
    keys["eos_token_ids"] = ends  # for Ollama

    model, missing_space, cautions = content["model"], "", []
    steps = (*_in_short(content["normalizer"]), *_in_short(content["pre_tokenizer"]))
    if not model["byte_fallback"] and (rule := _BYTE_LEVEL_RULES.get((steps, model["ignore_merges"]))):
        # llama.cpp wants a merge, so a tokenizer of bytes alone gets one that no text has.
        merges = [" ".join(pair) for pair in model["merges"]] or [f"{_SPACE} {_SPACE}"]
        keys |= {"model": "gpt2", "pre": rule, "merges": merges}
    elif not model["ignore_merges"] and (rule := _SPACE_RULES.get(steps)):
        if not model["byte_fallback"]:
            _refuse("cannot spell every character in bytes")
        if chat and rule == "after each marker" and any(each["normalized"] for each in content["added_tokens"]):
            _refuse("finds its special tokens only after a space")
        # llama.cpp puts a space after each marker too, or none at all. Conversations then count for more than text.
        only_first = rule == "first" and chat is not None
        keys |= {"model": "llama", "pre": "default", "scores": _scores(model, texts, kinds)}
        keys["add_space_prefix"] = rule != "never" and not only_first
        if only_first:
            markers = [each["content"] for each in content["added_tokens"]]
            missing_space = "" if opening.startswith((" ", *markers)) else " "
            cautions.append("In llama.cpp, start a prompt that is not a conversation with a space, as training did.")
    else:
        _refuse("normalizes or splits text by rules that llama.cpp is not known to have")

    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    given = {"bos_token": texts[bos_id], "eos_token": texts[ends[0]]}
    own = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    named = {name: texts[id] for name, id in own.items() if id is not None} | settings.named_tokens
    space = "{% if true %}{{ ' ' }}{% endif %}\n" if missing_space else ""
    for key, template in (("chat_template", settings.template), ("chat_template.tool_use", settings.tool_template)):
        if template:
            metadata[f"tokenizer.{key}"] = space + _with_its_tokens(template, named, given)

    in_words = [chat.ending] if chat and chat.end_id is None else []
    if unheld := in_words + [texts[id] for id in ends[len(_END_KEYS) :]]:
        cautions.append(
            f"A GGUF file cannot say that an answer ends at {' or '.join(map(repr, unheld))}. Give that to "
            "llama-server as --reverse-prompt, with --special if it is a token. The Modelfile has it."
        )
    stops = in_words + [texts[id] for id in ends if kinds[id] == _CONTROL]
    return Vocabulary(metadata, chat, texts[bos_id] if adds_bos else "", missing_space, stops, cautions)
