"""Bans documents from a model, withdraws the models that saw them, and has their copies erased.

One write to the registry decides all of it. The erasing comes after that, and no night runs until it is done.
"""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from configs.loader import build
from configs.run_config import RunConfig
from headrace import storage
from headrace.cache import entries_named_in
from headrace.datasets.gate import Gate
from headrace.errors import HeadraceError, SettingsError, counted, listed
from headrace.privacy.bans import are_banned, ban_name, write_ban
from headrace.registry import Forgetting, Records, Registry, now, records_in
from headrace.run_folder import RunFolder
from tasks.privacy.banning import Request, find_ban
from tasks.privacy.erasing import erase, find_copies
from tasks.reports.lineage import Ancestor, ancestors_of, lineage_of
from tasks.retraining.hashes import Hashes
from tasks.retraining.ledger import read_ledger
from tasks.retraining.prune import folders_in, is_named_as_a_night, live_job
from tasks.retraining.publish import NOT_PUBLISHED, Publication
from tasks.retraining.taught import Taught
from tasks.runners.cache_use import uses_of
from tasks.starting.ownership import owner_of, owning
from tpu_jobs.huggingface.sources import split_checkpoint

Unknown = Literal["withdraw", "keep"]

_LISTED = 20
_DONE, _WOULD = ("Banned", "Withdrew", "Erased", "is"), ("Would ban", "Would withdraw", "Would erase", "would be")
_BEYOND_REACH = "Servers that have a withdrawn model loaded, exports made by hand, trackers, and backups."


class Forgotten(NamedTuple):
    documents: int
    withdrawn: list[str]
    erased: list[str]
    champion: str | None
    not_reached: list[str]
    publication: Publication = Publication()

    def in_words(self, dry_run: bool) -> list[str]:
        ban, withdraw, erase, becomes = _WOULD if dry_run else _DONE
        own = [path for path in self.erased if not entries_named_in(path)]
        lines = [f"{ban} {counted(self.documents, 'document')}."]
        lines += [f"{withdraw} {name}" for name in self.withdrawn] or ["No model was taught them."]
        lines += [f"{erase} {path}" for path in own]
        lines.append(f"{erase} {counted(len(self.erased) - len(own), 'item')} of the cache.")
        start = "none, so the next night starts from the base model and trains on all of the data"
        lines.append(f"The champion {becomes} {self.champion or start}.")
        unreached = self.not_reached[:_LISTED] + ["And more, which --json lists."] * (len(self.not_reached) > _LISTED)
        return [*lines, "Not reached:", *(f"  {each}" for each in (*unreached, _BEYOND_REACH))]

    def require_served(self) -> None:
        if self.publication.problem:
            problem = self.publication.problem.removeprefix(NOT_PUBLISHED)
            raise HeadraceError(f"They are forgotten, but the champion could not be published in their place.{problem}")


def _with_known_data(config: RunConfig, records: Records) -> RunConfig:
    """Unless the settings name data, it is that of the last night."""
    if not records.candidates or config.data.dataset_path or config.data.grain_train_files:
        return config
    return config.model_copy(update={"data": build([records.candidates[-1].lineage.settings]).data})


def _nights_in(registry: Registry) -> list[RunFolder]:
    return [each for each in folders_in(registry.base) if is_named_as_a_night(each, registry.model_name)]


def _require_no_live_night(registry: Registry, config: RunConfig) -> None:
    live = [each.path for each in _nights_in(registry) if owner_of(each.path) or live_job(each)]
    live += ["A command that has just begun" for x in uses_of(config.cache_dir).values() if x.is_live and not x.run_dir]
    if live:
        raise HeadraceError(
            f"{live[0]} is at work, and may read what is to be forgotten. "
            "Wait for it or stop it with `headrace cancel`, and then run this again."
        )


def _runs_of(registry: Registry, records: Records) -> list[Taught]:
    """The candidates, the oldest first, and then the nights that did not get so far."""
    runs = [Ancestor.of(registry, each) for each in records.candidates]
    known = {each.folder.path for each in runs}
    unfinished = (each for each in _nights_in(registry) if each.path not in known and storage.stat(each.record))
    return [*map(Taught, [*runs, *(Ancestor(each, None, lineage_of(each), registry) for each in unfinished)])]


