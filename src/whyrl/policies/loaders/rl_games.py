"""rl_games' checkpoints of the networks `actor_critic` and `soft_actor_critic`, as its players run them."""

import re
from typing import Any

import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError
from whyrl.policies.loaders.builder import PolicyBuilder
from whyrl.policies.loaders.checkpoint import Checkpoint
from whyrl.policies.loaders.inputs import EPSILON_IN_VARIANCE, InputEncoding
from whyrl.policies.loaders.options import OutputSpec, TrainingConfig, parse_activation
from whyrl.policies.loaders.stages import Affine, Clip, SkipConnection, Stage, standardize_features
from whyrl.policies.loaders.state_dict import list_candidate_layers
from whyrl.policies.loaders.torch_files import OWN_CODE
from whyrl.policies.network import Layer
from whyrl.policies.signature import create_mismatch_error

DESCRIPTION = "rl_games checkpoint"
_NORMALIZER = EPSILON_IN_VARIANCE._replace(epsilon=1e-5, limit=5.0)
_ROOT = "model.a2c_network"
_IGNORED = (
    r"model\.a2c_network\.(critic_|c_rnn|c_layer_norm|value\b|sigma\b|_disc_)"
    r"|(model\.)?(value_mean_std\.|reward_mean_std\.|running_mean_std\.count)"
    r"|critic(_target)?\.|assymetric_vf_nets|central_val_stats|amp_input_mean_std|env_state|last_mean_rewards"
)


def is_match(checkpoint: Checkpoint) -> bool:
    return checkpoint.has_match(r"model\.a2c_network\.") or _is_sac(checkpoint)


def is_own_config(config: TrainingConfig) -> bool:
    return _get_parameters(config).get_value("network") is not None


def load_policy(builder: PolicyBuilder) -> None:
    checkpoint = builder.checkpoint
    config = _get_parameters(builder.options.config) if builder.options.config else None
    if checkpoint.has_match(r".*\.(actor_cnn|cnn|linears)\."):
        raise InputError(
            f"{checkpoint.path} is a convolutional or D2RL network, which whyrl does not run. {OWN_CODE}"
        )
    if config and config.get_value("network.name") not in (None, "actor_critic", "soft_actor_critic", "amp"):
        raise InputError(
            f"{config.path} names the custom network {config.get_value('network.name')}. {OWN_CODE}"
        )
    builder.ignored_pattern = _IGNORED
    _add_inputs(builder, config)
    if _is_sac(checkpoint):
        _add_sac_actor(builder, config)
    else:
        _add_actor(builder, config)


def _is_sac(checkpoint: Checkpoint) -> bool:
    return checkpoint.has_match(r"actor\.trunk\.") and checkpoint.has_match(r"critic_target\.Q1\.")


def _get_parameters(config: TrainingConfig) -> TrainingConfig:
    """Return the `params` section, with IsaacGymEnvs' clipping settings under Isaac Lab's names."""
    parameters = config.get_value("params") or config.get_value("train.params") or {}
    clipping = {
        "clip_actions": 1.0 if config.get_value("task.env") else None,  # the bounds that its player sees
        "task_clip_actions": config.get_value("task.env.clipActions"),
        "clip_observations": config.get_value("task.env.clipObservations"),
    }
    if not isinstance(parameters, dict):
        parameters = {}
    return TrainingConfig(config.path, parameters | {"env": clipping | (parameters.get("env") or {})})


def _add_inputs(builder: PolicyBuilder, config: TrainingConfig | None) -> None:
    space = builder.observation_space
    if isinstance(space, spaces.Dict) and "obs" in space.spaces:  # "states" is for the central critic
        builder.encoding = InputEncoding(space, ("obs",))
        space = space["obs"]
    if not isinstance(space, spaces.Box):
        raise create_mismatch_error(f"an rl_games policy takes a Box, and the observations are {space}")
    if config and (limit := config.get_value("env.clip_observations")) is not None:
        builder.input_stages.append(Clip(-float(limit), float(limit)))
        builder.assumptions.append(f"Raw observations are clipped to ±{float(limit):g}, from {config.path}.")
    if space.dtype == np.uint8:
        builder.input_stages.append(Affine(np.float32(1 / 255)))
        builder.assumptions.append("Raw observations are divided by 255, as rl_games does for uint8.")
    # Statistics beside the model are the older layout. The player prefers them where there are both.
    module = "running_mean_std"
    if builder.checkpoint.has_match(r"running_mean_std\."):
        builder.ignored_pattern += r"|model\.running_mean_std\."
    else:
        module = "model.running_mean_std"
    builder.set_statistics(
        _NORMALIZER,
        (f"{module}.running_mean", f"{module}.running_var"),
        is_required=config is not None and config.get_value("config.normalize_input") is True,
    )


def _select_activation(
    builder: PolicyBuilder, config: TrainingConfig | None, hidden_layers: list[str]
) -> str:
    if config is None:
        return builder.select_activation()
    builder.require_configured_sizes(hidden_layers, config.get_value("network.mlp.units"))
    name = config.get_value("network.mlp.activation")
    if name is None:
        return builder.select_activation()
    stored = parse_activation(name, f"network.mlp.activation in {config.path}")
    return builder.select_activation(stored, str(config.path))


