"""Successive halving, and the statistics that are not delegated to SciPy, against SciPy."""

import numpy as np
import pytest
from scipy.stats import binomtest, permutation_test

from whyrl.stats.halving import HalvingRound, run_successive_halving
from whyrl.stats.intervals import bootstrap_mean, bootstrap_ratio, compute_wilson_interval
from whyrl.stats.significance import compute_paired_p_value


def test_successive_halving_samples_only_the_survivors():
    rounds = []

    def run_round(arms, round_index):
        rounds.append(list(arms))
        return HalvingRound([(-abs(arm - 5), arm) for arm in arms], len(arms) // 2, round_index == 2)

    assert run_successive_halving(range(8), run_round) == [(0, 5)]
    assert rounds == [list(range(8)), [5, 4, 6, 3], [5, 4]]


def test_successive_halving_stops_when_every_arm_is_eliminated():
    assert run_successive_halving("abc", lambda arms, round_index: HalvingRound([], 2, False)) == []


@pytest.mark.parametrize(("event_count", "trial_count"), [(0, 1), (0, 20), (7, 24), (160, 160)])
def test_the_wilson_interval_equals_scipys(event_count, trial_count):
    expected = binomtest(event_count, trial_count).proportion_ci(method="wilson")
    assert compute_wilson_interval(event_count, trial_count)[1:] == pytest.approx(tuple(expected), abs=1e-7)


def test_the_sign_flip_test_approximates_scipys_exact_one():
    differences = np.random.default_rng(0).normal(0.3, size=12)
    expected = permutation_test((differences,), np.mean, permutation_type="samples", alternative="greater")
    assert compute_paired_p_value(differences) == pytest.approx(expected.pvalue, abs=0.01)


@pytest.mark.filterwarnings("error")
def test_the_bootstrap_accepts_degenerate_samples():
    assert bootstrap_mean(np.array([3.0])) == (3, 3, 3)
    assert bootstrap_mean(np.full(5, 3.0)) == (3, 3, 3)
    assert bootstrap_ratio(np.array([0.0, 0.0, 4.0]), np.array([0.0, 0.0, 2.0])) == (2, 2, 2)
    assert bootstrap_ratio(np.ones(3), np.zeros(3)) is None
