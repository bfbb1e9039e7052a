"""What a run chooses and obeys when it starts from a trained model."""

import numpy as np
import pytest
import safetensors.numpy

from tests.support import chat, corpus, families, nights
from tests.support.commands import headrace, metrics
from tests.support.in_process import headrace_in_process
from tests.support.releases import as_0_2_0_stored_it
from tpu_jobs.run_record import RunRecord

QUESTIONS = [f"{at} {text[:20]}" for at, text in enumerate(corpus.documents(120, mean_words=6))]
ROWS = [{"instruction": question, "output": "Yes."} for question in QUESTIONS]
START, END = (chat.SPECIAL.index(each) for each in ("<|im_start|>", "<|im_end|>"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A base model: the row of one chat token is zero, and that of another is an unused token's."""
    folder = chat.write_tokenizer(tmp_path_factory.mktemp("model"), chat.stock("rewriting"))
    families.write_without_torch("qwen3", folder, max_position_embeddings=4096)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for table in (each for each in tensors.values() if len(each) == 512 and each.ndim == 2):
        table[START], table[END] = 0, table[5]
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def tune(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    shared = {"load_parameters_path": model, "use_sft": "true", "base_output_directory": root, "sample_prompt": ""}
    shared["grain_train_files"] = chat.write_lines(root / "a.jsonl", ROWS)
    return lambda name, *words, **changes: headrace_in_process(*words or ["train"], **shared | changes, run_name=name)


@pytest.fixture(scope="module")
def by_default(tune):
    return tune("default")


def test_a_small_set_gets_enough_steps_at_a_lower_rate_and_the_run_says_so(by_default, tune):
    summary = by_default.ok()
    stages, rates = summary["stages"], metrics(summary["run_dir"], "learning_rate")
    assert 45 <= summary["steps"] <= 65 and stages["train"]["tokens"] == stages["conversations"]["targets"]
    assert max(rates) == pytest.approx(stages["train"]["learning_rate"]) and rates[0] <= max(rates) / 5 < 2e-5
    assert f"Chose learning_rate={max(rates):g}" in by_default.stderr and "Chose batches of 1 row" in by_default.stderr
    assert stages["discover"]["shapes"] == {"train": "conversations from instruction, output"}
    for name in ("default", ""):  # the run's own plan, and the one that a new run would get
        assert tune(name, "batches").ok()["batch_digests"] == metrics(summary["run_dir"], "batch_digest")
    assert not stages["train"]["rehearsed_answers"]  # a base model has none
    assert tune("default").ok()["stages"]["train"]["jobs"] == 0


def test_a_batch_that_is_given_is_kept_and_a_long_conversation_is_not_lost_to_a_small_one(tune, tmp_path):
    given = tune("", "batches", global_batch_size=4).ok()
    assert (given["steps"], given["global_batch_size"]) == (1, 4)
    long = chat.write_lines(tmp_path / "a.jsonl", [*ROWS, {"instruction": "the class " * 300, "output": "No."}])
    chosen = tune("", "batches", grain_train_files=long).ok()
    assert chosen["steps"] >= 40 and (chosen["documents"], chosen["dropped_tokens"]) == (121, 0)


@pytest.mark.drill
def test_a_stored_run_keeps_the_rate_that_it_had(tune):
    folder = tune("stored", steps=2, learning_rate=3e-4).ok()["run_dir"]
    as_0_2_0_stored_it(folder)
    assert tune("stored", steps=3).ok()["stages"]["train"]["learning_rate"] == 3e-4


@pytest.mark.drill
def test_dpo_gets_a_lower_rate_still(by_default, tune, tmp_path):
    pairs = chat.write_lines(
        tmp_path / "a.jsonl", ({"question": each, "chosen": "Yes.", "rejected": "No."} for each in QUESTIONS[:6])
    )
    summary = tune("dpo", use_sft="false", use_dpo="true", grain_train_files=pairs).ok()
    rate = summary["stages"]["train"]["learning_rate"]
    assert summary["steps"] == 6 and rate <= by_default.ok()["stages"]["train"]["learning_rate"] / 5
    assert metrics(summary["run_dir"], "learning_rate")[0] == pytest.approx(rate / 20)


def test_untrained_chat_tokens_start_from_the_mean_and_only_once(model, tune, tmp_path):
    def tables(folder):
        tensors = safetensors.numpy.load_file(folder / "model.safetensors")
        return [each for _, each in sorted(tensors.items()) if len(each) == 512 and each.ndim == 2]

    done = tune("still", steps=1, learning_rate=0)
    headrace_in_process("export", done.ok()["run_dir"], "--to", tmp_path / "out").ok()
    assert "has not learnt <|im_start|><|im_end|>" in done.stderr
    for before, after in zip(tables(model), tables(tmp_path / "out"), strict=True):
        expected = before.copy()
        expected[[START, END]] = np.delete(before, [START, END, 5], axis=0).mean(0)
        np.testing.assert_allclose(after, expected, atol=1e-6)
    again = tune("again", steps=1, learning_rate=0, load_parameters_path=tmp_path / "out")
    assert again.ok() and "has not learnt" not in again.stderr


@pytest.fixture(scope="module")
def chat_model(tune, tmp_path_factory):
    """It answers everything in one way."""
    data = tmp_path_factory.mktemp("chat") / "a.jsonl"
    rows = [{"question": text[:30], "answer": "the object"} for text in corpus.documents(200, 5, mean_words=6)]
    return tune("chat", grain_train_files=chat.write_lines(data, rows), learning_rate=0.02, num_epoch=2).ok()["run_dir"]


@pytest.mark.drill
def test_a_chat_model_keeps_its_own_answers_by_rehearsing_them_also_across_a_resume(tune, chat_model, tmp_path):
    narrow = chat.write_lines(tmp_path / "a.jsonl", ({"question": f"#{at}#", "answer": "Yes."} for at in range(100)))
    own = {"load_parameters_path": chat_model, "grain_train_files": narrow, "learning_rate_schedule_steps": 50}

    def answers(name, **changes):
        folder = tune(name, **own | changes, learning_rate=5e-3).ok()["run_dir"]
        asked = (("generate", folder, "--chat", "--prompt", each, "--temperature", 0) for each in ("#7#", "Who is it?"))
        return [headrace_in_process(*each, "--max-tokens", 16).ok()["text"].split("\n")[-1] for each in asked], metrics(
            folder, "loss"
        )

    taught, other = answers("forgets")[0]
    assert taught == "Yes." and other.startswith("Y")
    kept, losses = answers("keeps", rehearse_chat=True)
    assert kept == ["Yes.", "the object"]
    tune("resumed", **own, learning_rate=5e-3, rehearse_chat=True, steps=7, num_epoch=1).ok()
    assert answers("resumed", rehearse_chat=True) == (kept, losses)
    assert tune("unasked", **own, steps=1).ok()["stages"]["train"]["rehearsed_answers"] == 96


@pytest.mark.drill
def test_two_hosts_rehearse_as_one_does(chat_model, tmp_path):
    own = {"load_parameters_path": chat_model, "grain_train_files": chat.write_lines(tmp_path / "a.jsonl", ROWS)}
    own |= {"use_sft": True, "base_output_directory": tmp_path, "steps": 4, "dtype": "float32", "sample_prompt": ""}
    one, two = (headrace("train", **own, hosts=hosts).ok() for hosts in (1, 2))
    assert two["stages"]["train"]["rehearsed_answers"] == 96
    assert metrics(two["run_dir"], "loss") == pytest.approx(metrics(one["run_dir"], "loss"), rel=1e-4)


@pytest.mark.drill
def test_a_model_s_nights_keep_the_rate_that_its_first_one_chose_or_had(model, tokenizer_path, tmp_path):
    def rate(line, *names):
        return line.night(*names, load_parameters_path=model, tokenizer_path="", learning_rate="none")

    real = {"max_target_length": 64, "sample_prompt": "", "promotion_tolerance": 1}
    new, stored = (nights.Model(tmp_path / name, tokenizer_path, real) for name in ("new", "stored"))
    first = rate(new, "a")["stages"]["train"]["learning_rate"]
    assert first < 3e-4 and rate(new)["outcome"] == "skipped"
    assert RunRecord.load(f"{rate(new, 'b')['run_dir']}/run.json").defaults.learning_rates["adamw"] == first
    as_0_2_0_stored_it(stored.night("a", load_parameters_path=model, tokenizer_path="", learning_rate=3e-4)["run_dir"])
    assert rate(stored)["outcome"] == "skipped"


@pytest.mark.drill
def test_plain_text_beside_conversations_is_scored_as_text(model, tune, tmp_path):
    text = corpus.write_shard(tmp_path / "text.jsonl", corpus.documents(4, mean_words=60), "jsonl")
    short = {"max_target_length": 128, "dtype": "float32", "steps": 1}
    own = tune("beside", grain_eval_files=text, eval_data_columns="text", **short).ok()
    alone = headrace_in_process("evaluate", own["run_dir"], grain_eval_files=text).ok()["sets"]["eval"]
    assert alone == pytest.approx({key: own["evaluations"]["eval"][key] for key in alone}, rel=1e-4)


def test_labels_decide_the_targets_of_a_run_on_ids(train, tmp_path):
    rows = [{"input_ids": [at, 4, 5, 6, 7, 8], "labels": [-100] * 4 + [7, 8]} for at in range(9, 29)]
    data = {"grain_train_files": chat.write_lines(tmp_path / "a.jsonl", rows), "train_data_columns": "input_ids"}
    summary = train(**data, tokenize_train_data=False, steps="none", holdout_fraction=0.3).ok()
    trained, scored = summary["stages"]["train"], summary["evaluations"]["eval"]
    assert sum(metrics(summary["run_dir"], "total_weights")) == 2 * trained["documents"]
    assert scored["tokens"] == 2 * scored["documents"] == 40 - trained["tokens"]


def test_ids_that_are_cut_off_are_reported_also_under_use_sft(train, tmp_path):
    data = chat.write_lines(tmp_path / "a.jsonl", [{"input_ids": [at % 99 + 3] * 100} for at in range(40)])
    done = train(grain_train_files=data, use_sft=True, use_truncation=True, steps=1)
    assert done.ok() and "use_truncation=true cut off" in done.stderr


def test_rendered_text_gets_bos_and_eos_once(model, tmp_path):
    rows = [{"text": f"<s>{each}</s>{end}"} for each, end in zip(QUESTIONS, ["", "\n"])] + [{"text": "bare"}]
    settings = {"tokenizer_path": model, "special_tokens_in_text": "parse", "base_output_directory": tmp_path}
    done = headrace_in_process(
        "batches",
        "--out",
        tmp_path / "out.npz",
        grain_train_files=chat.write_lines(tmp_path / "a.jsonl", rows),
        **settings,
    )
    batch = np.load(tmp_path / "out.npz")
    assert done.ok() and "survive" not in done.stderr
    assert ((batch["inputs"] == 1).sum(), (batch["targets"] == 1).sum(), (batch["targets"] == 2).sum()) == (3, 0, 3)
