"""`compare`: its false positive rate, its power and its verdicts."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import toys
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import whyrl
from whyrl.evaluation.pairing import FALSE_POSITIVE_RATE, Pairing
from whyrl.stats.paired import TAIL_PROBABILITY, estimate_mean, estimate_rate_change
from whyrl.workflows.compare import CompareConfig, run_compare

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
from compare_errors import RULE, SCENARIOS, build_episodes, create_sampler

NULL_SCENARIOS = [name for name in SCENARIOS if name.startswith(("Equal,", "Exactly"))]


def sample_pairings(scenario, seed_count, trial_count):
    rng = np.random.default_rng(7)
    for _ in range(trial_count):
        old = build_episodes(*scenario.sample_old(rng, seed_count))
        yield Pairing(old, build_episodes(*scenario.sample_new(rng, seed_count)), RULE)


def create_pairing(differences, attempt_count=1):
    no_failures = np.zeros(len(differences), bool)
    old = build_episodes(np.full(len(differences), 10.0), no_failures)
    new = build_episodes(10 + np.array(differences, float), no_failures)
    return Pairing(old, new, RULE, attempt_count)


@pytest.mark.parametrize(("seed_count", "trials_per_scenario"), [(1, 50), (5, 200), (20, 150), (200, 50)])
def test_equal_agents_regress_no_more_often_than_the_stated_level(seed_count, trials_per_scenario):
    decisions = [
        pairing.regressed(scenario.max_drop, scenario.max_failure_rise)
        for scenario in map(SCENARIOS.get, NULL_SCENARIOS)
        for pairing in sample_pairings(scenario, seed_count, trials_per_scenario)
    ]
    assert sum(decisions) <= stats.binom.ppf(0.95, len(decisions), FALSE_POSITIVE_RATE)


@pytest.mark.parametrize(
    ("name", "seed_count", "min_power"),
    [
        ("Return lower by 4", 5, 0.85),
        ("Return lower by 1", 20, 0.75),
        ("Failures from 10% to 50%, each losing 10", 20, 0.6),
        ("Failures from 10% to 20%, at no loss", 200, 0.65),
    ],
)
def test_real_regressions_are_reported(name, seed_count, min_power):
    pairings = sample_pairings(SCENARIOS[name], seed_count, 80)
    assert np.mean([pairing.regressed(0, 0) for pairing in pairings]) >= min_power


@pytest.mark.parametrize("count", [5, 8, 10])
def test_the_level_is_exact_over_all_signs(count):
    sizes = np.random.default_rng(count).lognormal(size=count)
    signs = 1 - 2 * ((np.arange(2**count)[:, None] >> np.arange(count)) & 1)
    rate = np.mean([estimate_mean(row * sizes).high < 0 for row in signs])
    assert 0 < rate <= max(TAIL_PROBABILITY, 2.0**-count)


def test_the_interval_of_normal_samples_is_close_to_students():
    values = np.random.default_rng(0).normal(3, 2, 200)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert estimate_mean(values)[1:] == pytest.approx(tuple(expected), abs=0.02)


@given(st.integers(0, 30), st.integers(0, 30), st.integers(0, 200))
def test_the_rate_interval_agrees_with_mcnemars_exact_test(rise_count, fall_count, unchanged_count):
    change = estimate_rate_change(rise_count, fall_count, max(1, rise_count + fall_count + unchanged_count))
    assert -1 <= change.low <= change.value <= change.high <= 1
    assert (change.low > 0) == (stats.binom.sf(rise_count - 1, rise_count + fall_count, 0.5) < 0.025)


@pytest.mark.parametrize(("rise_rate", "fall_rate"), [(0.01, 0), (0.1, 0), (0.3, 0.1), (0.5, 0.4), (0.9, 0)])
@pytest.mark.parametrize("count", [5, 20])
def test_the_rate_interval_holds_its_level_at_the_threshold(count, rise_rate, fall_rate):
    outcomes = [
        (rise_count, fall_count, count - rise_count - fall_count)
        for rise_count in range(count + 1)
        for fall_count in range(count + 1 - rise_count)
        if estimate_rate_change(rise_count, fall_count, count).low > rise_rate - fall_rate
    ]
    distribution = stats.multinomial(count, [rise_rate, fall_rate, 1 - rise_rate - fall_rate])
    assert sum(map(distribution.pmf, outcomes)) <= TAIL_PROBABILITY


def test_a_repair_divides_the_significance_level_between_its_attempts():
    assert create_pairing([1] * 7 + [0] * 33, attempt_count=2).improved
    assert create_pairing([1] * 6 + [0] * 34).improved
    assert not create_pairing([1] * 6 + [0] * 34, attempt_count=2).improved
    assert not create_pairing([1] * 4 + [0] * 36).improved


def test_rounding_in_a_log_is_no_regression():
    assert not create_pairing([-1e-7] * 20).regressed(0, 0)
    assert create_pairing([-1e-3] * 20).regressed(0, 0)


@pytest.mark.parametrize(
    ("seeds", "expected_status", "expected_headline"),
    [("0", 0, "Too few seeds to tell"), ("0-4", 1, "The new agent has regressed")],
)
def test_too_few_seeds_are_named_in_the_headline(invoke, seeds, expected_status, expected_headline):
    agents = ("toys:select_balancing_action", "toys:select_wait")
    options = ("--env", "CartPole-v1", "--seeds", seeds, "--workers", 1, "--json")
    output = invoke("compare", *agents, *options, status=expected_status).stdout
    result = json.loads(output, parse_constant=pytest.fail)
    assert result["headline"].startswith(expected_headline)
    assert (result["return_change"]["high"] is None) == (seeds == "0")


@pytest.mark.parametrize(
    ("differences", "max_drop", "expected"),
    [
        ([-5] * 4, 0, "too_few_seeds"),
        ([5] * 4, 0, "too_few_seeds"),
        ([-5] * 4 + [1], 0, "too_few_seeds"),
        ([-5] * 20, 4.9, "regressed"),
        ([-5] * 20, 5, "worse_within_thresholds"),
        ([5] * 20, 0, "better"),
    ],
)
def test_verdicts(differences, max_drop, expected):
    assert create_pairing(differences).get_verdict(max_drop, 0) == expected


@pytest.mark.parametrize("fail", [None, "not terminated"])
def test_with_no_failure_rule_failures_are_unknown(fail):
    result = whyrl.compare(
        toys.select_forward, toys.select_back_and_forth, toys.CorridorEnv, range(20), fail=fail, workers=1
    )
    assert result.regressed
    assert ("failures unknown" in result.to_document().title) == (fail is None)
    assert result.to_json()["old"]["failure_rate"] == (None if fail is None else 0)


def test_logs_without_common_seeds_are_refused():
    episodes = build_episodes(*create_sampler()(np.random.default_rng(0), 20))
    unseeded = episodes.with_items(replace(episode, seed=None) for episode in episodes)
    for old, new in [(unseeded, unseeded), (episodes[:10], episodes[10:])]:
        with pytest.raises(whyrl.InputError, match="same reset seeds"):
            run_compare(old, new, (), CompareConfig())


def test_a_nan_threshold_is_refused():
    with pytest.raises(whyrl.InputError, match="`max_drop` must be a number"):
        CompareConfig(max_drop=float("nan"))
