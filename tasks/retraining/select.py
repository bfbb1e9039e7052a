"""Stage: choose what a night trains on. That is all of the data where it lies, a copy of what is new with some
replay, or nothing."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from headrace.cache import Cache
from headrace.curation.scratch import Workers
from headrace.datasets.gate import hashes_of
from headrace.datasets.manifest import Manifest, Shard, Source, Split
from headrace.errors import DataError, counted
from headrace.formats.hashing import are_among
from headrace.registry import Candidate
from headrace.schema import fingerprint
from headrace.tokenizers.loading import load_tokenizer
from tasks.reports.description import Description, Table
from tasks.retraining import quarantine
from tasks.retraining.arrivals import Arrivals, Delivered, newest_first
from tasks.retraining.conversation_share import ConversationShare, size_of
from tasks.retraining.copying import copy_documents, copy_replay
from tasks.retraining.earlier_work import had_settings, had_tokenizer, look_up_work
from tasks.retraining.feed import note_small_delivery, require_fresh
from tasks.retraining.hashes import BY_SHARD, GATE_RUNS, HASH, QUEUE, WITHHELD, Hashes, HashFiles, Mask, joined
from tasks.retraining.ledger import Edit, Given, all_documents, write_ledger
from tasks.retraining.night import Night, Selection, plan_if_begun
from tasks.retraining.seen import Line
from tasks.retraining.survey import SURVEY_STEP, Survey, Surveyor, content_ids
from tasks.retraining.task_examples import task_examples
from tasks.runners.stage import current_runner, stage
from tasks.starting.starting_point import tokenizer_path
from tpu_jobs.huggingface.sources import tokenizer_of

_LISTED_SHARDS = 50
_MOST_OVERWEIGHT = 4
_SHARE_OF_THE_STEPS = 0.95  # tokens are only estimated, and a document that the steps cut short is trained again


class NothingToTrain(NamedTuple):
    reason: str
    waiting_documents: int


@stage("select")
def select_documents(
    night: Night, checked: Manifest, curated: Manifest, only_counts: bool = False
) -> tuple[Selection | NothingToTrain, Description]:
    """It saves the plan, unless there is nothing to train on. `only_counts` is for work that a run has done."""
    config = night.config
    earlier = night.plan.selection
    if earlier and earlier.is_intact and not only_counts:
        return earlier, _describe(earlier, None, 0)._replace(cached=True)
    fan_out = current_runner().fan_out("select", config)
    workers = Workers(Cache(config.cache_dir), fan_out, config.checks.validation_workers)
    gates = night.gates_to_withhold()._replace(task_examples=task_examples(config))
    surveyor = Surveyor(gates, curated.max_bad_fraction is not None, workers)
    delivered = {shard.file.path: shard.file for shard in checked.train.shards}
    arrivals = None
    found: Selection | NothingToTrain
    if not earlier and plan_if_begun(config.run_folder):
        found = _as_it_was_begun(night, curated)
    elif not night.champion:
        found = _first_night(night, checked, curated, delivered, surveyor)
    else:
        arrivals = _take_in(night, night.champion, curated, delivered, surveyor)
        found = _why_not(arrivals) if only_counts else _choose(night, arrivals, checked)
    if isinstance(found, Selection):
        if only_counts:
            found = NothingToTrain("", found.new_documents)
        else:
            found = found.replace(files=tuple((shard.file.path, shard.file.size) for shard in checked.train.shards))
            night.save_selection(found)
    return found, _describe(found, arrivals, workers.computed.get(SURVEY_STEP, 0))


def _take_in(night: Night, champion: Candidate, data: Manifest, delivered: Delivered, surveyor: Surveyor) -> Arrivals:
    """Finds what is new, and puts the junk among it into quarantine."""
    line = Line(night.registry, night.records, champion)
    line.write_missing_hashes(data.train, surveyor)
    arrivals = Arrivals(night, line, data, delivered, surveyor)
    quarantine.note_copies(night, arrivals.copied_paths)
    if arrivals.junk.entries:
        line.files.write(arrivals.junk.file_name, arrivals.junk.hashes)
        quarantine.add(night, arrivals.junk.entries)
    return arrivals


def _choose(night: Night, arrivals: Arrivals, checked: Manifest) -> Selection | NothingToTrain:
    """Documents that have waited start no night by themselves."""
    options = night.config.retraining
    queue, junk = arrivals.queue, arrivals.junk.entries
    wants_all = options.from_scratch or options.retrain_on == "all"
    has_tried_settings = any(
        had_settings(each, night.config) and had_tokenizer(each, night.config) for each in arrivals.line.since_champion
    )
    is_asked_for = options.force_retraining or not has_tried_settings
    fills_a_batch = queue.batches.sum() >= 1
    if not queue.fresh or not (wants_all or fills_a_batch):
        if queue.fresh:
            digest = fingerprint(np.unique(queue.hashes[: queue.fresh]).tolist())
            note_small_delivery(night, digest, arrivals.fresh_files())
        require_fresh(night, quarantine.without_paths(checked, {each.path for each in junk}))
    if not wants_all and (queue.fresh or is_asked_for) and fills_a_batch:
        return _new_with_replay(night, arrivals, checked)
    has_unusable_news = len(queue.hashes) or junk or arrivals.held_documents or len(arrivals.gate_copies)
    is_worth_all = wants_all and (queue.fresh or not has_unusable_news)
    if not arrivals.manifest.train.sources or not (is_asked_for or is_worth_all):
        return _why_not(arrivals)
    if junk and look_up_work(night, arrivals.manifest.content_fingerprint).finished:
        return _why_not(arrivals)
    return _all_of_it(night, arrivals, checked)


def _why_not(arrivals: Arrivals) -> NothingToTrain:
    waiting = len(arrivals.queue.hashes)
    documents = counted(waiting, "document")
    if arrivals.queue.fresh:
        sentences = [f"Too little is new for a batch, so it waits for the next delivery: {documents}."]
    else:
        sentences = [f"Nothing new has come to train on since {arrivals.line.champion.run_name}."]
        if waiting:
            sentences.append(f"What is left from earlier nights waits for the next delivery: {documents}.")
    if arrivals.junk.entries:
        sentences.append(f"Quarantined as junk: {counted(len(arrivals.junk.entries), 'shard')}.")
    if copies := len(arrivals.gate_copies):
        sentences.append(f"Left out as copies of the gate: {counted(copies, 'document')}.")
    return NothingToTrain(" ".join(sentences), waiting)


# All of the data.


def _trainable(surveys: Sequence[Survey], left_out: Hashes) -> Iterator[Hashes]:
    for each in surveys:
        rows = each.rows()[::-1]
        yield rows["hash"][(rows["length"] > 0) & ~are_among(rows["hash"], left_out)]


def _withheld(surveyor: Surveyor, surveys: Sequence[Survey], train: Split) -> Hashes:
    """One hash for each document that is withheld."""
    distinct = surveyor.hashes_to_withhold(surveys, train)
    hashes = (each.rows()["hash"] for each in surveys) if len(distinct) else ()
    return joined(part[are_among(part, distinct)] for part in hashes)


def _withholding(train: Split, hashes: Hashes) -> Split:
    return train.replace(withheld=tuple(np.unique(hashes).tolist()))


def _as_it_was_begun(night: Night, data: Manifest) -> Selection:
    """For an unfinished night of 0.1.0, whose plan holds no selection."""
    begun = Manifest.load_if_present(night.config.run_folder.manifest) or data
    return Selection(
        trained_on="all",
        train=data.train.replace(withheld=begun.train.withheld),
        new_documents=data.train.records or 0,
        replayed_documents=0,
        data_fingerprint=data.content_fingerprint,
    )


def _first_night(
    night: Night, checked: Manifest, data: Manifest, delivered: Delivered, surveyor: Surveyor
) -> Selection:
    """Or the first since `forget` has left no champion, when some documents may be in quarantine."""
    surveys = surveyor.survey(data.train)
    withheld = _withheld(surveyor, surveys, data.train)
    partly = (part for each in night.records.quarantine if not each.is_whole for part in each.hashes)
    held = joined(HashFiles(night.registry.hashes).read(partly))
    left_out = np.union1d(withheld, held)
    in_order = [surveys[at] for at in newest_first(data.train.shards, delivered)]
    documents = _write_hashes(night, _trainable(in_order, left_out), withheld, surveyor.gate_runs_in(surveys))
    _write_ledger(night, checked, zip(data.train.shards, _trainable(surveys, left_out), strict=True))
    if not documents and len(withheld):
        raise DataError("Every training document is a copy of a gate document. Give evaluation data that is held out.")
    return Selection(
        trained_on="all",
        train=_withholding(_all_with_conversations_kept(night, data.train, surveyor), left_out),
        new_documents=documents,
        replayed_documents=0,
        unseen_documents=documents,
        queued_documents=documents,
        withheld_documents=len(withheld),
        data_fingerprint=data.content_fingerprint,
        seen_shards=() if len(held) else tuple(content_ids(data.train)),
    )


def _share_of_conversations(night: Night, train: Split) -> ConversationShare:
    if train.is_plain_text or not train.has_text:
        return ConversationShare(train, None)
    path = tokenizer_of(night.plan.parent) if night.plan.parent else tokenizer_path(night.config)
    return ConversationShare(train, load_tokenizer(path) if path else None)


def _with_conversations_kept(night: Night, train: Split, sources: list[Source], surveyor: Surveyor) -> Split:
    """`sources` are tonight's copies, one for each of `train`."""
    folder, seed = night.config.run_folder.data, night.config.pipeline.data_shuffle_seed

    def draw(source: Source, size: int) -> list[Shard]:
        copy = copy_replay(source, train, size, joined([]), surveyor.gates, folder, seed) if size else None
        return [copy] if copy and copy.records else []

    return train.with_sources(_share_of_conversations(night, train).kept(sources, draw))


