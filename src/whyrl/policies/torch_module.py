"""A torch module or an exported program in memory, as an agent."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError
from whyrl.policies.agent import Agent, MaskBatch, create_unbound_error, list_masks
from whyrl.policies.signature import create_mismatch_error

_BATCH_TOLERANCE = 1e-3  # relative and absolute; rounding differences are orders of magnitude smaller
_BATCH_HINT = "Call act for each observation, or make forward treat the first axis as a batch."


class ModuleAgent(Agent):
    """Runs a copy of a module that maps a batch of observations to action scores or continuous actions.

    Args:
        module: A `torch.nn.Module`.
    """

    assumptions = (
        "A copy of it runs in eval mode on the CPU, on a batch of one float32 observation.",
        "Discrete observations reach it one-hot.",
        "Its output is a score per action, of which the highest legal one is taken; or else the continuous "
        "action, clipped to its bounds.",
    )
    _observation_space: spaces.Space | None = None
    _action_space: Any = None  # Discrete or Box

    def __init__(self, module: Any) -> None:
        self.module = copy.deepcopy(module).cpu()
        with suppress(NotImplementedError):  # an exported program's mode is fixed when it is exported
            self.module.eval()
        self.description = f"torch module {type(module).__name__}"

    def bind_spaces(self, observations: spaces.Space, actions: spaces.Space) -> Agent:
        if not isinstance(actions, spaces.Discrete | spaces.Box):
            raise InputError(f"A torch module cannot act in {actions} by itself. Wrap it in a function.")
        if not observations.is_np_flattenable:
            raise InputError(f"A torch module cannot take {observations} by itself. Wrap it in a function.")
        agent = copy.copy(self)
        agent._observation_space = observations
        agent._action_space = actions
        return agent

    def act(
        self, observation: Any, memory: Any = None, mask: Any = None, rng: Any = None
    ) -> tuple[Any, None]:
        return self._select_action(self._compute_outputs([observation]).ravel(), mask), None

    def act_batch(
        self, observations: Sequence[Any] | np.ndarray, masks: MaskBatch | None = None, rng: Any = None
    ) -> list[Any]:
        """Select the actions with one forward pass. See `Agent.act_batch`.

        The outputs can differ from those of `act` in the last bits. A traced or exported graph, whose batch
        size can be fixed, is called once per observation.

        Raises:
            InputError: If the outputs of the first or last observation depend on the rest of the batch.
        """
        import torch

        if len(observations) < 2 or isinstance(self.module, torch.fx.GraphModule | torch.jit.ScriptModule):
            return super().act_batch(observations, masks, rng)
        row_masks = list_masks(masks, len(observations))
        batch_outputs = self._compute_batch_outputs(observations)
        return [
            self._select_action(outputs, mask) for outputs, mask in zip(batch_outputs, row_masks, strict=True)
        ]

    def action_values(self, observation: Any) -> np.ndarray | None:
        if isinstance(self._action_space, spaces.Box):
            return None
        return self._compute_outputs([observation]).ravel()

    def _select_action(self, outputs: np.ndarray, mask: Any) -> Any:
        space = self._action_space
        if outputs.size != spaces.flatdim(space):
            raise create_mismatch_error(f"the module gives {outputs.size} outputs for {space} actions")
        if isinstance(space, spaces.Discrete):
            scores = outputs if mask is None else np.where(mask, outputs, -np.inf)
            return int(space.start + scores.argmax())
        return np.clip(outputs.reshape(space.shape), space.low, space.high)

    def _compute_batch_outputs(self, observations: Sequence[Any] | np.ndarray) -> np.ndarray:
        """Return outputs of shape (batch_size, output_size), verified against two single observations."""
        batch_size = len(observations)
        expected = np.stack([self._compute_outputs([observations[index]]).ravel() for index in (0, -1)])
        try:
            outputs = self._compute_outputs(observations).reshape(batch_size, expected.shape[1])
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"The {self.description} does not give one output for each of {batch_size} observations. "
                f"{_BATCH_HINT}"
            ) from error
        if not np.allclose(outputs[[0, -1]], expected, _BATCH_TOLERANCE, _BATCH_TOLERANCE, equal_nan=True):
            raise InputError(
                f"The {self.description} gives other outputs in a batch of {batch_size} observations than "
                f"for one. {_BATCH_HINT}"
            )
        return outputs

    def _compute_outputs(self, observations: Sequence[Any] | np.ndarray) -> np.ndarray:
        import torch

        space = self._observation_space
        if space is None:
            raise create_unbound_error()
        if not isinstance(space, spaces.Box):
            observations = [spaces.flatten(space, observation) for observation in observations]
        with torch.inference_mode():
            outputs = self.module(torch.from_numpy(np.array(observations, np.float32)))
        if not isinstance(outputs, torch.Tensor):
            raise InputError(
                f"The torch module returns a {type(outputs).__name__}, not one tensor. "
                "Wrap it in a function that returns the action."
            )
        return outputs.numpy().copy()  # a module can return the same buffer at every call
