"""An agent whose actions are overridden by rules, and its file format."""

import copy
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Env, spaces

from whyrl.core.region import Region
from whyrl.core.spaces import SpaceSpec, create_encoder, decode_value, is_legal
from whyrl.io.files import Format, StoredWeights
from whyrl.policies.agent import Agent
from whyrl.policies.signature import create_mismatch_error

FORMAT = Format("whyrl-patch", 1)
_ORIGINAL_PREFIX = "original/"


class Rule(NamedTuple):
    """Overrides the action in a region of the state space.

    Attributes:
        region: The states in which the rule applies.
        action: The encoded action to take there.
    """

    region: Region
    action: np.ndarray

    def describe(self, observation: SpaceSpec, action: SpaceSpec) -> str:
        """Return the rule as text, with the names in the `observation` and `action` specs."""
        return f'if {self.region.describe(observation)}: "{action.format_action(self.action)}"'


def apply_rules(
    rules: Sequence[Rule], space: spaces.Space, state: np.ndarray, mask: Any, default_action: Any
) -> Any:
    """Return the action of the first rule that applies and is legal.

    Args:
        rules: In order of priority.
        space: The action space.
        state: The encoded observation.
        mask: The action mask, or None.
        default_action: The result if there is no such rule.
    """
    for rule in rules:
        if rule.region.contains_state(state):
            action = decode_value(space, rule.action)
            if mask is None or is_legal(space, action, mask):
                return action
    return default_action


class PatchedAgent(Agent):
    """Applies rules to an agent. That agent acts at every step, so its memory and random stream advance.

    Args:
        original: The agent to patch. If it is itself patched, its rules follow the new ones.
        rules: In order of priority.
        observation: The spec of the observations that the rules refer to.
        action: The spec of the actions.

    Attributes:
        token: The key under which the user's settings record an original that the file cannot contain.
    """

    original: Agent
    rules: list[Rule]
    _encode: Callable[[Any], np.ndarray]
    _action_space: spaces.Space

    def __init__(
        self, original: Agent, rules: Sequence[Rule], observation: SpaceSpec, action: SpaceSpec
    ) -> None:
        self.rules = list(rules)
        if isinstance(original, PatchedAgent):
            self.rules += original.rules
            original = original.original
        self.original = original
        self._specs = (observation, action)
        self.env_setup = original.env_setup
        self.requires_masks = original.requires_masks
        self.token = uuid.uuid4().hex
        noun = "rule" if len(self.rules) == 1 else "rules"
        self.description = f"{original.description}, with {len(self.rules)} patch {noun}"

    def wrap_env(self, env: Env) -> Env:
        return self.original.wrap_env(env)

    def bind_spaces(self, observations: spaces.Space, actions: spaces.Space) -> Agent:
        expected_shapes = [spec.shape for spec in self._specs]
        actual_shapes = [SpaceSpec.create(space).shape for space in (observations, actions)]
        if actual_shapes != expected_shapes:
            raise create_mismatch_error(
                f"its rules were found for observations and actions of shapes {expected_shapes}, and the "
                f"environment has {actual_shapes}"
            )
        agent = copy.copy(self)
        agent.original = self.original.bind_spaces(observations, actions)
        agent._encode = create_encoder(observations)
        agent._action_space = actions
        agent.reactive = agent.original.reactive
        rule_lines = [f"Rule: {rule.describe(*self._specs)}." for rule in self.rules]
        agent.assumptions = (*agent.original.assumptions, *rule_lines)
        return agent

    def act(self, observation: Any, memory: Any = None, mask: Any = None, rng: Any = None) -> tuple[Any, Any]:
        original_action, memory = self.original.act(observation, memory, mask, rng)
        state = self._encode(observation)
        return apply_rules(self.rules, self._action_space, state, mask, original_action), memory

    def to_stored(self) -> StoredWeights:
        """Return the header and arrays. The header's `original` is None if that agent is not serializable."""
        original_header, original_arrays = self.original.to_stored() or (None, {})
        header = FORMAT.build_header(
            rules=[{"terms": rule.region.to_json(), "action": rule.action.tolist()} for rule in self.rules],
            layouts=[spec.to_json() for spec in self._specs],
            description=self.original.description,
            token=self.token,
            original=original_header,
        )
        return header, {_ORIGINAL_PREFIX + name: array for name, array in original_arrays.items()}

    @staticmethod
    def get_stored_original(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> StoredWeights | None:
        """Return the original's header and arrays from those of a patch, or None if it has none."""
        if not header["original"]:
            return None
        original_arrays = {name.removeprefix(_ORIGINAL_PREFIX): array for name, array in arrays.items()}
        return header["original"], original_arrays

    @classmethod
    def restore(cls, header: dict[str, Any], original: Agent) -> PatchedAgent:
        """Return `original` with the rules in the `header` of a patch's file."""
        rules = [Rule(Region.from_json(rule["terms"]), np.array(rule["action"])) for rule in header["rules"]]
        return cls(original, rules, *map(SpaceSpec.from_json, header["layouts"]))