def _all_with_conversations_kept(night: Night, train: Split, surveyor: Surveyor) -> Split:
    """Under `steps`, the mixture repeats them by itself."""
    if train.is_plain_text or not train.has_text or not night.config.training.epochs:
        return train
    conversations = dict.fromkeys(train.without_text().shards, joined([]))
    copies = copy_documents(train, conversations, night.config.run_folder.data, surveyor, are_wanted=False)
    sources = [
        each if each.text_column else each.copied_to(own) for each, own in zip(train.sources, copies, strict=True)
    ]
    return _with_conversations_kept(night, train, sources, surveyor)


def _all_of_it(night: Night, arrivals: Arrivals, checked: Manifest) -> Selection:
    train, surveyor = arrivals.manifest.train, arrivals.surveyor
    surveys = surveyor.survey(train)
    withheld = _withheld(surveyor, surveys, train)
    held = np.unique(joined(each.quarantined for each in arrivals.shards))
    given = _trainable(surveys, np.union1d(withheld, held))
    if not night.config.retraining.from_scratch:  # the line's ledgers have the others
        news = np.union1d(arrivals.unseen, arrivals.once_withheld)
        given = (each[are_among(each, news)] for each in given)
    _write_ledger(night, checked, zip(train.shards, given, strict=True))
    if len(held):  # they lie among other documents, and a reader takes whole shards
        left_out = dict.fromkeys(train.shards, held)
        copies = copy_documents(train, left_out, night.config.run_folder.data, surveyor, are_wanted=False)
        train = train.with_sources(map(Source.copied_to, train.sources, copies)).replace(holdout_fraction=0.0)
    not_seen = np.union1d(withheld, arrivals.unseen)
    replayed = sum(map(len, _trainable(surveys, not_seen)))
    others = joined(_trainable(surveys, not_seen) if night.config.retraining.from_scratch else ())
    is_taken = np.ones(len(arrivals.queue.hashes), bool)
    train = _all_with_conversations_kept(night, train, surveyor)
    return _selection(night, arrivals, _withholding(train, withheld), is_taken, replayed, others)


