"""The real llama.cpp, and small models and tokenizers for it to read."""

import contextlib
import functools
import json
import os
import pathlib
import signal
import subprocess

import httpx
import numpy as np
import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from headrace import load_tokenizer
from headrace.tokenizers.conversion import as_huggingface
from tests.support import chat, corpus, families
from tests.support.commands import free_port, wait_for
from tpu_jobs.huggingface.model_config import architecture_of
from tpu_jobs.llama_cpp.gguf_file import Described, write_gguf
from tpu_jobs.llama_cpp.modelfile import modelfile
from tpu_jobs.model.weight_specs import weight_specs

ROOT = pathlib.Path(__file__).parents[2]
PROGRAMS = pathlib.Path(os.environ.get("HEADRACE_LLAMA_CPP") or ROOT / ".tools/llama.cpp") / "bin"
OLLAMA = pathlib.Path(os.environ.get("HEADRACE_OLLAMA") or ROOT / ".tools/ollama") / "bin/ollama"
needs_llama_cpp = pytest.mark.skipif(
    not (PROGRAMS / "llama-server").exists(),
    reason="needs llama.cpp, which `make test-drills` installs with micromamba",
)
EXACT = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]

TEXTS = [
    "The quick brown fox isn't here; I'LL see what they've done, camelCase and HTTPServer too.",
    "two  spaces,   three,\ta tab\nand lines\n\n\n    indented \r\n trailing   ",
    "1 12 123 1234 1234567 3.14159   42 1,000,000 2nd \u0663\u0664 \u00bd",
    'def f(x):\n    if x >= 10:\n        return {"a": [1, 2]}  # --------- a/b\n\n\t\treturn "\\n"',
    "na\u00efve Z\u00fcrich \u043f\u0440\u0438\u0432\u0435\u0442 \u65e5\u672c\u8a9e\u3002\ud55c\uad6d\uc5b4 a\u00a0b",
    "\U0001f600 \U0001f468\u200d\U0001f469\u200d\U0001f467 \u2764\ufe0f!",
    *corpus.documents(5, seed=3),
]
PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role + ': ' + m.content + (eos_token if m.role == 'assistant' else '\n') }}"
    "{% endfor %}{{ 'assistant:' if add_generation_prompt else '' }}"
)


def _split(pattern):
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"), as_bytes])


_WORDS = pre_tokenizers.ByteLevel(add_prefix_space=False)
_START, _END = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA_3 = _split(_START + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _END)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
)
# The normalizer, the pre-tokenizer and `ignore_merges` that each family publishes.
BYTE_LEVEL = {
    "gpt-2": (None, _WORDS, False),
    "smollm2": (None, pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), _WORDS]), False),
    "llama-3": (None, _LLAMA_3, True),
    "llama-3-at-first": (None, _LLAMA_3, False),
    "qwen": (normalizers.NFC(), _split(_START + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _END), False),
    "tekken": (None, _split(_TEKKEN + _END), True),
}
_MARK_SPACES = normalizers.Replace(" ", "\u2581")
LIKE_SENTENCEPIECE = {
    "llama-2": (normalizers.Sequence([normalizers.Prepend("\u2581"), _MARK_SPACES]), None),
    "mistral": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "gemma": (_MARK_SPACES, pre_tokenizers.Split(" ", "merged_with_previous")),
}


@functools.cache
def _trained_across_words():
    """Its merges cross every family's cuts, so that a wrong rule for splitting gives other ids."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    options = {"special_tokens": chat.SPECIAL, "initial_alphabet": _WORDS.alphabet(), "max_token_length": 5}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, show_progress=False, **options)
    tokenizer.train_from_iterator(TEXTS[:6] * 20 + corpus.documents(20), trainer)
    return tokenizer.to_str()


def byte_level(name):
    content = json.loads(_trained_across_words())
    content["model"]["vocab"]["\u0120isn"] = len(content["model"]["vocab"])  # no merge makes it
    content["model"]["vocab"].setdefault("\u0120quick", len(content["model"]["vocab"]))
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(content))
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.model.ignore_merges = BYTE_LEVEL[name]
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def like_sentencepiece(name, trained):
    tokenizer = as_huggingface(trained)
    tokenizer.normalizer, tokenizer.pre_tokenizer = LIKE_SENTENCEPIECE[name]
    tokenizer.add_special_tokens(chat.SPECIAL)
    if name == "gemma":
        tokenizer.add_tokens([tokenizers.AddedToken(each, normalized=False) for each in ("\n\n", "\u2581\u2581")])
    return tokenizer


def saved(tokenizer, folder):
    """One of Hugging Face's library as one of ours."""
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    return load_tokenizer(folder)


