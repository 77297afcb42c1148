"""Collects the parts of a policy that a loader reads from a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError
from whyrl.policies.loaders.checkpoint import Checkpoint, format_names, join_name
from whyrl.policies.loaders.inputs import InputEncoding, NormalizerFormula, Statistics
from whyrl.policies.loaders.options import CheckpointOptions, OutputSpec
from whyrl.policies.loaders.stages import (
    Affine,
    Clip,
    Recurrent,
    Stage,
    compute_expected_values,
    make_bounds_affine,
)
from whyrl.policies.loaders.torch_files import OWN_CODE
from whyrl.policies.network import Layer
from whyrl.policies.signature import create_mismatch_error

SUPPLY_STATISTICS = (
    "Save them with numpy.savez(PATH, mean=..., var=...) and add `normalize=PATH`. If the policy takes "
    "observations as the environment gives them, add `normalize='none'`."
)


@dataclass
class PolicyBuilder:
    """A policy under construction. It records each tensor that is read, so that the rest can be checked.

    Attributes:
        encoding: How an observation is flattened.
        input_stages: Applied to the flat observation, before `statistics`.
        stages: The network, from the normalized observation to the action or its scores.
        action_std: The standard deviation of a Gaussian policy, in the units of the last stage's output.
        score_kind: "logits" or "q_values" for a discrete policy, where the format says which.
        ignored_pattern: A regular expression for the tensors that the format shows to be no part of the
            policy.
    """

    checkpoint: Checkpoint
    options: CheckpointOptions
    observation_space: spaces.Space
    action_space: spaces.Space
    description: str = "dense network"
    encoding: InputEncoding = field(init=False)
    input_stages: list[Stage] = field(default_factory=list)
    statistics: Statistics | None = None
    stages: list[Stage] = field(default_factory=list)
    action_std: np.ndarray | None = None
    score_kind: str | None = None
    assumptions: list[str] = field(default_factory=list)
    ignored_pattern: str = "(?!)"
    used_tensors: set[str] = field(default_factory=set)
    used_layers: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        supported = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
        if not isinstance(self.action_space, supported):
            raise InputError(f"A file of weights cannot act in {self.action_space}. {OWN_CODE}")
        self.encoding = InputEncoding(self.observation_space)

    @property
    def action_size(self) -> int:
        return spaces.flatdim(self.action_space)

    @property
    def is_continuous(self) -> bool:
        return isinstance(self.action_space, spaces.Box)

    @property
    def has_unit_bounds(self) -> bool:
        low, high = self.get_action_bounds()
        return bool(np.allclose(low, -1) and np.allclose(high, 1))

    def get_action_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        assert isinstance(self.action_space, spaces.Box)
        return self.action_space.low.ravel(), self.action_space.high.ravel()

    def require_action_kind(self, is_continuous: bool) -> None:
        if is_continuous != self.is_continuous:
            kind = "continuous" if is_continuous else "discrete"
            raise create_mismatch_error(
                f"its actions are {kind}, and the environment has {self.action_space}"
            )

    def select_encoding(self, candidates: Sequence[InputEncoding], layers: Sequence[str]) -> None:
        """Use the first of `candidates` whose size one of the dense `layers` takes, or else the first."""
        input_sizes = {self.checkpoint.get_input_size(layer) for layer in layers}
        self.encoding = next((item for item in candidates if item.size in input_sizes), candidates[0])

    def read_tensor(self, name: str) -> np.ndarray:
        path = self.checkpoint.path
        if name not in self.checkpoint.tensors:
            raise InputError(f"{path} has no tensor {name}, which a {self.description} needs. {OWN_CODE}")
        if not np.isfinite(tensor := self.checkpoint.tensors[name]).all():
            raise InputError(f"{path} has NaN or infinite weights in {name}. Use an earlier checkpoint.")
        self.used_tensors.add(name)
        return tensor.astype(np.float32)

    def read_optional_tensor(self, name: str) -> np.ndarray | None:
        return self.read_tensor(name) if name in self.checkpoint.tensors else None

    def read_layer(self, name: str, activation: str = "Identity") -> Layer:
        weight = self.read_tensor(join_name(name, "weight"))
        bias = self.read_optional_tensor(join_name(name, "bias"))
        self.used_layers.append(name)
        return Layer(weight, np.zeros(len(weight), np.float32) if bias is None else bias, activation)

    def read_recurrent(self, module: str) -> list[Stage]:
        """Return the layers of the torch LSTM or GRU named `module`, or none if there is no such module."""
        stages: list[Stage] = []
        for index in count():
            if f"{module}.weight_ih_l{index}" not in self.checkpoint.tensors:
                break
            parts = ("weight_ih", "bias_ih", "weight_hh", "bias_hh")
            stages.append(Recurrent(*(self.read_tensor(f"{module}.{part}_l{index}") for part in parts)))
        if stages:
            self.assumptions.append(f"The recurrent state of {module} is zero at the start of each episode.")
        return stages

    def add_dense_chain(self, layers: Sequence[str], activation: str) -> None:
        """Append dense layers with `activation` between them and none after the last."""
        self.stages += [self.read_layer(name, activation) for name in layers[:-1]]
        self.stages.append(self.read_layer(layers[-1]))

    def select_activation(self, stored: str | None = None, source: str = "") -> str:
        """Return the hidden activation: `stored`, which was read from `source`, or else the option's."""
        given = self.options.hidden_activation
        if stored is None:
            if given is None:
                raise make_missing_activation_error(self.checkpoint, self.description)
            self.assumptions.append(f"The hidden activation is {given}, from --activation.")
            return given
        self._reject_conflict(given, stored, source)
        self.assumptions.append(f"The hidden activation is {stored}, from {source}.")
        return stored

    def require_configured_output(self, activation: str, source: str) -> None:
        """Raise InputError if `activation` gives another output than `activation`, read from `source`."""
        self._reject_conflict(self.options.output and self.options.output.kind, activation, source)

    def require_configured_sizes(self, hidden_layers: Sequence[str], configured_sizes: Any) -> None:
        """Raise InputError if the configuration describes another network than the checkpoint's."""
        sizes = [self.checkpoint.get_output_size(layer) for layer in hidden_layers]
        if self.options.config and isinstance(configured_sizes, list) and configured_sizes != sizes:
            raise InputError(
                f"{self.options.config.path} describes hidden layers of sizes {configured_sizes}, and "
                f"{self.checkpoint.path} has {sizes}. Name this run's file with `agent_config=PATH`, or pass "
                "`agent_config='none'`."
            )

    def set_statistics(
        self, formula: NormalizerFormula, names: tuple[str, str] | None, *, is_required: bool = False
    ) -> None:
        """Set the observation normalizer.

        Args:
            formula: The library's formula.
            names: The tensors of the mean and of the variance or `_std`, where the format stores them.
            is_required: Whether the policy is known to have been trained on normalized observations.
        """
        options = self.options
        tensors = self.checkpoint.tensors
        if names and names[0] in tensors:
            mean, dispersion = (self.read_tensor(name).astype(np.float64) for name in names)
            variance = dispersion**2 if names[1].endswith("_std") else dispersion
            if options.is_shared or not options.has_normalize_option:
                self.statistics = formula.make_statistics(mean, variance, names[0].rpartition(".")[0])
                return
            self.assumptions.append(f"--normalize overrides the statistics in {names[0].rpartition('.')[0]}.")
        if options.statistics:
            self.statistics = formula.read_statistics(options.statistics)
        elif is_required and not options.disable_normalization:
            raise InputError(
                f"{self.checkpoint.path} is a {self.description} that was trained on normalised "
                f"observations, and it does not hold their mean and variance. {SUPPLY_STATISTICS}"
            )

    def add_output(self, output: OutputSpec | None) -> None:
        """Append what follows the last dense layer. An unscaled tanh spans the action's bounds."""
        path = self.checkpoint.path
        if output is None:
            if self.is_continuous:
                hidden = (self.options.hidden_activation or "relu").lower()
                raise InputError(
                    f"{path} does not say whether its actions pass through tanh. Use "
                    f"`activation='{hidden},tanh'`, which spans the action's bounds, or "
                    f"`activation='{hidden},none'`."
                )
        elif output.kind == "gaussian":
            self.require_action_kind(is_continuous=True)
            self.keep_mean_outputs()
        elif output.kind in ("c51", "quantiles"):
            self._add_unknown_support(output.kind)
        elif self.is_continuous:
            self.set_output_activation(output.kind)
            if output.scale is not None:
                self.scale_actions(Affine(output.scale), f"Its output is multiplied by {output.scale:g}.")
            elif output.kind == "Tanh":
                self.scale_actions_to_bounds()
            elif output.kind != "Identity":
                raise InputError(f"The output activation needs its scale, as in 1*{output.kind.lower()}.")

    def set_output_activation(self, activation: str) -> None:
        self.stages[-1] = self._get_last_layer()._replace(activation=activation)
        if activation != "Identity":
            self.assumptions.append(f"Its output passes through {activation}.")

    def keep_mean_outputs(self) -> None:
        """Reduce a last layer that outputs the means and then the deviations to the means."""
        weight, bias, activation = self._get_last_layer()
        if len(bias) != 2 * self.action_size:
            raise create_mismatch_error(
                f"it has {len(bias)} outputs, and {2 * self.action_size} are expected"
            )
        self.stages[-1] = Layer(weight[: self.action_size], bias[: self.action_size], activation)
        self.assumptions.append("The first half of its output is the mean; the second half is not used.")

    def scale_actions(self, affine: Affine, assumption: str) -> None:
        if any(np.size(value) not in (1, self.action_size) for value in (affine.scale, affine.offset)):
            raise create_mismatch_error(
                f"it scales {np.size(affine.scale)} actions, and there are {self.action_size}"
            )
        self.stages.append(affine)
        self.assumptions.append(assumption)

    def scale_actions_to_bounds(self) -> None:
        low, high = self.get_action_bounds()
        if not np.isfinite([low, high]).all():
            raise InputError(
                f"{self.checkpoint.path} cannot scale its output to the unbounded {self.action_space}. "
                "Pass the environment with its bounds, or give the scale, as in `activation='relu,2*tanh'`."
            )
        self.scale_actions(make_bounds_affine(low, high), "Outputs of -1 to 1 span the action's bounds.")

    def clip_actions(self, limit: float, source: str) -> None:
        self.stages.append(Clip(-limit, limit))
        self.assumptions.append(f"Actions are clipped to ±{limit:g}, from {source}.")

    def add_support(self, support: np.ndarray, source: str) -> None:
        """Append C51's expectation over `support`, the value of each atom, which came from `source`."""
        if self._count_outputs_per_action() != len(support):
            raise create_mismatch_error(
                f"its outputs are not {len(support)} atoms for each of {self.action_size} actions"
            )
        self.stages.append(partial(compute_expected_values, support=support))
        self.score_kind = "q_values"
        self.assumptions.append(
            f"Each action has {len(support)} consecutive logits, for the atoms in {source}."
        )

    def _reject_conflict(self, given: object, stored: str, source: str) -> None:
        if given not in (None, stored) and not self.options.is_shared:
            raise InputError(
                f"`activation` gives {given}, and {source} gives {stored}. Leave the option out, or add "
                "`agent_config='none'` if that file belongs to another run."
            )

    def _add_unknown_support(self, kind: str) -> None:
        atom_count = self._count_outputs_per_action()
        if kind == "c51":
            # The greedy action is the same for every evenly spaced, ascending support.
            self.add_support(np.linspace(0, 1, atom_count), "an evenly spaced support, scaled to 0 to 1")
            return
        weight, bias, _ = self._get_last_layer()
        shape = (self.action_size, atom_count)
        self.stages[-1] = Layer(weight.reshape(*shape, -1).mean(axis=1), bias.reshape(shape).mean(axis=1))
        self.score_kind = "q_values"
        self.assumptions.append(f"Each action's Q-value is the mean of {atom_count} consecutive quantiles.")

    def _count_outputs_per_action(self) -> int:
        output_size = len(self._get_last_layer().bias)
        if not isinstance(self.action_space, spaces.Discrete) or output_size % self.action_size:
            raise create_mismatch_error(
                f"its {output_size} outputs do not divide among the actions {self.action_space}"
            )
        atom_count = output_size // self.action_size
        unused_layers = set(self.checkpoint.list_dense_layers()) - set(self.used_layers)
        if heads := [name for name in unused_layers if self.checkpoint.get_output_size(name) == atom_count]:
            raise InputError(
                f"{self.checkpoint.path} holds {format_names(sorted(heads))}, with one output per atom, as "
                f"a dueling network's value head has. whyrl does not combine such heads. {OWN_CODE}"
            )
        return atom_count

    def _get_last_layer(self) -> Layer:
        layer = self.stages[-1]
        assert isinstance(layer, Layer)
        return layer


def make_missing_activation_error(checkpoint: Checkpoint, description: str | None = None) -> InputError:
    """Return the error that asks for `activation`. `description` names a library's format."""
    content = f"is a {description}" if description else "holds weights"
    return InputError(
        f"{checkpoint.path} {content} and does not say which activation lies between its layers. A wrong one "
        "gives a different agent. Add `activation='relu'`, or whichever it was trained with."
    )
