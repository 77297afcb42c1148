"""rsl_rl's checkpoints, in the layouts of versions 1 and 2, of version 3, and of version 4 and later."""

import re
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError
from whyrl.policies.activations import ACTIVATIONS
from whyrl.policies.loaders.builder import PolicyBuilder
from whyrl.policies.loaders.checkpoint import Checkpoint
from whyrl.policies.loaders.inputs import EPSILON_IN_STD, InputEncoding
from whyrl.policies.loaders.options import OutputSpec, TrainingConfig, parse_activation
from whyrl.policies.loaders.stages import Affine, SkipConnection, Stage
from whyrl.policies.loaders.state_dict import list_candidate_layers
from whyrl.policies.loaders.torch_files import OWN_CODE
from whyrl.policies.signature import create_mismatch_error

DESCRIPTION = "rsl_rl checkpoint"
_NORMALIZER = EPSILON_IN_STD._replace(epsilon=1e-2)
# Critics, teachers, curiosity, SAC's training state, and a normalizer's redundant buffers.
_IGNORED = (
    r"(model_state_dict\.)?(critic|teacher|memory_c|memory_t)[._]"
    r"|(privileged_obs_norm|target_critic|rnd|return_normalizer)_state_dict\.|infos\.|log_alpha|max_abs_return"
    r"|.*norm(alizer|_state_dict)\.(_var|count)$|.*\.num_batches_tracked$"
)


class _Layout(NamedTuple):
    """The modules of the acting network. `role` is "actor", or "student" after distillation."""

    role: str
    root: str
    mlp: str
    rnn: str
    normalizer: str


def is_match(checkpoint: Checkpoint) -> bool:
    has_marker = "infos" in checkpoint.top_level_keys or checkpoint.has_match(
        r".*norm\w*\._std$|\w+_state_dict\.(std$|distribution\.)"
    )
    return has_marker and _find_layout(checkpoint) is not None


def is_own_config(config: TrainingConfig) -> bool:
    return any(isinstance(config.get_value(key), dict) for key in ("policy", "actor", "student"))


def load_policy(builder: PolicyBuilder) -> None:
    checkpoint = builder.checkpoint
    config = builder.options.config
    layout = _find_layout(checkpoint)
    assert layout is not None
    if checkpoint.has_match(r".*\b(actor_|student_)?cnns\."):
        raise InputError(
            f"{checkpoint.path} is a convolutional rsl_rl policy, which whyrl does not run. {OWN_CODE}"
        )
    builder.require_action_kind(is_continuous=True)
    builder.ignored_pattern = _IGNORED
    settings = _get_model_settings(config, layout)
    _select_observation_groups(builder, layout)
    expects_statistics = any(
        settings.get(key) is True for key in ("obs_normalization", f"{layout.role}_obs_normalization")
    )
    if config and "obs_groups" not in config.content:
        expects_statistics |= config.get_value("empirical_normalization") is True
    names = f"{layout.normalizer}._mean", f"{layout.normalizer}._std"
    builder.set_statistics(_NORMALIZER, names, is_required=expects_statistics)
    builder.stages += builder.read_recurrent(layout.rnn)
    if f"{layout.mlp}.input_layer.weight" in checkpoint.tensors:
        _add_residual_mlp(builder, layout.mlp)
    else:
        _add_mlp(builder, layout, settings)
    _add_distribution(builder, layout, settings)
    if config and (limit := config.get_value("clip_actions")) is not None:  # Isaac Lab's wrapper applies it
        builder.clip_actions(float(limit), str(config.path))


def _find_layout(checkpoint: Checkpoint) -> _Layout | None:
    for role in ("actor", "student"):
        root = f"{role}_state_dict"
        if checkpoint.has_match(rf"{root}\.mlp\."):
            return _Layout(role, root, f"{root}.mlp", f"{root}.rnn.rnn", f"{root}.obs_normalizer")
        root = "model_state_dict"
        if checkpoint.has_match(rf"{root}\.{role}\.\d+\.weight"):
            is_separate = checkpoint.has_match(r"obs_norm_state_dict\.")
            normalizer = "obs_norm_state_dict" if is_separate else f"{root}.{role}_obs_normalizer"
            return _Layout(role, root, f"{root}.{role}", f"{root}.memory_{role[0]}.rnn", normalizer)
    return None


def _get_model_settings(config: TrainingConfig | None, layout: _Layout) -> dict[str, Any]:
    if config is None:
        return {}
    # Isaac Lab writes both sections, and leaves empty the one that the installed version does not read.
    keys = ("policy", layout.role) if layout.root == "model_state_dict" else (layout.role, "policy")
    return next(
        (section for key in keys if isinstance(section := config.get_value(key), dict) and section), {}
    )


def _select_observation_groups(builder: PolicyBuilder, layout: _Layout) -> None:
    """Read the entries of a Dict observation that `obs_groups` gives to the policy."""
    space = builder.observation_space
    config = builder.options.config
    if not isinstance(space, spaces.Dict):
        return
    groups = None
    if config:
        groups = config.get_value(f"obs_groups.{layout.role}") or config.get_value("obs_groups.policy")
    if not groups:
        defaults = [key for key in (layout.role, "policy") if key in space.spaces] or list(space.keys())
        if len(defaults) > 1 and layout.role not in defaults:
            raise InputError(
                f"{builder.checkpoint.path} does not say which of the observation's entries it reads, or in "
                "what order. Name the configuration that holds obs_groups with `agent_config=PATH`."
            )
        groups = defaults[:1]
    if not set(groups) <= set(space.keys()):
        raise create_mismatch_error(
            f"it reads the observation groups {groups}, and there are {list(space.keys())}"
        )
    builder.encoding = InputEncoding(space, tuple(groups))


