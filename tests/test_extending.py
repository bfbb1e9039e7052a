"""An objective and a stage that exist only in this file, as docs/architecture.md tells to write them."""

import pathlib

import jax.numpy as jnp
import prefect
import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from configs.loader import load_config
from flows.chain import checked_manifest, prepare_tokens
from flows.run import Run
from headrace.pipeline.text_rows import TextRows
from tasks.reports.description import Description, Table
from tasks.reports.summary import of_result
from tasks.runners.prefect_runner import PrefectRunner
from tasks.runners.stage import StageRunner, named, stage
from tasks.starting.resuming import prepare_folder
from tasks.starting.starting_point import job_spec
from tests.support.commands import metrics
from tpu_jobs.objectives import Objective
from tpu_jobs.objectives.losses import Loss, token_losses
from tpu_jobs.protocol.host import Host
from tpu_jobs.protocol.job_folder import JobFolder
from tpu_jobs.training.job import Job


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

    def sums(self, model, state, batch):
        losses = token_losses(model, batch["tokens"], batch["following"], batch["segments"], batch["positions"])
        moved = jnp.abs(model.weights["embedding"] - state["anchor"]["embedding"]).mean()
        return {"loss": (losses * batch["counted"]).sum(), "moved": moved * self.count(batch)}


@stage("toy")
def train_toy(config, data):
    prepare_folder(spec := job_spec(config, data), data)
    objective = Objective(EvenTokenRows, f"{__name__}:AnchoredLoss")
    result = Job(spec, objective, JobFolder.of_attempt(config.run_folder, 1), Host()).run()
    moved = result.evaluation["moved"]
    return result, Description("a toy was trained", {"moved": moved}, tables=[Table(("Moved by",), [(moved,)])])


def toy_chain(config):
    config = named(config, "toy")
    return of_result(train_toy(config, prepare_tokens(config, checked_manifest(config))))


def test_a_toy_objective_trains_and_resumes_in_a_toy_stage_with_and_without_prefect(micro, server, tmp_path):
    own = {"base_output_directory": tmp_path, "model_name": "toy", "gradient_accumulation_steps": 2}
    config = load_config(["tiny", *(f"{key}={value}" for key, value in (micro | own).items())])
    first = Run(StageRunner(config.replace(steps=6))).execute(toy_chain)
    assert [*first.stages] == ["discover", "validate", "tokenizer", "toy"] and first.stages["toy"]["moved"] > 0
    assert "Moved by" in pathlib.Path(first.run_dir, "report.html").read_text()
    assert pathlib.Path(first.run_dir, "checkpoints/6/anchor").is_dir()

    @prefect.flow
    def toy_flow():
        return Run(PrefectRunner(config.replace(steps=12))).execute(toy_chain)

    with temporary_settings({PREFECT_API_URL: server.url}):
        second = toy_flow()
    flow_run = server.run_named("toy")
    assert server.tasks(flow_run, 4)["toy"] == ("Completed", 1) and "Moved by" in server.artifacts(flow_run)["toy-toy"]

    lines = metrics(second.run_dir)
    moved = [line["moved"] for line in lines]
    assert len(lines) == 12 and moved[0] == 0 and moved == sorted(moved)  # the anchor came back from the checkpoint
    assert lines[6]["moved"] == pytest.approx(first.stages["toy"]["moved"], rel=1e-4)
    assert second.eval_loss < first.eval_loss < lines[0]["loss"]
    # 6 x 38,912 weights and attention terms, for each of 8 x 64 positions, shared by 4 devices.
    assert lines[0]["tflops_per_device"] * 1e12 * lines[0]["seconds"] * 4 == pytest.approx(1000 * 6 * 38_912 * 8 * 64)
