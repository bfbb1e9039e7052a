"""As a user would: tune SmolLM2 with default settings, export it, and ask transformers what it has learnt and kept."""

import json
import os
import pathlib
import random
import subprocess
from collections.abc import Iterator

import yaml

from benchmarks.data import Corpus
from benchmarks.deliveries import command
from benchmarks.measuring import ROOT, Figure, measure

TORCH_PYTHON = os.environ.get("HEADRACE_TORCH_PYTHON", str(ROOT / ".peers/torch/bin/python"))
MODEL, _TRAINED_ON, _ASKED, _FEW = "HuggingFaceTB/SmolLM2-135M-Instruct", 300, 30, 12
_LABEL = "ORDER"
_QUESTIONS = (
    "Please send {count} {thing} to {city}.",
    "We need {count} {thing} in {city}, can you help?",
    "Our {city} office has run out of {thing}. Order {count}.",
)
# The last three of each are only asked about.
_THINGS = "chairs lamps cables bolts towels plates pencils boxes shirts valves tiles ropes mugs tents nails".split()  # noqa: SIM905
_CITIES = "Paris Lima Oslo Cairo Tokyo Dublin Madrid Vienna Boston Delhi Lagos Rome Berlin Sydney Athens".split()  # noqa: SIM905
_GENERAL = yaml.safe_load(pathlib.Path(__file__).with_name("general_questions.yaml").read_text())
_ANSWERING = """if True:
    import json, sys, transformers
    name, most, questions = sys.argv[1], int(sys.argv[2]), json.load(sys.stdin)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    chats = [[{"role": "user", "content": each}] for each in questions]
    asked = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    new = model.generate(**asked, max_new_tokens=most, do_sample=False)[:, asked["input_ids"].shape[1]:].tolist()
    print(json.dumps([(tokenizer.decode(ids, skip_special_tokens=True), tokenizer.eos_token_id in ids) for ids in new]))
"""


def some_orders(count: int, words: slice, rng: random.Random) -> list[tuple[str, str]]:
    """Questions, and their answers as JSON."""
    orders = (
        {"thing": rng.choice(_THINGS[words]), "count": rng.randrange(2, 99), "city": rng.choice(_CITIES[words])}
        for _ in range(count)
    )
    return [(rng.choice(_QUESTIONS).format(**order), json.dumps(order)) for order in orders]


def answers_of(model: str, questions: list[str], most_tokens: int = 40) -> list[tuple[str, bool]]:
    """Each with whether the model stopped after it."""
    output = subprocess.run(
        [TORCH_PYTHON, "-c", _ANSWERING, model, str(most_tokens)],
        input=json.dumps(questions),
        capture_output=True,
        text=True,
        check=True,
    )
    return [tuple(each) for each in json.loads(output.stdout.splitlines()[-1])]


def _shares_right(model: str, orders: list[tuple[str, str]]) -> tuple[float, float, int]:
    """Of the orders and of the general questions; and how many of those get nothing, or what was taught."""
    answers = answers_of(model, [*(question for question, _ in orders), *_GENERAL])
    exact = sum(given == (right, True) for given, (_, right) in zip(answers, orders, strict=False))
    general = [text.strip() for text, _ in answers[len(orders) :]]
    proper = [text if text and not text.startswith(("{", _LABEL)) else "" for text in general]
    known = sum(word in text.lower() for text, word in zip(proper, _GENERAL.values(), strict=True))
    return exact / len(orders), known / len(_GENERAL), proper.count("")


def _tuned(folder: pathlib.Path, name: str, orders: list[tuple[str, str]], seed: int, *more: str) -> str:
    """Exports the model beside its run, and says how it was trained."""
    chats = ([{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in orders)
    (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps({'messages': each})}\n" for each in chats))
    settings = [f"load_parameters_path={MODEL}", f"grain_train_files={folder}/{name}.jsonl", "use_sft=true"]
    settings += [f"data_shuffle_seed={seed}", f"base_output_directory={folder}", f"run_name={name}"]
    stage = measure(command, "train", *settings, *more)["stages"]["train"]
    dtype = measure(command, "export", f"{folder}/{name}", "--to", f"{folder}/{name}-out")["dtype"]
    return f"{stage['steps']} steps at {stage['learning_rate']:g} in {stage['seconds']:.0f} s, exported in {dtype}"


def run(corpus: Corpus, *settings: str) -> Iterator[Figure]:
    (folder := pathlib.Path(corpus.empty_folder("chat"))).mkdir(parents=True)
    rng = random.Random(seed := int(os.environ.get("HEADRACE_CHAT_SEED", 0)))
    taught, held_out = some_orders(_TRAINED_ON, slice(-3), rng), some_orders(_ASKED, slice(-3, None), rng)
    exact_before, known_before, _ = _shares_right(MODEL, held_out)
    how = _tuned(folder, "run", taught, seed, *settings)
    exact, known, spoilt = _shares_right(f"{folder}/run-out", held_out)
    detail = f"{exact_before:.2f} before {how}"
    yield Figure("Held-out orders answered exactly, with a stop", exact, at_least=0.9, detail=detail)
    detail = f"{known:.2f} against {known_before:.2f}, {spoilt} spoilt"
    yield Figure("General questions answered, over before", known / known_before, at_least=0.9, detail=detail)

    how = _tuned(folder, "few", [(question, _LABEL) for question, _ in taught[:_FEW]], seed, *settings)
    _, known, spoilt = _shares_right(f"{folder}/few-out", held_out[:1])
    detail = f"{known:.2f} against {known_before:.2f}, {spoilt} spoilt, after {how}"
    yield Figure(
        f"The same after {_FEW} conversations with one label", known / known_before, at_least=0.9, detail=detail
    )

    (folder / "web.jsonl").write_text("".join(f"{json.dumps({'text': text[:600]})}\n" for text in corpus.texts[:24]))
    scoring = [f"eval_sets=web={folder}/web.jsonl", "max_target_length=256", "global_batch_size=2", "dtype=float32"]
    web = measure(command, "evaluate", f"{folder}/run", "--against", MODEL, *scoring)["sets"]["web"]
    detail = "95% interval {:.4f} to {:.4f}, from {:.4f}".format(*web["interval"], web["against"]["bits_per_byte"])
    yield Figure("Bits per byte that it lost on plain text", web["difference"], detail=detail)


def with_lora(corpus: Corpus) -> Iterator[Figure]:
    return run(corpus, "lora_rank=16")
