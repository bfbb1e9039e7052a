"""The small files of an export: its config and its tokenizer. What came from Hugging Face keeps its own."""

import contextlib
import json
import logging
import re
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2
from tokenizers import processors

from headrace.chat.encoder import ChatEncoder
from headrace.errors import HeadraceError
from headrace.tokenizers.chat_files import chat_settings_beside
from headrace.tokenizers.conversion import as_huggingface
from headrace.tokenizers.loading import load_tokenizer
from headrace.tokenizers.tokenizer import Tokenizer, chat_of
from tpu_jobs.huggingface.model_config import after_training, architecture_of, is_same_model, llama_config
from tpu_jobs.huggingface.origin import MODEL_FILES, Files, origin_files
from tpu_jobs.huggingface.sources import CHAT_MARK, SavedRun

log = logging.getLogger(__name__)


_PROBES = (
    "The quick brown fox, 1,234 times.",
    " two  spaces,\ta tab\nand a line\n\n",
    "na\u00efve \u65e5\u672c\u8a9e \U0001f600",
)
_CONFIG, _GENERATION = MODEL_FILES
_PATH_KEY = re.compile(r"_(path|file|dir)$")
_TEMPLATE_FILES = {"template": "chat_template.jinja", "tool_template": "additional_chat_templates/tool_use.jinja"}


def tokenizer_files(tokenizer: Tokenizer, add_bos: bool, for_chat: bool = False) -> dict[str, str]:
    """Any of our tokenizers as a `tokenizer.json` that gives the same ids."""
    converted = as_huggingface(tokenizer)
    for probe in _PROBES:
        if converted.encode(probe, add_special_tokens=False).ids != tokenizer.encode(probe):
            raise HeadraceError(
                f"This {tokenizer.type} tokenizer cannot be exported: its ids for {probe!r} would differ."
            )
    converted = as_huggingface(tokenizer, for_chat=True) if for_chat else converted
    bos, eos = (None if id is None else converted.id_to_token(id) for id in (tokenizer.bos_id, tokenizer.eos_id))
    # A prompt starts as the training documents did, and gets no EOS.
    start = [(bos, tokenizer.bos_id)] if add_bos and bos else []
    template = [bos, "$A"] if start else ["$A"]
    converted.post_processor = processors.TemplateProcessing(template, special_tokens=start)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # LlamaTokenizer would rebuild any model as its own BPE
        "bos_token": bos,
        "eos_token": eos,
        # It would spell out a template's own markers too.
        "split_special_tokens": tokenizer.special_tokens_in_text == "spell" and not for_chat,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    if for_chat:
        config = chat_of(tokenizer).named_tokens | config
    return {"tokenizer.json": converted.to_str(), "tokenizer_config.json": json.dumps(config, indent=2)}


def as_json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode()


def _origin(run: SavedRun) -> Files:
    """For a run of the first release they are read from its source, which may have changed or gone since."""
    try:
        files = origin_files(run.folder.path, "")
        trained = run.record.architecture.without_adapters
        if files and is_same_model(architecture_of(json.loads(files[_CONFIG]), "the source"), trained):
            return files
    except HeadraceError as error:
        log.warning("%s", f"The starting model's own files cannot be read, so the export gets new ones. {error}")
    return {}


def _with_templates(files: Files, tokenizer: Tokenizer) -> Files:
    """Those that the run has, if they are not the ones that are there."""
    chat, there = chat_of(tokenizer), chat_settings_beside(files.get)
    if not chat.template or (chat.template, chat.tool_template) == (there.template, there.tool_template):
        return files
    config = json.loads(files["tokenizer_config.json"])
    if config.pop("chat_template", None):
        files = files | {"tokenizer_config.json": as_json(config)}
    files = {name: content for name, content in files.items() if "chat_template" not in name}
    return files | {name: text.encode() for key, name in _TEMPLATE_FILES.items() if (text := getattr(chat, key))}


def _of_tokenizer(run: SavedRun, tokenizer: Tokenizer, origin: Files) -> Files:
    own = {name: content for name, content in origin.items() if name not in MODEL_FILES}
    if tokenizer.content in own.values():
        return _with_templates(own, tokenizer)
    made = tokenizer_files(tokenizer, run.record.settings["add_bos"], for_chat=_is_for_chat(run, tokenizer))
    files = {name: content.encode() for name, content in made.items()}
    return _with_templates(files, tokenizer) if _is_for_chat(run, tokenizer) else files


