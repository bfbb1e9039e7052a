"""lm-eval's tasks through Headrace. test_against_transformers.py compares them with lm-eval's own back end."""

import math

import pytest

from headrace.run_folder import read_lines
from tests.support import corpus, lm_tasks
from tests.support.in_process import headrace_in_process
from tpu_jobs.huggingface.weight_loading import load_predictor
from tpu_jobs.model.predictor import Sampling

pytestmark = pytest.mark.drill


def test_likelihood_and_generation_tasks_agree_with_evaluate_and_generate(train, tmp_path):
    prompts = lm_tasks.starts(4)
    folder = lm_tasks.write_tasks(tmp_path / "tasks", prompts, ["never"] * 4)
    settings = {"steps": 150, "learning_rate": 1e-2, "eval_task_path": folder}
    summary = train(**settings, eval_tasks="choose,write").ok()
    assert summary["tasks"]["write"]["exact_match"] == 0 and {"acc", "acc_norm"} < set(summary["tasks"]["choose"])

    predictor, add_bos = load_predictor(summary["run_dir"])
    answers = [predictor.continue_text(each, Sampling(6), add_bos).text.split("\n")[0] for each in prompts]
    lm_tasks.write_tasks(folder, prompts, answers)
    own = {"eval_task_path": folder, "eval_tasks": lm_tasks.NAMES, "add_eos": False, "max_target_length": 128}
    own["eval_sets"] = f"same={corpus.write_shard(tmp_path / 'same', prompts)}"
    scored = headrace_in_process("evaluate", summary["run_dir"], **own).ok()
    assert scored["tasks"]["write"]["exact_match"] == 1 and 1 < scored["tasks"]["foresee"]["perplexity"] < math.inf
    assert scored["tasks"]["read"]["bits_per_byte"] == pytest.approx(scored["sets"]["same"]["bits_per_byte"], rel=1e-4)
    assert headrace_in_process("evaluate", summary["run_dir"], **own).ok()["cached"]
    assert len(read_lines(scored["document_scores"]["same"])) == 4


def test_a_mistyped_task_is_refused_before_training(train, tmp_path):
    folder = lm_tasks.write_tasks(tmp_path / "tasks", ["a"], ["b"])
    assert not train(eval_task_path=folder, eval_tasks="chose").refused(2, "Did you mean choose?")["stages"]
    train(eval_task_path=tmp_path / "typo", eval_tasks="choose").refused(2, "is not a folder with a task")
