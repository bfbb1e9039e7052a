"""What a model's whole line was taught, and which of a file's documents are among it."""

import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from configs.loader import build
from headrace import model_files, storage
from headrace.cache import Cache
from headrace.errors import DataError, SettingsError, counted, listed
from headrace.formats.documents import place_of
from headrace.formats.hashing import are_among, document_hashes
from headrace.registry import Registry, now
from tasks.privacy.named_documents import batches_of, each_shard_of, splits_at
from tasks.reports.description import Description, Table, minute
from tasks.reports.lineage import Ancestor, ancestors_of
from tasks.reports.report import render_page
from tasks.reports.summary import RunSummary
from tasks.retraining.hashes import joined
from tasks.retraining.ledger import Edit
from tasks.retraining.taught import Taught

_CURATION = ("keep_where", "languages", "quality_filters", "deduplicate", "decontaminate")


class Found(NamedTuple):
    file: str
    record: int
    run_name: str  # the first that trained on it
    trained_at: str


class Audit(NamedTuple):
    """Its fields are those of `--json`."""

    model: str
    base_model: str | None  # None for new weights
    nights: list[dict[str, Any]]  # the oldest first
    files: list[dict[str, Any]]
    documents: int
    forgotten: list[dict[str, Any]]
    gaps: list[str]  # where the records end
    searched: int | None = None
    found: int | None = None
    maybe_in_part: int | None = None  # others that a run was given, and whose end its steps did not reach
    found_documents: list[dict[str, Any]] | None = None


def _trained_at(run: Ancestor) -> str:
    if run.candidate and run.candidate.work:
        return run.candidate.trained_at or run.candidate.decided_at
    summary = RunSummary.load_if_present(run.folder.summary)
    return summary.started_at if summary else run.candidate.decided_at if run.candidate else ""


def _night(taught: Taught) -> dict[str, Any]:
    run, figures, trained = taught.run, taught.figures, taught.trained
    settings, effort = run.lineage.settings, run.candidate and run.candidate.effort
    curation = {key: settings[key] for key in _CURATION if settings.get(key) not in (None, [], False, "none")}
    return {
        "run_name": run.run_name,
        "trained_at": _trained_at(run),
        "decision": run.candidate and run.candidate.decision,
        "data": run.lineage.data,
        "code_version": run.lineage.code_version,
        "files": len(taught.files),
        "given_documents": None if taught.given is None else len(np.unique(taught.given)),
        "documents": None if trained is None else len(trained),
        "replayed_documents": effort.replayed_documents if effort else None,
        "curation": curation
        | {key: figures[key] for key in ("documents_in", "documents_out", "removed") if key in figures},
        "redact": settings.get("redact", []),
        "redacted": figures.get("redacted", {}),
    }


def _files(taught: Taught) -> Iterator[dict[str, Any]]:
    trained, given = taught.trained, taught.given
    counts: list[int | None] = [None] * len(taught.files)
    if trained is not None and given is not None and taught.is_by_file:
        so_far = np.concatenate([[0], np.cumsum(are_among(given, trained))])
        counts = np.diff(so_far[np.cumsum([0, *(each.documents for each in taught.files)])]).tolist()
    for file, count in zip(taught.files, counts, strict=True):
        known = {"path": file.path, "bytes": file.size, "sha256": file.sha256, "records": file.records}
        yield known | {"documents": count, "run_name": taught.run.run_name}


def _find(pattern: str, line: list[Taught]) -> dict[str, Any]:
    """The fields of `Audit` for it."""
    searched, in_part, found = 0, 0, []
    given = np.unique(joined(each.given for each in line if each.given is not None))
    known = [(Edit.of(x.run.lineage.settings), x.trained, x.run.run_name, _trained_at(x.run)) for x in line]
    with tempfile.TemporaryDirectory() as scratch:  # what is asked about must not stay in the cache
        cache = Cache(scratch)
        splits = splits_at(pattern, build([line[-1].run.lineage.settings]).data, cache)
        for batch in (batch for alone in each_shard_of(splits) for batch in batches_of(alone, cache)):
            if batch.damage:
                raise DataError(f"{batch.damage[0].rstrip('.')}. So it cannot be told whether it was trained on.")
            kind, token_ids = batch.reading.kind, batch.reading.columns.token_ids
            edits = {edit for edit, *_ in known}
            hashes = {x: document_hashes(x.applied(batch.documents, kind, token_ids), token_ids) for x in edits}
            is_open = np.ones(len(batch.documents), bool)
            for edit, trained, *which in known:
                is_its = is_open & are_among(hashes[edit], joined([]) if trained is None else trained)
                found += [Found(*place_of(batch.shard.file.path, at), *which) for at in batch.numbers[is_its].tolist()]
                is_open &= ~is_its
            searched += len(is_open)
            in_part += int((is_open & np.any([are_among(each, given) for each in hashes.values()], axis=0)).sum())
    if not searched:
        raise SettingsError(f"{pattern} is not there, or holds no documents.")
    places = [each._asdict() for each in sorted(found)]
    return {"searched": searched, "found": len(found), "maybe_in_part": in_part, "found_documents": places}


