"""Selfish mining, as the decision process of Sapirshtein, Sompolinsky and Zohar (2016)."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from PIL.ImageDraw import ImageDraw

from whyrl.core.errors import InputError, require_count
from whyrl.tasks.base import BLACK, BLUE, FRAME_WIDTH, ORANGE, DiagramEnv

ADOPT, OVERRIDE, MATCH, WAIT = range(4)
IRRELEVANT, RELEVANT, ACTIVE = range(3)
_FORK_NAMES = ("irrelevant", "relevant", "active")
#: The paper's (a, h, fork): the lengths of the attacker's private chain and of the honest public chain, and
#: whether a match is impossible (IRRELEVANT), possible (RELEVANT) or in progress (ACTIVE).
State = tuple[int, int, int]


class Transition(NamedTuple):
    """One outcome of an action, with the blocks of each side that the network accepts in it."""

    probability: float
    state: State
    attacker_blocks: int
    honest_blocks: int


class SelfishMining(DiagramEnv):
    """A miner chooses when to publish a private chain.

    The reward is the miner's accepted blocks minus `alpha` times all accepted blocks, so honest mining earns
    zero on average. An illegal action counts as ADOPT.

    Args:
        alpha: The miner's fraction of the mining power.
        gamma: The fraction of the honest miners that builds on the miner's chain after a match.
        max_fork: The chain length at which a fork must be resolved.
        horizon: The number of steps in an episode.
        render_mode: "rgb_array" or None.
    """

    feature_names = ("a", "h", "fork")
    action_names = ("adopt", "override", "match", "wait")
    critical_window = 1

    def __init__(
        self,
        alpha: float = 0.4,
        gamma: float = 0.5,
        max_fork: int = 20,
        horizon: int = 15,
        render_mode: str | None = None,
    ) -> None:
        super().__init__(render_mode)
        for name, fraction in (("alpha", alpha), ("gamma", gamma)):
            if not 0 <= fraction <= 1:
                raise InputError(f"{name} must be between 0 and 1, not {fraction!r}.")
        require_count("max_fork", max_fork)
        require_count("horizon", horizon)
        self.alpha = alpha
        self.gamma = gamma
        self.max_fork = max_fork
        self.horizon = horizon
        # The return is below honest mining's once the longer chain wins the last fork, less rounding error.
        self.failure = f"return + (a > h) * {1 - alpha:g} * a - (a <= h) * {alpha:g} * h < -0.001"
        self.observation_space = spaces.Box(0, np.array([max_fork, max_fork, ACTIVE]), dtype=np.int64)
        self.action_space = spaces.Discrete(len(self.action_names))

    def get_action_mask(self, state: State) -> list[bool]:
        """Return whether each of ADOPT, OVERRIDE, MATCH and WAIT is legal in `state`."""
        private, public, fork = state
        can_wait = max(private, public) < self.max_fork
        can_match = can_wait and fork == RELEVANT and private >= public > 0
        return [True, private > public, can_match, can_wait]

    def list_transitions(self, state: State, action: int) -> list[Transition]:
        """Return the outcomes of a legal `action` and the next block. The first is the attacker's block."""
        private, public, fork = state
        attacker_blocks = honest_blocks = 0
        if action == ADOPT:
            honest_blocks = public
            private = public = 0
        elif action == OVERRIDE:
            attacker_blocks = public + 1
            private -= attacker_blocks
            public = 0
        accepted = (attacker_blocks, honest_blocks)

        is_matching = action == MATCH or (action == WAIT and fork == ACTIVE)
        next_fork = ACTIVE if is_matching else IRRELEVANT
        transitions = [Transition(self.alpha, (private + 1, public, next_fork), *accepted)]
        honest_probability = 1 - self.alpha
        if is_matching:  # an honest miner may extend the attacker's chain
            probability = honest_probability * self.gamma
            transitions.append(Transition(probability, (private - public, 1, RELEVANT), public, 0))
            honest_probability -= probability
        transitions.append(Transition(honest_probability, (private, public + 1, RELEVANT), *accepted))
        return transitions

    def action_masks(self) -> np.ndarray:
        return np.array(self.get_action_mask(self._state))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._step_count = 0
        self._state: State = (0, 0, IRRELEVANT)
        self._advance_state(WAIT)
        return np.array(self._state), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        is_legal = self.get_action_mask(self._state)[action]
        _, state, attacker_blocks, honest_blocks = self._advance_state(action if is_legal else ADOPT)
        self._step_count += 1
        reward = attacker_blocks - self.alpha * (attacker_blocks + honest_blocks)
        info = {"attacker_blocks": attacker_blocks, "honest_blocks": honest_blocks}
        return np.array(state), reward, False, self._step_count >= self.horizon, info

    def _advance_state(self, action: int) -> Transition:
        # Every action consumes one draw, so that a branch gets the same sequence of blocks.
        draw = self.np_random.random()
        for transition in self.list_transitions(self._state, action):
            draw -= transition.probability
            if draw < 0:
                break
        self._state = transition.state
        return transition

    def _draw_state(self, canvas: ImageDraw) -> str:
        private, public, fork = self._state
        spacing = min(44, (FRAME_WIDTH - 90) / max(private, public))
        for label, length, top, color in (("private", private, 100, ORANGE), ("public", public, 190, BLUE)):
            canvas.text((12, top + 18), label, BLACK, anchor="lm", font_size=14)
            for block in range(length):
                canvas.rectangle((76 + block * spacing, top, 76 + (block + 0.8) * spacing, top + 36), color)
        return f"Step {self._step_count}, fork {_FORK_NAMES[fork]}"
