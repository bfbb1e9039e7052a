import pathlib
import random
import shutil

import pytest

from headrace import HeadraceError, storage
from headrace.run_folder import RunFolder, damage_in
from tasks.starting.resuming import _last_usable_checkpoint
from tests.support import corpus
from tests.support.commands import checkpoint_steps, contents, metrics
from tests.support.in_process import headrace_in_process
from tpu_jobs.huggingface.weight_loading import load_predictor

EVERY_STEP = {"checkpoint_period": 1, "max_num_checkpoints_to_keep": -1, "steps": 31}


@pytest.mark.drill
def test_thirty_flipped_bits_are_all_named_and_each_resume_falls_back(train, tmp_path, caplog):
    run, rng = tmp_path / "run", random.Random(0)
    losses = metrics(train(**EVERY_STEP).ok()["run_dir"], "loss")
    shutil.copytree(run, tmp_path / "copy")
    for step in range(31, 1, -1):
        file = rng.choice(sorted(path for path in run.glob(f"checkpoints/{step}/*/**/*") if path.is_file()))
        corpus.flip(file, rng.randrange(file.stat().st_size), 1 << rng.randrange(8))
        named = f"checkpoints/{step} is damaged: {file.relative_to(run / 'checkpoints' / str(step))} does not match"
        with pytest.raises(HeadraceError, match=named):
            load_predictor(str(run))
        assert _last_usable_checkpoint(RunFolder(str(run))) == step - 1 and named in caplog.text and file.exists()

    next(tmp_path.glob("copy/checkpoints/31/weights/query/0*")).unlink()
    resumed = train(**EVERY_STEP, run_name="copy")
    assert "is missing" in resumed.stderr and "Resuming after step 29" in resumed.stderr
    assert metrics(resumed.ok()["run_dir"], "loss") == losses and not damage_in(f"{tmp_path}/copy/checkpoints/31")


def test_checksums_hold_for_a_copy_in_a_bucket_where_no_array_is_read_to_check_them(train, emulator):
    emulator.upload(f"{train().ok()['run_dir']}/checkpoints/12", emulator.root)
    emulator.requests.clear()
    assert not damage_in(emulator.root) and sum("alt=media" in str(each) for each in emulator.requests) <= 1
    array = next(file for file in storage.files_under(f"{emulator.root}/weights/up") if not file.name.startswith("."))
    storage.write(array.path, storage.read(array.path)[:-1] + b"?")
    assert f"weights/up/{array.name} does not match" in damage_in(emulator.root)


@pytest.mark.drill
def test_a_checkpoint_whose_checksums_are_emptied_cut_or_removed_is_damaged(train, tmp_path):
    checksums = pathlib.Path(train().ok()["run_dir"], "checkpoints/12/checksums.txt")
    whole = checksums.read_text()
    for left in ("", "".join(whole.splitlines(keepends=True)[:-1]), None):
        checksums.unlink() if left is None else checksums.write_text(left)
        headrace_in_process("export", tmp_path / "run", "--to", tmp_path / "out").refused(1, "damaged", "checksums.txt")
    train(learning_rate=0.01).refused(2, "is finished")
    assert train().ok()["attempts"] == 2 and not damage_in(str(checksums.parent))


def test_a_promoted_checkpoint_is_never_written_over(train, tmp_path):
    run = pathlib.Path(train().ok()["run_dir"])
    headrace_in_process("promote", run).ok()
    corpus.flip(next(run.glob("checkpoints/12/optimizer/muon.trace.up/0*")), 20)
    before = contents(run)
    for changes in ({}, {"learning_rate": 0.01}, {"steps": 20}):
        train(**changes).refused(2, "muon.trace.up", "never written over")
    assert contents(run) == before
    (run / "checkpoints/12/progress/metadata").unlink()
    train().refused(2, "never written over")
    shutil.rmtree(run)  # the registry still names it
    train(learning_rate=0.01).refused(2, "is gone", "never written over")


def test_checkpoints_are_saved_by_the_clock(train):
    run_dir = train(checkpoint_seconds=1e-6, max_num_checkpoints_to_keep=-1, steps=6).ok()["run_dir"]
    assert checkpoint_steps(run_dir) == [2, 4, 6]  # the notice of a step is read while the next one runs


@pytest.mark.drill
def test_a_branch_goes_on_with_the_optimizer_and_the_data_and_can_cool_down(train, tmp_path):
    flat = {"lr_schedule_type": "wsd", "wsd_decay_steps_fraction": 0, "warmup_steps_fraction": 0}
    trunk = metrics(train(**flat, checkpoint_period=6).ok()["run_dir"])
    settings, fork = tmp_path / "run/settings.yaml", {"load_full_state_path": tmp_path / "run/checkpoints/6"}

    def branch(name, **changes):
        return headrace_in_process("train", settings, **fork, run_name=name, **changes)

    same = branch("same").ok()
    assert [(line["step"], line["loss"]) for line in metrics(same["run_dir"])] == [
        (line["step"], line["loss"]) for line in trunk[6:]
    ]
    assert same["stages"]["train"]["tokens"] == sum(line["total_weights"] for line in trunk[6:])
    cooled = metrics(branch("cooled", steps=10, wsd_decay_steps_fraction=0.4).ok()["run_dir"])
    assert [line["batch_digest"] for line in cooled] == [line["batch_digest"] for line in trunk[6:10]]
    assert cooled[0]["loss"] == trunk[6]["loss"] and cooled[-1]["learning_rate"] == pytest.approx(
        trunk[6]["learning_rate"] / 10
    )
    branch("other", data_shuffle_seed=1).refused(2, "Cannot branch from", "data_shuffle_seed was 0")
    branch("short", steps=6).refused(2, "above 6")
    branch("run").refused(2, "load_full_state_path was")
