"""The step that asks a user's own rules."""

import functools
from collections.abc import Sequence

import numpy as np

from headrace.curation.passed import Remainder, RemainderJob
from headrace.curation.quality.rules import Rule
from headrace.curation.removals import Removals, removal_rows
from headrace.curation.scratch import Workers
from headrace.datasets.manifest import Shard
from headrace.datasets.shard_mapper import ShardMapper
from headrace.errors import HeadraceError

_BYTES_A_SECOND = 20e6


def _first_to_drop(rules: Sequence[Rule], path: str, content: bytes, record: int) -> int:
    text = content.decode(errors="replace")
    for number, rule in enumerate(rules):
        try:
            if rule.drops(text):
                return number
        except Exception as error:  # its own words may quote the document
            fault = f"The rule {rule.name} raised {type(error).__name__} on record {record} of {path}."
            raise HeadraceError(fault) from error
    return -1


def _ask(job: RemainderJob, rules: Sequence[Rule]) -> Removals:
    passed = job.remainder.passed
    parts = []
    first_to_drop = functools.partial(_first_to_drop, rules, job.source_path)
    for rows, texts in passed.texts_without(job.remainder.removed):
        reasons = np.array([*map(first_to_drop, texts, rows["record"].tolist())])
        parts.append(removal_rows(rows[reasons >= 0], reasons[reasons >= 0]))
    removals = Removals.write(job.entry, parts, [rule.name for rule in rules], passed.excerpt_of)
    job.entry.save(removals)
    return removals


def apply_rules(
    remainders: Sequence[Remainder], sources: Sequence[Shard], rules: Sequence[Rule], workers: Workers
) -> list[Removals]:
    versions = [(rule.name, rule.version) for rule in rules]

    def look_up(job: RemainderJob) -> Removals | None:
        return None if any(rule.version is None for rule in rules) else Removals.cached(job.entry)

    jobs = [
        RemainderJob(each, workers.cache.entry("curation/rules", 1, each.identity, versions), source.file.path)
        for each, source in zip(remainders, sources, strict=True)
    ]
    return workers.map("own rules", ShardMapper(look_up, functools.partial(_ask, rules=rules), _BYTES_A_SECOND), jobs)