def _add_mlp(builder: PolicyBuilder, layout: _Layout, settings: dict[str, Any]) -> None:
    config = builder.options.config
    layers = list_candidate_layers(
        builder, builder.checkpoint.list_dense_layers(rf"{re.escape(layout.mlp)}\.\d+")
    )
    if not layers:
        raise InputError(f"{layout.mlp} in {builder.checkpoint.path} is a custom network. {OWN_CODE}")
    if any(re.match(_IGNORED, f"{layer}.") for layer in layers):
        raise InputError(
            f"`layers` names a critic or a teacher, which has other inputs. The policy is {layout.mlp}."
        )
    settings = settings.get("network_cfg") or settings
    if config and "activation" in settings:
        sizes = settings.get("hidden_dims") or settings.get(f"{layout.role}_hidden_dims")
        if sizes and -1 not in sizes:  # -1 stands for the input size
            builder.require_configured_sizes(layers[:-1], sizes)
        name = settings["activation"]
        if name == "crelu" and layout.root != "model_state_dict":  # CELU, which was ReLU in early versions
            name = "elu"
        stored = parse_activation(name, f"activation in {config.path}")
        builder.add_dense_chain(layers, builder.select_activation(stored, str(config.path)))
    else:
        builder.add_dense_chain(layers, builder.select_activation())
    if last_activation := settings.get("last_activation"):
        builder.set_output_activation(parse_activation(last_activation, "last_activation"))


def _add_residual_mlp(builder: PolicyBuilder, module: str) -> None:
    """Append a ResidualMLP, whose activations and epsilons are fixed."""

    def read_batch_norm(name: str) -> Affine:
        weight, bias, mean, variance = (
            builder.read_tensor(f"{name}.{part}")
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = weight / np.sqrt(variance + 1e-5)
        return Affine(scale, bias - mean * scale)

    builder.stages += [read_batch_norm(f"{module}.input_norm"), builder.read_layer(f"{module}.input_layer")]
    for first_layer in builder.checkpoint.list_dense_layers(rf"{re.escape(module)}\.blocks\.\d+\.linear1"):
        block = first_layer.removesuffix(".linear1")
        stages: list[Stage] = []
        for index in (1, 2):
            layer = builder.read_layer(f"{block}.linear{index}")
            stages += [layer, read_batch_norm(f"{block}.norm{index}"), ACTIVATIONS["ReLU"]]
        builder.stages.append(SkipConnection(stages, np.add))
    gain = builder.read_tensor(f"{module}.output_norm.weight")
    builder.stages.append(lambda x: gain * x / np.sqrt(np.mean(x * x) + 1e-6))
    builder.stages.append(builder.read_layer(f"{module}.output_layer"))
    builder.assumptions.append("The network is rsl_rl's ResidualMLP, with frozen batch statistics.")


def _add_distribution(builder: PolicyBuilder, layout: _Layout, settings: dict[str, Any]) -> None:
    """Append the distribution's deterministic output."""
    output = builder.options.output
    root = layout.root
    for name in ("std", "log_std", "distribution.std_param", "distribution.log_std_param"):
        if (std := builder.read_optional_tensor(f"{root}.{name}")) is not None:
            builder.action_std = np.exp(std) if "log" in name else std
    distribution = settings.get("distribution_cfg") or {}
    class_name = re.split("[.:]", distribution.get("class_name", ""))[-1]
    output_size = builder.checkpoint.get_output_size(builder.used_layers[-1])
    if (scale := builder.read_optional_tensor(f"{root}.distribution.range_scale")) is not None:
        offset = builder.read_tensor(f"{root}.distribution.range_offset")
        builder.keep_mean_outputs()
        builder.set_output_activation("Tanh")
        builder.scale_actions(Affine(scale, offset), "Its output is scaled to its stored action range.")
    elif class_name == "BetaDistribution":
        low, high = distribution.get("action_range") or (-1.0, 1.0)
        builder.stages.append(_compute_beta_mean)
        builder.scale_actions(Affine(high - low, low), f"The action is a Beta mean, from {low} to {high}.")
    elif class_name not in ("", "GaussianDistribution", "HeteroscedasticGaussianDistribution"):
        raise InputError(f"whyrl does not run rsl_rl's distribution {class_name} here. {OWN_CODE}")
    elif builder.action_std is None and output_size == 2 * builder.action_size:
        # Since version 5, a Beta policy has the same tensors as a Gaussian with a state-dependent deviation.
        is_gaussian = root == "model_state_dict" or class_name or settings.get("state_dependent_std")
        if not is_gaussian and output != OutputSpec("gaussian"):
            raise InputError(
                f"{builder.checkpoint.path} has two outputs per action, and does not say whether they are a "
                "Gaussian's or a Beta distribution's. Name the training configuration with "
                "`agent_config=PATH`, or for a Gaussian add ',gaussian' to `activation`."
            )
        builder.keep_mean_outputs()
    elif output and output.kind != "Identity" and not builder.options.is_shared:  # a fork's output layer
        builder.add_output(output)


def _compute_beta_mean(outputs: np.ndarray) -> np.ndarray:
    alpha, beta = ACTIVATIONS["Softplus"](outputs.reshape(2, -1)) + 1
    return alpha / (alpha + beta)
