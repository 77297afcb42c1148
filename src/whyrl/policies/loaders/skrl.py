"""skrl's PyTorch checkpoints, whole or stored separately. A model is code or a configuration."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError
from whyrl.policies.loaders.builder import PolicyBuilder
from whyrl.policies.loaders.checkpoint import Checkpoint, read_checkpoint
from whyrl.policies.loaders.inputs import EPSILON_IN_STD, InputEncoding
from whyrl.policies.loaders.options import OutputSpec, TrainingConfig, parse_activation
from whyrl.policies.loaders.state_dict import add_policy_chain, list_candidate_layers
from whyrl.policies.loaders.torch_files import OWN_CODE

DESCRIPTION = "skrl checkpoint"
_NORMALIZER = EPSILON_IN_STD._replace(limit=5.0)
_PREPROCESSORS = ("observation_preprocessor", "state_preprocessor")
_IGNORED = (
    r"(target_\w+|critic(_\d)?|value|discriminator|(amp_\w+|value|state)_preprocessor)\."
    r"|\w+\.value_layer\.|\w+\.current_count$"
)
_INSTANTIATED = r"\w+_container\.\d+\."  # the names that skrl's model instantiators give to layers


def join_separate_files(checkpoint: Checkpoint) -> Checkpoint:
    """Return a policy saved with `store_separately` together with its preprocessor's file."""
    path = checkpoint.path
    named = re.fullmatch(r"(best_)?(policy|q_network)(_[\d_-]+)?\.pt", path.name)
    if checkpoint.has_match(r"(policy|q_network)\."):
        return checkpoint
    role = named[2] if named else "policy"
    siblings = {
        module: sibling
        for module in (*_PREPROCESSORS, "value", "critic", "critic_1", "target_q_network")
        if named
        and (named[1] or named[3])
        and (sibling := path.with_name(path.name.replace(role, module))).is_file()
    }
    if not siblings and not checkpoint.has_match(_INSTANTIATED):
        return checkpoint
    tensors = {f"{role}.{name}": tensor for name, tensor in checkpoint.tensors.items()}
    for module in siblings.keys() & _PREPROCESSORS:
        tensors |= {
            f"{module}.{name}": tensor for name, tensor in read_checkpoint(siblings[module]).tensors.items()
        }
    return replace(checkpoint, tensors=tensors, top_level_keys=frozenset({role, *siblings}))


def is_match(checkpoint: Checkpoint) -> bool:
    if not checkpoint.has_match(r"(policy|q_network)\."):
        return False
    has_own_key = not checkpoint.top_level_keys.isdisjoint(("target_policy", "target_q_network", "critic_1"))
    return has_own_key or checkpoint.has_match(
        rf"\w+_preprocessor\.|\w+\.({_INSTANTIATED}|log_std_parameter$)"
    )


def is_own_config(config: TrainingConfig) -> bool:
    return any(config.get_value(f"models.{role}") for role in ("policy", "q_network"))


def load_policy(builder: PolicyBuilder) -> None:
    checkpoint = builder.checkpoint
    config = builder.options.config
    role = "policy" if checkpoint.has_match(r"policy\.") else "q_network"
    builder.ignored_pattern = _IGNORED
    layers = checkpoint.list_dense_layers(rf"{role}\.(?!value_layer\b).*")
    if not builder.is_continuous and role == "q_network":
        builder.score_kind = "q_values"
    if config and config.get_value(f"models.{role}.network"):
        if list_candidate_layers(builder, layers) != layers:
            raise InputError(
                f"{config.path} gives the layers. Leave out `layers`, or add `agent_config='none'`."
            )
        _add_configured_model(builder, config, role)
    else:
        _add_unconfigured_model(builder, list_candidate_layers(builder, layers))
    if (log_std := builder.read_optional_tensor(f"{role}.log_std_parameter")) is not None:
        builder.require_action_kind(is_continuous=True)
        if config and config.get_value(f"models.{role}.class") == "GaussianMixin":
            if config.get_flag(f"models.{role}.clip_log_std", True):
                low = float(config.get_value(f"models.{role}.min_log_std", -20))
                log_std = np.clip(log_std, low, float(config.get_value(f"models.{role}.max_log_std", 2)))
            builder.action_std = np.exp(log_std)
    _set_preprocessor(builder, config)


