"""Nights on documents and conversations, with real training, judged by a task."""

import json

import pytest

from headrace.datasets.blocks import block_sources
from headrace.datasets.manifest import Manifest
from headrace.formats.conversations import spoken
from tests.support import chat, corpus, families
from tests.support.assistant import Assistant, exchanges, write_chats, write_task
from tests.support.in_process import headrace_in_process
from tests.support.releases import WITH_ADAMW

pytestmark = pytest.mark.drill

SWAPPED = {"class": "no", "module": "yes"}


@pytest.fixture
def assistant(micro, tmp_path):
    return Assistant(tmp_path, micro)


def share_of_conversations(summary):
    documents, conversations = (each["tokens"] for each in summary["stages"]["train"]["sources"])
    return conversations / (documents + conversations)


def trained_on(summary):
    train = Manifest.load(f"{summary['run_dir']}/manifest.json").train
    parts = (part for source in block_sources(train, False) for part in source.read(range(len(source))))
    found = {spoken(each).decode() for part in parts for each in part.columns[0]}
    assert len(found) > 100
    return found


def test_a_plain_run_leaves_a_task_s_examples_out(assistant, tmp_path):
    examples = exchanges(40, seed=9)
    assistant.deliver(100, exchanges(200, 0) + examples[:7])
    own = write_task(tmp_path / "tasks", examples) | {"holdout_fraction": 0, "steps": 2, "run_name": "run"}
    assert assistant.command("train", "tiny", **own).ok()["stages"]["decontaminate"]["task_copies"] == 7
    resumed = assistant.command("train", "tiny", **own | {"steps": 4}).ok()
    assert not trained_on(resumed) & {f"{asked}\n{said}" for asked, said in examples}
    own |= {"grain_train_files": write_chats(tmp_path / "all.jsonl", examples), "run_name": "all"}
    assistant.command("train", "tiny", **own).refused(3, "Every training document is an example of a task")


def test_a_week_keeps_the_task_rejects_its_ruin_by_name_and_quarantines_wrong_labels(assistant, tmp_path):
    examples = exchanges(40, seed=9)
    assistant.settings |= write_task(tmp_path / "tasks", examples)
    assistant.deliver(500, exchanges(600, 0) + examples[:7])
    first = assistant.night()
    assert first["promotion"] == "promoted" and first["tasks"]["triage"]["exact_match"] == 1
    assert (
        first["evaluations"]["eval-conversations"]["exact_match"] == 1
        and "exact_match" not in first["evaluations"]["eval"]
    )
    assert not trained_on(first) & {f"{asked}\n{said}" for asked, said in examples}
    assert first["stages"]["evaluate"]["cached"]  # the training job has scored the task

    assistant.deliver(300)
    second = assistant.night()
    assert second["promotion"] == "promoted" and "every set and task" in second["reason"]
    # An answer's tokens are estimated without its template, which shows where it is one word.
    assert [share_of_conversations(each) for each in (first, second)] == pytest.approx([0.1, 0.1], abs=0.04)

    # A tenth of the wrong labels are held out, and far outnumber the right ones in the gate.
    wrong = assistant.deliver(100, exchanges(3000, 1, SWAPPED))
    sound = assistant.deliver(chats=exchanges(40, 2))
    third = assistant.night()
    assert third["promotion"] == "rejected" and "on the task triage (40 examples)" in third["reason"]
    assert "on the set eval-conversations" in third["reason"]
    assert third["quarantined"] == [wrong] != [sound]
    assert "triage (exact_match)" in (tmp_path / "runs/.registry/default/history.html").read_text()

    write_task(tmp_path / "tasks", exchanges(50, seed=8))
    assistant.deliver(300)
    fourth = assistant.night()
    assert fourth["promotion"] == "promoted" and fourth["stages"]["promote"]["task_scores"] == {
        "triage (exact_match)": 1
    }
    assert fourth["stages"]["promote"]["gate_scores"]["eval-conversations"] < 0.05  # none of them has stayed there


def test_a_first_candidate_is_held_to_its_start_on_the_task_and_tune_ranks_by_it(assistant, tmp_path):
    assistant.deliver(500, exchanges(600, 0))
    assistant.night(model_name="good")
    task = write_task(tmp_path / "tasks", exchanges(40, seed=9))
    start = {"load_parameters_path": tmp_path / "runs/good@champion", "tokenizer_path": "", "rehearse_chat": False}
    own = task | start | {"grain_train_files": write_chats(tmp_path / "swapped.jsonl", exchanges(2000, 1, SWAPPED))}
    night = assistant.night(**own)
    assert night["evaluations"]["eval"]["loss_change"] < 0 and night["promotion"] == "rejected"
    assert "on the task triage" in night["reason"] and "its starting model's 1.0000" in night["reason"]

    tuning = assistant.command("tune", "tiny", "--vary", "learning_rate=1e-2,1e-6", **own).ok()
    best, other = tuning["trials"]
    assert (best["settings"], best["score"]) == ({"learning_rate": 1e-6}, 1) and best["eval_loss"] > other["eval_loss"]


