"""Fine-tunes an agent with Stable-Baselines3, starting some episodes from critical states (AIRS table 2).

Importing this module needs the `sb3` extra.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete

from whyrl.core.episode import Episode, Episodes
from whyrl.core.errors import needs_extra
from whyrl.core.progress import show_progress
from whyrl.core.threads import limit_torch_threads
from whyrl.envs.reseeding import preserve_globals
from whyrl.evaluation.pairing import PenalizedReturn
from whyrl.explainers.effect import Effect
from whyrl.policies.live import adapt_agent
from whyrl.policies.network import NetworkAgent
from whyrl.repairs.restart_env import RestartPool, RestartStateEnv
from whyrl.repairs.sb3_adapter import LayerWeights, SB3ModelAdapter, build_archive
from whyrl.runners.simulator import Simulator

with needs_extra("sb3", "Retraining"):
    from stable_baselines3 import DQN
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

_ENV_COUNT = 16
#: At 0.5, a lander in wind learned less.
_RESTART_PROBABILITY = 0.2
_RANDOM_STARTS_PER_EPISODE = 5
#: For this fraction of the steps the policy is frozen, while the critic trains or the replay buffer fills.
_WARM_UP_FRACTION = 0.06
#: The fraction of the steps that may be spent on finding critical states.
_EXPLAIN_FRACTION = 0.1
_BRANCHES_PER_EPISODE = 6


class RetrainingResult(NamedTuple):
    """The best checkpoint of a retraining run.

    Attributes:
        agent: The checkpoint as an agent.
        archive: The checkpoint as a Stable-Baselines3 zip file.
        algorithm: The name of the class that loads `archive`.
        curve: For each checkpoint, the steps spent and the mean return on the selection seeds.
        steps: The simulator steps spent, apart from selecting the checkpoint.
    """

    agent: NetworkAgent
    archive: bytes
    algorithm: str
    curve: list[tuple[int, float]]
    steps: int


@dataclass
class Retraining:
    """Fine-tunes the agent of a simulator.

    Attributes:
        simulator: Its agent must pass `find_retraining_obstacle`.
        objective: Ranks the recorded episodes and the checkpoints.
        episodes: The agent's recorded episodes.
        random_state: Seeds the restarts and the learner.
        checkpoint_count: The number of evenly spaced checkpoints to select from.
    """

    simulator: Simulator
    objective: PenalizedReturn
    episodes: Episodes
    random_state: int
    checkpoint_count: int = 5

    def run(self, steps: int, restarts: str, selection_seeds: Sequence[int]) -> RetrainingResult:
        """Train, and return the checkpoint with the highest mean objective.

        Args:
            steps: The simulator steps for finding the restart states, replaying up to them, and learning.
            restarts: The states from which some episodes start: "critical", "random" or "none".
            selection_seeds: The reset seeds on which the checkpoints are compared.
        """
        original = self.simulator.agent
        assert isinstance(original, NetworkAgent)
        initial_step_count = self.simulator.steps
        starts = self._select_starts(restarts, steps)
        pool = RestartPool(starts, _RESTART_PROBABILITY, self.simulator.steps - initial_step_count)
        with (
            self.simulator.open_live_runners(_ENV_COUNT) as runners,
            preserve_globals(),
            limit_torch_threads(),
        ):
            adapter = SB3ModelAdapter(original, runners[0].env, self.episodes)
            make_env = partial(
                RestartStateEnv,
                pool=pool,
                encode_observation=adapter.encode_observation,
                input_size=adapter.input_size,
                action_space=adapter.action_space,
            )
            envs = DummyVecEnv([partial(make_env, runner) for runner in runners])
            checkpoints = self._train(adapter, envs, pool, steps)
            models = [adapter.export_model(weights) for _, weights in checkpoints]

        agents = [_convert_to_agent(model, original) for model in models]
        curve = []
        scores = []
        for (step_count, _), agent in zip(checkpoints, agents, strict=True):
            with self.simulator.create_for_agent(agent) as simulator:
                episodes = simulator.record(selection_seeds)
            scores.append(self.objective.create(episodes).mean())
            curve.append((step_count, float(episodes.returns.mean())))
        best = int(np.argmax(scores))
        archive = build_archive(models[best], original.env_setup)
        return RetrainingResult(agents[best], archive, adapter.algorithm.__name__, curve, pool.step_count)

    def _select_starts(self, restarts: str, steps: int) -> list[tuple[Episode, int]]:
        if restarts == "critical":
            return self._find_critical_starts(_EXPLAIN_FRACTION * steps)
        if restarts == "random":
            rng = np.random.default_rng(self.random_state)
            return [
                (episode, int(rng.integers(episode.length)))
                for episode in self.episodes
                for _ in range(_RANDOM_STARTS_PER_EPISODE)
            ]
        return []

    def _find_critical_starts(self, step_budget: float) -> list[tuple[Episode, int]]:
        """Return the start of the critical window in the worst third of the episodes, within the budget."""
        order = np.argsort(self.objective.create(self.episodes), kind="stable")
        worst = [self.episodes[index] for index in order[: max(1, len(order) // 3)]]
        cumulative_steps = _BRANCHES_PER_EPISODE * np.cumsum([episode.length for episode in worst])
        count = max(1, int(np.searchsorted(cumulative_steps, step_budget)))
        episodes = self.episodes.with_items(worst[:count])
        explainer = Effect(episodes.origin.get("window"), _BRANCHES_PER_EPISODE * count, self.random_state)
        explanations = explainer.explain(episodes, self.simulator)
        return [
            (episode, explanation.window.start)
            for episode, explanation in zip(episodes, explanations, strict=True)
        ]

    def _train(
        self, adapter: SB3ModelAdapter, envs: DummyVecEnv, pool: RestartPool, steps: int
    ) -> list[tuple[int, LayerWeights]]:
        """Learn until `pool` has counted `steps`. Return the step count and weights of each checkpoint."""
        first_step = pool.step_count
        checkpoints: list[tuple[int, LayerWeights]] = []

        def get_progress() -> float:
            return min(1.0, (pool.step_count - first_step) / max(1, steps - first_step))

        # Stable-Baselines3's own progress leaves out the replayed steps, so the schedule does not use it.
        model = self._create_model(adapter, envs, steps, lambda: 1.02 - get_progress())
        parameters = [tensor for layer in adapter.get_policy_layers(model) for tensor in layer.parameters()]
        with show_progress("Retraining", steps, "steps") as bar:

            def on_step(*_: Any) -> bool:
                progress = get_progress()
                is_warm = progress > _WARM_UP_FRACTION
                if adapter.algorithm is DQN:
                    model.gradient_steps = 1 if is_warm else 0
                elif parameters[0].requires_grad != is_warm:
                    for parameter in parameters:
                        parameter.requires_grad_(is_warm)
                if progress * self.checkpoint_count >= len(checkpoints) + 1:
                    checkpoints.append((pool.step_count, adapter.extract_weights(model)))
                bar.update(min(pool.step_count, steps) - bar.n)
                return progress < 1

            model.learn(steps + envs.num_envs, on_step, log_interval=None)
        return checkpoints

    def _create_model(
        self, adapter: SB3ModelAdapter, envs: DummyVecEnv, steps: int, get_rate_factor: Callable[[], float]
    ) -> Any:
        """Return the learner. `get_rate_factor` gives the current multiplier of its learning rate."""
        mean_length = np.mean([episode.length for episode in self.episodes])
        gamma = float(np.clip(1 - 1 / mean_length, 0.95, 0.995))
        if adapter.algorithm is DQN:
            return adapter.create_model(
                envs,
                learning_rate=lambda _: 3e-4 * get_rate_factor(),
                buffer_size=min(steps, 300_000),
                learning_starts=0,
                batch_size=128,
                train_freq=max(1, 24 // envs.num_envs),
                n_steps=4,
                target_update_interval=4000,
                exploration_initial_eps=0.05,
                exploration_final_eps=0.05,
                gamma=gamma,
                seed=self.random_state,
            )
        rollout_size = int(np.clip(2 ** round(np.log2(steps / 100)), 512, 8192))
        return adapter.create_model(
            VecNormalize(envs, norm_obs=False, gamma=gamma),
            learning_rate=lambda _: 1e-3 * get_rate_factor(),
            n_steps=rollout_size // envs.num_envs,
            batch_size=rollout_size // 16,
            n_epochs=5,
            ent_coef=0.01 if isinstance(envs.action_space, Discrete) else 0.0,
            gamma=gamma,
            seed=self.random_state,
        )


def _convert_to_agent(model: Any, original: NetworkAgent) -> NetworkAgent:
    """Return `model` as an agent with the action sampling and environment setup of `original`."""
    agent = adapt_agent(model)
    assert isinstance(agent, NetworkAgent)
    agent = replace(
        agent,
        description=f"{original.description}, retrained",
        assumptions=(agent.assumptions[0], "It takes observations as the environment gives them."),
        exploration=original.exploration,
        stochastic=original.stochastic,
    )
    return agent.with_env_setup(original.env_setup)
