"""`repair`: patch or retrain an agent, and measure the gain on seeds that the repair never used."""

from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np

from whyrl.core import seed_allocation
from whyrl.core.episode import Episodes
from whyrl.core.errors import InputError, require_choice, require_count
from whyrl.core.failure import create_failure_rule
from whyrl.core.limits import MAX_FEATURE_COUNT
from whyrl.core.seed_allocation import allocate_seeds, iterate_unused_seeds
from whyrl.envs.factory import EnvSource
from whyrl.evaluation.pairing import Pairing, PenalizedReturn
from whyrl.policies.agent import Agent
from whyrl.policies.patched import PatchedAgent
from whyrl.repairs.patching import PatchSearch
from whyrl.repairs.proposals import is_tabular
from whyrl.repairs.trainable import find_retraining_obstacle
from whyrl.results.repair import RepairResult, sort_by_improvement
from whyrl.runners.simulator import Simulator
from whyrl.workflows.compare import create_paired_clips
from whyrl.workflows.extras import require_extra
from whyrl.workflows.options import RunOptions, require_known_keywords
from whyrl.workflows.replay import require_replay
from whyrl.workflows.sources import open_replay_simulator, require_agent

DEFAULT_SEEDS = range(200)
METHODS = ("patch", "retrain")
RESTARTS = ("critical", "random", "none")
_DEFAULT_PATCH_STEPS = 6_000_000
_DEFAULT_RETRAIN_STEPS = 2_000_000
_DEFAULT_DQN_STEPS = 1_000_000  # DQN learns more from each step, and takes longer over it
_MIN_STEPS = 1000
_MIN_TEST_EPISODES = 30
_MAX_TEST_EPISODES = 5000


@dataclass(frozen=True)
class RepairConfig:
    """The settings of `repair`, which documents them."""

    fail: str | None = None
    method: str | None = None
    steps: int | None = None
    restarts: str = "critical"
    random_state: int = 0

    def __post_init__(self) -> None:
        if self.method:
            require_choice("method", self.method, METHODS)
        require_choice("restarts", self.restarts, RESTARTS)
        if self.steps is not None:
            require_count("steps", self.steps, minimum=_MIN_STEPS)
        require_count("random_state", self.random_state, minimum=0)
        if self.method == "retrain":
            require_extra("sb3", "Retraining")


def repair(
    episodes: Episodes,
    agent: Any,
    env: EnvSource | None = None,
    *,
    fail: str | None = None,
    method: str | None = None,
    steps: int | None = None,
    restarts: str = "critical",
    random_state: int = 0,
    **options: Unpack[RunOptions],
) -> RepairResult:
    """Patch or retrain the agent, and measure the gain on unseen seeds.

    Args:
        episodes: Episodes of `agent`, from `record` or `read_episodes`.
        agent: The agent to repair, as `load_agent` takes it, or an open `Simulator`.
        env: The environment's id or factory. A bundled task has a default.
        fail: The failure rule, such as "return < 0". Default: the environment's.
        method: "patch" adds rules that override actions. "retrain" fine-tunes the network, and needs the
            sb3 extra. Default: retrain a dense network on continuous states, and patch it if that does not
            help; patch any other agent.
        steps: The number of simulator steps to spend, besides selecting a checkpoint and measuring the
            result. Default: 6,000,000 to patch, and 2,000,000 to retrain (1,000,000 for DQN).
        restarts: The states that a fifth of the retraining episodes start in: "critical", "random" or "none".
        random_state: The seed of whyrl's own random draws.
        **options: How the agent is loaded and simulated.

    Returns:
        The result. Its `agent` is the repaired agent if the gain is significant, and otherwise the original.
    """
    require_known_keywords(repair, options, RunOptions)
    config = RepairConfig(fail, method, steps, restarts, random_state)
    with open_replay_simulator(episodes, agent, env, **options) as simulator:
        return run_repair(episodes, simulator, config)


