"""An objective and a stage that exist only in this file, as docs/extending.md tells to write them."""

import pathlib

import jax
import jax.numpy as jnp
import prefect
import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from configs.loader import load_config
from flows import chain
from flows.run import Run
from headrace.pipeline.text_rows import TextRows
from headrace.run_folder import read_lines
from tasks.reports.description import Description, Table
from tasks.runners.prefect_runner import PrefectRunner
from tasks.runners.stage import StageRunner, stage
from tests.support.commands import metrics
from tests.support.in_process import jobs_in_process
from tpu_jobs.objectives import OBJECTIVES, Objective
from tpu_jobs.objectives.losses import Loss, token_losses


class EvenTokenRows(TextRows):
    """Only tokens with even ids are predicted."""

    arrays = step_arrays = ("tokens", "following", "segments", "positions", "counted")

    def batch(self, rows):
        text = super().batch(rows)
        counted = (text["targets"] % 2 == 0) & (text["targets_segmentation"] > 0)
        values = text["inputs"], text["targets"], text["inputs_segmentation"], text["inputs_position"]
        return dict(zip(self.arrays, (*values, counted.astype("int32"))))


class AnchoredLoss(Loss):
    """It also tells how far the embedding has moved from its start."""

    flops_factor = 1000

    def extra_state(self, weights):
        return {"anchor": {"embedding": jnp.copy(weights["embedding"])}}

    def count(self, batch):
        return batch["counted"].sum()

    def sums(self, decoder, state, batch):
        losses = token_losses(decoder, batch["tokens"], batch["following"], batch["segments"], batch["positions"])
        moved = jnp.abs(decoder.weights["embedding"] - state["anchor"]["embedding"]).mean()
        return {"loss": (losses * batch["counted"]).sum(), "moved": moved * self.count(batch)}


@stage("toy")
def tell_movement(config):
    moved = read_lines(config.run_folder.evaluations)[-1]["moved"]
    return moved, Description("the embedding has moved", {"moved": moved}, tables=[Table(("Moved by",), [(moved,)])])


def toy_chain(config):
    fields = chain.train(config)
    tell_movement(config)
    return fields


@pytest.fixture(autouse=True)
def toy_objective(monkeypatch):
    monkeypatch.setitem(OBJECTIVES, "text", Objective(EvenTokenRows, f"{__name__}:AnchoredLoss"))
    with jobs_in_process():  # a job's own process would not know it
        yield


def test_a_toy_objective_trains_and_resumes_before_a_toy_stage_with_and_without_prefect(micro, server, tmp_path):
    own = {"base_output_directory": tmp_path, "model_name": "toy", "run_name": "toy", "gradient_accumulation_steps": 2}
    config = load_config(["tiny", *(f"{key}={value}" for key, value in (micro | own).items())])
    first = Run(StageRunner(config.replace(steps=6))).execute(toy_chain)
    assert [*first.stages] == ["discover", "validate", "tokenizer", "train", "toy"] and first.stages["toy"]["moved"] > 0
    assert "Moved by" in pathlib.Path(first.run_dir, "report.html").read_text()
    assert pathlib.Path(first.run_dir, "checkpoints/6/anchor").is_dir()

    @prefect.flow
    def toy_flow():
        return Run(PrefectRunner(config.replace(steps=12))).execute(toy_chain)

    with temporary_settings({PREFECT_API_URL: server.url}):
        second = toy_flow()
    flow_run = server.run_named("toy")
    assert server.tasks(flow_run, 5)["toy"] == ("Completed", 1) and "Moved by" in server.artifacts(flow_run)["toy-toy"]

    lines = metrics(second.run_dir)
    moved = [line["moved"] for line in lines]
    assert len(lines) == 12 and moved[0] == 0 and moved == sorted(moved)  # the anchor came back from the checkpoint
    assert lines[6]["moved"] == pytest.approx(first.stages["toy"]["moved"], rel=1e-4)
    assert second.eval_loss < first.eval_loss < lines[0]["loss"]
    # 6 x 38,912 weights and attention terms, for each of 8 x 64 positions.
    assert lines[0]["tflops_per_device"] * 1e12 * lines[0]["seconds"] * jax.device_count() == pytest.approx(
        1000 * 6 * 38_912 * 8 * 64
    )
