import numpy as np
import pytest
import toys
from scipy import stats

import whyrl
from whyrl.core.branch import BranchResult, BranchRunner, Capabilities
from whyrl.core.episode import Window
from whyrl.stats.intervals import bootstrap_ratio, compute_wilson_interval
from whyrl.stats.significance import compute_paired_p_value


def test_rrd_has_its_closed_form_on_a_planted_step():
    """Any other action at the planted step loses 20, and one step in 40 is planted: RRD is 40."""
    agent = whyrl.load_agent(lambda observation: 1)
    with whyrl.Simulator(agent, toys.PlantedStepEnv, workers=1) as simulator:
        episodes = simulator.record(range(10))
        steps = [toys.PlantedStepEnv.get_critical_step(episode.seed) for episode in episodes]
        windows = {
            "planted": [Window(step, step + 1) for step in steps],
            "decoy": [Window(step + 5, step + 6) for step in steps],
            "nothing": [None] * 10,
        }
        rows = {row.method: row for row in whyrl.fidelity(episodes, windows, simulator, window=1, draws=40)}
    expected = {"planted": 40, "exhaustive search": 40, "nothing": 1, "random window": 1}
    expected |= dict.fromkeys(["decoy", "first window", "last window"], 0)
    assert {method: row.rrd.value for method, row in rows.items()} == pytest.approx(expected)
    assert rows["planted"].share_of_ceiling == pytest.approx((1, 1, 1))


class StepSevenRunner(BranchRunner):
    """A runner with no simulator, in which a branch loses 1 if its window contains step 7."""

    capabilities = Capabilities(exact_replay=False, reseeding=False, closed_loop=False)

    def run_branches(self, branches, label=""):
        self.branches += len(branches)
        results = []
        for branch in branches:
            episode = branch.episode
            start, stop = branch.window
            loss = 1 if start <= 7 < stop else 0
            ending = episode.ending._replace(total_reward=episode.total_reward - loss)
            results.append(BranchResult(ending, episode.actions[start:stop]))
        return results


def test_branching_explainers_and_fidelity_need_only_a_branch_runner():
    episodes = whyrl.record(toys.select_wait, toys.PlantedStepEnv, range(3), workers=1)
    runner = StepSevenRunner()
    windows = [item.critical for item in whyrl.Effect(window=1, budget=60).explain(episodes, runner)]
    assert windows == [Window(7, 8)] * 3
    assert runner.branches <= 60
    rows = {row.method: row for row in whyrl.fidelity(episodes, {"effect": windows}, runner, window=1)}
    assert rows["effect"].effect.value == rows["exhaustive search"].effect.value == 1


@pytest.mark.parametrize("method", ["trust", "mask"])
def test_a_method_that_needs_more_than_branches_refuses_a_bare_runner(method):
    episodes = whyrl.record(toys.select_wait, toys.PlantedStepEnv, range(10), workers=1)
    with pytest.raises(whyrl.InputError, match=r"`simulator` must be .* not StepSevenRunner"):
        whyrl.explainer(method).fit(episodes, StepSevenRunner())


def test_rrd_is_undefined_where_nothing_matters():
    episodes = whyrl.record(toys.select_wait, toys.CoinFlipEnv, range(2), workers=1)
    study = whyrl.explain(
        episodes, toys.select_wait, toys.CoinFlipEnv, budget=50, fidelity=True, risk=False, workers=1
    )
    assert [row.rrd for row in study.fidelity] == [None] * 5
    assert "undefined" in str(study)


def test_windows_of_another_width_are_refused():
    with whyrl.Simulator(whyrl.load_agent(toys.select_wait), toys.PlantedStepEnv, workers=1) as simulator:
        episodes = simulator.record(0)
        with pytest.raises(whyrl.InputError, match="of the width"):
            whyrl.fidelity(episodes, {"too wide": [Window(0, 40)]}, simulator)


@pytest.mark.parametrize(("successes", "trials"), [(0, 10), (7, 60), (60, 60)])
def test_wilson_interval_matches_scipy(successes, trials):
    expected = stats.binomtest(successes, trials).proportion_ci(method="wilson")
    assert compute_wilson_interval(successes, trials)[1:] == pytest.approx(tuple(expected), abs=1e-6)


def test_the_sign_flip_test_matches_the_binomial():
    differences = np.repeat([1.0, -1.0, 0.0], [12, 4, 20])
    expected = stats.binomtest(12, 16, alternative="greater").pvalue
    assert compute_paired_p_value(differences) == pytest.approx(expected, abs=0.006)


def test_the_bootstrap_interval_covers_the_true_ratio():
    rng = np.random.default_rng(0)
    estimates = [bootstrap_ratio(rng.gamma(4, 2, 60), rng.gamma(4, 1, 60)) for _ in range(100)]
    assert 88 <= sum(estimate.low < 2 < estimate.high for estimate in estimates) <= 99
