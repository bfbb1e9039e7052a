"""Validates a manifest: every shard that the cache does not know, then the whole, for duplicates and overlap."""

import functools
import itertools
import math
import statistics
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from headrace import storage
from headrace.cache import Cache, CacheEntry, is_watched, verified
from headrace.datasets.blocks import MAX_BLOCK_BYTES
from headrace.datasets.manifest import RULES, Lengths, Manifest, Shard, Source, Split
from headrace.datasets.shard_mapper import ShardJob, ShardMapper, shard_jobs
from headrace.datasets.shard_reading import Reading
from headrace.errors import SettingsError, counted
from headrace.formats import counts_bytes, format_for
from headrace.formats.interface import Layout
from headrace.meter import Meter, metered
from headrace.parallel import FanOut
from headrace.schema import Role, fields_with
from headrace.validation.findings import CheckedShard, SplitFindings, require_columns
from headrace.validation.options import CheckOptions
from headrace.validation.report import Problem, ValidationReport
from headrace.validation.shard_check import HASHES_FILE, ShardResult, cached_result, check_shard, copy_is_intact

# Past this many hashes they are spread over scratch files by value, and counted a file at a time.
HASHES_IN_MEMORY = 4_000_000
_READ_AHEAD = 8
_BYTES_A_SECOND = 300e6
_PACKED_FROM_BYTES = 256 << 20  # below this, loading the compiled loops takes longer than they save
_SUSPECT_DENSITY, _MOST_SUSPECTS = 0.8, 4


class Duplicates(NamedTuple):
    repeats: dict[str, int]  # for each split: its copies after the first
    overlap: dict[str, int]  # for each evaluation set: its documents that train holds too
    overlapping: set[int]  # their hashes