# New documents with a replay.


def _within_steps(arrivals: Arrivals, most_batches: float) -> Mask:
    """For each document of the queue, whether there is room for it. The sources of a mixture take turns by weight."""
    queue, sources = arrivals.queue, arrivals.manifest.train.sources
    if queue.batches.sum() <= most_batches:
        return np.ones(len(queue.hashes), bool)
    # One that is longer than the whole night would keep all others out, and never be finished.
    fits = queue.batches <= most_batches
    if not fits.any():
        return np.isin(queue.hashes, queue.hashes[:1])
    source_of = {shard: number for number, source in enumerate(sources) for shard in source.shards}
    numbers = np.array([source_of[each.shard] for each in arrivals.shards])[queue.shards]
    turns = np.zeros(len(fits))
    for number, source in enumerate(sources):
        turns[numbers == number] = np.cumsum((queue.batches * fits)[numbers == number]) / source.weight
    order = np.flatnonzero(fits)[np.argsort(turns[fits], kind="stable")]
    taken = order[np.cumsum(queue.batches[order]) <= most_batches]
    return np.isin(queue.hashes, queue.hashes[taken])  # a copy takes documents by their hash


def _shares(train: Split, parts: list[list[Shard]]) -> list[float]:
    """The sources' weights, among those that have a part."""
    weights = [source.weight if shards else 0 for source, shards in zip(train.sources, parts, strict=True)]
    return [weight / (sum(weights) or 1) for weight in weights]


