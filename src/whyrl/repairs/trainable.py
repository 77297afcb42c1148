"""Which agents a Stable-Baselines3 policy can represent, so that retraining starts from the agent itself."""

import numpy as np
from gymnasium import spaces

from whyrl.core.spaces import NUMERIC_SPACES
from whyrl.policies.agent import Agent
from whyrl.policies.network import NetworkAgent


def find_retraining_obstacle(agent: Agent, observations: spaces.Space, actions: spaces.Space) -> str | None:
    """Return why `agent` cannot be retrained, as a sentence with no final period, or None if it can.

    Args:
        agent: The agent to retrain.
        observations: The environment's observation space.
        actions: The environment's action space.
    """
    if type(agent) is not NetworkAgent:
        return f"Only a dense network without memory can be retrained, and this is a {agent.description}"
    *hidden_activations, last_activation = (layer.activation for layer in agent.layers)
    if len(set(hidden_activations)) > 1:
        return f"Retraining needs one activation for all hidden layers, got {', '.join(hidden_activations)}"
    # Stable-Baselines3 always maps the range of a final Tanh to the bounds.
    is_squashed = (
        last_activation == "Tanh"
        and isinstance(actions, spaces.Box)
        and (agent.rescale or ((actions.low == -1) & (actions.high == 1)).all())
    )
    if last_activation != "Identity" and not is_squashed:
        return f"Stable-Baselines3 has no policy with a final {last_activation} for the actions {actions}"
    parts = observations.values() if isinstance(observations, spaces.Dict) else [observations]
    for space in (*parts, actions):
        if not isinstance(space, NUMERIC_SPACES) or np.any(getattr(space, "start", 0)) or _is_image(space):
            return f"Stable-Baselines3 does not pass the space {space} to a dense network unchanged"
    return None


def _is_image(space: spaces.Space) -> bool:
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8 or len(space.shape) != 3:
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())
