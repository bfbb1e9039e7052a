"""The steps of curation in their order, and the account of them."""

import collections
import functools
from collections.abc import Mapping, Sequence

from headrace.cache import Cache, CacheEntry
from headrace.curation import contamination, duplicates, filtering
from headrace.curation.eval_index import index_sets
from headrace.curation.filtering import REDACTED, Filters, cached_passed, filter_shard
from headrace.curation.keep_where import Condition, conditions_by_source, partition_values
from headrace.curation.options import CurationOptions
from headrace.curation.own_rules import apply_rules
from headrace.curation.passed import Passed, Remainder, after
from headrace.curation.quality.rules import Rule, limits_of
from headrace.curation.report import CurationReport, by_rule, refusal_of, warnings_of
from headrace.curation.scratch import Workers
from headrace.curation.writing import Holdout, write_kept
from headrace.datasets.blocks import laid_out
from headrace.datasets.manifest import Manifest, Shard, Split
from headrace.datasets.shard_mapper import ShardMapper, shard_jobs
from headrace.datasets.shard_reading import Reading
from headrace.errors import SettingsError, counted
from headrace.parallel import FanOut
from headrace.pipeline.tally import Tally

FILTER_STEP = "filters"
_SIGNS_COUNT_FROM_RULES = 3  # a run that began earlier has to keep its documents
_BYTES_A_SECOND = 25e6  # less than the filters do, as a process takes long to load them


def require_curatable(manifest: Manifest, options: CurationOptions, has_own_rules: bool = False) -> None:
    """What can be refused before any data is read."""
    train = manifest.train
    has_words = train.kind in ("text", "conversations")
    impossible = {
        "quality_filters": options.quality_filters and not train.has_text,
        "languages": options.languages and not train.has_text,
        "deduplicate=near": options.deduplicate == "near" and not has_words,
        "decontaminate": options.decontaminate and not has_words,
        "A rule of your own": has_own_rules and not train.is_plain_text,
    }
    if asked := [name for name, value in impossible.items() if value]:
        held = "token ids" if train.columns.token_ids else "conversations" if has_words else "preference pairs"
        working = "keep_where, deduplicate and decontaminate" if has_words else "keep_where and deduplicate=exact"
        raise SettingsError(f"{asked[0]} needs one column of text. On {held}, {working} work.")
    if options.languages:
        filtering.require_known(options.languages)
    if options.decontaminate and not manifest.eval_sets:
        raise SettingsError(
            "decontaminate needs evaluation data. Give grain_eval_files, eval_sets or holdout_fraction."
        )
    if options.decontaminate and any(split.columns.token_ids for split in manifest.eval_sets.values()):
        raise SettingsError("decontaminate compares words, but the evaluation data holds token ids.")


def _filter_shards(split: Split, filters: Filters, workers: Workers) -> list[Passed]:
    def entry(shard: Shard, reading: Reading) -> CacheEntry:
        # A digest survives a copy, but covers only the columns that are trained on.
        content = (shard.digest, shard.slice) if shard.digest and not filters.conditions else shard.version
        partitions = partition_values(shard.file.path, filters.conditions)
        return workers.cache.entry("curation/filtered", 1, content, reading.cache_key, filters, partitions)

    compute = functools.partial(filter_shard, filters=filters, is_in_mixture=len(split.sources) > 1)
    return workers.map(FILTER_STEP, ShardMapper(cached_passed, compute, _BYTES_A_SECOND), shard_jobs(split, entry))


def _filtered(split: Split, filters: Filters, workers: Workers) -> tuple[list[Remainder], list[tuple[Condition, ...]]]:
    """And the conditions that held in each source. Only reading a source tells that it lacks a column."""
    results = _filter_shards(split, filters, workers)
    found = zip(split.shards, results, strict=True)
    absent = {shard: passed.absent_columns for shard, passed in found if passed.figures.get("documents_in")}
    by_source = conditions_by_source(filters.conditions, split, absent)
    in_order = iter(results)
    left: list[Passed] = []
    for source, conditions in zip(split.sources, by_source, strict=True):
        own = [next(in_order) for _ in source.shards]
        if conditions != filters.conditions:
            own = _filter_shards(split.replace(sources=(source,)), filters._replace(conditions=conditions), workers)
        left += own
    return [*map(Remainder, left)], by_source


def _kept_split(split: Split, shards: list[Shard | None]) -> Split:
    in_order = iter(shards)
    sources = []
    for source in split.sources:
        pairs = [(shard, next(in_order)) for shard in source.shards]
        own = tuple(kept.replace(origin=shard.file.path) for shard, kept in pairs if kept)
        sources.append(source.copied_to(own))
    return split.replace(sources=tuple(sources), holdout_fraction=0.0)


