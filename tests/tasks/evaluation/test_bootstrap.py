import numpy as np
import pytest
import scipy.stats

from tasks.evaluation.bootstrap import paired_difference


def documents(rng, count, gap=0.0):
    """Lengths as uneven as a crawl's, and a difference that varies between documents and within them."""
    sizes = np.ceil(rng.lognormal(7, 1.1, count))
    return sizes * (gap + 0.02 * rng.normal(size=count)) + np.sqrt(sizes) * rng.normal(size=count), sizes


def test_the_interval_covers_zero_95_times_in_100_for_equally_good_models():
    rng = np.random.default_rng(5)
    intervals = [paired_difference(*documents(rng, 100), seed).interval for seed in range(2000)]
    covered = np.mean([low <= 0 <= high for low, high in intervals])
    print(f"covered: {covered:.1%}")
    assert 0.935 <= covered <= 0.965


@pytest.mark.parametrize("count", [2000, 12_000])
def test_a_real_gap_is_found_as_scipy_s_bootstrap_finds_it(count):
    bits, sizes = documents(np.random.default_rng(1), count, gap=0.01)
    found = paired_difference(bits, sizes)
    options = {"paired": True, "n_resamples": 1000, "method": "percentile", "batch": 100, "rng": 0}
    low, high = scipy.stats.bootstrap(
        (bits, sizes), lambda a, b, axis: a.sum(axis) / b.sum(axis), **options
    ).confidence_interval
    assert found.difference == pytest.approx(bits.sum() / sizes.sum()) and found.interval[0] > 0
    assert found.interval == pytest.approx((low, high), abs=0.1 * (high - low))


def test_the_same_model_differs_by_nothing_and_one_document_gives_no_interval():
    assert paired_difference(np.zeros(9), np.arange(9)) == (0, (0, 0))
    assert paired_difference(np.ones(1), np.array([4])) == (0.25, None)
