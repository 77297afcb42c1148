"""Decides which output of an exported model is the action, and how it is converted."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError
from whyrl.core.masks import get_choice_counts, get_mask_indices, get_mask_slices, select_best_values
from whyrl.policies.loaders.exported_graph import WRAPPER_HINT, Graph
from whyrl.policies.signature import create_mismatch_error

#: Evaluates tensors on sample observations. Each result has the shape (observation count, tensor size).
type Probe = Callable[[Sequence[str]], list[np.ndarray]]

ACTION_SCALES = {
    "clip": "clipped to the action bounds and not rescaled",
    "rescale": "rescaled from [-1, 1] to the action bounds",
    "tanh": "passed through tanh and rescaled to the action bounds",
}
_SB3_IDENTIFIER = re.compile(r"stable_baselines3|sb3_contrib|mlp_extractor|latent_pi")
_SELECTIONS = ("reshape", "select", "slice", "split", "gather", "take", "t", "transpose", "permute")
_STD_NAME = re.compile(r"std|sigma|log_?var|entropy")
_SCALAR_NAME = re.compile(r"value|critic|(\b|_)vf?(\b|_)|logp|log_p")
_ACTION_NAME = re.compile(r"(deterministic_)?(continuous_|discrete_)?actions?|deterministic_\w+")


@dataclass(frozen=True)
class Decoder:
    """Converts the values of `tensors`, concatenated, to an action."""

    name: str  # of the output
    tensors: tuple[str, ...]
    space: Any
    conversion: str  # "scores", "index", "threshold", or a key of ACTION_SCALES
    threshold: float = 0
    has_std: bool = False  # the second half of the values is not used

    def decode(self, values: np.ndarray, mask: np.ndarray | None) -> Any:
        space = self.space
        if self.conversion == "index":
            action = (
                int(values[0])
                if isinstance(space, spaces.Discrete)
                else values.astype(space.dtype).reshape(space.shape)
            )
            if mask is not None and not mask[get_mask_indices(space, action)].all():
                raise InputError(
                    f"The model's output {self.name} is {action}, which the action mask forbids, and it has "
                    "no scores to select another action. Export the logits, or add an action_mask input."
                )
            return action
        if self.conversion in ("scores", "threshold"):
            if self.conversion == "threshold":  # as a score for 0 and a score for 1
                values = np.column_stack([np.full(len(values), self.threshold), values]).ravel()
            if mask is not None:
                values = np.where(mask, values, -np.inf)
            if isinstance(space, spaces.Discrete):
                return int(space.start) + int(values.argmax())
            return select_best_values(space, values, self._slices)
        values = (values[: len(values) // 2] if self.has_std else values).reshape(space.shape)
        if self.conversion != "clip":
            values = np.tanh(values) if self.conversion == "tanh" else values
            values = space.low + 0.5 * (values + 1.0) * (space.high - space.low)
        return np.minimum(np.maximum(values, space.low), space.high)

    def describe(self) -> str:
        if self.conversion == "scores":
            return f"The output {self.name} comes from a score per action. The highest legal one is taken."
        if self.conversion == "index":
            return f"The output {self.name} is the action. An action that the mask forbids stops the run."
        if self.conversion == "threshold":
            return f"Each entry of the action is 1 where the output {self.name} exceeds {self.threshold}."
        subject = "The first half of the output" if self.has_std else "The output"
        return f"{subject} {self.name} is the action, {ACTION_SCALES[self.conversion]}."

    @cached_property
    def _slices(self) -> list[slice]:
        return get_mask_slices(self.space)


def is_from_sb3(graph: Graph) -> bool:
    """Return whether `graph` has the class or attribute names of a Stable-Baselines3 policy."""
    words = set(re.findall(r"\w+", graph.identifiers))
    is_td3_or_dqn = "features_extractor" in words and not words.isdisjoint(("mu", "q_net"))
    return is_td3_or_dqn or bool(_SB3_IDENTIFIER.search(graph.identifiers))


def has_unit_bounds(actions: spaces.Space) -> bool:
    return isinstance(actions, spaces.Box) and bool((actions.low == -1).all() and (actions.high == 1).all())


def select_output(graph: Graph, names: Sequence[str], actions: spaces.Space, probe: Probe) -> str:
    """Return the one output among `names` that is the action. Raises InputError if that is not determined."""
    samples = dict(zip(names, probe([graph.outputs[name] for name in names]), strict=True))
    dependencies = {name: graph.find_dependencies([graph.outputs[name]]) for name in names}
    candidates = [name for name in names if _matches_space(graph, name, samples[name], actions)]
    if len(names) > 1:
        candidates = [name for name in candidates if not _is_auxiliary(graph, name, samples, dependencies)]
    if isinstance(actions, spaces.Box):
        exact = [name for name in candidates if samples[name].shape[1] == actions.low.size]
        candidates = exact or candidates
    if not candidates:
        sizes = ", ".join(f"{name} ({sample.shape[1]} {sample.dtype})" for name, sample in samples.items())
        raise create_mismatch_error(f"its outputs are {sizes or 'constant'}, and actions are {actions}")
    candidates.sort(key=lambda name: not dependencies[name].isdisjoint(graph.noise))

    def is_equivalent(name: str, other: str) -> bool:
        weights, other_weights = (dependencies[key] - graph.nodes.keys() for key in (name, other))
        first, second = (_decode_greedily(samples[key], actions) for key in (name, other))
        is_related = weights <= other_weights or other_weights <= weights
        return is_related and first.shape == second.shape and np.allclose(first, second, atol=1e-6)

    named = [name for name in candidates if _ACTION_NAME.fullmatch(name.lower())]
    for group in (candidates, named):
        if group and all(is_equivalent(group[0], other) for other in group[1:]):
            return group[0]
    raise InputError(
        f"The model has several outputs that could be the action: {', '.join(candidates)}. "
        "Select one with `action_output=NAME`."
    )


def create_decoder(graph: Graph, name: str, actions: Any, probe: Probe, action_scale: str | None) -> Decoder:
    """Return the conversion from the output `name` to `actions`. `action_scale` is the user's choice."""
    tensor = graph.outputs[name]
    (sample,) = probe([tensor])
    operation = _find_final_operation(graph, tensor)
    if isinstance(actions, spaces.Box):
        has_std = sample.shape[1] != actions.low.size
        scale = action_scale or _infer_scale(graph, name, actions, has_std)
        if scale != "clip" and not actions.is_bounded():
            raise InputError(
                f"`action_scale={scale!r}` needs finite action bounds, and actions are {actions}."
            )
        return Decoder(name, (tensor,), actions, scale, has_std=has_std)
    if action_scale:
        raise InputError(f"`action_scale` applies only to Box actions, and actions are {actions}.")
    if isinstance(actions, spaces.MultiBinary):
        if operation == "sigmoid" or np.isin(sample, (0, 1)).all():
            return Decoder(name, (tensor,), actions, "threshold", 0.5)
        if operation in ("dense", "tanh") or (sample < 0).any():
            return Decoder(name, (tensor,), actions, "threshold", 0)
        raise InputError(f"The model's output {name} could hold logits or probabilities. {WRAPPER_HINT}")
    counts = get_choice_counts(actions)
    scores = _find_scores(graph, tensor)
    # Stable-Baselines3 passes the index to the environment, so `start` may or may not have been added.
    if np.any(actions.start) and (scores or is_from_sb3(graph)):
        raise InputError(
            f"The model's output {name} counts actions from 0, and actions are {actions}. {WRAPPER_HINT}"
        )
    if not _has_indices(graph, name, sample, actions):
        return Decoder(name, (tensor,), actions, "scores")
    if scores:
        sizes = [values.shape[1] for values in probe(scores)]
        if sizes == counts:
            return Decoder(name, scores, actions, "scores")
        if len(sizes) == len(counts):
            raise create_mismatch_error(
                f"its output {name} selects among {sizes} actions, and actions are {actions}"
            )
    return Decoder(name, (tensor,), actions, "index")