def _require_own_names(rules: Sequence[Rule], taken: Mapping[str, str]) -> None:
    names = [rule.name for rule in rules]
    for name in names:
        if not name or name in taken or name.startswith("contaminated:") or names.count(name) > 1:
            raise SettingsError(f"A rule needs a name of its own, and {name!r} is none.")


def curate_on(
    workers: Workers,
    manifest: Manifest,
    options: CurationOptions,
    rules: Sequence[Rule] = (),
    thresholds: Mapping[str, float | None] | None = None,
    also_against: Mapping[str, Split] | None = None,
) -> CurationReport:
    """`also_against` are more sets for `decontaminate`. The caller has to call `require_ok`."""
    require_curatable(manifest, options, bool(rules))
    filters = Filters(
        conditions=tuple({str(each): each for each in map(Condition.parse, options.keep_where)}.values()),
        languages=options.languages,
        quality_filters=options.quality_filters,
        limits=limits_of(options.quality_filters, thresholds or {}),
        with_minhash=options.deduplicate == "near",
        skip_damage=manifest.max_bad_fraction is not None,
    )
    _require_own_names(rules, filters.reasons | duplicates.REASONS)
    manifest = manifest.with_splits({name: laid_out(split, workers.cache) for name, split in manifest.splits()})
    source = manifest.train
    notes: list[str] = []
    reasons = filters.reasons | dict.fromkeys((rule.name for rule in rules), "a rule of your own")

    left, conditions = _filtered(source, filters, workers)
    if rules:
        left = apply_rules(left, source.shards, rules, workers)
    figures = sum((collections.Counter(each.passed.figures) for each in left), collections.Counter[str]())
    damage = Tally(skipped_records=figures["skipped_records"], skipped_bytes=figures["skipped_bytes"])
    damage.require_tolerable(manifest.max_bad_fraction, source.data_bytes)
    if count := figures["kept_without_value"]:
        notes.append(f"keep_where let {counted(count, 'document')} pass that had no value in its column.")
    if options.decontaminate:
        against = manifest.eval_sets | dict(also_against or {})
        sets = index_sets(against, "c4" in options.quality_filters, workers.cache)
        left, of_sets = contamination.without_contamination(left, sets, workers)
        notes += of_sets
        reasons |= contamination.reasons_of(sets)
    if options.deduplicate != "none":  # last, so that a copy goes only for a document that stays
        signs_count = options.deduplicate == "near" and source.rules >= _SIGNS_COUNT_FROM_RULES
        left = after(left, duplicates.find_duplicates(left, workers, signs_count))
        reasons |= duplicates.REASONS
    kept = _kept_split(source, write_kept(left, workers))

    paths = (shard.file.path for shard in source.shards)
    removed = [
        (path, (each.passed.removals, *each.unwritten, *each.removed)) for path, each in zip(paths, left, strict=True)
    ]
    rules_that_took = by_rule(removed, reasons)
    return CurationReport(
        manifest=manifest.replace(train=kept),
        rules=rules_that_took,
        documents_in=figures["documents_in"],
        documents_out=kept.records or 0,
        bytes_in=figures["bytes_in"],
        bytes_out=sum(shard.lengths.total for shard in kept.shards if shard.lengths),
        edited_documents=figures["edited_documents"],
        edited_bytes=figures["edited_bytes"],
        skipped_records=figures["skipped_records"],
        redacted={name.removeprefix(REDACTED): n for name, n in sorted(figures.items()) if name.startswith(REDACTED)},
        warnings=(*warnings_of(figures, options, rules_that_took), *notes),
        shards_read=workers.computed[FILTER_STEP],
        _shards=removed,
        _holdout=Holdout(source, conditions) if source.holdout_fraction and filters.conditions else None,
        _refusal=refusal_of(source, kept, removed, options.max_removed_fraction),
    )


def curate(
    manifest: Manifest,
    options: CurationOptions | None = None,
    *,
    rules: Sequence[Rule] = (),
    thresholds: Mapping[str, float | None] | None = None,
    workers: int | None = None,
    cache_dir: str | None = None,
) -> CurationReport:
    """Removes documents from the training split, and accounts for each. The source is never changed.

    `rules` are asked after the quality filters. `thresholds` changes those of the filters' rules, by name; None turns
    one off. `workers` is the number of processes, by default one a core. Results are cached for each shard in
    `cache_dir`. Removing more than `max_removed_fraction` raises `DataError`.

    >>> manifest = headrace.discover(headrace.DataOptions(dataset_path="builtin:python"))
    >>> report = headrace.curate(manifest, rules=[headrace.Rule("short", lambda text: len(text) < 150)])
    >>> list(report.removed), report.manifest.train.records == report.documents_out
    (['short'], True)
    """
    if workers is not None and workers < 1:
        raise SettingsError(f"workers is {workers}. Give at least 1, or leave it out.")
    where = Workers(Cache(cache_dir), FanOut(), workers)
    report = curate_on(where, manifest, options or CurationOptions(), tuple(rules), thresholds)
    report.require_ok()
    return report