def _parent_name(run: Ancestor) -> str:
    return split_checkpoint(run.lineage.parent)[0].path.rpartition("/")[2] if run.lineage.parent else ""


def _tainted(
    runs: Sequence[Taught], ban: Hashes, unknown: Unknown | None, lines: dict[str, list[Ancestor]], outside: set[str]
) -> dict[str, str]:
    """Why, by the run's name. `lines` and `outside` are those of `_outsiders`."""
    why: dict[str, str] = {}
    unsure = []
    parents = {_parent_name(each.run) for each in runs}
    for taught in runs:
        run, count = taught.run, taught.count_among(ban)
        before = [_parent_name(run), *(each.run_name for each in lines.get(run.lineage.parent, ()))]
        if run.candidate and run.candidate.decision == "withdrawn":
            why[run.run_name] = run.candidate.reason
        elif count:
            why[run.run_name] = f"it was taught {counted(count, 'document')} that had to be forgotten"
        elif cause := next((name for name in before if name in why or name in outside), None):
            why[run.run_name] = f"it descends from {cause}, which was taught documents that had to be forgotten"
        elif count is None and (run.run_name in parents or run.folder.checkpoint_steps()):
            unsure.append(run.run_name)
            if unknown == "withdraw":
                why[run.run_name] = "it may have been taught documents that had to be forgotten"
    if unsure and not unknown:
        raise SettingsError(
            f"The records do not tell which documents {listed(unsure, 5)} trained on. Add `--unknown withdraw` to be "
            "safe, or `--unknown keep` if you know that these documents came later."
        )
    return why


def _clean_gates(registry: Registry, records: Records, ban: Hashes, dry_run: bool) -> dict[str, Gate | None]:
    """The pinned sets that hold a banned document, without those."""
    changed = {}
    for name, gate in records.gate_sets.items():
        documents = gate.read(registry.folder)
        is_banned = are_banned(documents, gate.columns.token_ids, ban)
        if is_banned.any():
            changed[name] = None if dry_run else gate.with_only(documents.only(~is_banned), registry.folder)
    return changed


def _outsiders(registry: Registry, runs: Sequence[Taught], ban: Hashes) -> tuple[dict[str, list[Ancestor]], set[str]]:
    """The lines of the runs that are not this model's own, by path: those beside it, and those that it started from.
    Also the names of those in these lines that were given a banned document themselves."""
    own = {each.run.run_name for each in runs}
    starts = {each.run.lineage.parent for each in runs if _parent_name(each.run) not in own} - {""}
    beside = {
        x.path for x in folders_in(registry.base) if x.path.rpartition("/")[2] not in own and storage.stat(x.record)
    }
    lines = {path: ancestors_of(path)[0] for path in sorted(starts | beside)}
    before = {run.run_name for start in starts for run in lines[start]}

    def was_given(run: Ancestor) -> bool:
        """Without a ledger its data has to be read, which is worth it only for a run that may join this model."""
        ledgers = [run.folder.ledger, *([run.registry.ledger_of(run.run_name)] if run.registry else [])]
        is_near = run.run_name in before or run.lineage.settings["model_name"] == registry.model_name
        return bool((is_near or any(map(read_ledger, ledgers))) and Taught(run).count_among(ban))

    others = {run.run_name: run for line in lines.values() for run in line if run.run_name not in own}
    return lines, {name for name, run in others.items() if was_given(run)}


def _left_to_others(registry: Registry, others: Iterable[Ancestor], tainted: Collection[str]) -> Iterator[str]:
    for run in others:
        yield f"{run.folder.path} has seen them too, but is no night of this model. Remove it, or let its model forget."
    for model, records in records_in(registry.base).items():
        if model != registry.model_name and any(
            x.run_name in tainted and x.decision != "withdrawn" for x in records.candidates
        ):
            yield f"The model {model} has promoted a withdrawn run, and may serve it. Let it forget them too."


