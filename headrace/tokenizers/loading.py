"""Finds a tokenizer's files and tells which kind they are."""

import contextlib
import functools
import os
import re
from typing import get_args

from headrace import model_files, storage
from headrace.errors import HeadraceError, SettingsError, TransientError
from headrace.registry import Registry
from headrace.tokenizers.chat_files import ReadBeside, chat_settings_beside, templates_in_files
from headrace.tokenizers.options import SpecialTokenRule, TokenizerType
from headrace.tokenizers.tiktoken import TikTokenTokenizer
from headrace.tokenizers.tokenizer import DESCRIPTION_FILE, Description, Tokenizer, with_chat

_MODEL_FILES = {
    TokenizerType.HUGGINGFACE: ("tokenizer.json",),
    TokenizerType.SENTENCEPIECE: ("tokenizer.model", "spiece.model"),
    TokenizerType.TIKTOKEN: ("tokenizer.tiktoken", "tokenizer.model"),
}


def _type_of(content: bytes) -> TokenizerType:
    start = content[:256].removeprefix(b"\xef\xbb\xbf")
    if re.match(rb'\s*\{\s*"', start):
        return TokenizerType.HUGGINGFACE
    return TokenizerType.TIKTOKEN if re.match(rb"[\w+/=]+ \d+\r?\n", start) else TokenizerType.SENTENCEPIECE


def _find(location: str, wanted: TokenizerType | None) -> tuple[str, bytes]:
    """The folder (or hub name) and the model file's content."""
    names = dict.fromkeys(name for kind in (wanted, *_MODEL_FILES) if kind for name in _MODEL_FILES[kind])
    if (content := model_files.read_file(location)) is not None:
        return location.rpartition("/")[0], content
    folders = [location] if model_files.on_hub(location) else [location, f"{location}/tokenizer"]  # as in a run
    for folder in folders:
        for name in names:
            if (content := model_files.read(folder, name)) is not None:
                return folder, content
    raise SettingsError(
        f"tokenizer_path {location} is not a file, nor a folder or hub model with one of: {', '.join(names)}."
        + model_files.offline_hint(location)
    )


def _if_at_hand(read: ReadBeside, name: str) -> bytes | None:
    """What an earlier release downloaded lacks the files about chat, and must still load without the hub."""
    with contextlib.suppress(TransientError):
        return read(name)
    return None


def _construct(kind: TokenizerType, read_beside: ReadBeside, content: bytes, saved: Description | None) -> Tokenizer:
    if kind == TokenizerType.SENTENCEPIECE:
        from headrace.tokenizers.sentencepiece import SentencePieceTokenizer

        return SentencePieceTokenizer(content)
    if kind == TokenizerType.TIKTOKEN:
        return TikTokenTokenizer(content)
    from headrace.tokenizers.huggingface import HuggingFaceTokenizer

    if saved:
        return HuggingFaceTokenizer(content, saved.bos_id, saved.eos_id)
    return HuggingFaceTokenizer.from_files(content, read_beside)


def _located(path: str) -> str:
    """A champion's tokenizer lies in its run, two folders above its checkpoint."""
    location = model_files.locate(path)
    return location.rsplit("/", 2)[0] if Registry.named_by(path) else location


def _load(path: str, wanted: TokenizerType | None) -> tuple[Tokenizer, Description | None]:
    location = _located(path)
    folder, content = _find(location, wanted)
    kind = _type_of(content)
    saved = None if model_files.on_hub(folder) else Description.load_if_present(f"{folder}/{DESCRIPTION_FILE}")
    read_beside = functools.cache(functools.partial(model_files.read, folder))
    try:
        tokenizer = _construct(kind, read_beside, content, saved)
        chat = saved.chat if saved else chat_settings_beside(functools.partial(_if_at_hand, read_beside))
        tokenizer = with_chat(tokenizer, **dict(chat))
    except HeadraceError:
        raise
    except Exception as error:  # the Rust and C++ parsers raise plain Exception and RuntimeError
        reason = str(error).strip().partition("\n")[0]
        raise SettingsError(f"{location} cannot be read as a {wanted or kind} tokenizer: {reason}") from error
    if wanted and kind != wanted:
        raise SettingsError(f"tokenizer_type={wanted}, but {location} is a {kind} tokenizer. Leave the type unset.")
    return tokenizer, saved


def load_to_compare(path: str) -> Tokenizer:
    """For its size and fingerprint. A stored run may name a ranks file that a new one would be refused."""
    return _load(path, None)[0]


def load_tokenizer(
    path: str | os.PathLike[str],
    tokenizer_type: TokenizerType | str | None = None,
    *,
    special_tokens_in_text: SpecialTokenRule | None = None,
) -> Tokenizer:
    """Loads a SentencePiece or tiktoken file, a Hugging Face folder or hub name, or a run's tokenizer.

    The type is detected; if one is given, it must agree. A special token that stands in a text is spelled out
    like other text, unless `special_tokens_in_text` is `parse`, here or where Headrace saved the tokenizer.

    >>> manifest = headrace.discover(headrace.DataOptions(dataset_path="builtin:python"))
    >>> report = headrace.train_tokenizer(manifest, headrace.TokenizerOptions(vocab_size=512))
    >>> tokenizer = headrace.load_tokenizer(report.path)
    >>> tokenizer.decode(tokenizer.encode("two  spaces\\tand a tab"))
    'two  spaces\\tand a tab'
    """
    if tokenizer_type and tokenizer_type not in list(TokenizerType):
        raise SettingsError(f"tokenizer_type {tokenizer_type!r} is not one of: {', '.join(TokenizerType)}.")
    if special_tokens_in_text not in (None, *get_args(SpecialTokenRule)):
        raise SettingsError(f"special_tokens_in_text {special_tokens_in_text!r} is neither spell nor parse.")
    tokenizer, saved = _load(os.fspath(path), TokenizerType(tokenizer_type) if tokenizer_type else None)
    # A model that was trained with it knows no other ids.
    if not saved and isinstance(tokenizer, TikTokenTokenizer) and (reason := tokenizer.unlike_llama_3()):
        raise SettingsError(
            f"{path} is a ranks file of another model than Llama 3: {reason}. Such a file lacks the split pattern "
            "and the special tokens, so give the model's tokenizer.json, or a run that has this tokenizer."
        )
    tokenizer.special_tokens_in_text = special_tokens_in_text or (saved.special_tokens_in_text if saved else "spell")
    return tokenizer


def read_templates(path: str) -> dict[str, str]:
    """For `with_chat`: from a Jinja file, a JSON file, a run, or a Hugging Face folder or hub name."""
    location = _located(path)
    folders = () if model_files.on_hub(location) or storage.stat(location) else (location, f"{location}/tokenizer")
    saved = next(filter(None, (Description.load_if_present(f"{each}/{DESCRIPTION_FILE}") for each in folders)), None)
    found = saved.chat.model_dump(include={"template", "tool_template"}) if saved else templates_in_files(location)
    if not found["template"].strip():
        raise SettingsError(
            f"chat_template_path {location} holds no template. Give a Jinja file, a JSON file with the key "
            "chat_template, or a run or Hugging Face model that has one."
        )
    return found