def _infer_scale(graph: Graph, name: str, actions: spaces.Box, has_std: bool) -> str:
    operation = _find_final_operation(graph, graph.outputs[name])
    if has_std:
        # RLlib's Gaussian is (mean, log std). Its SAC, whose module is action_model, also applies tanh.
        if (
            has_unit_bounds(actions)
            and "state_outs" in graph.outputs
            and "action_model" not in graph.identifiers
        ):
            return "clip"
        reason = "has two values per action. If the first half is the mean, its scaling is not in the file"
    elif is_from_sb3(graph) and operation == "tanh":
        return "rescale"  # BasePolicy.predict calls unscale_action on a squashed output
    elif "latent_pi" in graph.identifiers and operation == "dense":
        reason = "comes from a Stable-Baselines3 SAC actor, but lacks the actor's tanh"
    elif operation in ("tanh", "unit_clip") and actions.is_bounded() and not has_unit_bounds(actions):
        reason = (
            f"is limited to [-1, 1], and the file does not say whether that spans the bounds of {actions}"
        )
    elif operation == "sigmoid" and actions.is_bounded() and (actions.low.any() or (actions.high != 1).any()):
        raise InputError(
            f"The model's output {name} is limited to [0, 1], and actions are {actions}. "
            "Add `action_scale='clip'` to use it unchanged, or export the model with its scaling."
        )
    else:
        return "clip"
    raise InputError(
        f"The model's output {name} {reason}. Add `action_scale='clip'` to use it unchanged, rescale to map "
        "[-1, 1] to the action bounds, or tanh to apply tanh and then rescale."
    )


