"""Files of weights: state dicts, tables, and layouts that are built here from a library's source."""

import argparse
import pickle
import zipfile
from itertools import pairwise

import gymnasium as gym
import h5py
import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from gymnasium import spaces
from torch import nn

import whyrl
from whyrl.policies.network import NetworkAgent
from whyrl.workflows.agent_source import is_log_source


class SampledEnv(gym.Env):
    """Observations are drawn from the space. With a `mask`, an illegal action costs 1."""

    def __init__(self, observation_space, action_space, mask=None):
        self.observation_space, self.action_space, self.mask = observation_space, action_space, mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.step_count = 0
        return self.observation_space.sample(), self._get_info()

    def step(self, action):
        self.step_count += 1
        reward = 0.0 if self.mask is None or self.mask[action] else -1.0
        return self.observation_space.sample(), reward, False, self.step_count >= 20, self._get_info()

    def _get_info(self):
        return {} if self.mask is None else {"action_mask": np.array(self.mask, np.int8)}


def make_box(size, limit=1):
    return spaces.Box(-limit, limit, (size,), np.float32)


@torch.no_grad()
def randomize_state(module, seed=0):
    """Give seeded values to the parameters and statistics, so that each affects the output."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        if name.endswith(("_var", "_variance")):
            tensor.copy_(0.05 + 3 * torch.rand(tensor.shape, generator=generator))
        elif tensor.is_floating_point() and "range_" not in name:
            scale = tensor.shape[1] ** -0.5 if tensor.ndim == 2 else 0.3
            tensor.copy_(scale * torch.randn(tensor.shape, generator=generator))
    return module


@torch.no_grad()
def assert_same_actions(agent, reference, env):
    """Compare along one trajectory, so that recurrent state is tested too."""
    env.observation_space.seed(0)
    memory, actions, expected_actions = None, [], []
    for _ in range(60):
        observation = env.observation_space.sample()
        action, memory = agent.act(observation, memory)
        actions.append(np.ravel(action))
        expected_actions.append(np.ravel(np.asarray(reference(observation))))
    assert len(np.unique(expected_actions, axis=0)) > 1
    np.testing.assert_allclose(actions, expected_actions, atol=1e-4)


def make_mlp(*sizes, activation=nn.ReLU, seed=0):
    layers = [module for pair in pairwise(sizes) for module in (nn.Linear(*pair), activation())]
    return randomize_state(nn.Sequential(*layers[:-1]), seed)


def make_layers(**sizes):
    return randomize_state(nn.ModuleDict({name: nn.Linear(*pair) for name, pair in sizes.items()}))


def run_layers(layers, names, observation):
    x = torch.tensor(observation)
    for name in names[:-1]:
        x = layers[name](x).relu()
    return layers[names[-1]](x)


def add_prefix(prefix, module):
    return {f"{prefix}.{name}": tensor for name, tensor in module.state_dict().items()}


@pytest.fixture
def save(tmp_path):
    def save_checkpoint(content, name="model.pt"):
        content = content.state_dict() if isinstance(content, nn.Module) else content
        path = tmp_path / name
        (safetensors.torch.save_file if path.suffix == ".safetensors" else torch.save)(content, path)
        return path

    return save_checkpoint


CONTINUOUS = SampledEnv(make_box(3, 8), make_box(1, 50))
DISCRETE = SampledEnv(make_box(4, 8), spaces.Discrete(4))
BOUNDED = SampledEnv(make_box(3, 2), spaces.Box(-1, 5, (1,), np.float32))


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
@pytest.mark.parametrize("heads", [("value", "mu"), ("mu", "value"), ("fc_logstd", "mu"), ("head1", "mu")])
@pytest.mark.parametrize("action_size", [1, 2])
def test_two_heads_of_the_actions_size_need_layers(save, name, heads, action_size):
    env = SampledEnv(make_box(3, 8), make_box(action_size, 50))
    layers = make_layers(fc1=(3, 8), **dict.fromkeys(heads, (8, action_size)))
    path = save(layers, name)
    with pytest.raises(whyrl.InputError, match="`layers"):
        whyrl.load_agent(path, env, activation="relu,none")
    agent = whyrl.load_agent(path, env, activation="relu,none", layers="fc1,mu")
    assert_same_actions(agent, lambda x: run_layers(layers, ["fc1", "mu"], x), env)
    assert f"not used: {next(head for head in heads if head != 'mu')}." in agent.assumptions[-1]


def test_a_value_head_is_not_taken_for_a_q_function(save):
    """The hidden size equals the size of an observation and an action together."""
    with pytest.raises(whyrl.InputError, match="`layers"):
        whyrl.load_agent(
            save(make_layers(fc1=(3, 4), a=(4, 1), b=(4, 1))), CONTINUOUS, activation="relu,none"
        )


def test_a_beta_policy_is_refused_even_with_layers(save):
    path = save(make_layers(fc1=(3, 8), alpha_head=(8, 1), beta_head=(8, 1)))
    for layers in (None, "fc1,alpha_head"):
        with pytest.raises(whyrl.InputError, match="Beta policy"):
            whyrl.load_agent(path, CONTINUOUS, activation="relu,none", layers=layers)


@pytest.mark.parametrize("names", [("policy_net", "target_net"), ("a", "b"), ("actor", "critic")])
def test_two_networks_are_not_chained(save, names):
    network = make_mlp(4, 16, 4)
    other = make_mlp(4, 16, 1 if "critic" in names else 4, seed=1)
    path = save({names[0]: network.state_dict(), names[1]: other.state_dict()})
    with pytest.raises(whyrl.InputError, match="`layers"):
        whyrl.load_agent(path, DISCRETE, activation="relu")
    agent = whyrl.load_agent(path, DISCRETE, activation="relu", layers=names[0])
    assert_same_actions(agent, lambda x: network(torch.tensor(x)).argmax(), DISCRETE)


@pytest.mark.parametrize(
    "sizes",
    [
        {"fc1": (4, 8), "fc2": (8, 4), "fc3": (4, 8), "fc4": (8, 4)},
        {"body": (4, 8), "left": (8, 8), "right": (8, 8), "head": (8, 4), "other_head": (8, 1)},
        {"body": (4, 8), "value_hidden": (8, 8), "advantage": (8, 4), "value": (8, 1)},
        {"body": (4, 8), "value": (8, 1), "advantage": (8, 4)},
        {"body": (4, 8), "sigma": (8, 4), "steering": (8, 1)},
        {"critic1": (4, 8), "critic2": (8, 4)},
    ],
)
def test_ambiguous_branches_need_layers(save, sizes):
    with pytest.raises(whyrl.InputError, match="`layers"):
        whyrl.load_agent(save(make_layers(**sizes)), DISCRETE, activation="relu")


@pytest.mark.parametrize(
    ("sizes", "policy"),
    [
        ({"fc1": (4, 8), "fc2": (8, 8), "pi": (8, 4), "v": (8, 1)}, ["fc1", "fc2", "pi"]),
        ({"first": (4, 8), "middle": (8, 8), "q_values": (8, 4)}, ["first", "middle", "q_values"]),
        ({"v1": (4, 8), "v2": (8, 1), "p1": (4, 8), "p2": (8, 4)}, ["p1", "p2"]),
    ],
)
def test_an_unambiguous_policy_needs_no_layers(save, sizes, policy):
    layers = make_layers(**sizes)
    agent = whyrl.load_agent(save(layers), DISCRETE, activation="relu")
    assert_same_actions(agent, lambda x: run_layers(layers, policy, x).argmax(), DISCRETE)


def test_a_hidden_layer_of_the_actions_size_in_one_sequential_loads(save):
    network = make_mlp(4, 4, 4, activation=nn.Tanh)
    agent = whyrl.load_agent(save(network), DISCRETE, activation="tanh")
    assert_same_actions(agent, lambda x: network(torch.tensor(x)).argmax(), DISCRETE)


def test_a_dueling_network_acts_by_its_advantages(save):
    layers = make_layers(body=(4, 8), value=(8, 1), advantage=(8, 4))

    def act(observation):
        value, advantage = (
            run_layers(layers, ["body", head], observation) for head in ("value", "advantage")
        )
        return (value + advantage - advantage.mean()).argmax()

    assert_same_actions(
        whyrl.load_agent(save(layers), DISCRETE, activation="relu", layers="body,advantage"), act, DISCRETE
    )


def test_a_normalization_layer_is_refused_unless_it_is_outside_the_policy(save):
    layers = make_layers(fc1=(4, 8), fc2=(8, 4))
    path = save(layers.state_dict() | add_prefix("ln1", nn.LayerNorm(8)))
    for selection in (None, "fc1,fc2"):
        with pytest.raises(whyrl.InputError, match=r"ln1\.weight, which is no dense layer"):
            whyrl.load_agent(path, DISCRETE, activation="relu", layers=selection)
    path = save({"actor": layers.state_dict(), "other": add_prefix("ln1", nn.LayerNorm(8))})
    agent = whyrl.load_agent(path, DISCRETE, activation="relu", layers="actor")
    assert_same_actions(agent, lambda x: run_layers(layers, ["fc1", "fc2"], x).argmax(), DISCRETE)


@pytest.mark.parametrize("layers", [None, "model"])
@pytest.mark.parametrize(
    "entries",
    [
        {"mu": torch.ones(4), "sd": torch.ones(4)},
        {"obs_mean": [1.0] * 4, "obs_std": [2.0] * 4},
        {"actor_critic": {"obs_mean": torch.ones(4)}},
        {"moments": (np.ones(4), np.ones(4))},
        {"obs_rms": gym.wrappers.utils.RunningMeanStd(shape=(4,))},
    ],
)
def test_statistics_of_unknown_formula_are_not_dropped(save, tmp_path, entries, layers):
    network = make_mlp(4, 16, 4)
    path = save({"model": network.state_dict(), **entries})
    with pytest.raises(whyrl.InputError, match=r"observation statistics.*`normalize"):
        whyrl.load_agent(path, DISCRETE, activation="relu", layers=layers)
    np.savez(tmp_path / "statistics.npz", mean=np.full(4, 3), var=np.full(4, 3), epsilon=1, clip=2)
    agent = whyrl.load_agent(path, DISCRETE, activation="relu", normalize=tmp_path / "statistics.npz")
    assert_same_actions(agent, lambda x: network(((torch.tensor(x) - 3) / 2).clamp(-2, 2)).argmax(), DISCRETE)


@pytest.mark.parametrize("is_zip", [True, False])
def test_training_state_beside_a_policy_is_not_refused(tmp_path, is_zip):
    network = make_mlp(4, 16, 4)
    content = {
        "model": add_prefix("_orig_mod", network),
        "loss": torch.tensor(0.5),
        "best_return": np.float32(3),
        "returns": [1.0, 2.0, 3.0, 4.0],
        "rng": torch.get_rng_state(),
        "args": argparse.Namespace(gamma=0.99),
    }
    torch.save(content, tmp_path / "model.pt", _use_new_zipfile_serialization=is_zip)
    agent = whyrl.load_agent(tmp_path / "model.pt", DISCRETE, activation="relu")
    assert_same_actions(agent, lambda x: network(torch.tensor(x)).argmax(), DISCRETE)


def test_an_unknown_tensor_in_the_policy_is_refused(save):
    path = save(make_mlp(3, 8, 1).state_dict() | {"max_action": torch.tensor(2.0)})
    with pytest.raises(whyrl.InputError, match="max_action, which whyrl would not apply"):
        whyrl.load_agent(path, CONTINUOUS, activation="relu,tanh")


def test_no_pickled_code_runs(save, tmp_path):
    class CreatesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    with pytest.raises(whyrl.InputError, match="never runs"):
        whyrl.load_agent(save(CreatesFile()))
    path = save({"model": make_mlp(4, 8, 4).state_dict(), "extra": CreatesFile()})
    assert type(whyrl.load_agent(path, DISCRETE, activation="relu")) is NetworkAgent
    with pytest.raises(whyrl.InputError, match="never runs"):
        whyrl.load_agent(save({"model": make_mlp(4, 8, 4), "step": torch.tensor(1)}), activation="relu")
    assert not (tmp_path / "created").exists()


def test_bfloat16_safetensors_load(save):
    network = make_mlp(4, 16, 4).bfloat16()
    agent = whyrl.load_agent(save(network, "model.safetensors"), DISCRETE, activation="relu")
    assert_same_actions(agent, lambda x: network.float()(torch.tensor(x)).argmax(), DISCRETE)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Tuple([spaces.Discrete(32), spaces.Discrete(11), spaces.Discrete(2)]),
        spaces.Dict(a=spaces.Dict(b=make_box(40)), c=make_box(5)),
    ],
)
def test_composite_observations_are_flattened(save, space):
    env, network = SampledEnv(space, make_box(2, 50)), make_mlp(45, 8, 2)
    agent = whyrl.load_agent(save(network), env, activation="relu,none")
    assert_same_actions(agent, lambda x: network(torch.tensor(spaces.flatten(space, x)).float()), env)


@pytest.mark.parametrize("kind", ["dense", "c51", "table"])
def test_masks_are_obeyed(save, kind):
    scores = torch.tensor([9.0, 6, 3, 0])
    content, options = {
        "dense": ({"0.weight": torch.zeros(4, 5), "0.bias": scores}, {"activation": "relu"}),
        "c51": (
            {"0.weight": torch.zeros(8, 5), "0.bias": torch.stack([-scores, scores], 1).ravel() / 9},
            {"activation": "relu,c51"},
        ),
        "table": (scores.repeat(5, 1), {}),
    }[kind]
    for mask, expected_action in (([0, 0, 1, 1], 2), (None, 0)):
        env = SampledEnv(spaces.Discrete(5), spaces.Discrete(4), mask)
        assert set(whyrl.record(save(content), env, 0, workers=1, **options)[0].actions) == {expected_action}


def compute_c51_action(network, observation, support):
    return (network(torch.tensor(observation)).view(4, -1).softmax(1) @ support).argmax()


def test_distributional_outputs_need_their_kind(save):
    network = make_mlp(4, 16, 4 * 11)
    path = save(network)
    with pytest.raises(whyrl.InputError, match="11 atoms or quantiles"):
        whyrl.load_agent(path, DISCRETE, activation="relu")
    agent = whyrl.load_agent(path, DISCRETE, activation="relu,c51")
    assert_same_actions(agent, lambda x: compute_c51_action(network, x, torch.linspace(-7, 30, 11)), DISCRETE)
    agent = whyrl.load_agent(path, DISCRETE, activation="relu,quantiles")
    assert_same_actions(agent, lambda x: network(torch.tensor(x)).view(4, -1).mean(1).argmax(), DISCRETE)
    dueling = save(make_layers(body=(4, 8), advantage=(8, 44), value=(8, 11)))
    with pytest.raises(whyrl.InputError, match="dueling"):
        whyrl.load_agent(dueling, DISCRETE, activation="relu,c51", layers="body,advantage")


def test_cleanrl_dqn_and_c51(save):
    network = make_mlp(4, 120, 84, 4)
    agent = whyrl.load_agent(save(add_prefix("network", network)), DISCRETE)
    assert_same_actions(agent, lambda x: network(torch.tensor(x)).argmax(), DISCRETE)
    network, support = make_mlp(4, 120, 84, 4 * 21), torch.linspace(-5, 5, 21)
    path = save(
        {"model_weights": {"atoms": support} | add_prefix("network", network), "args": {"n_atoms": 21}}
    )
    assert_same_actions(
        whyrl.load_agent(path, DISCRETE), lambda x: compute_c51_action(network, x, support), DISCRETE
    )


def test_cleanrl_activation_is_used_only_for_an_unedited_script(save):
    def make_state(width):
        actor = make_mlp(4, width, width, 4, activation=nn.Tanh)
        return actor, add_prefix("critic", make_mlp(4, width, width, 1)) | add_prefix("actor", actor)

    actor, state = make_state(64)
    agent = whyrl.load_agent(save(state, "ppo.cleanrl_model"), DISCRETE)
    assert_same_actions(agent, lambda x: actor(torch.tensor(x)).argmax(), DISCRETE)
    for path in (save(state), save(make_state(32)[1], "ppo.cleanrl_model")):
        with pytest.raises(whyrl.InputError, match="Add `activation"):
            whyrl.load_agent(path, DISCRETE)


def test_cleanrl_continuous_ppo_needs_its_statistics(save, tmp_path):
    actor = make_mlp(3, 64, 64, 1, activation=nn.Tanh)
    state = {"actor_logstd": torch.full((1, 1), -1.0)} | add_prefix("critic", make_mlp(3, 64, 64, 1))
    path = save(state | add_prefix("actor_mean", actor))
    with pytest.raises(whyrl.InputError, match=r"mean and variance.*`normalize=PATH`"):
        whyrl.load_agent(path, CONTINUOUS, activation="tanh,none")
    assert_same_actions(
        whyrl.load_agent(path, CONTINUOUS, normalize="none"), lambda x: actor(torch.tensor(x)), CONTINUOUS
    )

    wrapper = gym.wrappers.NormalizeObservation(CONTINUOUS)
    wrapper.obs_rms.update(np.random.default_rng(0).normal(1, 0.5, (100, 3)))
    wrapper.update_running_mean = False
    np.savez(statistics := tmp_path / "statistics.npz", mean=wrapper.obs_rms.mean, var=wrapper.obs_rms.var)
    agent = whyrl.load_agent(path, CONTINUOUS, normalize=statistics)
    assert_same_actions(
        agent, lambda x: actor(torch.tensor(wrapper.observation(x)).clamp(-10, 10)), CONTINUOUS
    )

    sampler, rng = (
        whyrl.load_agent(path, CONTINUOUS, normalize="none", stochastic=True),
        np.random.default_rng(0),
    )
    samples = [sampler.act(np.zeros(3, np.float32), rng=rng)[0] for _ in range(2000)]
    assert np.std(samples) == pytest.approx(np.exp(-1), rel=0.05)


@pytest.mark.parametrize("algorithm", ["ddpg", "td3", "sac"])
def test_cleanrl_off_policy_actors(save, algorithm):
    heads = ["fc_mean", "fc_logstd"] if algorithm == "sac" else ["fc_mu"]
    layers = make_layers(fc1=(3, 256), fc2=(256, 256), **dict.fromkeys(heads, (256, 1)))
    actor = {"action_scale": torch.tensor([3.0]), "action_bias": torch.tensor([2.0])} | layers.state_dict()
    critic = make_layers(fc1=(4, 256), fc2=(256, 256), fc3=(256, 1)).state_dict()
    path = {
        "ddpg": lambda: save((actor, critic)),
        "td3": lambda: save((actor, critic, critic)),
        "sac": lambda: save(actor, "sac.safetensors"),
    }[algorithm]()
    for env in (BOUNDED, gym.wrappers.ClipAction(BOUNDED)):
        agent = whyrl.load_agent(path, env)
        assert_same_actions(
            agent, lambda x: 3 * run_layers(layers, ["fc1", "fc2", heads[0]], x).tanh() + 2, env
        )
    with pytest.raises(whyrl.InputError, match="action_scale its actions span"):
        whyrl.load_agent(path, CONTINUOUS)
    with pytest.raises(whyrl.InputError, match="`stochastic"):
        whyrl.load_agent(path, BOUNDED, stochastic=True)


MEAN, VARIANCE = torch.tensor([1.0, -2, 0]), torch.tensor([0.25, 4, 0.01])
ACTOR = make_mlp(3, 8, 1, activation=nn.ELU)
RSL_RL_STATISTICS = {"_mean": MEAN[None], "_var": VARIANCE[None], "_std": VARIANCE.sqrt()[None]}
RSL_RL_MODEL = (
    {"std": torch.ones(1)} | add_prefix("actor", ACTOR) | add_prefix("critic", make_mlp(3, 8, 1, seed=1))
)


@pytest.mark.parametrize("layers", [None, "model_state_dict.actor"])
@pytest.mark.parametrize(
    "content",
    [
        {"model_state_dict": RSL_RL_MODEL, "obs_norm_state_dict": RSL_RL_STATISTICS},
        {"model_state_dict": RSL_RL_MODEL | {"actor_obs_normalizer": RSL_RL_STATISTICS}, "infos": None},
    ],
)
def test_rsl_rl_earlier_layouts(save, content, layers):
    agent = whyrl.load_agent(save(content), CONTINUOUS, activation="elu", layers=layers)
    assert_same_actions(
        agent, lambda x: ACTOR((torch.tensor(x) - MEAN) / (VARIANCE.sqrt() + 0.01)), CONTINUOUS
    )
    agent = whyrl.load_agent(save(content), CONTINUOUS, activation="elu", normalize="none")
    assert_same_actions(agent, lambda x: ACTOR(torch.tensor(x)), CONTINUOUS)


def test_an_unknown_module_in_a_library_checkpoint_is_refused(save):
    path = save({"model_state_dict": RSL_RL_MODEL | add_prefix("encoder", nn.Linear(3, 3)), "infos": None})
    with pytest.raises(whyrl.InputError, match=r"encoder\.weight, which whyrl would not apply"):
        whyrl.load_agent(path, CONTINUOUS, activation="elu")


def test_a_config_is_data_and_must_describe_the_checkpoint(save, tmp_path):
    path = save({"model_state_dict": RSL_RL_MODEL, "infos": None})
    config = tmp_path / "agent.yaml"
    call = f"hook: !!python/object/apply:os.mkdir ['{tmp_path / 'created'}']\n"
    config.write_text(call + "clip_actions: 0.5\npolicy: {activation: elu, actor_hidden_dims: [8]}")
    agent = whyrl.load_agent(path, CONTINUOUS)
    assert_same_actions(agent, lambda x: ACTOR(torch.tensor(x)).clamp(-0.5, 0.5), CONTINUOUS)
    assert not (tmp_path / "created").exists()
    for content, message in (
        ({"policy": {"activation": "elu", "actor_hidden_dims": [9]}}, r"sizes \[9\]"),
        ({"policy": {"activation": "elu"}, "empirical_normalization": True}, "mean and variance"),
        ({"policy": {"activation": "elu"}, "clip_actions": "high"}, "not a valid configuration"),
        ({"seed": 3}, "not the training configuration"),
    ):
        config.write_text(yaml.dump(content))
        with pytest.raises(whyrl.InputError, match=message):
            whyrl.load_agent(path, CONTINUOUS, agent_config=config)


def test_rl_games_earlier_layout_with_isaac_lab_clipping(save, tmp_path):
    model = add_prefix("a2c_network.actor_mlp.0", ACTOR[0]) | add_prefix("a2c_network.mu", ACTOR[2])
    path = save({"model": model, "running_mean_std": {"running_mean": MEAN, "running_var": VARIANCE}})
    parameters = {
        "network": {"mlp": {"activation": "elu"}},
        "env": {"clip_observations": 4, "clip_actions": 2},
    }
    (tmp_path / "agent.yaml").write_text(yaml.dump({"params": parameters}))

    def act(observation):
        x = (torch.tensor(observation).clamp(-4, 4) - MEAN) / (VARIANCE + 1e-5).sqrt()
        return 2 * ACTOR(x.clamp(-5, 5)).clamp(-1, 1)

    assert_same_actions(whyrl.load_agent(path, CONTINUOUS), act, CONTINUOUS)


def test_skrl_state_preprocessor_applies_only_if_it_is_the_policys(save):
    policy = {"log_std_parameter": torch.zeros(1)} | add_prefix("net", ACTOR)
    path = save(
        {"policy": policy, "state_preprocessor": {"running_mean": MEAN, "running_variance": VARIANCE}}
    )
    agent = whyrl.load_agent(path, CONTINUOUS, activation="elu,none")
    assert_same_actions(
        agent, lambda x: ACTOR(((torch.tensor(x) - MEAN) / VARIANCE.sqrt()).clamp(-5, 5)), CONTINUOUS
    )
    critic_statistics = {"running_mean": torch.ones(7), "running_variance": torch.ones(7)}
    agent = whyrl.load_agent(
        save({"policy": policy, "state_preprocessor": critic_statistics}), CONTINUOUS, activation="elu,none"
    )
    assert_same_actions(agent, lambda x: ACTOR(torch.tensor(x)), CONTINUOUS)


@pytest.mark.parametrize("container", ["npy", "npz", "pt"])
@pytest.mark.parametrize(
    ("space", "shape", "start"),
    [
        (spaces.Discrete(16), (16,), 0),
        (spaces.Discrete(5, start=-2), (5,), -2),
        (spaces.Tuple([spaces.Discrete(32), spaces.Discrete(11), spaces.Discrete(2)]), (32, 11, 2), 0),
        (spaces.MultiDiscrete([4, 3]), (4, 3), 0),
    ],
)
def test_q_tables(tmp_path, container, space, shape, start):
    table = 1 + 1e-10 * np.random.default_rng(0).normal(size=(*shape, 3))  # all tied in float32
    path = tmp_path / f"table.{container}"
    match container:
        case "npy":
            np.save(path, table)
        case "npz":
            np.savez(path, q_table=table, epsilon=0.1, n_actions=3)
        case "pt":
            torch.save(torch.tensor(table), path)
    env = SampledEnv(space, spaces.Discrete(3, start=1))
    assert_same_actions(
        whyrl.load_agent(path, env), lambda x: 1 + table[tuple(np.ravel(x) - start)].argmax(), env
    )


def test_a_table_of_actions(tmp_path):
    np.save(tmp_path / "policy.npy", actions := np.arange(16) % 4)
    agent = whyrl.load_agent(tmp_path / "policy.npy", "FrozenLake-v1")
    assert_same_actions(agent, lambda x: actions[x], gym.make("FrozenLake-v1"))


@pytest.mark.parametrize(
    ("table", "env", "message"),
    [
        (np.zeros((4, 16)), "FrozenLake-v1", r"shape \(4, 16\), and a Q-table for it has \(16, 4\)"),
        (np.full(16, 0.5), "FrozenLake-v1", r"shape \(16,\)"),
        (np.full((16, 4), np.nan), "FrozenLake-v1", "NaN"),
        (np.zeros((6, 6, 6, 6, 2)), "CartPole-v1", "discretises"),
        ({0: [1, 2]}, "FrozenLake-v1", "pickled Python objects"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(tmp_path, table, env, message):
    np.save(tmp_path / "table.npy", table)
    with pytest.raises(whyrl.InputError, match=message):
        whyrl.load_agent(tmp_path / "table.npy", env)


def test_an_npz_file_is_a_table_or_a_log(tmp_path):
    np.savez(path := tmp_path / "tables.npz", q1=np.zeros((16, 4)), q2=np.eye(16, 4))
    assert not is_log_source(path)
    with pytest.raises(whyrl.InputError, match="`layers=NAME`"):
        whyrl.load_agent(path)
    assert whyrl.load_agent(path, "FrozenLake-v1", layers="q2").act(3)[0] == 3
    np.savez(path, observations=np.zeros((5, 2)), actions=np.zeros(5), q_values=np.zeros((5, 2)))
    with pytest.raises(whyrl.InputError, match="holds episodes"):
        whyrl.load_agent(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.zip", b"version https://git-lfs.github.com/spec/v1\nsize 10\n", "git lfs pull"),
        ("model.npz", b"version https://git-lfs.github.com/spec/v1\nsize 10\n", "git lfs pull"),
        ("model.pt", b"\n<!DOCTYPE html><html>", "web page"),
        ("model.pt", b"", "is empty"),
        ("table.pkl", pickle.dumps({0: [1.0]}), "Python pickle"),
        ("dqn_jax.cleanrl_model", b"\x81\xa6params\x83", "Flax"),
        ("model.keras", ["config.json", "model.weights.h5"], "Keras"),
        ("sbx.zip", ["data", "pytorch_variables.pth"], "SBX"),
        ("steps.xlsx", ["xl/workbook.xml"], "CSV"),
        ("weights.h5", {"layer_names": ["dense"]}, "Keras"),
    ],
)
def test_a_refusal_names_the_kind_of_file(tmp_path, name, content, message):
    path = tmp_path / name
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif isinstance(content, list):
        with zipfile.ZipFile(path, "w") as archive:
            for entry in content:
                archive.writestr(entry, "{}")
    else:
        with h5py.File(path, "w") as file:
            file.attrs.update(content)
    with pytest.raises(whyrl.InputError, match=message):
        whyrl.load_agent(path, "CartPole-v1")