def run_repair(episodes: Episodes, simulator: Simulator | None, config: RepairConfig) -> RepairResult:
    """Run `repair` with a simulator that is already open."""
    simulator = require_agent(simulator, "repair")
    _require_supported_spaces(simulator)
    with simulator.open_live_runners(1) as (runner,):
        env = runner.env
        obstacle = find_retraining_obstacle(simulator.agent, env.observation_space, env.action_space)
    if config.method == "retrain" and obstacle:
        raise InputError(f"{obstacle}. Use `method='patch'`.")
    episodes = require_replay(episodes, simulator)
    rule = create_failure_rule(config.fail, episodes)
    objective = PenalizedReturn(rule, float(episodes.returns.std()) or 1.0)

    method = config.method or ("patch" if obstacle or is_tabular(episodes) else "retrain")
    has_second_attempt = method == "retrain" and not config.method
    if has_second_attempt:
        require_extra("sb3", "Retraining, the default for this agent (`method='patch'` needs no extra),")
    repairer = _Repairer(episodes, simulator, objective, config, attempt_count=2 if has_second_attempt else 1)
    result = repairer.run_attempt(method, seed_allocation.FIRST_TEST_SEED)
    if has_second_attempt and not result.improved:
        # The first test seeds have now been used to choose a method, so they are no longer unseen.
        result = repairer.run_attempt("patch", seed_allocation.FIRST_RETEST_SEED)
        result = replace(result, notes=["Retraining was tried first, and did not help."])

    clips = create_paired_clips(result.pairing, sort_by_improvement(result.pairing), simulator)
    if not result.improved:
        unchanged_agent = PatchedAgent(simulator.agent, [], simulator.observation, simulator.action)
        result = replace(result, agent=unchanged_agent, archive=None)
    notes = [*result.notes, *simulator.notes]
    return replace(result, clips=clips, notes=notes, assumptions=simulator.assumptions())


def _require_supported_spaces(simulator: Simulator) -> None:
    if simulator.action.members:
        raise InputError(f"repair takes one agent, got a team of {len(simulator.action.members)}.")
    if simulator.observation.size > MAX_FEATURE_COUNT:
        raise InputError(
            f"repair takes one agent with at most {MAX_FEATURE_COUNT:,} features, "
            f"got {simulator.observation.size:,}."
        )


@dataclass(frozen=True)
class _Repairer:
    """Runs one repair method, and compares its agent with the original.

    Attributes:
        attempt_count: The number of attempts that share the significance level.
    """

    episodes: Episodes
    simulator: Simulator
    objective: PenalizedReturn
    config: RepairConfig
    attempt_count: int

    @property
    def mean_length(self) -> float:
        return float(np.mean([episode.length for episode in self.episodes]))

    def run_attempt(self, method: str, first_test_seed: int) -> RepairResult:
        steps = self.config.steps or self._get_default_steps(method)
        # Twice the recorded episodes, or as many as a twentieth of the steps pays for.
        min_count = max(2 * len(self.episodes), _MIN_TEST_EPISODES)
        test_count = int(np.clip(steps / 20 / self.mean_length, min_count, _MAX_TEST_EPISODES))
        test_seeds = allocate_seeds(self.episodes, first_test_seed, test_count)
        if method == "patch":
            return self._patch_agent(steps, test_seeds)
        return self._retrain_agent(steps, test_seeds)

    def _get_default_steps(self, method: str) -> int:
        if method == "patch":
            return _DEFAULT_PATCH_STEPS
        is_dqn = getattr(self.simulator.agent, "value_based", False)
        return _DEFAULT_DQN_STEPS if is_dqn else _DEFAULT_RETRAIN_STEPS

    def _patch_agent(self, steps: int, test_seeds: list[int]) -> RepairResult:
        seeds = iterate_unused_seeds(self.episodes, seed_allocation.FIRST_SEARCH_SEED)
        search = PatchSearch(
            self.simulator, self.objective, self.mean_length, seeds, self.config.random_state
        )
        agent, trials, spent_steps = search.run(steps)
        return replace(self._evaluate_agent(agent, "patch", spent_steps, test_seeds), trials=trials)

    def _retrain_agent(self, steps: int, test_seeds: list[int]) -> RepairResult:
        from whyrl.repairs.retraining import Retraining  # needs the sb3 extra

        selection_count = len(test_seeds) // 3
        selection_seeds = allocate_seeds(self.episodes, seed_allocation.FIRST_SELECTION_SEED, selection_count)
        retraining = Retraining(self.simulator, self.objective, self.episodes, self.config.random_state)
        agent, archive, algorithm, curve, spent_steps = retraining.run(
            steps, self.config.restarts, selection_seeds
        )
        result = self._evaluate_agent(agent, "retrain", spent_steps, test_seeds)
        notes = []
        if result.improved:  # otherwise no archive is written
            notes.append(f"Stable-Baselines3 loads the archive as {algorithm}, with no VecNormalize.")
        return replace(result, archive=archive, curve=curve, notes=notes)

    def _evaluate_agent(self, agent: Agent, method: str, spent_steps: int, seeds: list[int]) -> RepairResult:
        with self.simulator.create_for_agent(agent) as repaired:
            old_episodes = self.simulator.record(seeds)
            pairing = Pairing(old_episodes, repaired.record(seeds), self.objective.rule, self.attempt_count)
            return RepairResult(repaired.agent, method, pairing, {}, spent_steps, self.config.random_state)
