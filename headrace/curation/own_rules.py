"""The step that asks a user's own rules, and writes a shard again if they edit it."""

import collections
import contextlib
import functools
from collections.abc import Sequence
from typing import Annotated

import numpy as np

from headrace.curation.filtering import PassedWriter
from headrace.curation.passed import Passed, Remainder, RemainderJob
from headrace.curation.quality.rules import Rule
from headrace.curation.removals import Removals, removal_rows
from headrace.curation.scratch import Workers
from headrace.datasets.manifest import Shard
from headrace.datasets.shard_mapper import ShardMapper
from headrace.errors import HeadraceError
from headrace.formats.documents import place_of
from headrace.formats.interface import Documents
from headrace.schema import Added

_BYTES_A_SECOND = 20e6
_STAYS = -1


class _Asked(Removals):
    edited: Annotated[Passed | None, Added(None)] = None  # what stays, if the rules may edit

    def is_intact(self) -> bool:
        return super().is_intact() and (not self.edited or self.edited.is_intact())


def _ask_of(rules: Sequence[Rule], path: str, content: bytes, record: int) -> tuple[int, bytes]:
    """The number of the rule that drops it, and its text. Each rule sees what those before it have left."""
    text = read = content.decode(errors="replace")
    for number, rule in enumerate(rules):
        try:
            if rule.drops and rule.drops(text):
                return number, content
            text = rule.edits(text) if rule.edits else text
            fault = "" if isinstance(text, str) else f"gave {type(text).__name__} and no text"
            cause = None
        except Exception as error:  # its own words may quote the document
            fault, cause = f"raised {type(error).__name__}", error
        if fault:
            file, record = place_of(path, record)
            raise HeadraceError(f"The rule {rule.name} {fault} on record {record} of {file}.") from cause
    return _STAYS, content if text == read else text.encode(errors="replace")


def _ask(job: RemainderJob, rules: Sequence[Rule]) -> _Asked:
    passed, parts = job.remainder.passed, []
    figures = collections.Counter(passed.figures)
    ask = functools.partial(_ask_of, rules, job.source_path)
    with contextlib.ExitStack() as stack:
        may_edit = any(rule.edits for rule in rules)
        writer = (
            PassedWriter(job.entry, job.source_path, passed.columns, bool(passed.bands), stack) if may_edit else None
        )
        for rows, texts in passed.texts_without(()):
            answers = [*map(ask, texts, rows["record"].tolist())]
            reasons = np.array([reason for reason, _ in answers], int)
            parts.append(removal_rows(rows[reasons != _STAYS], reasons[reasons != _STAYS]))
            for before, (_, after) in zip(texts, answers, strict=True):
                if after != before:
                    figures.update(edited_documents=1, edited_bytes=len(before) - len(after))
            if writer:
                left = Documents([[text for _, text in answers]], rows["record"].tolist(), []).only(reasons == _STAYS)
                writer.add(rows["record"][reasons == _STAYS], left)
    asked = _Asked.write(job.entry, parts, [rule.name for rule in rules], passed.excerpt_of)
    if writer:
        asked = asked.replace(edited=passed.replace(**writer.written(), figures=dict(figures)))
    job.entry.save(asked)
    return asked


def apply_rules(
    remainders: Sequence[Remainder], sources: Sequence[Shard], rules: Sequence[Rule], workers: Workers
) -> list[Remainder]:
    """`remainders` are as the filters have left them."""
    versions = [(rule.name, rule.version) for rule in rules]
    edits = [bool(rule.edits) for rule in rules]

    def look_up(job: RemainderJob) -> _Asked | None:
        return None if any(rule.version is None for rule in rules) else _Asked.cached(job.entry)

    def job_for(each: Remainder, source: Shard) -> RemainderJob:
        # A shard that is written again carries what the filters removed from it.
        of_edits = [edits, each.passed.removals.digest] if any(edits) else []
        entry = workers.cache.entry("curation/rules", 1, each.identity, versions, *of_edits)
        return RemainderJob(each, entry, source.file.path)

    mapper = ShardMapper(look_up, functools.partial(_ask, rules=rules), _BYTES_A_SECOND)
    results = workers.map("own rules", mapper, [*map(job_for, remainders, sources)])
    return [
        Remainder(asked.edited, unwritten=(asked,)) if asked.edited else Remainder(each.passed, (asked,))
        for each, asked in zip(remainders, results, strict=True)
    ]