def _add_unconfigured_model(builder: PolicyBuilder, layers: list[str]) -> None:
    checkpoint = builder.checkpoint
    space = builder.observation_space
    output = builder.options.output
    builder.select_encoding([_make_encoding(space, one_hot) for one_hot in (False, True)], layers)
    is_instantiated = checkpoint.has_match(rf"\w+\.{_INSTANTIATED}")
    if (
        builder.is_continuous
        and is_instantiated
        and output == OutputSpec("Tanh")
        and not builder.has_unit_bounds
    ):
        raise InputError(
            f"skrl does not scale tanh to the bounds of {builder.action_space}. Give the factor in the "
            "model's output, as in `activation=NAME,1*tanh`, or add `agent_config=PATH`."
        )
    add_policy_chain(builder, layers, output)


def _add_configured_model(builder: PolicyBuilder, config: TrainingConfig, role: str) -> None:
    """Append a model whose containers are dense and form a chain."""
    checkpoint = builder.checkpoint
    model = config.get_value(f"models.{role}")
    previous_name = None
    for container in model["network"]:
        source = container["input"].replace(" ", "")
        if previous_name is None:
            builder.encoding = _parse_input(builder, config, source)
        elif source != previous_name:
            raise _make_unsupported_error(config, f"the input {source}")
        previous_name = container["name"]
        layers = checkpoint.list_dense_layers(rf"{role}\.{re.escape(previous_name)}_container\.\d+")
        sizes, activations = _parse_container(builder, config, container)
        builder.require_configured_sizes(layers[: len(sizes)], sizes)
        for activation in dict.fromkeys(activations):
            if activation != "Identity" or len(set(activations)) == 1:
                builder.select_activation(activation, str(config.path))
        builder.stages += map(builder.read_layer, layers[: len(sizes)], activations, strict=True)
    # ACTIONS adds a last layer: in the last container, or in a shared model beside it.
    expression = str(model.get("output") or previous_name).replace(" ", "")
    if "ACTIONS" in expression:
        heads = layers[len(sizes) :] or checkpoint.list_dense_layers(rf"{role}\.({role}|output)_layer")
        if len(heads) != 1:
            raise _make_unsupported_error(config, "another output layer than the checkpoint's")
        builder.stages.append(builder.read_layer(heads[0]))
    operand = "ACTIONS" if "ACTIONS" in expression else previous_name
    if expression != operand:
        _add_output_expression(builder, config, expression, operand)
    else:
        builder.require_configured_output("Identity", str(config.path))
    if "categorical" in model.get("class", "").lower():
        builder.require_action_kind(is_continuous=False)
        if expression == operand and model.get("unnormalized_log_prob", True):
            builder.score_kind = "logits"


def _parse_container(
    builder: PolicyBuilder, config: TrainingConfig, container: Any
) -> tuple[list[int], list[str]]:
    """Return the size and the activation of each dense layer that `container` lists."""
    names = container.get("activations") or ["none"]
    names = [names] if isinstance(names, str) else names
    if len(names) == 1:
        names = names * len(container["layers"])
    sizes = []
    activations = []
    for layer, name in zip(container["layers"], names, strict=True):
        size = layer.get("linear") if isinstance(layer, dict) else layer
        if isinstance(size, dict):
            size = size.get("out_features", size.get("features"))
        elif isinstance(size, list):
            size = size[0]
        if layer == "flatten":
            continue
        if size is None:
            raise _make_unsupported_error(config, f"the layer {layer}")
        sizes.append(builder.action_size if size == "ACTIONS" else int(size))
        activations.append(_parse_activation(name, config))
    return sizes, activations


def _parse_activation(name: Any, config: TrainingConfig) -> str:
    # skrl silently inserts no activation for a name that it does not know.
    known = ("elu", "leaky_relu", "relu", "selu", "sigmoid", "softmax", "softplus", "softsign", "tanh")
    return parse_activation(name if str(name).lower() in known else "none", f"activations in {config.path}")


