"""A state dict of no known library. What its shapes leave open is asked for."""

import re
from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError
from whyrl.policies.loaders.builder import PolicyBuilder, make_missing_activation_error
from whyrl.policies.loaders.chains import find_policy_chain, reject_beta_heads, select_named_layers
from whyrl.policies.loaders.checkpoint import Checkpoint, format_names, get_parent, join_name
from whyrl.policies.loaders.inputs import EPSILON_IN_VARIANCE, InputEncoding
from whyrl.policies.loaders.options import CheckpointOptions, OutputSpec
from whyrl.policies.loaders.stages import Affine
from whyrl.policies.loaders.torch_files import OWN_CODE
from whyrl.policies.loaders.unused_tensors import make_unknown_layer_error
from whyrl.policies.signature import create_mismatch_error

DESCRIPTION = "dense network"
_SUPPORT_NAMES = ("atoms", "support", "supports")


def check_options(checkpoint: Checkpoint, options: CheckpointOptions) -> None:
    """Raise the errors that do not depend on the environment."""
    layers = checkpoint.list_dense_layers()
    if not options.layers:
        for name in checkpoint.tensors:
            if name.rpartition(".")[2].startswith("weight") and get_parent(name) not in layers:
                raise make_unknown_layer_error(checkpoint, name)
    if not layers:
        raise InputError(
            f"{checkpoint.path} has no dense layer named NAME.weight. Its tensors are "
            f"{format_names(checkpoint.tensors)}. {OWN_CODE}"
        )
    reject_beta_heads(checkpoint, layers)
    if options.hidden_activation is None:
        raise make_missing_activation_error(checkpoint)


def load_policy(builder: PolicyBuilder) -> None:
    """Read the one chain of dense layers that leads from an observation to an action."""
    space = builder.observation_space
    layers = list_candidate_layers(builder, builder.checkpoint.list_dense_layers())
    encodings = [InputEncoding(space)]
    if isinstance(space, spaces.Dict) and "action_mask" in space.spaces:
        encodings.append(InputEncoding(space, tuple(key for key in space if key != "action_mask")))
    builder.select_encoding(encodings, layers)
    add_policy_chain(builder, layers, builder.options.output)
    builder.set_statistics(EPSILON_IN_VARIANCE, None)


def list_candidate_layers(builder: PolicyBuilder, default_layers: list[str]) -> list[str]:
    """Return the layers named with `layers`, or else `default_layers`."""
    prefixes = builder.options.layers
    return select_named_layers(builder.checkpoint, prefixes) if prefixes else default_layers


def add_policy_chain(builder: PolicyBuilder, layers: Sequence[str], output: OutputSpec | None) -> None:
    """Append the policy among `layers`, with the activation from the options, and then `output`."""
    checkpoint = builder.checkpoint
    action_size = builder.action_size
    is_distribution = output is not None and output.kind in ("c51", "quantiles", "gaussian")
    support_sizes = {
        tensor.size
        for name, tensor in checkpoint.tensors.items()
        if name.rpartition(".")[2] in _SUPPORT_NAMES
    }

    def accepts_output_size(size: int) -> bool:
        if is_distribution:
            return size > action_size and size % action_size == 0
        return size == action_size or size / action_size in support_sizes

    if not any(accepts_output_size(checkpoint.get_output_size(layer)) for layer in layers):
        _reject_distribution_head(builder, layers)
    chain = find_policy_chain(
        checkpoint, layers, builder.encoding.size, action_size, accepts_output_size, builder.options.layers
    )
    builder.ignored_pattern += "".join(f"|{re.escape(layer)}\\." for layer in layers if layer not in chain)
    builder.add_dense_chain(chain, builder.select_activation())
    builder.assumptions.append("The layers run in that order, with nothing but the activation between them.")
    add_stored_output(builder, chain[-1], output)


def add_stored_output(builder: PolicyBuilder, last_layer: str, output: OutputSpec | None) -> None:
    """Append `output`, with the action scale or the C51 support that is stored around `last_layer`."""
    if (
        output
        and builder.is_continuous
        and (scale_name := _find_buffer(builder, last_layer, ["action_scale"]))
    ):
        if output != OutputSpec("Tanh"):
            raise InputError(
                f"{builder.checkpoint.path} holds {scale_name}, which scales a tanh output, and `activation` "
                "gives another output. Use tanh after the comma."
            )
        _add_stored_scale(builder, scale_name)
    elif not builder.is_continuous and (support_name := _find_buffer(builder, last_layer, _SUPPORT_NAMES)):
        builder.add_support(builder.read_tensor(support_name).ravel(), support_name)
    else:
        builder.add_output(output)


def _add_stored_scale(builder: PolicyBuilder, scale_name: str) -> None:
    scale = builder.read_tensor(scale_name).ravel()
    bias = builder.read_optional_tensor(join_name(get_parent(scale_name), "action_bias"))
    affine = Affine(scale, 0.0 if bias is None else bias.ravel())
    builder.set_output_activation("Tanh")
    builder.scale_actions(affine, f"Its output is scaled by {scale_name} and its bias.")
    bounds = np.array(builder.get_action_bounds())
    stored_bounds = np.broadcast_to([affine(-1), affine(1)], bounds.shape)
    if np.isfinite(bounds).all() and not np.allclose(stored_bounds, bounds, atol=1e-5):
        raise create_mismatch_error(
            f"by {scale_name} its actions span {stored_bounds[0]} to {stored_bounds[1]}, and the "
            f"environment's {bounds[0]} to {bounds[1]}"
        )


def _find_buffer(builder: PolicyBuilder, layer: str, names: Sequence[str]) -> str | None:
    """Return the tensor with one of `names` in the innermost module around `layer` that has one."""
    module = layer
    while module:
        module = get_parent(module)
        for name in names:
            if join_name(module, name) in builder.checkpoint.tensors:
                return join_name(module, name)
    return None


def _reject_distribution_head(builder: PolicyBuilder, layers: Sequence[str]) -> None:
    """Raise InputError if the last layer has several outputs for each action."""
    checkpoint = builder.checkpoint
    if not layers or checkpoint.get_input_size(layers[0]) != builder.encoding.size:
        return
    output_size = checkpoint.get_output_size(layers[-1])
    count, remainder = divmod(output_size, builder.action_size)
    hidden = (builder.options.hidden_activation or "relu").lower()
    problem = f"it has {output_size} outputs for an action of size {builder.action_size}"
    if not remainder and count > 1 and isinstance(builder.action_space, spaces.Discrete):
        raise create_mismatch_error(
            f"{problem}. If those are {count} atoms or quantiles per action, use "
            f"`activation='{hidden},c51'` or `activation='{hidden},quantiles'`"
        )
    if not remainder and count == 2 and builder.is_continuous:
        raise create_mismatch_error(
            f"{problem}. If those are an unsquashed Gaussian's means and then its deviations, use "
            f"`activation='{hidden},gaussian'`"
        )
