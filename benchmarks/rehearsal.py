"""How much a chat model has to rehearse while it reads documents, and how far it may move on the gate set `chat`."""

import pathlib
import random
import shutil
from collections.abc import Iterator
from typing import Any
from unittest import mock

from benchmarks import instructions
from benchmarks.assistant import SHARED, next_documents, shuffled_documents, write_lines
from benchmarks.data import Corpus
from benchmarks.measuring import Figure, Measures, measure

_NEVER = 1000
# Steps to a rehearsal, and its weight.
_SHARES = {"none": (_NEVER, 1.0), "every 8th": (8, 1.0), "every 2nd": (2, 1.0), "every 2nd, a quarter": (2, 0.25)}
_CASES = [(2e-5, "none"), (2e-5, "every 2nd, a quarter"), *((rate, each) for rate in (1e-4, 3e-4) for each in _SHARES)]


def _followed(loop: Any, tokenizer: Any) -> list[str]:
    from headrace.chat.encoder import ChatEncoder
    from tpu_jobs.model.predictor import Predictor, Sampling

    def answer(asked: list[str]) -> list[tuple[str, bool]]:
        model = Predictor(loop.steps.model, loop.steps.computed_weights(loop.state), tokenizer)
        said = model.answers([[{"role": "user", "content": x}] for x in asked], Sampling(instructions.MOST_TOKENS))
        return [(each.text, each.new_ids[-1] in ChatEncoder(tokenizer).end_ids) for each in said]

    return sorted(instructions.followed(answer, instructions.OTHER_TOPICS))


def trained(folder: str, rate: float, interval: int, weight: float) -> Measures:
    """The real job in this process, since a user has no setting for the share."""
    from configs.loader import load_config
    from flows.chain import checked_manifest, prepare_tokens
    from tasks.starting.defaults import with_defaults
    from tasks.starting.resuming import prepare_folder
    from tasks.starting.starting_point import job_spec
    from tpu_jobs.protocol.host import Host
    from tpu_jobs.protocol.job_folder import JobFolder
    from tpu_jobs.training import rehearsal
    from tpu_jobs.training.job import Job

    measures: Measures = {}
    first_answers = pathlib.Path(folder, "rehearsal.json")

    class Asked(Job):
        def _train(self, loop: Any) -> Any:
            if not first_answers.exists():  # the same for every case
                shutil.copy(config.run_folder.rehearsal, first_answers)
                measures["before"] = _followed(loop, self._tokenizer)
            reason = super()._train(loop)
            measures["after"] = _followed(loop, self._tokenizer)
            return reason

    files = [f"grain_train_files={folder}/docs.jsonl", f"grain_eval_files={folder}/held-out.jsonl"]
    own = [f"learning_rate={rate}", "steps=32", "remat_policy=none", f"base_output_directory={folder}", "run_name=run"]
    config = with_defaults(load_config([*SHARED, *files, *own]))
    data = prepare_tokens(config, checked_manifest(config))
    prepare_folder(spec := job_spec(config, data), data)
    if first_answers.exists():
        shutil.copy(first_answers, config.run_folder.rehearsal)
    with mock.patch.multiple(rehearsal, _STEPS_TO_A_REHEARSAL=interval, _WEIGHT_WITH_TEXT=weight):
        result = Asked(spec, JobFolder.of_attempt(config.run_folder, 1), Host()).run()
    shutil.rmtree(config.run_folder.path)
    assert result and result.chat
    loss = result.evaluations["eval"]["loss"] / result.starting_scores["eval"]["loss"]
    return measures | {"loss": loss, "divergence": result.chat.metrics["divergence"].value}


def run(corpus: Corpus) -> Iterator[Figure]:
    documents = shuffled_documents(corpus, random.Random(2), 1000)
    folder, before = pathlib.Path(corpus.empty_folder("rehearsal")), set[str]()
    write_lines(folder / "held-out.jsonl", next_documents(documents, 16))
    write_lines(folder / "docs.jsonl", next_documents(documents, 200))
    for rate, share in _CASES:
        found = measure(trained, str(folder), rate, *_SHARES[share])
        before = before or {*found["before"]}
        kept = len(before & {*found["after"]})
        detail = f"{kept} of {len(before)}; {found['divergence']:.3f} on chat; {found['loss']:.3f} of the start's loss"
        yield Figure(f"Instructions kept at {rate:g}, rehearsing {share}", kept / len(before), detail=detail)
