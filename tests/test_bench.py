"""`bench`: the contract of every explainer, checkpoints, and the comparison of surrogates."""

import json

import numpy as np
import pytest
import toys

import whyrl
from whyrl.core.episode import Window
from whyrl.evaluation.stability import measure_stability
from whyrl.explainers import METHODS
from whyrl.explainers.base import Explanation
from whyrl.surrogates.lockstep import record_in_lockstep

EPISODE_LENGTH = 16
DECISIVE_STEP = 9
#: Where the mean importance must peak. A recurrent method may weight any later step, so it is not listed.
EXPECTED_PEAKS = {
    **dict.fromkeys(("effect", "exhaustive", "highlights", "trust", "integrated-gradients"), (8, 9, 10)),
    "rudder": (8,),  # the step that leads to the decisive state
}


class FixedStepEnv(toys.PlantedStepEnv):
    """PlantedStepEnv without its decoy reward, and with the same decisive step for every seed."""

    def __init__(self):
        super().__init__(length=EPISODE_LENGTH)

    @staticmethod
    def get_critical_step(seed, length):
        return DECISIVE_STEP

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward if terminated else 0.0, terminated, truncated, info


class ActionValueAgent(whyrl.Agent):
    """Jumps depending on the noise feature, so that the state at the cue determines the return."""

    def act(self, observation, memory=None, mask=None, rng=None):
        return toys.select_occasional_jump(observation), None

    def action_values(self, observation):
        return np.array([0, 20, 5]) * observation[1]


def open_simulator(agent, env):
    return whyrl.Simulator(whyrl.load_agent(agent), env, workers=1)


@pytest.fixture(scope="module")
def simulator():
    with open_simulator(ActionValueAgent(), FixedStepEnv) as simulator:
        yield simulator


@pytest.fixture(scope="module")
def training_episodes(simulator):
    return simulator.record(range(100, 400))


@pytest.fixture(scope="module")
def episodes(simulator):
    return simulator.record(range(20))


@pytest.mark.parametrize("method", [name for name in METHODS if name != "mask"])
def test_every_method_meets_the_contract_and_finds_the_decisive_step(
    simulator, training_episodes, episodes, method
):
    explainer = whyrl.explainer(method, window=3).fit(training_episodes, simulator)
    explanations = explainer.explain(episodes, simulator)
    for explanation, repeated in zip(explanations, explainer.explain(episodes, simulator), strict=True):
        assert explanation.importance.shape == (EPISODE_LENGTH,)
        assert (explanation.importance >= 0).all()
        assert explanation.window.stop - explanation.window.start == 3
        assert np.array_equal(explanation.importance, repeated.importance)
    if method in EXPECTED_PEAKS:
        mean_importance = np.mean([explanation.importance for explanation in explanations], axis=0)
        assert mean_importance.argmax() in EXPECTED_PEAKS[method]


def test_action_values_are_fitted_for_an_agent_that_has_none():
    seeds = range(30)
    with open_simulator(toys.select_idle, toys.SteeringEnv) as simulator:
        episodes = simulator.record(seeds)
        explainer = whyrl.explainer("highlights", window=1, keep=1).fit(episodes, simulator)
        starts = [explanation.window.start for explanation in explainer.explain(episodes, simulator)]
    assert starts == [toys.PlantedStepEnv.get_critical_step(seed) for seed in seeds]


@pytest.mark.parametrize(("method", "expected_gap"), [("highlights", 20), ("trust", 20 - 25 / 3)])
def test_scores_are_gaps_between_action_values(simulator, episodes, method, expected_gap):
    scores = whyrl.explainer(method).fit(episodes, simulator).score_steps(episodes, simulator)
    assert scores[0][DECISIVE_STEP] == pytest.approx(expected_gap)


def test_the_mask_learns_to_keep_the_decisive_step():
    with open_simulator(lambda observation: 1, FixedStepEnv) as simulator:
        episodes = simulator.record(range(10))
        mask = whyrl.explainer("mask", window=1, steps=30_000).fit(episodes, simulator)
        windows = {explanation.critical for explanation in mask.explain(episodes)}
        assert windows == {Window(DECISIVE_STEP, DECISIVE_STEP + 1)}
        assert simulator.steps >= 30_000


