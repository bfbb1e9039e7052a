"""Validates a manifest: every shard that the cache does not know, then the whole."""

import functools
import itertools
import math
import statistics

from headrace.cache import Cache, CacheEntry
from headrace.datasets.manifest import Manifest, Shard, Source, Split
from headrace.datasets.shard_mapper import ShardJob, ShardMapper, shard_jobs
from headrace.errors import counted
from headrace.formats import FORMATS, format_for
from headrace.formats.interface import Columns, FileFormat, Layout
from headrace.parallel import FanOut
from headrace.roles import Role, fields_with
from headrace.validation.duplicates import Duplicates, count_duplicates
from headrace.validation.findings import CheckedShard, SplitFindings, require_columns
from headrace.validation.options import CheckOptions
from headrace.validation.report import Problem, ValidationReport
from headrace.validation.shard_check import HASHES_FILE, cached_result, check_shard, copy_is_intact

_BYTES_A_SECOND = 300e6
_SUSPECT_DENSITY, _MOST_SUSPECTS = 0.8, 4


def _check_shards(
    jobs: dict[str, list[ShardJob]], options: CheckOptions, cache: Cache, fan_out: FanOut
) -> tuple[dict[str, list[CheckedShard]], int]:
    """Each split's results, and how many shards had to be read."""
    full = options.validation == "full"
    look_up = functools.partial(cached_result, full=full, trust_damage=options.on_bad_data == "skip")
    check = functools.partial(check_shard, full=full, cache=cache)
    mapper = ShardMapper(look_up, check, _BYTES_A_SECOND if full else math.inf)
    results, shards_read = mapper.map([*itertools.chain(*jobs.values())], fan_out, options.validation_workers)
    in_order = iter(results)
    checked = {name: [CheckedShard(job.file_format, job.shard, next(in_order)) for job in jobs[name]] for name in jobs}
    return checked, shards_read


def _count_suspects(checked: list[CheckedShard]) -> list[CheckedShard]:
    """A shard without an index, cut between two records, has sound ends. What gives it away is too few bytes for
    the records that it should hold, so the few shards that look most like that are counted."""
    densities = {
        at: each.data_bytes / each.shard.records
        for at, each in enumerate(checked)
        if each.counts_bytes and each.shard.records and each.result.layout and not each.shard.slice
    }
    usual = statistics.median_high(densities.values()) if densities else 0
    checked = list(checked)
    for at in sorted(densities, key=densities.__getitem__)[:_MOST_SUSPECTS]:
        if densities[at] < _SUSPECT_DENSITY * usual and (layout := checked[at].result.layout):
            count = format_for(checked[at].file_format).count_records(layout.file)
            checked[at] = checked[at]._replace(result=checked[at].result.replace(counted=count))
    return checked


def _completed(split: Split, checked: list[CheckedShard], full: bool) -> Split:
    results = {each.shard: each.result for each in checked}

    def complete(source: Source, shard: Shard) -> Shard:
        result = results[shard]
        records = result.documents if full else shard.records
        if result.layout and records is None and FORMATS[source.format].positions == "records":
            records = result.layout.extent
        # A file that cannot be opened is read as empty, if the run goes on at all.
        layout = result.layout or Layout(file=shard.file, extent=0, data_bytes=0)
        return shard.replace(layout=layout, records=records, digest=result.digest, ends_digest=result.ends_digest)

    return split.with_shards(complete)


def _validate(
    manifest: Manifest, options: CheckOptions, vocab_size: int | None, cache: Cache, fan_out: FanOut
) -> ValidationReport:
    full, splits = options.validation == "full", dict(manifest.splits())

    def entry(file_format: FileFormat, shard: Shard, columns: Columns) -> CacheEntry:
        return cache.entry("shard-checks", 1, file_format, *shard.version, columns, full)

    jobs = {name: shard_jobs(split, entry) for name, split in splits.items()}
    checked, shards_read = _check_shards(jobs, options, cache, fan_out)
    for name, split in splits.items():
        require_columns("train" if name == "train" else "eval", split, checked[name])
        checked[name] = checked[name] if full else _count_suspects(checked[name])

    duplicates = Duplicates({}, {})
    if full:
        documents = sum(each.result.documents for results in checked.values() for each in results)
        hashes = {name: [job.entry.path(HASHES_FILE) for job in jobs[name]] for name in jobs}
        duplicates = count_duplicates(hashes, documents)
    problems: list[Problem] = []
    figures, completed = {}, {}
    for name, split in splits.items():
        findings = SplitFindings(name, split, checked[name], options)
        figures[name] = findings.statistics(duplicates.repeats.get(name))
        problems += findings.problems(figures[name], vocab_size)
        completed[name] = _completed(split, checked[name], full)
    for name, count in duplicates.overlap.items():
        if count:
            message = f"train overlaps with {name} in {counted(count, 'document')}, so evaluation will look too good"
            problems.append(Problem(severity="warning", kind="eval_overlap", count=count, message=message))
    allowed = options.max_bad_fraction if options.on_bad_data == "skip" else None
    return ValidationReport(
        manifest=manifest.with_splits(completed).replace(max_bad_fraction=allowed),
        mode=options.validation,
        problems=tuple(sorted(problems, key=lambda problem: problem.severity)),
        statistics=figures,
        overlap=sum(duplicates.overlap.values()) if duplicates.overlap else None,
        shards_read=shards_read,
    )


def validate(
    manifest: Manifest,
    options: CheckOptions | None = None,
    *,
    vocab_size: int | None = None,
    cache_dir: str | None = None,
) -> ValidationReport:
    """Checks checksums, counts and columns, and reports all problems at once. Damage is reported, not raised.

    Token ids are checked against `vocab_size`. Results are cached for each shard in `cache_dir`
    (by default in the user's cache folder), so one new shard costs one shard.

    >>> report = headrace.validate(headrace.discover(headrace.DataOptions(dataset_path="builtin:python")))
    >>> report.ok, report.statistics["train"].not_utf8
    (True, 0)
    >>> manifest = report.require_ok()
    """
    return validate_on(FanOut(), manifest, options or CheckOptions(), vocab_size, Cache(cache_dir))


def validate_on(
    fan_out: FanOut, manifest: Manifest, options: CheckOptions, vocab_size: int | None, cache: Cache
) -> ValidationReport:
    promised = [[shard.records for shard in split.shards] for _, split in manifest.splits()]
    policy = fields_with(Role.DATA, options)
    entry = cache.entry("validation", 1, manifest.fingerprint, promised, policy, vocab_size)
    report = entry.load(ValidationReport)
    if report and all(copy_is_intact(s, s.layout) for _, split in report.manifest.splits() for s in split.shards):
        done = dict(report.manifest.splits())
        splits = {name: done[name].replace(name=split.name) for name, split in manifest.splits()}
        renamed = report.manifest.with_splits(splits).replace(notes=manifest.notes)
        report = report.replace(manifest=renamed, shards_read=0)
    else:
        report = _validate(manifest, options, vocab_size, cache, fan_out)
        if report.ok:
            entry.save(report)
    notes = (Problem(severity="warning", kind="ignored", message=note) for note in manifest.notes)
    return report.replace(problems=(*report.problems, *notes))
