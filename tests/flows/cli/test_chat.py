"""From an open model through chat tuning to an export, as a user types it."""

import json
import math
import shutil

import numpy as np
import pytest
import tokenizers
import transformers

from tests.support import chat, corpus, families, lm_tasks
from tests.support.commands import contents, headrace, metrics
from tests.support.in_process import headrace_in_process
from tests.support.logits import packed_logits

QUESTIONS = [text[:40] for text in corpus.documents(80, mean_words=6)]
ROWS = [{"messages": chat.turns(question, "Yes.")} for question in QUESTIONS]


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A Qwen3 whose own template is replaced by one that ends turns on another token than EOS."""
    root = tmp_path_factory.mktemp("tuned")
    families.write_without_torch("qwen3", chat.write_tokenizer(root / "model", chat.stock("brackets"), bos_token=None))
    (root / "model/generation_config.json").write_text(
        '{"eos_token_id": [2, 4], "temperature": 0.6, "do_sample": true}'
    )
    (root / "turns.jinja").write_text(chat.stock("alternating"))
    too_long = {"messages": chat.turns(" ".join(QUESTIONS), "Yes.")}
    settings = {
        "load_parameters_path": root / "model",
        "chat_template_path": root / "turns.jinja",
        "use_sft": "true",
        "grain_train_files": chat.write_lines(root / "chats.jsonl", [*ROWS, too_long]),
        "holdout_fraction": 0.1,
        "base_output_directory": root,
        "run_name": "run",
        "max_target_length": 64,
        "learning_rate": 0.01,
        "steps": 30,
        "sample_prompt": "Well?",
    }
    return root, settings, headrace_in_process("train", "tiny", **settings)


def test_it_learns_the_answer_and_to_stop_from_the_assistant_s_tokens_alone(tuned):
    root, _, done = tuned
    summary = done.ok()
    assert summary["stages"]["conversations"]["too_long"] == 1 and "and are left out" in done.stderr
    assert summary["eval_loss"] < 0.1 < summary["evaluations"]["eval"]["start_loss"]  # the questions cannot be learnt
    assert summary["sample"] == "Well?\n\nYes."
    answer = headrace_in_process("generate", root / "run", "--chat", "--prompt", "the class", "--temperature", 0).ok()
    assert answer["text"] == "Yes." and answer["new_ids"][-1] == chat.SPECIAL.index("<end_of_turn>")

    shown = headrace_in_process("batches", root / "run/settings.yaml", "--text", steps=1).ok()
    pieces = [piece for row in shown["texts"] for piece in row["pieces"]]
    assert all(piece["marked"].endswith("model\n\u27e6Yes.<end_of_turn>\u27e7\n") for piece in pieces)
    assert shown["batch_digests"] == metrics(root / "run", "batch_digest")[:1]
    assert shown["tokens"] == len(pieces) * len(answer["new_ids"]) == metrics(root / "run", "total_weights")[0]


def test_the_export_has_the_new_template_and_stops_where_it_does(tuned, tmp_path):
    root = tuned[0]
    (tmp_path / "README.md").write_text("Mine")
    headrace_in_process("export", root / "run", "--to", tmp_path).ok()
    assert read(tmp_path / "generation_config.json") == {
        "eos_token_id": [2, 4, 10],
        "temperature": 0.6,
        "do_sample": True,
    }
    ours = headrace_in_process(
        "generate", tmp_path, "--chat", "--system", "Hm.", "--prompt", "a", "--temperature", 0
    ).ok()
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    asked = theirs.apply_chat_template(chat.turns("a", system="Hm."), add_generation_prompt=True)
    assert ours["prompt_ids"] == asked["input_ids"] and ours["text"] == "Yes."
    card = (tmp_path / "MODEL_CARD.md").read_text()
    assert all(str(each) in card for each in ("`model`", "chats.jsonl", f"{tuned[2].ok()['eval_loss']:.4f}"))
    assert str(root) not in card
    assert (tmp_path / "README.md").read_text() == "Mine"


def test_evaluate_scores_its_conversations_or_plain_text_beside_its_start(tuned, tmp_path):
    root, text = tuned[0], corpus.write_shard(tmp_path / "text", QUESTIONS)
    own = headrace_in_process("evaluate", root / "run").ok()["sets"]["eval"]
    assert own["loss"] == pytest.approx(tuned[2].ok()["eval_loss"], rel=1e-3)
    assert own["bits_per_byte"] == pytest.approx(own["loss"] * own["tokens"] / math.log(2) / (4 * own["documents"]))
    beside = ("--against", root / "model", f"eval_sets=text={text}", "max_target_length=64")
    assert headrace_in_process("evaluate", root / "run", *beside).ok()["sets"]["text"]["interval"]


@pytest.mark.drill
def test_tasks_get_the_template_the_markers_every_end_token_and_the_model_s_context(tuned, tmp_path):
    def scores(model, prompts, *words, run=headrace_in_process, **settings):
        folder = lm_tasks.write_tasks(tmp_path / "tasks", prompts, ["Yes."] * len(prompts))
        own = {"eval_task_path": folder, "eval_tasks": "write,foresee", "cache_dir": tmp_path / "cache"}
        return run("evaluate", model, *words, **own | settings)

    def exact(*arguments, **settings):
        return scores(*arguments, **settings).ok()["tasks"]["write"]["exact_match"]

    run, export = tuned[0] / "run", tmp_path / "out"
    headrace_in_process("export", run, "--to", export).ok()
    done = scores(run, QUESTIONS[:3], run=headrace)
    assert done.ok()["tasks"]["write"]["exact_match"] == exact(export, QUESTIONS[:3]) == 1
    logs = done.stderr + "".join(path.read_text() for path in (tmp_path / "cache").glob("scoring-jobs/**/*.log"))
    assert "with the chat template" in logs and "PyTorch" not in logs and "fatal" not in logs
    assert exact(run, QUESTIONS[:3], apply_chat_template=False) == 0
    marked = [f"<s><turn>user\n{each}<end_of_turn>\n<turn>model\n" for each in QUESTIONS[:3]]
    assert exact(export, marked, apply_chat_template=False) == 1

    long = [" ".join(QUESTIONS[:9])]  # longer than the run's rows
    whole, given, cut = (
        scores(run, long, **length).ok()["tasks"]["foresee"]["perplexity"]
        for length in ({}, {"eval_task_length": 4096}, {"max_target_length": 64})
    )
    assert whole == pytest.approx(given) != cut


def test_a_resume_with_an_edited_template_is_refused(tuned):
    root, settings, _ = tuned
    before = contents(root / "run")
    (root / "turns.jinja").write_text(chat.stock("alternating").replace("model", "bot"))
    try:
        headrace_in_process("train", "tiny", **settings | {"steps": 40}).refused(2, "the chat template is another one")
    finally:
        (root / "turns.jinja").write_text(chat.stock("alternating"))
    assert contents(root / "run") == before


@pytest.mark.parametrize(
    ("rows", "changes", "code", "cause"),
    [
        ([{"messages": chat.turns("Anybody?")}], {}, 3, "no conversation has an assistant's turn"),
        (ROWS, {"max_target_length": 4}, 2, "80 of 80 conversations are longer than max_target_length=4"),
        ([*ROWS, {"messages": chat.turns("a", "b")[::-1]}], {}, 3, "a.jsonl, line 81: the chat template refuses"),
        (ROWS, {"chat_template_path": "", "load_parameters_path": "", "vocab_size": 350}, 2, "has no chat template"),
        (ROWS, {"chat_template_path": "missing.jinja"}, 2, "holds no template"),
        (ROWS, {"quality_filters": "c4"}, 2, "On conversations"),
    ],
)
def test_a_run_that_cannot_learn_is_refused_before_its_job(tuned, tmp_path, rows, changes, code, cause):
    own = {"grain_train_files": chat.write_lines(tmp_path / "a.jsonl", rows), "base_output_directory": tmp_path}
    headrace_in_process("train", "tiny", **tuned[1] | own | {"holdout_fraction": 0} | changes).refused(code, cause)
    assert not (tmp_path / "run/jobs").exists()


def test_what_a_template_would_lose_is_kept_or_refused_and_so_is_a_source_without_targets(tuned, tmp_path):
    (tmp_path / "t.jinja").write_text(chat.stock("headers").replace("in messages", "in messages if m.role != 'system'"))
    own = tuned[1] | {"chat_template_path": tmp_path / "t.jinja", "holdout_fraction": 0, "run_name": "", "steps": 1}

    def batches(*rows, others=""):
        path = chat.write_lines(tmp_path / "a.jsonl", rows)
        return headrace_in_process("batches", "tiny", "--text", **own | {"grain_train_files": f"{path},1{others}"})

    shown = batches(row := {"question": "a", "answer": "b", "system": "c"})
    assert "c\n\na<eot>" in shown.ok()["texts"][0]["pieces"][0]["marked"]
    assert "conversations from question, answer, system" in shown.stderr and "1 rewritten" in shown.stderr
    batches(row, row | {"tools": chat.TOOLS}).refused(3, "line 2: the chat template leaves out the definitions")
    batches(row, {"prompt": "a", "completion": "b"}).refused(3, "plain strings, which get no chat template")
    bad = chat.write_lines(tmp_path / "b.jsonl", [{"messages": chat.turns("a")}])
    batches(row, others=f";{bad},1").refused(3, "Nothing in source 2 of train")


def test_dpo_on_messages_goes_on_from_it_with_its_template(tuned, tmp_path):
    pairs = [{"chosen": chat.turns(each, "No."), "rejected": chat.turns(each, "Yes.")} for each in QUESTIONS]
    pairs.append({"chosen": chat.turns("a", "b")[::-1], "rejected": chat.turns("a", "b")})
    settings = {"grain_train_files": chat.write_lines(tmp_path / "a.jsonl", pairs), "use_dpo": "true", "steps": 6}
    settings |= {"train_data_columns": "chosen,rejected", "base_output_directory": tmp_path, "max_target_length": 64}
    settings |= {"load_parameters_path": tuned[0] / "run", "sample_prompt": "", "learning_rate": 3e-3}
    headrace_in_process("train", "tiny", **settings).refused(3, "line 81")
    done = headrace_in_process("train", "tiny", **settings, on_bad_data="skip", max_bad_fraction=0.1).ok()
    losses = metrics(done["run_dir"], "loss")
    assert (
        losses[0] == pytest.approx(math.log(2)) and losses[-1] < 0.6 and done["stages"]["train"]["skipped_records"] == 1
    )


@pytest.mark.drill
def test_a_model_goes_back_with_its_own_files_when_its_source_is_gone(tmp_path, dataset, monkeypatch):
    source = chat.write_tokenizer(tmp_path / "model", chat.stock("alternating"), model_max_length=8192)
    (with_images := tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))).add_special_tokens(["<image>"])
    with_images.save(str(source / "tokenizer.json"))  # past the embedding's end, as in the real ones
    theirs = families.write_without_torch("gemma3", source, dtype="bfloat16", unknown_key=[1])
    (source / "generation_config.json").write_text('{"eos_token_id":   [2, 10]}')
    given = {path.name: content for path, content in contents(source).items() if path.suffix == ".json"}
    shared = {"dataset_path": dataset, "base_output_directory": tmp_path, "max_target_length": 16, "eval_split": "none"}
    shared |= {"steps": 1, "learning_rate": 0, "sample_prompt": ""}
    headrace_in_process("train", "tiny", **shared, load_parameters_path=source, run_name="first").ok()
    shutil.rmtree(source)
    headrace_in_process("train", "tiny", **shared, load_parameters_path=tmp_path / "first", run_name="second").ok()
    monkeypatch.setattr("tpu_jobs.huggingface.weight_files.FILE_BYTES", 100_000)
    files = headrace_in_process("export", tmp_path / "second", "--to", out := tmp_path / "out").ok()["files"]
    assert read(out / "config.json") == json.loads(given.pop("config.json")) | {"dtype": "float32"}
    assert {name: (out / name).read_bytes() for name in given} == given
    assert sum(name.endswith(".safetensors") for name in files) > 2 and files[-1] == "config.json"
    np.testing.assert_allclose(families.sampled(packed_logits(out)), theirs, atol=1e-3)
    assert "| `first` |" in (out / "README.md").read_text()
