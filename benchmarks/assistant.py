"""A week of a support assistant: SmolLM2, Python's documentation, and orders that it has to answer as JSON."""

import json
import pathlib
import random
import time
from collections.abc import Iterable, Iterator
from typing import Any

import yaml

from benchmarks import instructions
from benchmarks.chat_tuning import MODEL, answers_of, some_orders
from benchmarks.data import Corpus
from benchmarks.deliveries import command
from benchmarks.measuring import Figure, measure
from headrace.registry import Registry

_NEW_SCHEMA, _WRONG_LABELS = 4, 6  # the nights with a bad delivery
SHARED = [f"load_parameters_path={MODEL}", "global_batch_size=2", "max_target_length=256", "sample_prompt="]
SHARED += ["dtype=float32"]  # few CPUs are fast in bfloat16
_UNGUARDED = ["rehearse_chat=false", "promotion_tolerance=1000", "task_tolerance=1"]


def write_lines(path: pathlib.Path, records: Iterable[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(each)}\n" for each in records))


def _chats(orders: list[tuple[str, str]]) -> Iterator[dict[str, Any]]:
    for asked, said in orders:
        yield {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]}


def shuffled_documents(corpus: Corpus, rng: random.Random, chars: int) -> Iterator[dict[str, str]]:
    texts = [*dict.fromkeys(text[:chars] for text in corpus.texts if len(text) > 300)]
    return ({"text": text} for text in rng.sample(texts, len(texts)))


def next_documents(documents: Iterator[dict[str, str]], count: int) -> list[dict[str, str]]:
    return [next(documents) for _ in range(count)]


def write_task(folder: pathlib.Path, orders: list[tuple[str, str]]) -> None:
    write_lines(folder / "orders.jsonl", ({"question": asked, "answer": said} for asked, said in orders))
    task = {
        "task": "orders",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "orders.jsonl")}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "{{question}}",
        "doc_to_target": "{{answer}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 32, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / "orders.yaml").write_text(yaml.safe_dump(task))


def _delivery(night: int, rng: random.Random) -> list[tuple[str, str]]:
    """Most nights bring no conversations at all."""
    orders = some_orders(300 if night == 1 else 120 * (night in (_NEW_SCHEMA, _WRONG_LABELS)), slice(-3), rng)
    if night == _NEW_SCHEMA:
        return [(asked, said.replace('"thing"', '"item"')) for asked, said in orders]
    if night == _WRONG_LABELS:
        return [(asked, json.dumps(json.loads(said) | {"count": 1})) for asked, said in orders]
    return orders


def _week(corpus: Corpus, folder: pathlib.Path, more: list[str]) -> list[dict[str, Any]]:
    rng = random.Random(0)
    documents = shuffled_documents(corpus, rng, 700)
    write_lines(folder / "held-out/docs.jsonl", next_documents(documents, 32))
    write_lines(folder / "held-out/chats.jsonl", _chats(some_orders(32, slice(-3), rng)))
    write_task(folder / "tasks", some_orders(64, slice(-3, None), rng))
    settings = [*SHARED, *more, f"grain_train_files={folder}/docs,0.85;{folder}/chats,0.15", "keep_runs=1"]
    settings += [f"eval_sets=docs={folder}/held-out/docs.jsonl,chats={folder}/held-out/chats.jsonl"]
    settings += ["eval_tasks=orders", f"eval_task_path={folder}/tasks", f"base_output_directory={folder}/runs"]
    settings += ["eval_steps=1", "remat_policy=none"]  # for time: the gate scores all of each set anyway
    nights = []
    for night in range(1, 8):
        write_lines(folder / f"docs/{night}.jsonl", next_documents(documents, 20))
        if orders := _delivery(night, rng):
            write_lines(folder / f"chats/{night}.jsonl", _chats(orders))
        started = time.perf_counter()
        nights.append(summary := measure(command, "retrain", *settings, f"publish_to={folder}/served"))
        scores = f"{_on_documents(summary):.4f} bits per byte, {_on_the_task(summary):.2f} on the task"
        scores += f", {chat:.3f} on chat" if (chat := summary["stages"]["promote"]["gate_scores"].get("chat")) else ""
        took = f"{summary['steps']} steps, {time.perf_counter() - started:.0f} s"
        print(f"  night {night} ({took}): {scores}; {summary['promotion']}: {summary['reason']}", flush=True)
    return nights


def _on_documents(summary: dict[str, Any]) -> float:
    return summary["stages"]["promote"]["gate_scores"]["docs"]


def _on_the_task(summary: dict[str, Any]) -> float:
    return summary["tasks"]["orders"]["exact_match"]


def _followed_by(model: str) -> set[str]:
    """As transformers has it answer."""
    return instructions.followed(lambda asked: answers_of(model, asked, instructions.MOST_TOKENS), instructions.TOPICS)


def _instructions_kept(label: str, model: str, before: set[str], at_least: float | None) -> Figure:
    after = _followed_by(model)
    detail = f"{len(after & before)} of {len(before)}, and it follows {len(after - before)} others"
    return Figure(
        f"Instructions kept of the start's{label}", len(after & before) / len(before), at_least, detail=detail
    )


def run(corpus: Corpus) -> Iterator[Figure]:
    before = _followed_by(MODEL)
    for label, more in (("", []), (", with no rehearsal and no gate", _UNGUARDED)):
        nights = _week(corpus, folder := pathlib.Path(corpus.empty_folder("unguarded" if more else "assistant")), more)
        served = [each for each in nights if each["promotion"] == "promoted"]
        start = Registry(f"{folder}/runs", "default").read().candidates[0].start_bits_per_byte
        end = _on_documents(served[-1])
        target = None if more else 0.9
        yield Figure(
            f"Loss on documents, over the start's{label}", end / start, detail=f"{end:.4f} against {start:.4f}"
        )
        yield Figure(f"The task at the end{label}", _on_the_task(served[-1]), target)
        yield Figure(f"The task, for the worst model served{label}", min(map(_on_the_task, served)), target)
        yield _instructions_kept(label, f"{folder}/served/current", before, target)
        if not more:
            ruinous = nights[_NEW_SCHEMA - 1]
            is_named = ruinous["promotion"] == "rejected" and "the task orders" in ruinous["reason"]
            yield Figure("The night that ruins the task is rejected by its name", is_named, at_least=1)
            held = nights[-1]["quarantined"]
            is_held = f"{folder}/chats/{_WRONG_LABELS}.jsonl" in held
            yield Figure("The wrong labels are in quarantine", is_held, at_least=1, detail=f"{len(held)} shards are")