def _within_reach(weights: list[float], parts: list[list[Shard]]) -> list[float]:
    """Under `steps`, a source that brought one document would otherwise repeat it for its whole share."""
    sizes = [sum(shard.data_bytes for shard in shards) for shards in parts]
    held = [min(weight, _MOST_OVERWEIGHT * size / sum(sizes)) for weight, size in zip(weights, sizes, strict=True)]
    return [weight / sum(held) for weight in held]


def _replay(night: Night, arrivals: Arrivals, size: float, new: list[list[Shard]]) -> list[list[Shard]]:
    """For each source, a copy of its share of `size` bytes or ids of seen documents. A source of conversations beside
    documents gets what it lacks to its weight, if that is more."""
    train, seen = arrivals.manifest.train, set(arrivals.seen.shards)
    old = [[shard for shard in source.shards if shard in seen] for source in train.sources]
    digest = fingerprint(night.config.pipeline.data_shuffle_seed, arrivals.line.champion.lineage.data_fingerprint)
    seed = int(digest[:15], 16)
    folder = night.config.run_folder.data
    gates, never_given = arrivals.surveyor.gates, np.union1d(arrivals.unseen, arrivals.once_withheld)

    def draw(at: int, wanted: float) -> list[Shard]:
        if not old[at] or not round(wanted):
            return []
        of_seen = train.sources[at].replace(shards=tuple(old[at]))
        copy = copy_replay(of_seen, train, round(wanted), never_given, gates, folder, seed)
        return [copy] if copy.records else []

    sizes = [size * share for share in _shares(train, old)]
    replay = [draw(at, wanted) for at, wanted in enumerate(sizes)]
    parts = [first + second for first, second in zip(new, replay, strict=True)]
    for at, wanted in _share_of_conversations(night, train).sizes_wanted(parts).items():
        if (lacking := wanted - size_of(new[at])) > sizes[at]:
            replay[at] = draw(at, lacking)
    return replay


def _new_with_replay(night: Night, arrivals: Arrivals, checked: Manifest) -> Selection:
    """In a mixture, the weights hold among the sources that have new documents, and again among those replayed."""
    config, train, queue = night.config, arrivals.manifest.train, arrivals.queue
    fraction = config.retraining.replay_fraction if arrivals.seen.shards else 0
    is_taken = _within_steps(arrivals, (config.training.steps or math.inf) * _SHARE_OF_THE_STEPS * (1 - fraction))
    left = np.unique(queue.hashes[~is_taken])
    taken = ((each.shard, each.new[~are_among(each.new, left)]) for each in arrivals.shards)
    wanted = {shard: hashes for shard, hashes in taken if len(hashes)}
    new = copy_documents(train, wanted, config.run_folder.data, arrivals.surveyor, are_wanted=True)

    rows = [(each.shard, each.to_train[~are_among(each.to_train["hash"], left)]) for each in arrivals.shards]
    _write_ledger(night, checked, ((shard, each["hash"]) for shard, each in rows))
    new_size = sum(int(each["length"].sum(dtype=np.int64)) for _, each in rows)
    replay = _replay(night, arrivals, new_size * fraction / (1 - fraction), new)

    parts = [first + second for first, second in zip(new, replay, strict=True)]
    shares = zip(_shares(train, new), _shares(train, replay), strict=True)
    weights = [(1 - fraction) * of_new + fraction * of_replay for of_new, of_replay in shares]
    weighted = zip(train.sources, parts, _within_reach(weights, parts), strict=True)
    copies = [source.copied_to(shards).replace(weight=weight) for source, shards, weight in weighted]
    tonight = _with_conversations_kept(night, train, copies, arrivals.surveyor).replace(holdout_fraction=0.0)
    tonight = _withholding(tonight, arrivals.gate_copies)

    replayed = [shard for shards in replay for shard in shards]
    replayed_documents = sum(shard.records or 0 for shard in replayed)
    beside_the_new = size_of(tonight.shards) - size_of([shard for shards in new for shard in shards])
    batches = float(queue.batches[is_taken].sum()) * (1 + beside_the_new / new_size)
    selection = _selection(night, arrivals, tonight, is_taken, replayed_documents, joined([]))
    return selection.replace(trained_on="new", batches=batches)