def test_exact_match_counts_the_answers_that_generate_gives(assistant, tmp_path):
    assistant.deliver(200, exchanges(600, 0))
    run = assistant.night()["run_dir"]
    pairs = exchanges(6, 5) + exchanges(2, 6, SWAPPED) + [("a class", "yes yes")]
    asked = (headrace_in_process("generate", run, "--chat", "--prompt", each, "--temperature", 0) for each, _ in pairs)
    right = sum(answer.ok()["text"] == said for answer, (_, said) in zip(asked, pairs))
    scored = headrace_in_process("evaluate", run, eval_sets=f"a={write_chats(tmp_path / 'a.jsonl', pairs)}").ok()
    assert scored["sets"]["a"]["exact_match"] == pytest.approx(right / 9) and 0 < right < 9


def ids(text):
    return [3 + each % 200 for each in text.encode()[:40]]


KINDS = {
    "ids": (lambda text: {"ids": ids(text)}, lambda text: {"ids": [each + 250 for each in ids(text)]}),
    "pairs": (
        lambda text: {"prompt": text[:40], "chosen": " the object", "rejected": " no way out"},
        lambda text: {"prompt": text[:40], "rejected": " the object", "chosen": " no way out"},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_ids_and_pairs_gate(kind, train, tmp_path):
    sound, harmful = KINDS[kind]
    own = {"train_data_columns": "ids", "tokenize_train_data": False, "tokenizer_path": "", "vocab_size": 512}
    if kind == "pairs":
        start = train(run_name="start", **WITH_ADAMW, learning_rate=3e-3).ok()["run_dir"]
        own = {"use_dpo": True, "load_parameters_path": start, "tokenizer_path": ""}
    (tmp_path / "data").mkdir()
    texts = [*{text[:40]: None for text in corpus.documents(3000)}]
    own |= {"grain_train_files": tmp_path / "data", "steps": -1, "learning_rate": 3e-3, "promotion_tolerance": 0.03}
    own["grain_eval_files"] = chat.write_lines(tmp_path / "held.jsonl", map(sound, texts[:80]))
    outcomes = []
    for name, rows in enumerate([map(sound, texts[70:400]), map(sound, texts[400:700]), map(harmful, texts[700:1600])]):
        chat.write_lines(tmp_path / f"data/{name}.jsonl", rows)
        outcomes.append(train("retrain", **own, **WITH_ADAMW, replay_fraction=0).ok())
    assert [each["promotion"] for each in outcomes] == ["promoted", "promoted", "rejected"]
    assert outcomes[0]["stages"]["train"]["withheld_documents"] == 10
    assert f"bits per {'token' if kind == 'ids' else 'pair'}" in outcomes[-1]["reason"]


def test_a_chat_model_that_reads_documents_rehearses_answers_once_and_is_gated_on_the_rest(train, tmp_path):
    families.write_without_torch("qwen3", chat.write_tokenizer(tmp_path / "chat", chat.stock("headers")))
    families.write_without_torch("qwen3", chat.write_tokenizer(tmp_path / "base"))
    texts = [*dict.fromkeys(corpus.documents(900))]
    own = {"load_parameters_path": tmp_path / "chat", "tokenizer_path": "", "grain_train_files": tmp_path / "data"}
    own |= {"holdout_fraction": 0.2, "steps": -1, "learning_rate": 1e-5}

    def night(number, **changes):
        corpus.write_shard(tmp_path / f"data/{number}.jsonl", texts[200 * number :][:200], "jsonl")
        summary = train("retrain", **own | changes).ok()
        return summary, summary["stages"]["train"]["rehearsed_answers"]

    def answers(summary):
        with open(f"{summary['run_dir']}/rehearsal.json") as file:
            return json.load(file)

    (first, count), (second, _) = night(0), night(1)
    assert (first["promotion"], second["promotion"], count) == ("promoted", "promoted", 96)
    assert answers(first) == answers(second) and len(answers(first)["held_out"]) == 48
    assert 0 < second["stages"]["promote"]["gate_scores"]["chat"] < 0.01
    hot, _ = night(2, learning_rate=3e-2)
    assert hot["evaluations"]["eval"]["loss_change"] < 0 and hot["promotion"] == "rejected"
    assert "on the set chat (48 examples)" in hot["reason"] and not hot["quarantined"]
    headrace_in_process("promote", hot["run_dir"]).ok()
    assert answers(night(3)[0]) != answers(first)

    assert night(0, model_name="ids", pretokenize=True)[1] == 96
    assert night(0, model_name="base", load_parameters_path=tmp_path / "base")[1] == 0
    assert night(0, model_name="off", rehearse_chat=False)[1] == night(4, model_name="off")[1] == 0
    assert night(4, model_name="off", rehearse_chat="auto", learning_rate=2e-5)[1] == 96
