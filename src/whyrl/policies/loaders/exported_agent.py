"""An exported model as an agent, whatever its file format."""

import copy
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError, require_choice
from whyrl.policies.agent import Agent
from whyrl.policies.loaders.exported_graph import WRAPPER_HINT, Feed, Graph, Port
from whyrl.policies.loaders.exported_inputs import (
    Encoder,
    find_states,
    format_entry,
    is_mask_name,
    list_entries,
    map_observations,
)
from whyrl.policies.loaders.exported_outputs import ACTION_SCALES, create_decoder, select_output
from whyrl.policies.signature import create_mismatch_error

_PROBE_COUNT = 16
_RECURRENT_OPERATIONS = ("lstm", "gru", "rnn", "update_lstm", "update_gru")
_EPISODE_START_NAME = re.compile(r"episode_starts?|is_init|is_first")


class ExportedModel(Agent):
    """A model file. `bind_spaces` returns the agent, as the spaces determine its inputs and outputs."""

    def __init__(self, action_output: str | None, action_scale: str | None) -> None:
        if action_scale is not None:
            require_choice("action_scale", action_scale, ACTION_SCALES)
        self.action_output = action_output
        self.action_scale = action_scale

    def act(self, observation: Any, memory: Any = None, mask: Any = None, rng: Any = None) -> tuple[Any, Any]:
        raise InputError("This agent needs its environment before it can act: load it with env=...")

    @abstractmethod
    def build_graph(self, feed: Feed) -> Graph:
        """Return the model's graph for inputs with the shapes and types of those in `feed`."""

    def map_observations(self, ports: Mapping[str, Port], space: spaces.Space) -> dict[str, Encoder]:
        """Return an encoder for each of `ports` that takes observations from `space`."""
        return map_observations(ports, space)

    def get_action_output(self, actions: spaces.Space) -> str | None:
        """Return the name of the output that holds the action, if the user or the format specifies it."""
        return self.action_output

    def get_action_scale(self, actions: spaces.Space) -> str | None:
        """Return a key of ACTION_SCALES, if the user specifies the scaling."""
        return self.action_scale