def _add_actor(builder: PolicyBuilder, config: TrainingConfig | None) -> None:
    checkpoint = builder.checkpoint
    root = re.escape(_ROOT)
    heads = checkpoint.list_dense_layers(rf"{root}\.(mu|logits(\.\d+)?)")
    layers = list_candidate_layers(builder, checkpoint.list_dense_layers(rf"{root}\.actor_mlp\.\d+") + heads)
    if not heads and not builder.options.layers:
        raise InputError(
            f"{checkpoint.path} is a custom rl_games network, with no mu or logits layer. Name the policy's "
            f"layers with `layers=A,B`: it has {checkpoint.describe_layers(checkpoint.list_dense_layers())}."
        )
    if heads:
        builder.require_action_kind(is_continuous=heads[0].endswith(".mu"))
    heads = heads or layers[-1:]
    hidden_layers = [layer for layer in layers if layer not in heads]
    activation = _select_activation(builder, config, hidden_layers)
    mlp: list[Stage] = [builder.read_layer(layer, activation) for layer in hidden_layers]
    builder.stages += _add_recurrence(builder, config, mlp)
    weights, biases, _ = zip(*map(builder.read_layer, heads), strict=True)
    builder.stages.append(Layer(np.concatenate(weights), np.concatenate(biases)))
    if builder.is_continuous:
        _add_continuous_output(builder, config)
        return
    builder.score_kind = "logits"
    space = builder.action_space
    sizes = [len(bias) for bias in biases]
    if sizes != (
        space.nvec.ravel().tolist() if isinstance(space, spaces.MultiDiscrete) else [builder.action_size]
    ):
        raise create_mismatch_error(f"it chooses among {sizes} actions, and the environment has {space}")


def _add_recurrence(builder: PolicyBuilder, config: TrainingConfig | None, mlp: list[Stage]) -> list[Stage]:
    """Return `mlp` combined with the actor's LSTM or GRU, if it has one."""
    prefix = f"{_ROOT}.a_" if builder.checkpoint.has_match(r".*\.a_rnn\.") else f"{_ROOT}."
    rnn = builder.read_recurrent(f"{prefix}rnn.rnn") or builder.read_recurrent(f"{prefix}rnn")
    if not rnn:
        return mlp
    if config is None or config.get_value("network.rnn") is None:
        raise InputError(
            f"{builder.checkpoint.path} is recurrent, and does not say how its layers are connected. Name "
            "the training configuration, with its network.rnn section, with `agent_config=PATH`."
        )
    if (gain := builder.read_optional_tensor(f"{prefix}layer_norm.weight")) is not None:
        rnn += [standardize_features, Affine(gain, builder.read_tensor(f"{prefix}layer_norm.bias"))]

    def append_input(stages: list[Stage], flag: str) -> list[Stage]:
        if not config.get_flag(f"network.rnn.{flag}"):
            return stages
        return [SkipConnection(stages, lambda output, x: np.concatenate([output, x]))]

    if config.get_flag("network.rnn.before_mlp"):
        return append_input(rnn, "concat_output") + mlp
    return append_input(append_input(mlp, "concat_input") + rnn, "concat_output")


def _add_continuous_output(builder: PolicyBuilder, config: TrainingConfig | None) -> None:
    output = builder.options.output
    if config:
        name = config.get_value("network.space.continuous.mu_activation", "None")
        output = OutputSpec(parse_activation(name, f"mu_activation in {config.path}"))
        builder.require_configured_output(output.kind, str(config.path))
    if output is None or output.scale is not None or output.kind in ("gaussian", "c51", "quantiles"):
        builder.add_output(output)
        return
    builder.set_output_activation(output.kind)
    if config is None:
        builder.assumptions.append(
            "rl_games' clip_actions has its default, true; --agent-config overrides it."
        )
    scale: Any = 1.0
    if config is None or config.get_flag("config.clip_actions", True):
        if config and (limit := config.get_value("env.clip_actions")) is not None:
            scale = float(limit)  # Isaac Lab's wrapper shows the player these bounds
            builder.scale_actions(
                Affine(scale), f"Its output is multiplied by {scale:g}, from {config.path}."
            )
            builder.clip_actions(scale, str(config.path))
        else:
            builder.scale_actions_to_bounds()
            low, high = builder.get_action_bounds()
            scale = (high - low) / 2
    elif (limit := config.get_value("env.clip_actions")) is not None:
        builder.clip_actions(float(limit), str(config.path))
    if config and (limit := config.get_value("env.task_clip_actions")) is not None:
        builder.clip_actions(float(limit), str(config.path))
    if (
        config
        and config.get_value("model.name") == "continuous_a2c_logstd"
        and config.get_value("network.space.continuous.sigma_activation", "None") == "None"
        and (log_std := builder.read_optional_tensor(f"{_ROOT}.sigma")) is not None
    ):
        builder.action_std = np.exp(log_std) * scale


def _add_sac_actor(builder: PolicyBuilder, config: TrainingConfig | None) -> None:
    builder.require_action_kind(is_continuous=True)
    layers = list_candidate_layers(builder, builder.checkpoint.list_dense_layers(r"actor\.trunk\.\d+"))
    builder.add_dense_chain(layers, _select_activation(builder, config, layers[:-1]))
    builder.keep_mean_outputs()
    output = builder.options.output
    if output is None or output.kind != "Tanh":
        if not builder.has_unit_bounds:
            raise InputError(
                f"{builder.checkpoint.path} is an rl_games SAC policy. Its player does not scale the tanh "
                f"output to the bounds of {builder.action_space}, and its trainer does in recent versions. "
                "Use `activation=NAME,1*tanh` for the first, or `activation=NAME,tanh` for the second."
            )
        output = OutputSpec("Tanh")
    builder.add_output(output)
