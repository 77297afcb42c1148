"""The state dicts of CleanRL's PyTorch scripts for vector observations.

The scripts are meant to be edited, so their activations are used only if the layer sizes are also theirs.
"""

import re
from typing import NamedTuple

import numpy as np

from whyrl.core.errors import InputError
from whyrl.policies.loaders.builder import PolicyBuilder
from whyrl.policies.loaders.checkpoint import Checkpoint, get_parent, join_name
from whyrl.policies.loaders.inputs import EPSILON_IN_VARIANCE
from whyrl.policies.loaders.options import OutputSpec
from whyrl.policies.loaders.state_dict import add_stored_output, list_candidate_layers

DESCRIPTION = "CleanRL checkpoint"
_NORMALIZER = EPSILON_IN_VARIANCE._replace(limit=10.0)


class _Script(NamedTuple):
    """`markers` are the other tensors that identify the layout; `ignored` matches what the policy omits."""

    name: str
    layers: tuple[str, ...]
    markers: tuple[str, ...]
    hidden_sizes: tuple[int, ...]
    activation: str
    score_kind: str | None = None
    ignored: str = "(?!)"


_Q_LAYERS = ("network.0", "network.2", "network.4")
_SCRIPTS = (
    _Script(
        "ppo_continuous_action.py",
        ("actor_mean.0", "actor_mean.2", "actor_mean.4"),
        ("actor_logstd",),
        (64, 64),
        "Tanh",
        ignored=r"critic\.",
    ),
    _Script(
        "sac_continuous_action.py",
        ("fc1", "fc2", "fc_mean"),
        ("fc_logstd.weight", "action_scale", "action_bias"),
        (256, 256),
        "ReLU",
        ignored=r"fc_logstd\.",
    ),
    _Script(
        "ddpg_continuous_action.py or td3_continuous_action.py",
        ("fc1", "fc2", "fc_mu"),
        ("action_scale", "action_bias"),
        (256, 256),
        "ReLU",
    ),
    _Script("c51.py", _Q_LAYERS, ("atoms",), (120, 84), "ReLU", "q_values"),
    _Script("dqn.py", _Q_LAYERS, (), (120, 84), "ReLU", "q_values"),
    _Script(
        "ppo.py",
        ("actor.0", "actor.2", "actor.4"),
        ("critic.4.weight",),
        (64, 64),
        "Tanh",
        "logits",
        r"critic\.",
    ),
)


def is_match(checkpoint: Checkpoint) -> bool:
    return _find_script(checkpoint) is not None


def load_policy(builder: PolicyBuilder) -> None:
    checkpoint = builder.checkpoint
    options = builder.options
    match = _find_script(checkpoint)
    assert match is not None
    script, module = match
    builder.require_action_kind(is_continuous=script.score_kind is None)
    builder.score_kind = script.score_kind
    prefix = re.escape(join_name(module, ""))
    builder.ignored_pattern = f"{prefix}({script.ignored})"
    if module == "0":  # DDPG and TD3 save a tuple: the actor, then the Q-networks
        builder.ignored_pattern += r"|[12]\.fc[123]\."
    layers = list_candidate_layers(builder, _list_policy_layers(checkpoint, script, module))
    builder.assumptions.append(f"The file has the layout of CleanRL's {script.name}.")
    is_unedited = _has_default_sizes(checkpoint, script, module)
    if is_unedited and options.is_shared and options.hidden_activation not in (None, script.activation):
        raise InputError(
            f"{checkpoint.path} has the layout of CleanRL's {script.name}, which uses {script.activation}, "
            f"and the shared `activation` gives {options.hidden_activation}. Load each agent separately, "
            "with whyrl.load_agent."
        )
    if is_unedited and options.hidden_activation is None:
        activation = builder.select_activation(script.activation, "that script; --activation overrides it")
    else:
        activation = builder.select_activation()
    builder.add_dense_chain(layers, activation)
    log_std = builder.read_optional_tensor(join_name(module, "actor_logstd"))
    if log_std is not None:
        builder.action_std = np.exp(log_std)
    default_output = OutputSpec("Tanh" if "action_scale" in script.markers else "Identity")
    add_stored_output(builder, layers[-1], options.output or default_output)
    # Only the continuous PPO wraps its environment in NormalizeObservation, whose state it does not save.
    builder.set_statistics(_NORMALIZER, None, is_required=log_std is not None)


def _find_script(checkpoint: Checkpoint) -> tuple[_Script, str] | None:
    """Return the script and the module that holds its policy, if exactly one module has its layout."""
    for script in _SCRIPTS:
        suffix = f"{script.layers[0]}.weight"
        modules = [
            module
            for name in checkpoint.tensors
            if name == join_name(module := name.removesuffix(suffix).rstrip("."), suffix)
            and all(join_name(module, marker) in checkpoint.tensors for marker in script.markers)
            and _list_policy_layers(checkpoint, script, module)
        ]
        if len(modules) == 1 and _is_distinctive(checkpoint, script, modules[0]):
            return script, modules[0]
    return None


def _list_policy_layers(checkpoint: Checkpoint, script: _Script, module: str) -> list[str]:
    """Return the script's layers, or all those of its Sequential, which an edited script can extend."""
    layers = [join_name(module, layer) for layer in script.layers]
    if get_parent(script.layers[0]):
        return checkpoint.list_dense_layers(rf"{re.escape(get_parent(layers[0]))}\.\d+")
    return layers if set(layers) <= set(checkpoint.list_dense_layers()) else []


def _is_distinctive(checkpoint: Checkpoint, script: _Script, module: str) -> bool:
    """Return False for a layout that many other programs have too, unless more points to CleanRL."""
    if checkpoint.path.suffix == ".cleanrl_model":
        return True
    if script.name == "dqn.py":
        return _has_default_sizes(checkpoint, script, module)
    return script.name != "ppo.py"


def _has_default_sizes(checkpoint: Checkpoint, script: _Script, module: str) -> bool:
    hidden_layers = _list_policy_layers(checkpoint, script, module)[:-1]
    return tuple(map(checkpoint.get_output_size, hidden_layers)) == script.hidden_sizes
