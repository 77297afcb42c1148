"""Runs a surrogate in many environments in lockstep, with one batched prediction per step.

For a forest or a nearest-neighbour search, a batch of hundreds of states costs little more than one.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np

from whyrl.core.episode import Episode
from whyrl.envs.reseeding import preserve_globals
from whyrl.runners.rollout import Rollout, RolloutSpec
from whyrl.runners.simulator import Simulator
from whyrl.surrogates.policy import SurrogateAgent
from whyrl.surrogates.surrogate import Surrogate


class _BatchPredictor:
    """A replacement for `Surrogate.predict_unchecked` that batches single-row calls.

    Each call is made twice. The first pass queues its input and returns a placeholder. After `flush`, the
    second pass returns the predictions in the same order.
    """

    def __init__(self, surrogate: Surrogate) -> None:
        self._surrogate = surrogate
        self._states: list[np.ndarray] = []
        self._masks: list[np.ndarray] = []
        self._predictions: deque[np.ndarray] = deque()
        self._placeholder = surrogate.predict_unchecked(np.zeros((1, surrogate.n_features_in_)), None)

    def __call__(self, states: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        if self._predictions:
            return self._predictions.popleft()
        self._states.append(states)
        if masks is not None:
            self._masks.append(masks)
        return self._placeholder

    def flush(self) -> None:
        """Predict the queued inputs in one batch."""
        masks = np.concatenate(self._masks) if self._masks else None
        self._predictions.extend(
            self._surrogate.predict_unchecked(np.concatenate(self._states), masks)[:, None]
        )
        self._states.clear()
        self._masks.clear()


def record_in_lockstep(surrogate: Surrogate, simulator: Simulator, seeds: Sequence[int]) -> list[Episode]:
    """Return an episode of `surrogate` for each of `seeds`, in the environment of `simulator`."""
    predictor = _BatchPredictor(surrogate)
    episodes = []
    with (
        simulator.create_for_agent(SurrogateAgent(surrogate, predictor)) as surrogate_simulator,
        surrogate_simulator.open_live_runners(len(seeds)) as runners,
        preserve_globals(),
    ):
        for start in range(0, len(seeds), len(runners)):
            rollouts = [Rollout(runner, seed) for runner, seed in zip(runners, seeds[start:], strict=False)]
            while active_rollouts := [rollout for rollout in rollouts if not rollout.ended]:
                for rollout in active_rollouts:
                    rollout.context.agent.act(rollout.observation, None, rollout.get_mask())
                predictor.flush()
                for rollout in active_rollouts:
                    rollout.advance(RolloutSpec(), len(rollout.rewards) + 1)
            episodes += [rollout.to_episode() for rollout in rollouts]
    return episodes