def audit(model: str, find: str = "") -> Audit:
    """`model` is a run's folder, which may be gone, one of its checkpoints, or a name like `runs/news@champion`."""
    if registry := Registry.named_by(model):
        champion = registry.read().champion
        model = f"{registry.base}/{champion.id}" if champion else registry.champion_checkpoint()  # which refuses
    ancestors, start = ancestors_of(model)
    if not ancestors:
        raise SettingsError(f"{model} is not a run that has trained, and no registry beside it knows it.")
    line = [*map(Taught, reversed(ancestors))]
    nights, files = [*map(_night, line)], [file for each in line for file in _files(each)]
    gaps = [f"{each.run.run_name}: {each.gap}" for each in line if each.gap]
    if start and not model_files.on_hub(start) and not any(storage.list_folder(start)):
        gaps.insert(0, f"The line goes back to {start}, which is gone, and which no registry knows.")
    forgettings = ancestors[0].registry.read().forgettings if ancestors[0].registry else ()
    found = Audit(
        model=model,
        base_model=start or None,
        nights=nights,
        files=files,
        documents=len(np.unique(joined(each.trained for each in line if each.trained is not None))),
        forgotten=[each.model_dump(mode="json") for each in forgettings],
        gaps=gaps,
    )
    return found._replace(**_find(storage.absolute(find), line)) if find else found


def _in_words(values: dict[str, Any]) -> str:
    def shown(value: Any) -> str:
        return (
            f"({_in_words(value)})"
            if isinstance(value, dict)
            else ",".join(value)
            if isinstance(value, list)
            else value
        )

    return "; ".join(f"{key} {shown(value)}" for key, value in values.items())


def describe(found: Audit) -> dict[str, Description]:
    """By heading."""
    paths = {each["path"] for each in found.files if each["documents"] != 0}
    headline = (
        f"It started from {found.base_model or 'new weights'}, and was taught {'at least ' * bool(found.gaps)}"
        f"{counted(found.documents, 'document')} of {counted(len(paths), 'file')} "
        f"in {counted(len(found.nights), 'run')}."
    )
    nights = [
        (
            *(each["run_name"], minute(each["trained_at"]), each["decision"], each["files"]),
            *(each["given_documents"], each["documents"], each["replayed_documents"], _in_words(each["curation"])),
            _in_words(dict.fromkeys(each["redact"], 0) | each["redacted"]),
        )
        for each in found.nights
    ]
    header = "Run", "UTC", "Decision", "Files", "Given", "Trained on", "Replayed", "Curation", "Redacted"
    parts = {"The line": Description(headline, {}, tables=[Table(header, nights)], warnings=found.gaps)}
    if found.found_documents is not None:
        is_unsure = any(each["documents"] is None for each in found.nights)
        unsure = " Of the others, the records cannot tell." if is_unsure and found.found != found.searched else ""
        if found.maybe_in_part:
            unsure += f" A run whose steps ended early was given {found.maybe_in_part:,} more, and may have read parts."
        rows = [(x["file"], x["record"], x["run_name"], minute(x["trained_at"])) for x in found.found_documents]
        answer = f"It was trained on {found.found:,} of {counted(found.searched or 0, 'document')}.{unsure}"
        parts["Searched for"] = Description(answer, {}, tables=[Table(("File", "Record", "First run", "UTC"), rows)])
    if found.forgotten:
        rows_of_bans = [(minute(x["at"]), x["documents"], listed(x["withdrawn"])) for x in found.forgotten]
        parts["Forgotten"] = Description("", {}, tables=[Table(("UTC", "Forgotten", "Withdrawn"), rows_of_bans)])
    keys = "path", "run_name", "bytes", "records", "documents", "sha256"
    files = Table(
        ("File", "Run", "Bytes", "Records", "Trained on", "SHA-256"), [[*map(x.get, keys)] for x in found.files]
    )
    return parts | {"Files": Description("", {}, tables=[files])}


def render_audit(found: Audit) -> str:
    return render_page("audit", model=found.model, when=minute(now()), sections=describe(found))
