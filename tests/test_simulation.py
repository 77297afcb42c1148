"""Recording and branching through `Simulator`."""

import os
import random
import sys

import gymnasium as gym
import numpy as np
import pytest
import toys
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import whyrl
from whyrl.core.branch import Branch, Capabilities
from whyrl.core.budget import Budget, BudgetedRunner
from whyrl.core.episode import Window
from whyrl.core.errors import ReplayError
from whyrl.core.intervention import FixedActions, RandomActions
from whyrl.core.seeding import Stream
from whyrl.runners import registry
from whyrl.runners.base import JobRunner


class RandomMemoryAgent(whyrl.Agent):
    """Has memory and randomness, and takes only legal actions."""

    def act(self, observation, memory=None, mask=None, rng=None):
        memory = (memory or 0) + int(rng.integers(3))
        legal = np.arange(2) if mask is None else np.flatnonzero(mask)
        return legal[memory % len(legal)], memory


@pytest.mark.parametrize(
    ("agent", "env"),
    [
        ("lunar-lander", "LunarLander-v3"),
        (RandomMemoryAgent(), "CartPole-v1"),
        (RandomMemoryAgent(), "Taxi"),
        (RandomMemoryAgent(), "FrozenLake-v1"),
        (lambda observation: random.randrange(3), toys.GlobalNoiseEnv),
        (lambda observation: -observation[2:], "Pendulum-v1"),
    ],
)
def test_a_branch_that_changes_nothing_changes_the_return_by_exactly_zero(agent, env):
    with whyrl.Simulator(whyrl.load_agent(agent), env, workers=1) as simulator:
        episodes = simulator.record(range(4))
        simulator.replay(episodes)
        branches = []
        for episode in episodes:
            window = Window(episode.length // 3, episode.length)
            branches += [
                Branch(episode, window),
                Branch(episode, window, FixedActions(episode.actions[window.start :])),
            ]
        assert not simulator.measure_effects(branches).any()


def test_recording_matches_a_plain_gymnasium_loop():
    (episode,) = whyrl.record(lambda observation: int(observation[2] > 0), "CartPole-v1", 7)
    env = gym.make("CartPole-v1")
    observations = [env.reset(seed=7)[0]]
    done = False
    while not done:
        observation, _, done, _, _ = env.step(int(observations[-1][2] > 0))
        observations.append(observation)
    assert np.array_equal(episode.observations, observations)
    assert episode.total_reward == len(observations) - 1


@given(st.integers(0, 39), st.integers(1, 6), st.integers(0, 50))
def test_random_actions_are_legal_and_a_single_step_differs(start, width, draw):
    with whyrl.Simulator(RandomMemoryAgent(), toys.MaskedEnv, workers=1) as simulator:
        (episode,) = simulator.record(1)
        window = Window(start, start + width)
        (result,) = simulator.run_branches([Branch(episode, window, RandomActions(0, Stream.SEARCH, draw))])
    assert episode.masks[start + np.arange(len(result.actions)), result.actions].all()
    assert width > 1 or result.actions[0] != episode.actions[start]


def test_fresh_noise_keeps_the_prefix_and_is_repeatable():
    with whyrl.Simulator(whyrl.load_agent(toys.select_wait), toys.PlantedStepEnv, workers=1) as simulator:
        (episode,) = simulator.record(0)
        decoy = toys.PlantedStepEnv.get_critical_step(0) + 5
        noisy = [
            Branch(episode, Window(t, t), None, (draw,))
            for t, draw in ((0, 1), (0, 1), (0, 2), (decoy + 1, 1))
        ]
        first, again, other, late = simulator.measure_effects(noisy)
    assert 0 < first == again != other
    assert late == 0


def test_the_callers_generators_are_left_alone():
    np.random.seed(1)
    expected = np.random.random()
    np.random.seed(1)
    whyrl.record(toys.select_wait, toys.GlobalNoiseEnv, range(2))
    assert np.random.random() == expected


def test_another_agent_is_caught_by_the_replay():
    episodes = whyrl.record(toys.select_wait, toys.PlantedStepEnv, 0)
    with (
        whyrl.Simulator(whyrl.load_agent(lambda observation: 2), toys.PlantedStepEnv) as simulator,
        pytest.raises(ReplayError, match="step 0, in the action"),
    ):
        simulator.replay(episodes)


def test_dict_observations_are_named():
    class DictObservationEnv(gym.ObservationWrapper):
        def __init__(self):
            super().__init__(gym.make("FrozenLake-v1"))
            self.observation_space = spaces.Dict(cell=spaces.Discrete(16), wind=spaces.Box(0, 1, (2,)))

        def observation(self, cell):
            return {"cell": cell, "wind": np.full(2, 0.5, np.float32)}

    episodes = whyrl.record(lambda observation: 1, DictObservationEnv, 0)
    assert episodes.observation.names == ("cell", "wind_0", "wind_1")
    assert episodes[0].observations[0].tolist() == [0, 0.5, 0.5]


def test_an_agent_that_cannot_be_copied_runs_on_one_core(monkeypatch):
    zeros = (0 for _ in range(10**6))
    with whyrl.Simulator(
        whyrl.load_agent(lambda observation: next(zeros)), toys.PlantedStepEnv, workers=2
    ) as simulator:
        assert len(simulator.record(range(5))) == 5
        assert "One core was used" in simulator.notes[0]


@pytest.mark.parametrize(
    ("agent", "env", "message"),
    [
        (lambda observation: 7, "CartPole-v1", "returned 7, which is not an action of Discrete"),
        (lambda observation: 0.5, "CartPole-v1", "returned 0.5"),
        (lambda observation: [0.0, 1.0], "Pendulum-v1", "not an action of Box"),
        (lambda observation: [np.nan], "Pendulum-v1", "NaN action at step 0"),
        (lambda observation: observation[9], "CartPole-v1", "The agent raised IndexError"),
        (toys.select_wait, "CartPol-v1", "Did you mean CartPole-v1"),
        (toys.select_wait, lambda: 3, "not a gymnasium.Env"),
        (toys.select_wait, None, "needs its environment"),
    ],
)
def test_invalid_agents_and_environments_are_reported(agent, env, message):
    with pytest.raises(whyrl.InputError, match=message):
        whyrl.record(agent, env, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="snapshots are forks")
@pytest.mark.parametrize("has_external_state", [False, True])
def test_snapshots_give_what_replay_gives_and_are_dropped_where_they_would_not(
    has_external_state, tmp_path, monkeypatch
):
    class StepCountingEnv(toys.PlantedStepEnv):
        """With `has_external_state`, its clock lives in a file, which a fork does not copy."""

        steps = 0

        def reset(self, **settings):
            (tmp_path / "clock").write_text("0")
            return super().reset(**settings)

        def step(self, action):
            StepCountingEnv.steps += 1
            if has_external_state:
                self.t = int((tmp_path / "clock").read_text()) % self.length
            (tmp_path / "clock").write_text(str(self.t + 1))
            return super().step(action)

    results = []
    for threshold in (np.inf, 0):
        monkeypatch.setattr("whyrl.runners.simulator._MIN_SNAPSHOT_SECONDS", threshold)
        with whyrl.Simulator(
            whyrl.load_agent(toys.select_occasional_jump), StepCountingEnv, workers=1
        ) as simulator:
            (episode,) = simulator.record(3)
            StepCountingEnv.steps = 0
            intervention = RandomActions(0, Stream.SEARCH)
            branch_results = simulator.run_branches(
                [Branch(episode, Window(t, t + 2), intervention, (t,)) for t in range(30, 5, -1)]
            )
            results.append([(result.ending.total_reward, *result.actions) for result in branch_results])
    assert results[0] == results[1]
    assert (StepCountingEnv.steps >= 25 * 40) == has_external_state


def test_a_missing_simulator_names_its_install_command(monkeypatch):
    def raise_import_error(entry_point):
        raise gym.error.DependencyNotInstalled("MuJoCo is not installed")

    monkeypatch.setattr("whyrl.envs.factory.load_env_creator", raise_import_error)
    with pytest.raises(whyrl.InputError, match=r'pip install "gymnasium\[mujoco\]"'):
        whyrl.record(toys.select_wait, "Hopper-v5", 0)


def run_random_branches(workers):
    """Return the episodes' digests, the branches' returns, and the simulator's counts."""
    with whyrl.Simulator(RandomMemoryAgent(), "CartPole-v1", workers=workers) as simulator:
        episodes = simulator.record(range(5))
        intervention = RandomActions(0, Stream.SEARCH)
        branches = [
            Branch(episode, Window(step, step + 2), intervention, (step,))
            for episode in episodes
            for step in (5, 0, 3)
        ]
        returns = [result.ending.total_reward for result in simulator.run_branches(branches)]
        assert (simulator.branches, simulator.steps) == (15, sum(returns))  # each step pays 1
        return [episode.digest for episode in episodes], returns


def test_results_do_not_depend_on_the_worker_count():
    assert run_random_branches(workers=1) == run_random_branches(workers=2)


def test_a_registered_runner_receives_every_job(monkeypatch):
    job_types = set()

    class ReversedRunner(JobRunner):
        def __init__(self, serial_runner, config):
            self.serial_runner = serial_runner
            self.capabilities = serial_runner.capabilities

        def iterate_results(self, jobs, label):
            for index, job in reversed(list(enumerate(jobs))):
                job_types.add(type(job).__name__)
                if isinstance(job, Branch):
                    yield index, self.serial_runner.run_branches([job])[0]
                else:
                    yield index, job.run(self.serial_runner)

    expected = run_random_branches(workers=1)
    monkeypatch.setattr(registry, "RUNNER_FACTORIES", [ReversedRunner, *registry.RUNNER_FACTORIES])
    assert run_random_branches(workers=1) == expected
    assert job_types == {"RecordJob", "Branch"}


@pytest.mark.parametrize("field", [{"noise": (1,)}, {"keep": True}])
def test_a_branch_that_needs_a_missing_capability_is_refused(field):
    with whyrl.Simulator(RandomMemoryAgent(), "CartPole-v1", workers=1) as simulator:
        branch = Branch(simulator.record(0)[0], Window(0, 1), **field)
        simulator.capabilities = Capabilities(exact_replay=False, reseeding=False, closed_loop=False)
        for run_branches in (simulator.measure_effects, BudgetedRunner(simulator, Budget()).run_branches):
            with pytest.raises(ValueError, match=next(iter(field))):
                run_branches([branch])


class FailingRenderEnv(toys.PlantedStepEnv):
    def __init__(self, fault, render_modes=("rgb_array",), render_mode=None):
        super().__init__()
        self.fault = fault
        self.metadata = {"render_modes": render_modes}
        self.render_mode = render_mode

    def render(self):
        if self.fault == "crash":
            os._exit(1)
        if self.fault == "raise":
            raise RuntimeError("no display")
        self.np_random.random()  # which changes the later observations
        return np.zeros((8, 8, 3), np.uint8)


@pytest.mark.skipif(sys.platform != "linux", reason="an instance renders in a fork")
@pytest.mark.parametrize(
    ("env", "env_args", "expected_note"),
    [
        (FailingRenderEnv, {"fault": "raise"}, "RuntimeError: no display"),
        (FailingRenderEnv("crash", render_mode="rgb_array"), {}, "crashed"),
        (FailingRenderEnv("diverge", render_mode="rgb_array"), {}, "diverged"),
        (lambda: FailingRenderEnv("raise"), {}, "render_mode"),
        (FailingRenderEnv("raise", (), "rgb_array"), {}, None),
        (toys.PlantedStepEnv, {}, None),
    ],
)
def test_missing_frames_are_explained_if_the_environment_declares_rendering(env, env_args, expected_note):
    with whyrl.Simulator(whyrl.load_agent(toys.select_wait), env, env_args=env_args, workers=1) as simulator:
        (episode,) = simulator.record(0)
        for _ in range(2):
            assert simulator.render_episode(episode, [0, 5]) == {}
        if expected_note is None:
            assert simulator.notes == []
        else:
            (note,) = simulator.notes
            assert expected_note in note
