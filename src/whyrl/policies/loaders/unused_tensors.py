"""Accounts for every tensor that a loader did not read: it is refused, or named in the assumptions."""

import re

import numpy as np

from whyrl.core.errors import InputError
from whyrl.policies.loaders.builder import SUPPLY_STATISTICS, PolicyBuilder
from whyrl.policies.loaders.chains import AUXILIARY_PATTERN
from whyrl.policies.loaders.checkpoint import Checkpoint, format_names, get_parent, join_name
from whyrl.policies.loaders.torch_files import OWN_CODE

STD_PATTERN = r"(?i)log_?(std|sigma)|action_(std|var)"  # a Gaussian's spread, which its mean does not use
_STATISTICS_PATTERN = (
    r"(?i)(obs|ob_|state(?!_dict)|input|running|norm).*(mean|var|std|scale)|_rms|normali[sz]er"
    r"|scaler|preprocessor"
)


def check_unused_tensors(builder: PolicyBuilder) -> list[str]:
    """Return the assumptions that name the unread tensors.

    Raises:
        InputError: If an unread tensor could change the action, and no option says that it does not.
    """
    checkpoint = builder.checkpoint
    options = builder.options
    dense_layers = set(checkpoint.list_dense_layers())
    module = _find_common_module(builder.used_layers)
    unused = {
        name: array
        for name, array in {**checkpoint.tensors, **checkpoint.other_arrays}.items()
        if name not in builder.used_tensors
    }
    for name, array in unused.items():
        is_dense = get_parent(name) in dense_layers and name.rpartition(".")[2] in ("weight", "bias")
        if re.match(builder.ignored_pattern, name) or (not is_dense and re.search(STD_PATTERN, name)):
            continue
        if not is_dense and _is_layer_parameter(builder, name, module):
            raise make_unknown_layer_error(checkpoint, name)
        if not is_dense and _is_statistics_candidate(name, array, builder.encoding.size):
            if not options.has_normalize_option:
                raise InputError(
                    f"{checkpoint.path} holds {name}, which could be observation statistics, and does not "
                    f"say how they are applied. {SUPPLY_STATISTICS}"
                )
        elif name in checkpoint.tensors:
            is_counter = array.size == 1 or array.dtype.kind != "f"
            if is_counter and not name.startswith(module):  # a step count, a loss or a generator's state
                continue
            is_selected = any(name.startswith(f"{prefix}.") for prefix in options.layers)
            if not options.layers or (is_selected and not is_dense):
                raise InputError(
                    f"{checkpoint.path} holds {name}, which whyrl would not apply. If the policy does not "
                    f"use it, name the policy's layers with `layers`. Otherwise: {OWN_CODE}"
                )
    groups = dict.fromkeys(_get_unused_module(name, builder.used_tensors) for name in unused)
    return [f"These entries of the file are not used: {format_names(groups)}."] if groups else []


def make_unknown_layer_error(checkpoint: Checkpoint, name: str) -> InputError:
    """Return the error for a tensor of a normalization, convolutional or recurrent layer."""
    return InputError(
        f"{checkpoint.path} holds {name}, which is no dense layer, and does not say how it is applied. If it "
        "belongs to another network than the policy, name the policy's module with `layers`. Otherwise: "
        f"{OWN_CODE}"
    )


def _find_common_module(layers: list[str]) -> str:
    """Return the innermost module that holds all of `layers`, with its trailing dot, or ""."""
    module = get_parent(layers[0])
    while module and not all(layer.startswith(f"{module}.") for layer in layers):
        module = get_parent(module)
    return join_name(module, "")


def _is_layer_parameter(builder: PolicyBuilder, name: str, module: str) -> bool:
    """Return whether `name` is the weight of a layer, such as a LayerNorm, that fits inside the policy."""
    checkpoint = builder.checkpoint
    if not name.startswith(module) or name not in checkpoint.tensors:
        return False
    weight = checkpoint.tensors.get(join_name(get_parent(name), "weight"))
    if weight is None or weight.ndim != 1 or re.search(AUXILIARY_PATTERN, name.removeprefix(module)):
        return False
    return weight.size in {1, *map(checkpoint.get_input_size, builder.used_layers)}


def _is_statistics_candidate(name: str, array: np.ndarray, input_size: int) -> bool:
    if re.search(r"(?i)(?<!actor_)critic|(?<![a-z])(value|reward|return|ret_|action)", name):
        return False
    if re.search(_STATISTICS_PATTERN, name):
        return True
    return array.ndim > 0 and array.size == input_size > 1 and not name.endswith(("weight", "bias"))


def _get_unused_module(name: str, used_tensors: set[str]) -> str:
    """Return the outermost module of `name` in which no tensor is used."""
    parts = name.split(".")
    prefixes = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
    return next(
        prefix for prefix in prefixes if not any(used.startswith(f"{prefix}.") for used in used_tensors)
    )
