"""An agent that repeats logged actions, for a log whose policy is not available."""

from typing import Any

import numpy as np
from gymnasium import spaces

from whyrl.core.spaces import is_legal
from whyrl.policies.agent import Agent


class OpenLoopAgent(Agent):
    """Its memory is a tuple of the logged actions and the index of the next one.

    Args:
        actions: The action space. If it is Discrete, the first legal action replaces an illegal one.
    """

    description = "the logged actions"
    assumptions = (
        "There is no agent to react. After its window, a branch goes on with the logged actions, "
        "and holds the last one.",
    )

    def __init__(self, actions: spaces.Space | None = None) -> None:
        self._action_space = actions

    def bind_spaces(self, observations: spaces.Space, actions: spaces.Space) -> Agent:
        return OpenLoopAgent(actions)

    def act(self, observation: Any, memory: Any = None, mask: Any = None, rng: Any = None) -> tuple[Any, Any]:
        logged_actions, step = memory
        action = logged_actions[min(step, len(logged_actions) - 1)]
        space = self._action_space
        if mask is not None and isinstance(space, spaces.Discrete) and not is_legal(space, action, mask):
            action = int(space.start + np.argmax(mask))
        return action, (logged_actions, step + 1)