def _is_for_chat(run: SavedRun, tokenizer: Tokenizer) -> bool:
    settings = run.record.settings
    trained_so = run.record.trained_on_conversations or settings["use_dpo"] or settings["chat_template_path"]
    return bool(chat_of(tokenizer).template) and bool(trained_so or tokenizer.type != "huggingface")


def _generation(run: SavedRun, tokenizer: Tokenizer | None, origin: Files) -> bytes:
    marks = {"bos_token_id": tokenizer and tokenizer.bos_id, "eos_token_id": tokenizer and tokenizer.eos_id}
    before: dict[str, Any] = marks | {"pad_token_id": marks["eos_token_id"]}
    if _GENERATION in origin:
        before = json.loads(origin[_GENERATION])
    elif origin:  # transformers would take them from there
        before = {key: json.loads(origin[_CONFIG]).get(key, value) for key, value in before.items()}
    elif tokenizer and tokenizer.vocab_size < (size := run.record.architecture.vocab_size):
        before["suppress_tokens"] = [*range(tokenizer.vocab_size, size)]
    ends = before.get("eos_token_id")
    if not isinstance(ends, list):
        ends = [] if ends is None else [ends]
    end = ChatEncoder(tokenizer).end_id if tokenizer and _is_for_chat(run, tokenizer) else None
    if end is not None and end not in ends:
        return as_json(before | {"eos_token_id": [*ends, end]})
    return origin.get(_GENERATION) or as_json(before)


def _config(run: SavedRun, tokenizer: Tokenizer | None, origin: Files, dtype: str) -> bytes:
    shape, length = run.record.architecture, run.record.settings["max_target_length"]
    if origin:
        return as_json(after_training(json.loads(origin[_CONFIG]), shape, length, dtype))
    marks = {"bos_token_id": tokenizer and tokenizer.bos_id, "eos_token_id": tokenizer and tokenizer.eos_id}
    return as_json(llama_config(shape, length, dtype) | marks)


def _without_paths(name: str, content: bytes) -> bytes:
    """transformers and SentencePiece note in their files where these lay, and what they were made from."""
    if name.endswith("config.json"):
        config = json.loads(content)
        paths = {key for key, value in config.items() if _PATH_KEY.search(key) and isinstance(value, str)}
        return as_json({key: value for key, value in config.items() if key not in paths}) if paths else content
    if name == "tokenizer.model":
        with contextlib.suppress(DecodeError):  # Llama 3's is a ranks file
            model = sentencepiece_model_pb2.ModelProto.FromString(content)
            if model.trainer_spec.input or model.trainer_spec.model_prefix:
                model.trainer_spec.ClearField("input")
                model.trainer_spec.ClearField("model_prefix")
                return bytes(model.SerializeToString())
    return content


class ExportFiles:
    def __init__(self, run: SavedRun) -> None:
        self._run, self._origin = run, _origin(run)
        self.tokenizer = load_tokenizer(run.folder.tokenizer) if run.record.tokenizer_fingerprint else None
        self.is_for_chat = bool(self.tokenizer and _is_for_chat(run, self.tokenizer))

    @property
    def own_dtype(self) -> str:
        """The precision in which the model came."""
        config = json.loads(self._origin.get(_CONFIG, b"{}"))
        dtype = config.get("dtype") or config.get("torch_dtype")
        return dtype if dtype in ("bfloat16", "float16") else "float32"

    def for_weights_in(self, dtype: str) -> Files:
        run, tokenizer, origin = self._run, self.tokenizer, self._origin
        files = _of_tokenizer(run, tokenizer, origin) if tokenizer else {}
        if run.record.trained_on_conversations:
            files[CHAT_MARK] = as_json({"trained_on_conversations": True})
        files |= {_GENERATION: _generation(run, tokenizer, origin), _CONFIG: _config(run, tokenizer, origin, dtype)}
        return {name: _without_paths(name, content) for name, content in files.items()}
