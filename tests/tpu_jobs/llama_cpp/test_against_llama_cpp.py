"""The real llama.cpp reads our files."""

import copy
import json
import pathlib

import jax
import numpy as np
import pytest
import safetensors.numpy

from headrace import load_tokenizer
from headrace.chat.encoder import ChatEncoder
from headrace.tokenizers.tokenizer import with_chat
from tests.support import chat, families, llama_cpp
from tests.support.llama_cpp import PLAIN_TEMPLATE, TEXTS, described, random_tensors, reciting, saved, serving, written
from tests.support.tokenizers import from_hub, write_tiktoken
from tpu_jobs.huggingface.model_config import architecture_of
from tpu_jobs.llama_cpp import gguf_file
from tpu_jobs.model.mesh import create_mesh
from tpu_jobs.model.model import Model
from tpu_jobs.model.predictor import Predictor, Sampling

pytestmark = [pytest.mark.drill, llama_cpp.needs_llama_cpp]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSATIONS = [
    chat.turns("What is 12 + 30?"),
    chat.turns("  spaces \n", " around, naïve 日本語 😀 \n", "and?", system="Say yes."),
    chat.turns("Why?", "Because.", "Really?", "Yes.", "<think>1234</think>"),
]

_YARN = families.CONFIGS["llama-yarn"]
_GEMMA = families.CONFIGS["gemma3"] | {"layer_types": None}
MODELS = {name: families.CONFIGS[name] for name in ("llama", "llama-linear", "llama-yarn", "qwen3")} | {
    "llama-dynamic": families.CONFIGS["llama-dynamic"] | {"max_position_embeddings": 64},
    "mistral": {"model_type": "mistral", "sliding_window": 48, "head_dim": 16},
    "qwen2": families.CONFIGS["qwen2"] | {"sliding_window": 48},
    "qwen3-yarn": _YARN | {"model_type": "qwen3", "head_dim": 16}
    | {"rope_parameters": _YARN["rope_parameters"] | {"attention_factor": 1.5}},
    "gemma3": _GEMMA,
    "gemma3-of-62-layers": _GEMMA | {"num_hidden_layers": 62, "query_pre_attn_scalar": 256},
}  # fmt: skip


def predictor_of(model, tensors):
    on_one = Model(model.shape, create_mesh((1, 1, 1), jax.devices()[:1]))
    weights = {}
    for name, spec in on_one.specs.items():
        parts = [tensors[each].T if spec.transposed else tensors[each] for each in spec.huggingface_tensors]
        weights[name] = jax.numpy.asarray(np.stack(parts) if spec.is_stacked else parts[0])
    return Predictor(on_one, weights, model.tokenizer)


def compare(server, predictor, prompt, count):
    """Whether the greedy continuations are the same, and the largest difference in a token's log-probability."""
    ids, log_p = server.greedy(prompt, count)
    ours = predictor.likelihoods([prompt + ids[: at + 1] for at in range(count)], [1] * count)
    difference = np.abs(np.array(log_p) - [each for each, _ in ours]).max()
    print(f"largest difference in log-probability: {difference:.2g}")
    return all(is_likeliest for _, is_likeliest in ours), difference


def writing_text(model):
    """Random tensors that never favour a lone byte, on which llama-server fails, or a special token."""
    tensors = random_tensors(model.shape)
    output = tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"])
    output[: max(model.tokenizer.byte_fallback_ids()) + 1] *= 0.1
    return tensors


def compare_random(model, folder, dtype="float16"):
    tensors = writing_text(model)
    with serving(written(model, folder, dtype, tensors)) as server:
        return compare(server, predictor_of(model, tensors), model.tokenizer.encode(TEXTS[6] * 9)[:33], 12)


@pytest.mark.parametrize("name", MODELS)
def test_each_family_continues_as_we_do(name, own_bpe, tmp_path, monkeypatch):
    model = described(own_bpe, **MODELS[name])
    assert compare_random(model, tmp_path)[1] < 0.1
    # A random model has near ties, which rounding decides. Without it, a small mistake shows too.
    monkeypatch.setattr(gguf_file, "_kind", lambda sizes, dtype: "F32")
    is_same, difference = compare_random(model, tmp_path)
    assert is_same and difference < (0.01 if "gemma" in name else 1e-4)  # llama.cpp's GELU is a table in float16