def _partitions(paths: Sequence[str], count: int, meter: Meter) -> Iterator[npt.NDArray[np.uint64]]:
    bounds = np.array([(part << 64) // count for part in range(1, count)], "<u8")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(_READ_AHEAD) as pool:
        for part in range(count):
            open(f"{scratch}/{part}", "wb").close()
        for start in range(0, len(paths), _READ_AHEAD):
            contents = pool.map(storage.read, map(verified, paths[start : start + _READ_AHEAD]))
            hashes = np.sort(np.frombuffer(b"".join(contents), "<u8"))
            for part, values in enumerate(np.split(hashes, np.searchsorted(hashes, bounds))):
                with storage.named_if_full(scratch), open(f"{scratch}/{part}", "ab") as out:
                    out.write(values.tobytes())
            meter.add(hashes.nbytes)
        for part in range(count):
            hashes = np.sort(np.fromfile(f"{scratch}/{part}", "<u8"))
            meter.add(hashes.nbytes)
            yield hashes


def count_duplicates(paths: Mapping[str, Sequence[str]], documents: int) -> Duplicates:
    """`paths` are each split's files of hashes."""
    count = documents // HASHES_IN_MEMORY + 1
    meter = Meter("comparing hashes", 2 * 8 * documents)  # each is read twice
    found = Duplicates(dict.fromkeys(paths, 0), {name: 0 for name in paths if name != "train"}, set())
    for partition in zip(*(_partitions(each, count, meter) for each in paths.values()), strict=True):
        hashes = dict(zip(paths, partition, strict=True))
        train = hashes["train"]
        for name, ordered in hashes.items():
            found.repeats[name] += int(np.count_nonzero(ordered[1:] == ordered[:-1]))
            if name != "train" and len(train):
                nearest = np.minimum(np.searchsorted(train, ordered), len(train) - 1)
                shared = ordered[train[nearest] == ordered]
                found.overlap[name] += len(shared)
                found.overlapping.update(shared.tolist())
    return found


def _check_shards(
    jobs: dict[str, list[ShardJob]], options: CheckOptions, cache: Cache, fan_out: FanOut
) -> tuple[dict[str, list[CheckedShard]], int]:
    """Each split's results, and how many shards had to be read."""
    full = options.validation == "full"
    look_up = functools.partial(cached_result, full=full, trust_damage=options.on_bad_data == "skip")
    packed = sum(job.shard.data_bytes for job in itertools.chain(*jobs.values())) >= _PACKED_FROM_BYTES
    check = functools.partial(check_shard, full=full, packed=packed, cache=cache)
    mapper = ShardMapper(look_up, check, _BYTES_A_SECOND if full else math.inf)
    results, shards_read = mapper.map([*itertools.chain(*jobs.values())], fan_out, options.validation_workers)
    in_order = iter(results)
    checked = {
        name: [CheckedShard(job.reading.format, job.shard, next(in_order)) for job in jobs[name]] for name in jobs
    }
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
            with metered("counting records", layout.file.size):
                count = format_for(checked[at].file_format).count_records(layout.file)
            checked[at] = checked[at]._replace(result=checked[at].result.replace(counted=count))
    return checked


def _lengths(result: ShardResult) -> Lengths:
    squares = sum(length * length * count for length, count in result.lengths.items() if length > MAX_BLOCK_BYTES)
    return Lengths(result.total_length, result.longest, squares)


def _held_out_copy(split: Split, checked: list[CheckedShard]) -> Split:
    """The same documents, from the copies that checking their shards has made."""
    copies = {each.shard: each.result.held_out for each in checked}
    parts = (
        [copy.replace(origin=shard.file.path) for shard in source.shards if (copy := copies[shard])]
        for source in split.sources
    )
    sources = tuple(Source(format="tfrecord", shards=tuple(shards)) for shards in parts if shards)
    if not sources:
        documents = counted(sum(each.result.documents for each in checked), "document")
        raise SettingsError(f"holdout_fraction={split.holdout_fraction:g} holds out none of {documents}. Raise it.")
    return split.replace(sources=sources, holdout_fraction=0.0, is_held_out=False)


def _completed(split: Split, checked: list[CheckedShard], full: bool) -> Split:
    results = {each.shard: each.result for each in checked}

    def complete(source: Source, shard: Shard) -> Shard:
        result = results[shard]
        records = result.documents if full else shard.records
        if result.layout and records is None and not counts_bytes(source.format):
            records = result.layout.extent
        # A file that cannot be opened is read as empty, if the run goes on at all.
        layout = result.layout or Layout(file=shard.file, extent=0, data_bytes=0)
        shard = shard.replace(layout=layout, records=records, digest=result.digest, ends_digest=result.ends_digest)
        return shard.replace(lengths=_lengths(result)) if full else shard

    return split.with_shards(complete)


def _jobs(split: Split, full: bool, cache: Cache) -> list[ShardJob]:
    def entry(shard: Shard, reading: Reading) -> CacheEntry:
        # Earlier releases stored as sound some lines of JSON that are now damage.
        marks = [*reading.cache_marks, "strict"] if reading.format == "jsonl" else reading.cache_marks
        return cache.entry("shard-checks", 1, reading.format, *shard.version, reading.columns, full, *marks)

    return shard_jobs(split, entry)


def _validate(
    manifest: Manifest, options: CheckOptions, vocab_size: int | None, cache: Cache, fan_out: FanOut
) -> ValidationReport:
    full, splits = options.validation == "full", dict(manifest.splits())
    jobs = {name: _jobs(split, full, cache) for name, split in splits.items()}
    checked, shards_read = _check_shards(jobs, options, cache, fan_out)
    holders = (each for results in checked.values() for each in results if each.result.forgotten)
    copies = {x.result.layout.file.path for x in holders if x.result.layout and x.result.layout.file != x.shard.file}
    problems: list[Problem] = []
    for name, split in dict(splits).items():
        require_columns("train" if name == "train" or split.is_held_out else "eval", split, checked[name])
        checked[name] = checked[name] if full else _count_suspects(checked[name])
        if not split.is_held_out:
            continue
        of_sources = SplitFindings(name, split, checked[name], options)
        errors = [
            each for each in of_sources.problems(of_sources.statistics(None), vocab_size) if each.severity == "error"
        ]
        if errors:  # with training data, its findings have them too
            problems += [] if manifest.train.sources else errors
            splits[name], jobs[name], checked[name] = split.replace(sources=()), [], []
        else:
            splits[name] = _held_out_copy(split, checked[name])
            jobs[name] = _jobs(splits[name], full, cache)
            checked |= _check_shards({name: jobs[name]}, options, cache, fan_out)[0]

    duplicates = Duplicates({}, {}, set())
    if full:
        documents = sum(each.result.documents for results in checked.values() for each in results)
        hashes = {name: [job.entry.path(HASHES_FILE) for job in jobs[name]] for name in jobs}
        duplicates = count_duplicates(hashes, documents)
    figures, completed = {}, {}
    for name, split in splits.items():
        findings = SplitFindings(name, split, checked[name], options)
        figures[name] = findings.statistics(duplicates.repeats.get(name))
        problems += findings.problems(figures[name], vocab_size)
        completed[name] = _completed(split, checked[name], full)
    for name, count in duplicates.overlap.items():
        if count:
            message = f"train overlaps with {name} in {counted(count, 'document')}; a run uses none for both"
            problems.append(Problem(severity="warning", kind="eval_overlap", count=count, message=message))
    allowed = options.max_bad_fraction if options.on_bad_data == "skip" else None
    return ValidationReport(
        manifest=manifest.with_splits(completed).replace(max_bad_fraction=allowed),
        mode=options.validation,
        problems=tuple(sorted(problems, key=lambda problem: problem.severity)),
        statistics=figures,
        overlap=sum(duplicates.overlap.values()) if duplicates.overlap else None,
        shards_read=shards_read,
        overlapping=tuple(sorted(duplicates.overlapping)),
        copies_with_forgotten=tuple(sorted(copies)),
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


def _copies_are_intact(manifest: Manifest, asked: Manifest) -> bool:
    held_out = (
        shard for name, split in asked.splits() if split.is_held_out for shard in manifest.eval_sets[name].shards
    )
    if any(shard.file != storage.stat(shard.file.path) for shard in held_out):
        return False
    return all(copy_is_intact(shard, shard.layout) for _, split in manifest.splits() for shard in split.shards)


def validate_on(
    fan_out: FanOut, manifest: Manifest, options: CheckOptions, vocab_size: int | None, cache: Cache
) -> ValidationReport:
    # Finding a holdout's documents reads every record, and so does counting what is redacted or forgotten.
    if any(split.holdout_fraction or split.privacy_marks for _, split in manifest.splits()):
        options = options.model_copy(update={"validation": "full"})
    rules = [RULES for _ in manifest.splits()]
    promised = [[shard.records for shard in split.shards] for _, split in manifest.splits()]
    policy = fields_with(Role.DATA, options)
    entry = cache.entry("validation", 1, manifest.fingerprint, promised, policy, vocab_size, *rules)
    report = entry.load(ValidationReport)
    if report and _copies_are_intact(report.manifest, manifest):
        done = dict(report.manifest.splits())
        splits = {
            name: done[name].replace(name=split.name, rules=split.rules, has_messages=split.has_messages)
            for name, split in manifest.splits()
        }
        renamed = report.manifest.with_splits(splits).replace(notes=manifest.notes)
        report = report.replace(manifest=renamed, shards_read=0)
        for _, split in manifest.splits() if is_watched() else ():  # the next delivery will need each shard's result
            _jobs(split, options.validation == "full", cache)
    else:
        report = _validate(manifest, options, vocab_size, cache, fan_out)
        if report.ok:
            entry.save(report)
    notes = (Problem(severity="warning", kind="ignored", message=note) for note in manifest.notes)
    return report.replace(problems=(*report.problems, *notes))
