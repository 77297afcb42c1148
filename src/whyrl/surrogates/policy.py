"""Adapts a fitted surrogate to the `Agent` interface."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from whyrl.core.spaces import SpaceSpec, create_encoder, decode_value
from whyrl.core.team import MemberView, build_team_specs
from whyrl.io.files import StoredWeights
from whyrl.policies.agent import Agent
from whyrl.policies.signature import create_mismatch_error
from whyrl.surrogates.bet import BET
from whyrl.surrogates.surrogate import Surrogate

#: (states, masks) -> actions
Predictor = Callable[[np.ndarray, np.ndarray | None], np.ndarray]


class SurrogateAgent(Agent):
    """Takes the surrogate's most probable legal action.

    Args:
        surrogate: A fitted surrogate. Its integer classes are offsets from the start of a Discrete space.
        predict: A replacement for `surrogate.predict_unchecked`.
    """

    reactive = True
    _action_space: spaces.Space

    def __init__(self, surrogate: Surrogate, predict: Predictor | None = None) -> None:
        self.surrogate = surrogate
        self.env_setup = surrogate.env_setup
        self.assumptions = ("It takes its most probable legal action.", *self.env_setup.list_assumptions())
        self.description = f"{type(surrogate).__name__} surrogate of {surrogate.size_} {surrogate.unit}"
        self._predict = predict or surrogate.predict_unchecked
        self._encode: Callable[[Any], np.ndarray] = np.asarray

    def to_stored(self) -> StoredWeights | None:
        return self.surrogate.to_stored() if isinstance(self.surrogate, BET) else None

    def bind_spaces(self, observations: spaces.Space, actions: spaces.Space) -> Agent:
        return self._create_bound_copy(
            SpaceSpec.create(observations).size, create_encoder(observations), actions
        )

    def bind_member(self, name: str, team: Mapping[str, tuple[spaces.Space, spaces.Space]]) -> Agent:
        member_specs = {
            member: (SpaceSpec.create(observations), SpaceSpec.create(actions))
            for member, (observations, actions) in team.items()
        }
        view = MemberView(*build_team_specs(member_specs), shared=False)
        observation_space, action_space = team[name]
        if self.surrogate.n_features_in_ != view.observation.size:
            return self.bind_spaces(observation_space, action_space)

        # The surrogate was fitted on every member's steps, in the common encoding of `view`.
        member_index = list(team).index(name)
        encode_observation = create_encoder(observation_space)

        def encode_member_row(observation: Any) -> np.ndarray:
            return view.encode_rows(member_index, encode_observation(observation).reshape(1, -1))

        if isinstance(action_space, spaces.Discrete):
            action_space = spaces.Discrete(view.action.choices, start=action_space.start)
        return self._create_bound_copy(view.observation.size, encode_member_row, action_space)

    def act(
        self, observation: Any, memory: Any = None, mask: Any = None, rng: Any = None
    ) -> tuple[Any, None]:
        states = self._encode(observation).reshape(1, -1)
        space = self._action_space
        if not isinstance(space, spaces.Discrete):
            return decode_value(space, self._predict(states, None)[0]), None
        if mask is not None and len(mask) < space.n:  # a member with fewer actions than others
            mask = np.pad(mask, (0, space.n - len(mask)))
        (offset,) = self._predict(states, None if mask is None else mask[None])
        return int(space.start + offset), None

    def _create_bound_copy(
        self, input_size: int, encode: Callable[[Any], np.ndarray], action_space: spaces.Space
    ) -> Agent:
        if input_size != self.surrogate.n_features_in_:
            raise create_mismatch_error(
                f"it takes {self.surrogate.n_features_in_} inputs, and the environment gives {input_size}"
            )
        if not self._matches_action_space(action_space):
            raise create_mismatch_error(f"its actions do not belong to {action_space}")
        bound = copy.copy(self)
        bound._encode = encode
        bound._action_space = action_space
        return bound

    def _matches_action_space(self, space: spaces.Space) -> bool:
        codebook = self.surrogate.codebook_
        if isinstance(space, spaces.Discrete):
            return codebook is None and bool(np.isin(self.surrogate.classes_, np.arange(space.n)).all())
        return codebook is not None and codebook[0].size == SpaceSpec.create(space).size
