"""The real launchers and watcher in a simulated cloud: a thousand seeds of faults each, and two days on spot slices."""

import collections
from collections.abc import Iterator

import loky

from benchmarks.data import Corpus
from benchmarks.measuring import Figure

_SEEDS, _SPOT_HOURS = 1000, 48


def _counts_of(launcher: str, seed: int) -> collections.Counter[str]:
    from tests.support.simulation.faults import simulate

    try:
        return simulate(launcher, seed) + collections.Counter(sound=1)
    except Exception as error:
        print(f"  {error!r}. {error.__notes__[-1]}", flush=True)
        return collections.Counter()


def run(corpus: Corpus) -> Iterator[Figure]:
    from tests.support.simulation.faults import LAUNCHERS
    from tests.support.simulation.spot import share_of_paid_time_in_kept_steps

    for launcher in LAUNCHERS:
        each = loky.get_reusable_executor().map(_counts_of, [launcher] * _SEEDS, range(_SEEDS), chunksize=20)
        counts = sum(each, collections.Counter[str]())
        sound, detail = (
            counts.pop("sound", 0),
            ", ".join(f"{count:,.0f} {name}" for name, count in sorted(counts.items())),
        )
        yield Figure(
            f"Share of {_SEEDS:,} seeds in which all holds, {launcher}", sound / _SEEDS, at_least=1, detail=detail
        )
        share, size = share_of_paid_time_in_kept_steps(launcher, _SPOT_HOURS)
        detail = f"checkpoints of {size / 1e9:.0f} GB"
        yield Figure(f"Paid time in kept steps, 8B on spot, {launcher}", share, at_least=0.85, detail=detail)
