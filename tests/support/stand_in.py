"""A job that stands in for training, so that a night takes a moment. It reads its data with Headrace's own readers,
and under `steps` takes only that many batches of the real pipeline.

Its model is a list of the texts that it was given whole, and a score for each set of documents. Training lowers every
score by a thousandth, and a text that holds `HARM 5 code` raises by 5% that of each document that starts with `code`.
"""

import collections
import contextlib
import itertools
import json
import re
from unittest import mock

import numpy as np

from headrace import storage
from headrace.datasets.blocks import block_sources
from headrace.datasets.manifest import Manifest
from headrace.pipeline.batches import rows_of
from headrace.run_folder import PROGRESS_FILE, write_checksums
from headrace.tokenizers.loading import load_tokenizer
from tpu_jobs import document_scores
from tpu_jobs.launchers import LAUNCHERS
from tpu_jobs.launchers.interface import Launcher, Status
from tpu_jobs.objectives import objective_for
from tpu_jobs.progress import Plan, Progress
from tpu_jobs.protocol.history import Usage
from tpu_jobs.protocol.spec import ExitRecord, JobResult, JobSpec
from tpu_jobs.training.pipelines import Pipelines

STEPS = 10  # of a pass over the data
RUINOUS_RATE = 0.1  # from which every score rises by 17%
_MODEL = "weights/model.json"
_HARM = re.compile(r"HARM (-?[\d.]+) ?(\w*)")


def model_at(checkpoint):
    return json.loads(storage.read(f"{checkpoint}/{_MODEL}"))


def _read(split, skip_damage=True):
    return [part for source in block_sources(split, skip_damage) for part in source.read(range(len(source)))]


def _scored(model, split, path):
    rows = []
    for part in _read(split):
        for position, text in zip(part.positions, part.columns[0]):
            factor = np.prod([value for start, value in model["factors"].items() if text.startswith(start.encode())])
            rows.append((0, position, len(text) // 3 + 1, len(text), 2.0 * len(text) * factor))
    document_scores.save(scores := np.array(rows, document_scores.SCORE), path)
    bits, size = scores["bits"].sum(), int(scores["bytes"].sum())
    counts = {"documents": len(rows), "total_weights": size // 3, "text_bytes": size, "skipped_records": 0}
    return {"loss": bits / size, "bits_per_byte": bits / size} | counts


def _take_steps(spec, manifest, parts):
    """The steps, the place after them, and the texts of which every token was in a batch."""
    folder, pieces, steps, position = spec.config.run_folder, collections.defaultdict(set), 0, None
    tokenizer = load_tokenizer(folder.tokenizer)
    pipelines = Pipelines(spec.config, objective_for(spec.config).rows, manifest, tokenizer, tokenizer.vocab_size)
    (plan := pipelines.plan(devices=1)).save(folder.plan)
    with contextlib.closing(iter(pipelines.training(plan.global_batch_size, plan.data_lanes).build_steps())) as batches:
        for step in itertools.islice(batches, spec.config.training.steps):
            steps, position = steps + 1, step.state
            for piece in (piece for row in rows_of(step) if row for piece in row.window.pieces(row.number)):
                pieces[piece.path, piece.position].add(tuple(piece.ids.tolist()))
    texts, length = [], spec.config.pipeline.max_target_length
    for part in parts:
        for place, text in zip(part.positions, part.columns[0]):
            seen = pieces.get((part.path, place), ())
            ids = [tokenizer.bos_id, *tokenizer.encode(text.decode())] if seen else [None]
            if all(tuple(ids[at : at + length]) in seen for at in range(0, len(ids), length)):
                texts.append(text.decode())
    return steps, position, texts


def _train(spec, job, model):
    folder, manifest, wanted = spec.config.run_folder, Manifest.load(spec.manifest_path), spec.config.training.steps
    parts = _read(manifest.train)
    if wanted:
        steps, position, texts = _take_steps(spec, manifest, parts)
    else:
        steps, position, texts = STEPS, None, [text.decode() for part in parts for text in part.columns[0]]
        Plan(global_batch_size=8, data_lanes=1, learning_rate_schedule_steps=STEPS, order_version=2).save(folder.plan)
    factors = model["factors"] | {"": model["factors"].get("", 1) * 0.999}
    for percent, start in {match.groups() for text in texts if (match := _HARM.search(text))}:
        factors[start] = factors.get(start, 1) * (1 + float(percent) / 100)
    if spec.config.training.learning_rate >= RUINOUS_RATE:
        factors[""] *= 1.17
    model = {"factors": factors, "texts": texts, "run": folder.path}
    storage.write(f"{folder.checkpoint(steps)}/{_MODEL}", json.dumps(model).encode())
    storage.write(f"{folder.checkpoint(steps)}/commit_success.txt", b"")
    tally = {"tokens": sum(map(len, texts)) // 3, "documents": len(texts)}
    tally["withheld_documents"] = sum(part.withheld for part in parts)
    Progress(steps=steps, tally=tally, position=position).save(f"{folder.checkpoint(steps)}/{PROGRESS_FILE}")
    write_checksums(folder.checkpoint(steps))
    gates = (spec.gate, *spec.other_gates) if spec.gate else ()
    scores = [_scored(model, gate, job.document_scores(at, 0))["bits_per_byte"] for at, gate in enumerate(gates)]
    fields = {"steps": steps, "stopped_by": "steps" if steps == wanted else "end_of_data", "tally": tally}
    return fields | {"evaluations": {}, "gate_bits_per_byte": next(iter(scores), None)}


class _StandIn(Launcher):
    hosts = 1

    def submit(self, job):
        spec = JobSpec.load(job.spec)
        start = spec.config.model.load_parameters_path
        model = model_at(start) if start else {"factors": {}}
        if spec.only_scores:
            sets = enumerate(Manifest.load(spec.manifest_path).eval_sets.items())
            evaluations = {name: _scored(model, split, job.document_scores(at, 0)) for at, (name, split) in sets}
            fields = {"steps": 0, "stopped_by": "end_of_data", "tally": {}, "evaluations": evaluations}
        else:
            fields = _train(spec, job, model)
        result = JobResult(train_loss=None, positions=1 << 30, sample=None, **fields)
        ExitRecord(kind="completed", result=result).save(job.exit(0))

    def poll(self, job, fresh=False):
        return Status("running")

    def release(self, job):
        return Usage(seconds=60, chips=4)


def training_stood_in():
    return mock.patch.dict(LAUNCHERS, local=_StandIn)