def test_stability_on_literal_values():
    first = Explanation(np.array([4.0, 2, 0, 0]), Window(0, 2), True)
    second = Explanation(np.array([0.0, 1, 1, 0]), Window(1, 3), True)
    stability = measure_stability([[first], [second], [first]])
    assert stability.distance.value == pytest.approx(2 * (2.5 / 4) / 3)
    assert stability.overlap.value == pytest.approx((0.5 + 1 + 0.5) / 3)


def test_bench_resumes_but_never_reuses_the_runs_of_another_agent(invoke, tmp_path):
    options = ["--env", "toys:PlantedStepEnv", "--seeds", "0-9", "--workers", 1, "-o", "out", "--json"]
    options += ["--method", "effect", "--method", "pca-linear", "--window", 1, "--ablations"]
    options += ["--fit-episodes", 20, "--runs", 2, "--draws", 40]
    first = json.loads(invoke("bench", "toys:select_wait", *options).stdout)
    rows = {row["method"]: row for row in first["methods"]}
    controls = ["exhaustive", "first window", "last window", "random window"]
    assert list(rows) == ["effect", "pca-linear", *controls]
    assert rows["effect"]["share_of_ceiling"]["value"] == 1
    assert rows["effect"]["stability"]["overlap"]["value"] == 1
    assert rows["effect"]["settings"] is None
    assert list(rows["pca-linear"]["settings"]) == ["keep"]
    assert len(rows["pca-linear"]["by_filter"]) == 5
    assert len(rows["pca-linear"]["by_window"]) == 4

    checkpoint_directory = tmp_path / "out/checkpoints"
    checkpoint_paths = sorted(checkpoint_directory.iterdir())
    checkpoint_paths[-1].unlink()  # as if the run had been interrupted
    resumed = json.loads(invoke("bench", "toys:select_wait", *options).stdout)
    assert resumed["methods"][0] == first["methods"][0]  # including its timings, so it did not run again
    assert sorted(checkpoint_directory.iterdir()) == checkpoint_paths

    invoke("bench", "toys:select_occasional_jump", *options)
    assert len(list(checkpoint_directory.iterdir())) == 2 * len(checkpoint_paths)


def test_a_method_that_cannot_run_is_left_out_with_its_reason(monkeypatch):
    monkeypatch.setattr("whyrl.workflows.benchmark.BENCHMARK_METHODS", ["effect", "trust"])
    source = (toys.select_wait, toys.CoinFlipEnv)
    episodes = whyrl.record(*source, seeds=range(2), workers=1)
    result = whyrl.bench(episodes, *source, runs=1, fit_episodes=5, workers=1)
    assert [row["method"] for row in result.to_json()["methods"][:2]] == ["effect", "exhaustive"]
    assert result.notes[0].startswith("trust is left out. Trust needs at least 10 episodes")
    assert "never moved the return" in result.to_html()


def test_surrogates_are_compared_as_policies(invoke):
    source = ("toys:select_balancing_action", "--env", "CartPole-v1", "--max-steps", 30, "--seeds", "0-9")
    rows = json.loads(invoke("bench", *source, "--workers", 1, "--surrogates", "--json").stdout)["surrogates"]
    assert [row["method"] for row in rows[:3]] == ["teacher", "BET", "BET as in the paper"]
    assert rows[0]["mean_return"]["value"] == 30
    assert rows[1]["mean_return"]["value"] == pytest.approx(30, abs=0.1)
    assert all(row["agreement"]["value"] > 0.6 and row["win_rate"]["value"] > 0.5 for row in rows[1:])


def test_lockstep_recording_equals_serial_recording():
    seeds = range(1, 6)
    with open_simulator(toys.select_occasional_jump, toys.PlantedStepEnv) as simulator:
        (episode,) = simulator.record(0)
        bet = whyrl.BET(refine=False).fit(episode.states, episode.actions)
        lockstep_episodes = record_in_lockstep(bet, simulator, seeds)
    serial_episodes = whyrl.record(bet, toys.PlantedStepEnv, seeds, workers=1)
    for lockstep_episode, serial_episode in zip(lockstep_episodes, serial_episodes, strict=True):
        assert lockstep_episode.actions.tolist() == serial_episode.actions.tolist()