def _find_final_operation(graph: Graph, tensor: str) -> str:
    """Return the last operation that changes the values in `tensor`, past selections and reshapes."""
    node = graph.find_source(tensor, _SELECTIONS)[1]
    if node.operation != "concat":
        return node.operation
    operations = {graph.find_source(part, _SELECTIONS)[1].operation for part in node.inputs}
    return operations.pop() if len(operations) == 1 else "concat"


def _find_scores(graph: Graph, tensor: str) -> tuple[str, ...]:
    """Return the scores of which `tensor` holds the argmax, one tensor per entry; otherwise ()."""
    node = graph.find_source(tensor)[1]
    parts = [graph.find_source(part)[1] for part in node.inputs] if node.operation == "concat" else [node]
    if any(part.operation != "argmax" for part in parts):
        return ()
    return tuple(graph.find_source(part.inputs[0], ("softmax",))[0] for part in parts)


def _has_indices(graph: Graph, name: str, sample: np.ndarray, actions: spaces.Space) -> bool:
    is_integer = sample.dtype.kind in "iub" or bool(_find_scores(graph, graph.outputs[name]))
    return is_integer and sample.shape[1] == len(get_choice_counts(actions))


def _matches_space(graph: Graph, name: str, sample: np.ndarray, actions: spaces.Space) -> bool:
    size = spaces.flatdim(actions)
    is_float = sample.dtype.kind == "f"
    if isinstance(actions, spaces.Box):
        return is_float and sample.shape[1] in (size, 2 * size)
    if isinstance(actions, spaces.MultiBinary):
        return sample.shape[1] == size
    return _has_indices(graph, name, sample, actions) or (is_float and sample.shape[1] == size)


def _is_auxiliary(
    graph: Graph, name: str, samples: dict[str, np.ndarray], dependencies: dict[str, set[str]]
) -> bool:
    """Return whether the output's name, or that of a weight which only it uses, marks it as no action."""
    shared = set().union(graph.nodes, *(tensors for other, tensors in dependencies.items() if other != name))
    layers = (tensor for tensor in dependencies[name] - shared if tensor.endswith((".weight", ".bias")))
    names = " ".join((name, *layers)).lower()
    if _ACTION_NAME.fullmatch(name.lower()):
        return False
    if samples[name].shape[1] == 1 and samples[name].dtype.kind == "f":
        is_log_probability = graph.find_source(graph.outputs[name])[1].operation == "sum"
        if _SCALAR_NAME.search(names) or (is_log_probability and is_from_sb3(graph)):
            return True
    # A sampled action also depends on the standard deviation's weights.
    return bool(_STD_NAME.search(names if dependencies[name].isdisjoint(graph.noise) else name.lower()))


def _decode_greedily(sample: np.ndarray, actions: spaces.Space) -> np.ndarray:
    if isinstance(actions, spaces.Discrete | spaces.MultiDiscrete):
        counts = get_choice_counts(actions)
        if sample.shape[1] != len(counts):
            return np.stack([part.argmax(1) for part in np.split(sample, np.cumsum(counts)[:-1], 1)], 1)
    return sample
