"""How sure the difference between two models is, from their scores on the same documents."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from tpu_jobs.document_scores import document_numbers

Numbers = npt.NDArray[np.number[Any]]

_RESAMPLES, _RESAMPLES_AT_ONCE = 2000, 250
_MOST_UNITS = 5000  # more documents are drawn in fixed groups, which keeps the variance and bounds the time


class Difference(NamedTuple):
    difference: float  # in bits per byte
    interval: tuple[float, float] | None  # of 95%; one document gives none


def _ratio_and_error(bits: Numbers, sizes: Numbers) -> tuple[Numbers, Numbers]:
    total = np.maximum(sizes.sum(-1), 1)
    ratio = bits.sum(-1) / total
    return ratio, np.sqrt(np.square(bits - ratio[..., None] * sizes).sum(-1)) / total


def paired_difference(extra_bits: Numbers, sizes: Numbers, seed: int = 0) -> Difference:
    """A bootstrap over documents of summed bits over summed bytes.

    Each resample is divided by its own standard error. A few long documents hold much of a set, and plain
    percentiles would then give too narrow an interval."""
    units = np.arange(len(sizes)) % _MOST_UNITS
    bits, sizes = np.bincount(units, extra_bits), np.bincount(units, sizes)
    ratio, error = map(float, _ratio_and_error(bits, sizes))
    if len(sizes) < 2:
        return Difference(ratio, None)
    rng = np.random.default_rng(seed)
    deviations = []
    for _ in range(_RESAMPLES // _RESAMPLES_AT_ONCE):
        drawn = rng.integers(len(sizes), size=(_RESAMPLES_AT_ONCE, len(sizes)))
        ratios, errors = _ratio_and_error(bits[drawn], sizes[drawn])
        deviations.append(np.abs(ratios - ratio) / np.maximum(errors, 1e-3 * error or 1))
    reach = float(np.quantile(np.concatenate(deviations), 0.95)) * error
    return Difference(ratio, (ratio - reach, ratio + reach))


def plain_difference(extra: Numbers, sizes: Numbers) -> Difference:
    """With a normal interval. Where nearly all items are alike, as right answers are, a resample without the few
    others has no error of its own, and the bootstrap's interval no end."""
    ratio, error = map(float, _ratio_and_error(extra, sizes))
    if len(sizes) < 2:
        return Difference(ratio, None)
    reach = (1.96 + 3 / (len(sizes) - 1)) * error * (len(sizes) / (len(sizes) - 1)) ** 0.5  # about Student's t
    return Difference(ratio, (ratio - reach, ratio + reach))


def compare(mine: npt.NDArray[np.void], theirs: npt.NDArray[np.void], only_shared: bool = False) -> Difference | None:
    """Takes each model's document scores. None for a set without text.

    `only_shared` is for conversations, of which one model's tokenizer may find more too long than the other's."""
    both = np.concatenate([mine, theirs])
    places, numbers = document_numbers(both)
    if only_shared:
        is_shared = np.bincount(numbers)[numbers] == 2
        return compare(mine[is_shared[: len(mine)]], theirs[is_shared[len(mine) :]])
    signs = np.repeat([1, -1], [len(mine), len(theirs)])
    sizes = np.zeros(len(places))
    np.maximum.at(sizes, numbers, both["bytes"])  # a document of one token has a score only with BOS or EOS
    return paired_difference(np.bincount(numbers, signs * both["bits"]), sizes) if sizes.any() else None
