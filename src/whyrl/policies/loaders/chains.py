"""Which dense layers of a state dict are the policy: those named with `layers`, or the only candidates."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise

from whyrl.core.errors import InputError
from whyrl.policies.loaders.checkpoint import Checkpoint, format_names, get_parent
from whyrl.policies.signature import create_mismatch_error

#: Names of modules beside a policy. A match can exempt a tensor from a check or cause a refusal; it
#: never chooses between layers.
AUXILIARY_PATTERN = r"(?i)(?<!actor_)critic|value|target|reward|std|sigma|(?<![a-z])(vf|v|val)(?![a-z])"


def select_named_layers(checkpoint: Checkpoint, prefixes: Sequence[str]) -> list[str]:
    """Return the dense layers under each of `prefixes`, in the order of `prefixes`."""
    layers = []
    for prefix in prefixes:
        if not (matches := checkpoint.list_dense_layers(rf"{re.escape(prefix)}(\..*)?")):
            raise InputError(
                f"{checkpoint.path} has no layer under {prefix!r}. Its dense layers are "
                f"{checkpoint.describe_layers(checkpoint.list_dense_layers())}."
            )
        layers += matches
    return layers


def find_policy_chain(
    checkpoint: Checkpoint,
    layers: Sequence[str],
    input_size: int,
    action_size: int,
    accepts_output_size: Callable[[int], bool],
    explicit_layers: Sequence[str] = (),
) -> list[str]:
    """Return the one sequence of `layers` that leads from an observation to an action.

    Every other layer must belong to a sequence that ends in a single value and cannot be the policy.

    Args:
        checkpoint: The file.
        layers: The candidate dense layers, in order.
        input_size: The size of the flattened observation.
        action_size: The size of the flattened action.
        accepts_output_size: Whether a last layer of a given size can give an action.
        explicit_layers: The entries of `layers`. If they name every layer, their order is trusted.

    Raises:
        InputError: If no sequence fits, or if the shapes leave more than one reading.
    """
    get_input_size = checkpoint.get_input_size
    get_output_size = checkpoint.get_output_size
    chains: list[list[str]] = []
    for layer in layers:
        if not chains or get_output_size(chains[-1][-1]) != get_input_size(layer):
            chains.append([])
        chains[-1].append(layer)
    fitting = [
        chain
        for chain in chains
        if get_input_size(chain[0]) == input_size and accepts_output_size(get_output_size(chain[-1]))
    ]
    has_input_layer = any(get_input_size(layer) == input_size for layer in layers)
    has_output_layer = any(accepts_output_size(get_output_size(layer)) for layer in layers)
    if not (has_input_layer and has_output_layer):
        raise create_mismatch_error(
            f"its layers are {checkpoint.describe_layers(layers)}, and they must lead from "
            f"{input_size} inputs to {action_size} outputs"
        )
    if len(fitting) == 1:
        policy = fitting[0]
        others = [chain for chain in chains if chain is not policy]
        if not others and _is_explicit(policy, explicit_layers):
            return policy
        hidden_sizes = set(map(get_output_size, policy[:-1]))
        # With one action, only a Q-function's larger input tells a value network from the policy.
        q_input_sizes = {input_size + action_size} - hidden_sizes
        has_only_critics = all(
            get_output_size(chain[-1]) == 1 and (action_size > 1 or get_input_size(chain[0]) in q_input_sizes)
            for chain in others
        )
        shares_layers = any(
            get_input_size(chain[0]) not in ({input_size} - hidden_sizes) | q_input_sizes for chain in others
        )
        if has_only_critics and _is_one_network(checkpoint, policy, shares_layers):
            return policy
    raise InputError(
        f"The shapes in {checkpoint.path} do not determine a policy from {input_size} inputs to "
        f"{action_size} outputs. Its layers are {checkpoint.describe_layers(layers)}. Name the policy's, in "
        "order, with `layers=A,B`."
    )


def reject_beta_heads(checkpoint: Checkpoint, layers: Sequence[str]) -> None:
    """Raise InputError if `layers` has a Beta policy's two heads, of which neither is the action."""
    heads = [
        [layer for layer in layers if re.search(rf"(?<![a-z]){word}(?![a-z])", layer.lower())]
        for word in ("alpha", "beta")
    ]
    if all(heads):
        raise InputError(
            f"{checkpoint.path} holds a Beta policy ({format_names(heads[0] + heads[1])}). Its action is "
            "computed from both heads by code that is not in the file, so `layers` cannot select it. Load it "
            "in your own code, and pass a function as module:name."
        )


def _is_explicit(chain: Sequence[str], prefixes: Sequence[str]) -> bool:
    """Return whether each entry of `layers` names one layer or the direct children of one module."""
    return bool(prefixes) and all(layer in prefixes or get_parent(layer) in prefixes for layer in chain)


def _is_one_network(checkpoint: Checkpoint, chain: Sequence[str], shares_layers: bool) -> bool:
    """Return whether nothing suggests that `chain` joins two networks or includes another head's layer."""
    if any(re.search(r"(?i)(?<!actor_)critic|log_?std", layer) for layer in chain):
        return False
    output_size = checkpoint.get_output_size(chain[-1])
    for previous, layer in pairwise(chain):
        is_sequential = get_parent(previous) == get_parent(layer) and layer.rpartition(".")[2].isdigit()
        if is_sequential and not _is_list_item(previous, layer):
            continue
        if checkpoint.get_output_size(previous) in (1, output_size):  # a network could end here
            return False
        is_square = checkpoint.get_input_size(layer) == checkpoint.get_output_size(layer)
        if _is_auxiliary(layer) != _is_auxiliary(previous) and (
            is_square or shares_layers or layer != chain[-1]
        ):
            return False
        # A square layer fits before or after its neighbour, and in either of two branches.
        if is_square and not any(_has_uniform_numbering(layer, other) for other in chain if other != layer):
            follows_square = checkpoint.get_input_size(previous) == checkpoint.get_output_size(previous)
            if shares_layers or (follows_square and not checkpoint.is_ordered):
                return False
    return True


def _is_list_item(previous: str, layer: str) -> bool:
    """Return whether two layers have consecutive indices, as in a ModuleList of separate networks."""
    first = previous.rpartition(".")[2]
    second = layer.rpartition(".")[2]
    return not first.isdigit() or int(second) - int(first) == 1


def _is_auxiliary(layer: str) -> bool:
    return re.search(AUXILIARY_PATTERN, layer) is not None


def _has_uniform_numbering(first: str, second: str) -> bool:
    return re.sub(r"\d+", "", first) == re.sub(r"\d+", "", second)