@pytest.mark.parametrize("dtype", ["bfloat16", "q8_0"])
def test_the_coarser_types_stay_near(dtype, own_bpe, tmp_path):
    assert compare_random(described(own_bpe), tmp_path, dtype)[1] < 0.3


def test_the_comparison_sees_rows_that_are_not_reordered(own_bpe, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_file._Tensor, "stored", lambda self, values: values)
    is_same, difference = compare_random(described(own_bpe), tmp_path)
    assert not is_same and difference > 1


def test_a_model_of_our_own_gives_our_ids_and_continuation(own_bpe, tmp_path):
    model = described(own_bpe, add_bos=True, head_dim=16)
    tensors = writing_text(model)
    path, texts = written(model, tmp_path, tensors=tensors), [*TEXTS, " a space first", "\n", "a\u2581b <0x41>"]
    with serving(path) as server:
        assert [*map(server.ids, texts)] == [[own_bpe.bos_id, *own_bpe.encode(text)] for text in texts]
        # Not by llama-completion, which on a busy machine exits before it has printed all.
        said = server.post("/completion", prompt="The function", n_predict=16, temperature=0)["content"]
    typed = "".join(texts) + "</s> stays text"
    theirs = llama_cpp.run("llama-tokenize", path, "--stdin", "--ids", "--no-escape", "--no-parse-special", text=typed)
    assert json.loads(theirs) == [own_bpe.bos_id, *own_bpe.encode(typed)]
    ours = predictor_of(model, tensors).continue_text("The function", Sampling(16), add_bos=True)
    assert len(ours.new_ids) == 16 and said.strip() == ours.text.strip()


def assert_same_prompts(server, tokenizer, template):
    encoder = ChatEncoder(with_chat(tokenizer, template=template))
    assert [*map(server.chat_ids, CONVERSATIONS)] == [*map(encoder.prompt, CONVERSATIONS)]


@pytest.mark.parametrize(("name", "template"), [*zip(llama_cpp.BYTE_LEVEL, ["headers", "alternating", "brackets"] * 2)])
def test_each_byte_level_tokenizer_gives_our_ids(name, template, tmp_path):
    tokenizer, template = saved(llama_cpp.byte_level(name), tmp_path), chat.with_marks(template)
    model = described(tokenizer, template, add_bos=True, vocab_size=tokenizer.vocab_size + 30)
    with serving(written(model, tmp_path)) as server:
        assert [*map(server.ids, TEXTS)] == [[tokenizer.bos_id, *tokenizer.encode(text)] for text in TEXTS]
        assert_same_prompts(server, tokenizer, template)


def test_those_texts_tell_the_tokenizers_apart():
    every = [llama_cpp.byte_level(name) for name in llama_cpp.BYTE_LEVEL]
    assert len({str([each.encode(text).ids for text in TEXTS]) for each in every}) == len(every)


@pytest.mark.parametrize("lines", [256, None])
def test_a_ranks_file_gives_our_ids(lines, tmp_path):
    path = write_tiktoken(tmp_path / "ranks")
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:lines]))
    tokenizer = load_tokenizer(path)
    with serving(written(described(tokenizer), tmp_path)) as server:
        assert [*map(server.ids, TEXTS)] == [*map(tokenizer.encode, TEXTS)]


@pytest.mark.parametrize("name", llama_cpp.LIKE_SENTENCEPIECE)
def test_each_tokenizer_of_sentencepiece_s_kind_gives_our_ids(name, own_bpe, tmp_path):
    tokenizer, template = saved(llama_cpp.like_sentencepiece(name, own_bpe), tmp_path), chat.stock("brackets")
    with serving(written(described(tokenizer), tmp_path)) as server:
        assert [*map(server.ids, TEXTS)] == [*map(tokenizer.encode, TEXTS)]
        assert server.post("/detokenize", tokens=server.ids(TEXTS[1]))["content"].lstrip() == TEXTS[1]
    with serving(written(described(tokenizer, template, add_bos=True), tmp_path)) as server:
        assert_same_prompts(server, tokenizer, template)


def test_a_conversation_that_starts_with_words_gets_its_space(own_bpe, tmp_path):
    tokenizer = saved(llama_cpp.like_sentencepiece("mistral", own_bpe), tmp_path)
    with serving(written(described(tokenizer, PLAIN_TEMPLATE, add_bos=True), tmp_path)) as server:
        assert_same_prompts(server, tokenizer, PLAIN_TEMPLATE)