class GraphAgent(Agent):
    """A graph bound to an environment's spaces. Its memory maps each state tensor's name to its value."""

    def __init__(
        self,
        model: ExportedModel,
        ports: Mapping[str, Port],
        observations: spaces.Space,
        actions: spaces.Space,
    ) -> None:
        if not isinstance(actions, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            raise InputError(f"An exported model cannot act in {actions} by itself. {WRAPPER_HINT}")
        self.model = model
        self.description = model.description
        self._spaces = (observations, actions)
        selected_output = model.get_action_output(actions)
        self.encoders = model.map_observations(ports, observations)
        self._batch_size = max(encoder.batch_size for encoder in self.encoders.values())
        self.probe_observations = _sample_observations(observations)
        other_ports = {name: port for name, port in ports.items() if name not in self.encoders}
        self._defaults = {
            name: port.create_array(_has_default_one(name)) for name, port in other_ports.items()
        }
        self.graph = graph = model.build_graph(self._defaults | self._encode(self.probe_observations[0]))
        self._defaults |= {name: noise.sample(None) for name, noise in graph.noise.items()}
        self._defaults |= {name: state.initial for name, state in graph.states.items()}

        input_assumptions = self._bind_inputs(list(other_ports), actions)
        self.decoder = create_decoder(
            graph,
            self._select_output(selected_output, actions),
            actions,
            self._compute_probe_tensors,
            model.get_action_scale(actions),
        )
        self._remove_unused_inputs()
        self.reactive = not (self._states or self._noise or self._start_inputs)
        self.assumptions = (*self._describe_observations(observations), *input_assumptions, *self._describe())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_function"}

    def bind_spaces(self, observations: spaces.Space, actions: spaces.Space) -> Agent:
        return (
            self if (observations, actions) == self._spaces else self.model.bind_spaces(observations, actions)
        )

    def act(self, observation: Any, memory: Any = None, mask: Any = None, rng: Any = None) -> tuple[Any, Any]:
        values, memory = self.compute_values(observation, memory, mask, rng)
        return self.decoder.decode(values, mask), memory

    def action_values(self, observation: Any) -> np.ndarray | None:
        has_scores = self.decoder.conversion == "scores" and isinstance(self.decoder.space, spaces.Discrete)
        return self.compute_values(observation)[0] if has_scores and self.reactive else None

    def compute_values(
        self, observation: Any, memory: Any = None, mask: Any = None, rng: Any = None
    ) -> tuple[np.ndarray, Any]:
        """Return the flat values that the decoder converts, and the next memory. See `act`."""
        feed = self._defaults | self._encode(observation)
        if memory is None:
            for name in self._start_inputs:
                feed[name] = np.ones_like(feed[name])
        else:
            feed |= memory
        if mask is not None:
            for name in self._mask_inputs:
                feed[name] = feed[name] * np.ravel(mask).astype(feed[name].dtype)
        for name, noise in self._noise.items():
            feed[name] = noise.sample(rng)
        results = self._function(feed)
        count = len(self.decoder.tensors)
        rows = [result.reshape(self._batch_size, -1)[0] for result in results[:count]]
        # A state can be a view of the observation, whose buffer the environment may reuse.
        states = {name: result.copy() for name, result in zip(self._states, results[count:], strict=True)}
        return rows[0] if count == 1 else np.concatenate(rows), None if self.reactive else states

    @cached_property
    def _function(self) -> Callable[[Feed], list[np.ndarray]]:
        updates = [state.update for state in self._states.values()]
        return self.graph.compile_function([*self.decoder.tensors, *updates])

    def _encode(self, observation: Any) -> Feed:
        return {name: encoder.encode(observation) for name, encoder in self.encoders.items()}

    def _evaluate(self, tensors: Sequence[str], observations: Sequence[Any]) -> list[list[np.ndarray]]:
        function = self.graph.compile_function(tensors)
        with np.errstate(all="ignore"):
            return [function(self._defaults | self._encode(observation)) for observation in observations]

    def _compute_probe_tensors(self, tensors: Sequence[str]) -> list[np.ndarray]:
        results = self._evaluate(tensors, self.probe_observations)
        return [
            np.stack([value.reshape(self._batch_size, -1)[0] for value in values])
            for values in zip(*results, strict=True)
        ]

    def _bind_inputs(self, names: list[str], actions: spaces.Space) -> list[str]:
        """Assign a role to each input in `names`, none of which takes the observation, and describe it."""
        graph = self.graph
        assumptions = []
        state_inputs = {}
        self._mask_inputs = []
        self._start_inputs = []
        used = graph.find_dependencies([*graph.outputs.values(), *(s.update for s in graph.states.values())])
        for name in (name for name in names if name in used):
            default = self._defaults[name]
            if is_mask_name(name) and default.shape[-1:] == (spaces.flatdim(actions),) != (1,):
                self._mask_inputs.append(name)
                assumptions.append(f"The input {name} is 1 for legal actions and 0 for others.")
            elif _has_default_one(name) and default.size == self._batch_size:
                assumptions.append(f"The input {name} is always 1.")
            elif is_mask_name(name):
                raise create_mismatch_error(
                    f"its input {name} has shape {list(default.shape)}, and actions are {actions}"
                )
            elif _EPISODE_START_NAME.fullmatch(name):
                self._start_inputs.append(name)
                assumptions.append(f"The input {name} is 1 at an episode's first step, and then 0.")
            else:
                state_inputs[name] = default
        (results,) = self._evaluate(list(graph.outputs.values()), self.probe_observations[:1])
        self._examples = dict(zip(graph.outputs, results, strict=True))
        self._states = graph.states | find_states(graph, state_inputs, self._examples)
        return assumptions

    def _select_output(self, selected: str | None, actions: spaces.Space) -> str:
        graph = self.graph
        updates = {state.update for name, state in self._states.items() if name not in graph.states}
        names = [
            name
            for name, tensor in graph.outputs.items()
            if tensor not in updates
            and not graph.find_dependencies([tensor]).isdisjoint((*self.encoders, *self._states))
        ]
        if selected is not None:
            require_choice("action_output", selected, graph.outputs)
            names = [selected]
        if self._batch_size > 1:
            names = [name for name in names if self._examples[name].shape[:1] == (self._batch_size,)]
            if not names:
                raise create_mismatch_error(
                    f"it takes {self._batch_size} observations at once, and returns no action for each"
                )
        if not names:
            raise InputError("No output of the model depends on the observation. Export the policy again.")
        return select_output(graph, names, actions, self._compute_probe_tensors)

    def _remove_unused_inputs(self) -> None:
        """Keep the states and noise that can affect an action, at this step or a later one."""
        used = self.graph.find_dependencies(self.decoder.tensors)
        while updates := {state.update for name, state in self._states.items() if name in used} - used:
            used |= self.graph.find_dependencies(updates)
        self._states = {name: state for name, state in self._states.items() if name in used}
        self._noise = {name: noise for name, noise in self.graph.noise.items() if name in used}
        for name, encoder in self.encoders.items():
            if encoder.has_time_axis and not self._states:
                raise InputError(
                    f"The model's input {name} takes a sequence of observations, and the file does not say "
                    f"how many. Export it with its recurrent state as an input and an output. {WRAPPER_HINT}"
                )

    def _describe_observations(self, space: spaces.Space) -> list[str]:
        paths = {encoder.path for encoder in self.encoders.values()}
        unused = [format_entry(path) for path, _ in list_entries(space) if paths.isdisjoint((path, ()))]
        return [
            *(encoder.describe(name) for name, encoder in self.encoders.items()),
            *(f"No input receives {entry}." for entry in unused),
            "Observations get no normalisation or pixel scaling from training, except what is in the file.",
        ]

    def _describe(self) -> list[str]:
        assumptions = [self.decoder.describe(), *self.graph.assumptions]
        output_names = {tensor: name for name, tensor in self.graph.outputs.items()}
        for name, state in self._states.items():
            initial = "its nonzero value in the file" if state.initial.any() else "zeros"
            source = "the model" if name in self.graph.states else f"the output {output_names[state.update]}"
            assumptions.append(
                f"{name} is memory: each episode starts with {initial}, and {source} updates it."
            )
        if not self._states and any(
            node.operation in _RECURRENT_OPERATIONS for node in self.graph.nodes.values()
        ):
            assumptions.append(
                "The model has a recurrent layer, but keeps no state from one step to the next."
            )
        if self._noise:
            assumptions.append(
                "The model samples its action. The noise comes from the agent's seeded stream."
            )
        return assumptions


def _has_default_one(name: str) -> bool:
    return is_mask_name(name) or "seq_len" in name.lower()


def _sample_observations(space: spaces.Space) -> list[Any]:
    """Return reproducible observations of moderate size, on which outputs are compared."""
    space = copy.deepcopy(space)
    rng = np.random.default_rng(0)
    space.seed(0)

    def sample(space: spaces.Space) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: sample(child) for key, child in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(sample(child) for child in space)
        if isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
            return np.clip(rng.normal(size=space.shape), space.low, space.high).astype(space.dtype)
        return space.sample()

    return [sample(space) for _ in range(_PROBE_COUNT)]