# What both kinds of night leave behind.


def _write_ledger(night: Night, checked: Manifest, given: Given) -> None:
    """And one for what tonight adds to the gate, so that it too can be forgotten when its file is gone."""
    registry = night.registry
    write_ledger(registry.ledger_of(night.name), checked.train, given, Edit.of(night.config.flat()).c4)
    drawn = {name: gate for name, gate in night.gates.items() if gate not in night.records.gate_sets.values()}
    wanted = np.unique(joined(np.array(hashes_of(each), HASH) for each in registry.gate_splits(drawn).values()))
    for split in checked.eval_sets.values() if drawn else ():
        in_gates = ((shard, hashes[are_among(hashes, wanted)]) for shard, hashes in all_documents(split))
        delivered = checked.train if any(each.origin for each in split.shards) else split
        name = fingerprint(split.content_fingerprint, [each.digest for each in drawn.values()])
        write_ledger(f"{registry.gate_ledgers}/{name}", delivered, in_gates, c4=False)


def _write_hashes(night: Night, queue: Iterable[Hashes], withheld: Hashes, gate_runs: Hashes) -> int:
    """Returns the queue's length."""
    files = HashFiles(night.registry.hashes)
    files.write(night.name + QUEUE, queue)
    files.write(night.name + WITHHELD, [withheld])
    if len(gate_runs):  # on most nights there are none
        files.write(night.name + GATE_RUNS, [gate_runs])
    return sum(part.documents for part in files.queue_of(night.name))


def _selection(
    night: Night, arrivals: Arrivals, train: Split, is_taken: Mask, replayed: int, others: Hashes
) -> Selection:
    """`is_taken` is for each document of the queue. `others` are new only to a line that starts anew."""
    queue = arrivals.queue
    in_order = [queue.hashes[is_taken], queue.hashes[~is_taken], others]
    queued = _write_hashes(night, in_order, arrivals.gate_copies, arrivals.gate_runs)
    blame = arrivals.blame(is_taken, night.name + BY_SHARD)
    arrivals.line.files.write(night.name + BY_SHARD, blame.hashes)
    data_fingerprint = arrivals.manifest.content_fingerprint
    if any(len(each.quarantined) for each in arrivals.shards):  # after a release, the same shards are other data
        data_fingerprint = fingerprint(data_fingerprint, "less the quarantine")
    return Selection(
        trained_on="all",
        train=train,
        new_documents=int(is_taken.sum()),
        replayed_documents=replayed,
        unseen_documents=len(is_taken),
        queued_documents=queued,
        withheld_documents=len(arrivals.gate_copies),
        data_fingerprint=data_fingerprint,
        to_blame=blame.blamed,
        spared=blame.spared,
        blamed_documents=blame.documents,
        seen_shards=arrivals.seen_shards(np.unique(queue.hashes[~is_taken])),
    )


def _describe(found: Selection | NothingToTrain, arrivals: Arrivals | None, shards_read: int) -> Description:
    counts: dict[str, object] = {"shards_read": shards_read}
    tables = []
    if arrivals:
        counts |= {"gate_copies": len(arrivals.gate_copies), "quarantined_documents": arrivals.held_documents}
        rows = [
            (
                quarantine.source_path(each.shard),
                each.survey.documents,
                len(each.to_train),
                len(each.rows) - len(each.to_train),
                len(each.quarantined),
            )
            for each in arrivals.shards
            if len(each.rows) or len(each.quarantined)
        ]
        header = ("Shard", "Documents", "New", "Gate copies or empty", "In quarantine")
        tables = [Table(header, rows[:_LISTED_SHARDS])] if rows else []
    headline = "nothing to train on"
    if isinstance(found, Selection):
        counts |= found.model_dump(include={"trained_on", "new_documents", "replayed_documents"})
        counts["gate_copies"] = found.withheld_documents
        headline = f"{counted(found.new_documents, 'new document')} and {found.replayed_documents:,} replayed"
        if found.trained_on == "all":
            headline += ", which is all of the data"
        elif found.leaves_some_out:
            headline += f", the newest of {found.unseen_documents:,}, which is as many as the steps reach"
    description = Description(headline, counts, tables=tables)
    return quarantine.with_warnings(description, arrivals.junk.entries if arrivals else [])