def test_the_server_stops_at_the_end_of_a_turn(tokenizer, tmp_path):
    """The template ends a turn on a token that is not EOS, and that llama.cpp does not know by its name."""
    template = chat.stock("headers")
    model, encoder = described(tokenizer, template, add_bos=True), ChatEncoder(with_chat(tokenizer, template=template))
    ids = [*tokenizer.encode("Y"), *tokenizer.encode("o"), tokenizer.special_tokens["<eot>"], *tokenizer.encode("x")]
    with serving(written(model, tmp_path, tensors=reciting(model.shape, ids))) as server:
        answer = server.answer(CONVERSATIONS[1])
    assert (answer["choices"][0]["message"]["content"], answer["choices"][0]["finish_reason"]) == ("Yo", "stop")
    assert answer["usage"]["prompt_tokens"] == len(encoder.prompt(CONVERSATIONS[1]))


def test_a_fourth_stop_token_works_as_the_warning_says(tokenizer, tmp_path):
    ends = [tokenizer.special_tokens[each] for each in ("</s>", "<eot>", "<eom>", "<turn>")]
    model = described(tokenizer, chat.stock("headers"), generation={"eos_token_id": ends})
    path = written(model, tmp_path, tensors=reciting(model.shape, [*tokenizer.encode("Y"), ends[3], 100]))
    with serving(path, "--special", "--reverse-prompt", "<turn>") as server:
        (choice,) = server.answer(CONVERSATIONS[0])["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Y", "stop")


def test_a_template_gets_the_tokens_that_it_names_and_no_others(tokenizer, tmp_path):
    without_bos, template = copy.copy(tokenizer), "{{ bos_token }}{{ pad_token }}" + PLAIN_TEMPLATE
    without_bos.bos_id = None
    model = described(without_bos, template)
    model.files["tokenizer_config.json"] = b'{"pad_token": "<pad>"}'
    with serving(written(model._replace(name="like-phi3"), tmp_path)) as server:
        assert_same_prompts(server, with_chat(without_bos, named_tokens={"pad_token": "<pad>"}), template)
        assert server.ids("</s> a") == [tokenizer.eos_id, *tokenizer.encode(" a")]


@pytest.mark.parametrize("ending", ["</s>", "@"])
def test_so_it_does_for_a_model_of_our_own(ending, own_bpe, tmp_path):
    template = PLAIN_TEMPLATE.replace("eos_token", repr(ending))
    model, end = described(own_bpe, template, add_bos=True), own_bpe.encode("@") if ending == "@" else [own_bpe.eos_id]
    path = written(model, tmp_path, tensors=reciting(model.shape, [*own_bpe.encode("Y"), *end, *own_bpe.encode("x")]))
    with serving(path, *(["--reverse-prompt", "@"] if ending == "@" else [])) as server:
        assert_same_prompts(server, own_bpe, template)
        (choice,) = server.answer(CONVERSATIONS[0])["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Y", "stop")


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "most"), [("float16", 0.02), ("q8_0", 0.3)])
def test_smollm2(dtype, most, tmp_path):
    import huggingface_hub

    tokenizer = from_hub(SMOL)
    names = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
    files = {name: pathlib.Path(huggingface_hub.hf_hub_download(SMOL, name)).read_bytes() for name in names}
    model = gguf_file.Described("smol", architecture_of(json.loads(files["config.json"]), SMOL), tokenizer, files)
    tensors = safetensors.numpy.load_file(huggingface_hub.hf_hub_download(SMOL, "model.safetensors"))
    tensors = {name: values.astype(np.float32) for name, values in tensors.items()}
    predictor, encoder = predictor_of(model, tensors), ChatEncoder(tokenizer)
    question = chat.turns("What is the capital of France?")
    with serving(written(model, tmp_path, dtype, tensors)) as server:
        assert [*map(server.ids, TEXTS)] == [*map(tokenizer.encode, TEXTS)]
        assert [*map(server.chat_ids, CONVERSATIONS)] == [*map(encoder.prompt, CONVERSATIONS)]
        is_same, difference = compare(server, predictor, tokenizer.encode("When a function is called, the"), 24)
        assert difference < most and (is_same or dtype == "q8_0")
        (choice,) = server.answer(question)["choices"]
    (ours,) = predictor.answers([question], Sampling(60))
    assert "Paris" in ours.text and (choice["message"]["content"], choice["finish_reason"]) == (ours.text, "stop")