def described(tokenizer, template="", add_bos=False, generation=None, **config):
    config = families.SIZES | {"model_type": "llama", "vocab_size": tokenizer.vocab_size} | config
    converted = as_huggingface(tokenizer)
    bos = [(converted.id_to_token(tokenizer.bos_id), tokenizer.bos_id)] if add_bos else []
    converted.post_processor = processors.TemplateProcessing([*dict(bos), "$A"], special_tokens=bos)
    files = {
        "config.json": json.dumps(config),
        "generation_config.json": json.dumps({"eos_token_id": tokenizer.eos_id or []} | (generation or {})),
        "tokenizer.json": converted.to_str(),
        "chat_template.jinja": template,
    }
    files = {name: text.encode() for name, text in files.items() if text}
    return Described("test", architecture_of(config, "test"), tokenizer, files)


def random_tensors(shape):
    """By Hugging Face's names."""
    tensors = {}
    for spec in weight_specs(shape).values():
        sizes = spec.sizes[spec.is_stacked :][:: -1 if spec.transposed else 1]
        tensors |= {name: families.random_tensor(name, sizes) for name in spec.huggingface_tensors}
    return tensors


def reciting(shape, ids):
    """Tensors of a model that follows each of `ids` with the next, and any other token with the first."""
    tensors = {name: np.full_like(values, "norm" in name) for name, values in random_tensors(shape).items()}
    places = np.zeros(shape.vocab_size, int)
    places[ids[:-1]] = range(1, len(ids))
    tensors["model.embed_tokens.weight"][range(shape.vocab_size), places] = 1
    tensors["lm_head.weight"][ids, range(len(ids))] = 10
    return tensors


def written(model, folder, dtype="float16", tensors=None):
    write_gguf(str(folder / "model.gguf"), model, (tensors or random_tensors(model.shape)).__getitem__, dtype)
    return folder / "model.gguf"


def run(program, path, *arguments, text=""):
    done = subprocess.run([PROGRAMS / program, "-m", path, *arguments], input=text.encode(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode()


class Server:
    def __init__(self, http):
        self._http = http

    def post(self, path, **request):
        response = self._http.post(path, json=request)
        assert response.is_success, response.text
        return response.json()

    def ids(self, text):
        """As of a prompt."""
        return self.post("/tokenize", content=text, add_special=True)["tokens"]

    def chat_ids(self, messages):
        return self.ids(self.post("/apply-template", messages=messages)["prompt"])

    def answer(self, messages):
        return self.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=60)

    def greedy(self, prompt_ids, count):
        """The new ids, and the log-probability of each."""
        answer = self.post("/completion", prompt=prompt_ids, n_predict=count, temperature=0, n_probs=1)
        steps = answer["completion_probabilities"]
        assert len(steps) == count
        return [each["id"] for each in steps], [each["logprob"] for each in steps]


@contextlib.contextmanager
def _started(command, address, health, log, environment=None):
    with (
        log.open("wb") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True) as process,
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=120) as http,
    ):

        def is_ready():
            assert process.poll() is None, log.read_text(errors="replace")[-3000:]
            with contextlib.suppress(httpx.TransportError):
                return http.get(health).is_success

        try:
            wait_for(is_ready, 60, 0.05)
            yield http
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Ollama runs each model in a process of its own


@contextlib.contextmanager
def serving(path, *arguments):
    port = str(free_port())
    small = ["--threads", "1", "--parallel", "1", "--ctx-size", "512", "--fit", "off", "--no-warmup", "--offline"]
    command = [PROGRAMS / "llama-server", "-m", path, "--host", "127.0.0.1", "--port", port, *EXACT, *small, *arguments]
    with _started(command, f"127.0.0.1:{port}", "/health", path.with_suffix(".log")) as http:
        yield Server(http)


class Ollama(Server):
    def __init__(self, http, environment):
        self._http, self._environment = http, environment

    def create(self, model, folder, tensors=None):
        """As a user does. Each replaces the last."""
        written(model, folder, tensors=tensors).rename(folder / "my model.gguf")
        (folder / "Modelfile").write_text(modelfile(model, "my model.gguf"))
        done = subprocess.run([OLLAMA, "create", "test"], cwd=folder, env=self._environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]

    def answer(self, messages, **request):
        options = {"temperature": 0, "num_predict": 60, "num_thread": 1}
        return self.post("/api/chat", model="test", messages=messages, stream=False, options=options, **request)

    def prompt(self, messages):
        return self.answer(messages, _debug_render_only=True)["_debug_info"]["rendered_template"]


@contextlib.contextmanager
def ollama(home):
    if not OLLAMA.exists():
        pytest.skip("needs Ollama, which `make test-drills` installs with micromamba")
    address = f"127.0.0.1:{free_port()}"
    offline = {"OLLAMA_NO_CLOUD": "1", "HTTPS_PROXY": "http://127.0.0.1:9"}
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": address} | offline
    with _started([OLLAMA, "serve"], address, "/", home / "ollama.log", environment) as http:
        yield Ollama(http, environment)