def _parse_input(builder: PolicyBuilder, config: TrainingConfig, source: str) -> InputEncoding:
    space = builder.observation_space
    operand = r"(?:Shape\.)?(?:OBSERVATIONS|STATES)"  # version 1 calls observations STATES
    if re.fullmatch(operand, source):
        return _make_encoding(space, one_hot=False)
    if re.fullmatch(rf"one_hot_encoding\(\w+_SPACE,{operand}\)", source):
        return _make_encoding(space, one_hot=True)
    entry = rf"""{operand}\[["']([^"']+)["']\]"""
    if re.fullmatch(rf"{entry}|concatenate\([\[(]({entry},?)+[\])]\)", source):
        keys = tuple(re.findall(entry, source))
        if isinstance(space, spaces.Dict) and set(keys) <= set(space.keys()):
            # The preprocessor takes the whole observation, so the entries are selected after it.
            encoding = _make_encoding(space, one_hot=False)
            sizes = [InputEncoding(space[key], one_hot=False).size for key in sorted(space.keys())]
            entry_keys = np.repeat(sorted(space.keys()), sizes)
            indices = np.concatenate([np.flatnonzero(entry_keys == key) for key in keys])
            builder.stages.append(lambda x: x[indices])
            builder.assumptions.append(f"Only the entries {', '.join(keys)} reach the network.")
            return encoding
    raise _make_unsupported_error(config, f"the input {source} for observations in {space}")


def _add_output_expression(
    builder: PolicyBuilder, config: TrainingConfig, expression: str, operand: Any
) -> None:
    """Append an output of the form `[FACTOR *] activation(operand) [* FACTOR]`."""
    parsed = re.fullmatch(rf"(?:([\d.]+)\*)?(\w+)\({re.escape(operand)}\)(?:\*([\d.]+))?", expression)
    if parsed is None or getattr(builder.stages[-1], "activation", None) != "Identity":
        raise _make_unsupported_error(config, f"the output {expression}")
    if parsed[2] == "softmax" and isinstance(builder.action_space, spaces.Discrete):
        return  # it keeps the order of the scores
    scale = float(parsed[1] or 1) * float(parsed[3] or 1)
    activation = parse_activation(parsed[2], f"output in {config.path}")
    builder.require_configured_output(activation, str(config.path))
    builder.add_output(OutputSpec(activation, scale))


def _set_preprocessor(builder: PolicyBuilder, config: TrainingConfig | None) -> None:
    """Apply `observation_preprocessor`, which version 1 calls `state_preprocessor`."""
    checkpoint = builder.checkpoint
    tensors = builder.checkpoint.tensors
    agent = config.get_value("agent", {}) if config else {}
    key = _PREPROCESSORS[0] if _PREPROCESSORS[0] in agent else _PREPROCESSORS[1]
    module = _PREPROCESSORS[0]
    if not checkpoint.has_match(rf"{module}\.") and module not in agent:
        # Version 2 keeps the old name for the critic's states. Those have another size, or are never given.
        mean = tensors.get("state_preprocessor.running_mean", np.zeros(0))
        is_updated = mean.any() or (tensors.get("state_preprocessor.running_variance", np.ones(0)) != 1).any()
        if mean.size == builder.encoding.size and (is_updated or agent.get(key)):
            module = "state_preprocessor"
    names = f"{module}.running_mean", f"{module}.running_variance"
    is_custom = any(
        checkpoint.has_match(rf"{name}\.") and f"{name}.running_mean" not in tensors
        for name in _PREPROCESSORS
    )
    if is_custom and not builder.options.has_normalize_option:
        raise InputError(f"The preprocessor in {checkpoint.path} is not a RunningStandardScaler. {OWN_CODE}")
    settings = agent.get(f"{key}_kwargs") or {}
    formula = _NORMALIZER._replace(
        epsilon=float(settings.get("epsilon", _NORMALIZER.epsilon)),
        limit=float(settings.get("clip_threshold", _NORMALIZER.limit)),
    )
    # A policy's file alone does not show whether a preprocessor was saved in another.
    is_alone = config is None and len(checkpoint.top_level_keys) == 1
    builder.set_statistics(formula, names, is_required=bool(agent.get(key)) or is_alone)


def _make_encoding(space: spaces.Space, one_hot: bool) -> InputEncoding:
    keys = tuple(sorted(space.keys())) if isinstance(space, spaces.Dict) else None
    return InputEncoding(space, keys, one_hot)


def _make_unsupported_error(config: TrainingConfig, part: str) -> InputError:
    return InputError(f"{config.path} describes a model with {part}, which whyrl does not run. {OWN_CODE}")