def _forget(
    config: RunConfig, where: Sequence[str], files: Sequence[str], unknown: Unknown | None, dry_run: bool
) -> Forgotten:
    registry = Registry.of(config.output)
    records = registry.read()
    config, runs = _with_known_data(config, records), _runs_of(registry, records)
    ban = find_ban(Request.parse(files, where), config, records, runs)
    lines, taught_outside = _outsiders(registry, runs, ban.hashes)
    unknown = unknown or ("keep" if records.is_erasing and not ban.documents else None)
    tainted = _tainted(runs, ban.hashes, unknown, lines, taught_outside)
    others = {
        line[at].run_name: line[at]
        for line in lines.values()
        for at in range(len(line))
        if line[at].run_name not in tainted and any(x.run_name in {*tainted, *taught_outside} for x in line[at:])
    }
    gates = _clean_gates(registry, records, ban.hashes, dry_run)
    fresh = [x.run_name for x in records.candidates if x.run_name in tainted and x.decision != "withdrawn"]
    withdrawn = [*dict.fromkeys([*(records.forgettings[-1].withdrawn if records.is_erasing else ()), *fresh])]
    not_reached = [
        f"{path} still holds them. Nights leave them out, but only you can delete them." for path in ban.holders
    ]
    not_reached += [f"Not searched: {why}" for why in ban.unread]
    not_reached += _left_to_others(registry, others.values(), tainted)

    def forgotten(before: Records) -> Records:
        if before.candidates != records.candidates or before.gate_sets != records.gate_sets:
            raise HeadraceError("The registry has changed meanwhile, so nothing is forgotten yet. Run this again.")
        after = before.with_withdrawn(tainted, lambda each: each.step in registry.run_folder(each).checkpoint_steps())
        for name, gate in gates.items():
            after = after.with_gate_replaced(name, gate)
        is_news = fresh or ban_name(ban.hashes) != before.ban
        done = Forgetting(at=now(), documents=ban.documents, withdrawn=tuple(withdrawn), others=tuple(others))
        news = [done] if is_news else []
        return after.replace(ban=ban_name(ban.hashes), forgettings=(*before.forgettings, *news), is_erasing=True)

    if not dry_run:
        write_ban(registry.folder, ban.hashes)
    after = forgotten(records) if dry_run else registry.change(forgotten)
    # A night that has copied its data and not yet begun to train is known to nothing but its folder.
    nights = _nights_in(registry)
    judged = {each.run.folder.path for each in runs}
    begun = [x.path.rpartition("/")[2] for x in nights if x.path not in judged and storage.list_folder(x.path).folders]
    erasure = find_copies(config, after, ban.hashes, {*tainted, *begun}, nights)
    not_reached += [
        f"The tokenizer {path} stays, as the settings name it. It may hold pieces of them." for path in erasure.spared
    ]
    champion = after.champion.run_name if after.champion else None
    result = Forgotten(ban.documents, withdrawn, erasure.paths, champion, not_reached)
    if dry_run:
        return result
    _require_no_live_night(registry, config)  # one that began just before the ban would not know of it
    publication, in_use = erase(erasure, config)
    registry.change(lambda records: records.replace(is_erasing=False))
    if in_use:
        not_reached.append(f"A live run uses {listed(in_use, 3)}, so that is erased when it has ended.")
    erased = [*itertools.filterfalse({*in_use}.__contains__, erasure.paths)]
    return result._replace(erased=erased, publication=publication)


def forget(
    config: RunConfig,
    where: Sequence[str] = (),
    files: Sequence[str] = (),
    unknown: Unknown | None = None,
    dry_run: bool = False,
) -> Forgotten:
    """With both `where` and `files`, it takes the documents of those files that meet the conditions."""
    registry = Registry.of(config.output)
    if not storage.stat(registry.path):
        raise SettingsError(f"{registry.folder} has no model yet. Check model_name and base_output_directory.")
    if not where and not files and not registry.read().is_erasing:
        raise SettingsError("Say what to forget, as with --where customer=acme or --files 'docs/acme/*'.")
    if not dry_run:
        _require_no_live_night(registry, config)
    with contextlib.nullcontext() if dry_run else owning(f"{registry.folder}/forgetting"):
        return _forget(config, where, files, unknown, dry_run)
