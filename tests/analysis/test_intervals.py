import numpy as np
import pytest
from scipy import stats

from fedsim_des.analysis.intervals import Sample, ratio, typical


def cut(amounts, limit=np.inf):
    amounts = np.asarray(amounts, float)
    return Sample(np.minimum(amounts, limit), amounts <= limit)


def test_without_misses_the_intervals_are_students_on_logarithms():
    slow, fast = np.random.default_rng(0).lognormal(3, 1, (2, 7))
    alone, both = stats.ttest_1samp(np.log(slow), 0), stats.ttest_rel(np.log(slow), np.log(fast))
    assert typical(cut(slow)) == pytest.approx([stats.gmean(slow), *np.exp(alone.confidence_interval())])
    assert ratio(cut(slow), cut(fast)) == pytest.approx([stats.gmean(slow / fast), *np.exp(both.confidence_interval())])


def test_with_misses_the_estimate_is_scipys_censored_fit():
    sample = cut(np.random.default_rng(1).lognormal(3, 1, 30), limit=30)
    assert 5 < (~sample.reached).sum() < 15
    mean, _ = stats.norm.fit(stats.CensoredData.right_censored(np.log(sample.amounts), ~sample.reached))
    assert typical(sample).estimate == pytest.approx(np.exp(mean), rel=1e-3)


@pytest.mark.parametrize("seeds", [3, 5, 20])
@pytest.mark.parametrize("missing", [0, 0.15, 0.35])
@pytest.mark.parametrize("law", [stats.lognorm(1), stats.gamma(4)], ids=["lognormal", "gamma"])
def test_intervals_cover_the_truth_about_95_times_in_100(law, missing, seeds):
    rng, limit, truth = np.random.default_rng(seeds), law.ppf(1 - missing), np.exp(law.expect(np.log))
    slow = law.rvs((1000, seeds), random_state=rng)
    fast = slow / 1.5 * rng.lognormal(0, 0.3, slow.shape)
    alone = np.array([typical(cut(row, limit)) for row in slow])
    both = np.array([ratio(cut(one, limit), cut(other, limit)) for one, other in zip(slow, fast, strict=True)])
    assert 0.915 <= np.mean((alone[:, 1] <= truth) & (truth <= alone[:, 2])) <= 0.99
    assert 0.915 <= np.mean(~((both[:, 1] > 1.5) | (both[:, 2] < 1.5))) <= 0.99


def test_when_most_seeds_miss_there_is_only_a_lower_bound():
    mostly_missed, reached = cut([90, 95, 500, 500, 500, 500], limit=100), cut([9, 10, 11, 10, 9, 11])
    estimate, low, high = typical(mostly_missed)
    assert estimate == high == np.inf
    assert 90 < low < 100
    assert ratio(mostly_missed, reached)[::2] == (np.inf, np.inf)
    assert 8 < ratio(mostly_missed, reached).low < 10
    assert ratio(reached, mostly_missed)[:2] == (0, 0)
    assert np.isnan(ratio(mostly_missed, mostly_missed)).all()


def test_one_seed_has_no_interval_and_equal_seeds_have_an_exact_one():
    assert typical(cut([30])) == pytest.approx([30, np.nan, np.nan], nan_ok=True)
    assert typical(cut([30, 30, 30])) == (30, 30, 30)


def test_a_seed_that_starts_at_the_target_does_not_zero_the_mean():
    assert typical(cut([0, 0])) == (0, 0, 0)
    assert typical(cut([0, 2, 16])).estimate == 4


def test_many_seeds_are_left_out_in_folds():
    amounts = np.random.default_rng(2).lognormal(0, 1, 2000)
    assert np.log(typical(cut(amounts)).high / stats.gmean(amounts)) == pytest.approx(1.96 / 2000**0.5, rel=0.2)
