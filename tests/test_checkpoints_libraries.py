"""Checkpoints that rsl_rl, rl_games and skrl save give the same actions as those libraries."""

import copy
import os

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces
from test_checkpoints import SampledEnv, assert_same_actions, make_box, randomize_state

import whyrl
from whyrl.policies.network import NetworkAgent

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

UNEVEN_ACTIONS = spaces.Box(np.float32([-1, 0]), np.float32([5, 2]))


def write_config(directory, config):
    """Save `config` where Isaac Lab does."""
    (directory / "params").mkdir(exist_ok=True)
    (directory / "params/agent.yaml").write_text(yaml.dump(config))


def save_rsl_rl(directory, env, actor, groups=("policy",)):
    """Save a runner's checkpoint and configuration, and return its path and the library's policy."""
    runners = pytest.importorskip("rsl_rl.runners")
    from tensordict import TensorDict

    def to_batch(observation):
        entries = observation if isinstance(observation, dict) else {"policy": observation}
        return TensorDict({key: torch.tensor(value)[None] for key, value in entries.items()}, batch_size=[1])

    class VectorEnv:
        num_envs, num_actions, cfg = 1, env.action_space.shape[0], None

        def get_observations(self):
            return to_batch(env.reset(seed=0)[0])

    config = {
        "num_steps_per_env": 4,
        "obs_groups": {"actor": list(groups), "critic": list(groups)},
        "algorithm": {"class_name": "PPO"},
        "actor": {"class_name": "MLPModel", "hidden_dims": [12, 12], "activation": "elu"} | actor,
        "critic": {"class_name": "MLPModel", "hidden_dims": [12], "obs_normalization": True},
    }
    write_config(directory, config)
    runner = runners.OnPolicyRunner(VectorEnv(), copy.deepcopy(config))
    policy = randomize_state(runner.get_inference_policy())
    if actor.get("obs_normalization"):
        policy.obs_normalizer._std.copy_(policy.obs_normalizer._var.sqrt())
    runner.save(path := directory / "model_0.pt")
    return path, lambda observation: policy(to_batch(observation))[0]


def make_distribution(name, **settings):
    return {"distribution_cfg": {"class_name": f"{name}Distribution", **settings}}


GAUSSIAN = make_distribution("Gaussian")


@pytest.mark.parametrize(
    "actor",
    [
        GAUSSIAN,
        make_distribution("Gaussian", std_type="log") | {"obs_normalization": True, "activation": "swish"},
        make_distribution("HeteroscedasticGaussian") | {"activation": "lrelu", "hidden_dims": [-1, 7]},
        make_distribution("Beta", action_range=(-2.0, 3.0)) | {"activation": "crelu"},
        make_distribution("SquashedGaussian", action_range=(-2.0, 3.0)) | {"obs_normalization": True},
        make_distribution("SquashedGaussian")
        | {"network_cfg": {"class_name": "ResidualMLP", "hidden_dim": 8}},
        GAUSSIAN | {"class_name": "RNNModel", "rnn_hidden_dim": 6, "rnn_num_layers": 2},
        GAUSSIAN
        | {"class_name": "RNNModel", "rnn_hidden_dim": 6, "rnn_type": "gru", "obs_normalization": True},
    ],
)
def test_rsl_rl_actions_match(tmp_path, actor):
    env = SampledEnv(make_box(5, 4), make_box(3, 50))
    path, reference = save_rsl_rl(tmp_path, env, actor)
    assert_same_actions(whyrl.load_agent(path, env), reference, env)


def test_rsl_rl_reads_only_the_actors_observation_groups(tmp_path):
    groups = {"camera": make_box(2), "policy": make_box(3), "privileged": make_box(2)}
    env = SampledEnv(spaces.Dict(groups), make_box(2, 50))
    actor = GAUSSIAN | {"obs_normalization": True}
    path, reference = save_rsl_rl(tmp_path, env, actor, groups=("privileged", "policy"))
    assert_same_actions(whyrl.load_agent(path, env), reference, env)
    with pytest.raises(whyrl.InputError, match="does not match"):
        whyrl.load_agent(path, env, agent_config="none", activation="elu")


def test_rsl_rl_without_a_config_asks_for_what_is_not_stored(tmp_path):
    env = SampledEnv(make_box(5), make_box(3, 50))
    path, reference = save_rsl_rl(tmp_path, env, make_distribution("HeteroscedasticGaussian"))
    with pytest.raises(whyrl.InputError, match="`activation` gives ReLU"):
        whyrl.load_agent(path, env, activation="relu")
    (tmp_path / "params/agent.yaml").unlink()
    with pytest.raises(whyrl.InputError, match="Add `activation"):
        whyrl.load_agent(path, env)
    with pytest.raises(whyrl.InputError, match="Beta"):
        whyrl.load_agent(path, env, activation="elu,none")
    assert_same_actions(whyrl.load_agent(path, env, activation="elu,gaussian"), reference, env)


def save_rl_games(directory, env, network=None, settings=None, algorithm="a2c_continuous"):
    """Save an agent's checkpoint, and return its path and the action of a player that restores it."""
    torch_runner = pytest.importorskip("rl_games.torch_runner")
    initializer = {"name": "default"}
    continuous = {"mu_activation": "None", "sigma_activation": "None", "fixed_sigma": True}
    continuous |= {"mu_init": initializer, "sigma_init": {"name": "const_initializer", "val": 0}}
    network = dict(network or {})
    continuous |= network.pop("continuous", {})
    model, space = {
        "a2c_continuous": ("continuous_a2c_logstd", "continuous"),
        "a2c_discrete": ("discrete_a2c", "discrete"),
        "sac": ("soft_actor_critic", "continuous"),
    }[algorithm]
    action_space = env.action_space
    if isinstance(action_space, spaces.MultiDiscrete):
        model, space = "multi_discrete_a2c", "multi_discrete"
        action_space = spaces.Tuple([spaces.Discrete(count) for count in action_space.nvec])
    parameters = {
        "seed": 1,
        "algo": {"name": algorithm},
        "model": {"name": model},
        "network": {
            "name": "soft_actor_critic" if algorithm == "sac" else "actor_critic",
            "space": {space: continuous if space == "continuous" else None},
            "mlp": {"units": [12, 8], "activation": "elu", "initializer": initializer},
            "log_std_bounds": [-5, 2],
        }
        | network,
        "config": {"name": "test", "env_name": "unused", "normalize_input": True, "reward_shaper": {}}
        | dict.fromkeys(("num_actors", "mini_epochs", "seq_length", "num_warmup_steps"), 1)
        | dict.fromkeys(("horizon_length", "minibatch_size", "batch_size", "replay_buffer_size"), 4)
        | dict.fromkeys(("gamma", "tau", "e_clip", "critic_coef", "entropy_coef", "grad_norm"), 0.5)
        | dict.fromkeys(
            ("learning_rate", "actor_lr", "critic_lr", "alpha_lr", "init_alpha", "critic_tau"), 0.1
        )
        | dict.fromkeys(
            ("normalize_advantage", "clip_value", "normalize_value", "learnable_temperature"), True
        )
        | {"lr_schedule": None, "device": "cpu", "device_name": "cpu", "train_dir": str(directory / "runs")}
        | (settings or {}),
    }
    write_config(directory, {"params": parameters})
    runner = torch_runner.Runner()
    runner.load({"params": parameters})
    # With env_info the library creates no vector environment, and so never imports Ray.
    runner.params["config"]["env_info"] = {
        "observation_space": env.observation_space,
        "action_space": action_space,
    }
    runner.params["config"]["features"] = {"observer": runner.algo_observer}
    agent = runner.algo_factory.create(algorithm, base_name="run", params=runner.params)
    randomize_state(agent.model)
    agent.last_mean_rewards = np.float32(3.5)  # as after training: a NumPy scalar in the pickle
    (directory / "nn").mkdir()
    agent.save(str(directory / "nn/test"))
    agent.writer.close()
    player = runner.create_player()
    player.restore(str(path := directory / "nn/test.pth"))
    player.reset()
    return path, lambda observation: player.get_action(torch.tensor(observation), is_deterministic=True)


@pytest.fixture
def rl_games_directory(tmp_path, monkeypatch):
    """Undo the process-wide settings that rl_games' Runner changes."""
    monkeypatch.setattr("os.environ", dict(os.environ))
    if not hasattr(torch.jit, "script"):  # rl_games 1.6 compiles its normalizers with it, for speed only
        monkeypatch.setattr(torch.jit, "script", lambda module: module, raising=False)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda precision: None)
    return tmp_path


def make_rnn(name, **settings):
    return {"rnn": {"name": name, "units": 6, "layers": 1} | settings}


@pytest.mark.parametrize(
    ("action_space", "network", "settings"),
    [
        (UNEVEN_ACTIONS, {}, {}),
        (
            make_box(1, 2),
            {"separate": True, "continuous": {"fixed_sigma": False}},
            {"normalize_input": False},
        ),
        (UNEVEN_ACTIONS, {"continuous": {"mu_activation": "tanh"}}, {}),
        (make_box(2, 50), {}, {"clip_actions": False}),
        (make_box(2), make_rnn("lstm", layers=2, layer_norm=True, concat_input=True), {}),
        (make_box(2), make_rnn("gru", before_mlp=True, concat_output=True) | {"separate": True}, {}),
        (make_box(2), make_rnn("lstm", concat_output=True), {}),
        (spaces.Discrete(4), {}, {}),
        (spaces.MultiDiscrete([3, 2]), {"separate": True}, {}),
    ],
)
def test_rl_games_actions_match(rl_games_directory, action_space, network, settings):
    env = SampledEnv(make_box(5, 9), action_space)
    algorithm = "a2c_continuous" if isinstance(action_space, spaces.Box) else "a2c_discrete"
    path, reference = save_rl_games(rl_games_directory, env, network, settings, algorithm)
    assert_same_actions(whyrl.load_agent(path, env), reference, env)
    if "rnn" in network:
        with pytest.raises(whyrl.InputError, match=r"recurrent.*`agent_config"):
            whyrl.load_agent(path, env, activation="elu,none", agent_config="none")


def test_rl_games_without_a_config_is_a_storable_network(rl_games_directory):
    env = SampledEnv(make_box(5, 9), UNEVEN_ACTIONS)
    path, reference = save_rl_games(rl_games_directory, env)
    with pytest.raises(whyrl.InputError, match="Add `activation"):
        whyrl.load_agent(path, env, agent_config="none")
    agent = whyrl.load_agent(path, env, agent_config="none", activation="elu,none")
    assert type(agent) is NetworkAgent
    assert "(x - mean) / sqrt(var + 1e-05), clipped to ±5" in " ".join(agent.assumptions)
    agent.save(rl_games_directory / "converted")
    assert_same_actions(whyrl.load_agent(rl_games_directory / "converted", env), reference, env)


def test_rl_games_scales_uint8_observations(rl_games_directory):
    env = SampledEnv(spaces.Box(0, 255, (5,), np.uint8), make_box(2))
    path, reference = save_rl_games(rl_games_directory, env)
    assert_same_actions(whyrl.load_agent(path, env), reference, env)


def test_rl_games_sac_actions_match(rl_games_directory):
    env = SampledEnv(make_box(5, 9), make_box(2))
    path, reference = save_rl_games(rl_games_directory, env, {"separate": True}, algorithm="sac")
    assert_same_actions(whyrl.load_agent(path, env), reference, env)
    wide_env = SampledEnv(make_box(5, 9), make_box(2, 3))
    with pytest.raises(whyrl.InputError, match=r"1\*tanh"):
        whyrl.load_agent(path, wide_env)
    assert_same_actions(whyrl.load_agent(path, wide_env, activation="elu,1*tanh"), reference, wide_env)


def make_skrl_model(model_class, output="ACTIONS", source="OBSERVATIONS", activations="elu"):
    network = [{"name": "net", "input": source, "layers": [12, 12], "activations": activations}]
    return {"class": f"{model_class}Mixin", "network": network, "output": output}


def save_skrl(directory, env, policy, separate=True, algorithm="PPO", settings=None, store_separately=False):
    """Save a Runner's checkpoint, and return its path and the agent's action under evaluation."""
    runner_module = pytest.importorskip("skrl.utils.runner.torch")
    from skrl.envs.wrappers.torch import wrap_env
    from skrl.utils.spaces.torch import flatten_tensorized_space, tensorize_space

    critic = make_skrl_model("Deterministic", "ONE", policy["network"][0]["input"])
    models = {"policy": policy, "value": critic}
    if algorithm == "DQN":
        models = {"q_network": policy, "target_q_network": copy.deepcopy(policy)}
    experiment = {"directory": str(directory.parent), "experiment_name": directory.name, "write_interval": 0}
    config = {
        "seed": 1,
        "models": {"separate": separate, **models},
        "memory": {"class": "RandomMemory", "memory_size": 4},
        "agent": {
            "class": algorithm,
            "observation_preprocessor": "RunningStandardScaler",
            "observation_preprocessor_kwargs": None,
            "experiment": experiment | {"checkpoint_interval": 1, "store_separately": store_separately},
        }
        | (settings or {}),
        "trainer": {"class": "SequentialTrainer", "timesteps": 1, "close_environment_at_exit": False},
    }
    write_config(directory, config)
    agent = runner_module.Runner(wrap_env(env, "gymnasium", verbose=False), copy.deepcopy(config)).agent
    for seed, module in enumerate(agent.checkpoint_modules.values()):
        if isinstance(module, torch.nn.Module):
            randomize_state(module, seed)
    agent.enable_training_mode(False)
    agent.write_checkpoint(timestep=7, timesteps=7)

    def act(observation):
        batch = flatten_tensorized_space(tensorize_space(env.observation_space, observation))
        actions, outputs = agent.act(batch, None, timestep=7, timesteps=7)
        if "net_output" in outputs:  # a categorical policy samples, so take the mode of its logits
            counts = np.ravel(
                getattr(env.action_space, "nvec", None) if env.action_space.shape else env.action_space.n
            )
            return torch.stack(
                [logits.argmax() for logits in outputs["net_output"][0].split(counts.tolist())]
            )
        return outputs.get("mean_actions", actions)[0]

    return directory / f"checkpoints/{'policy' if store_separately else 'agent'}_7.pt", act


BOX = make_box(5, 9)
NO_SCALER = {"observation_preprocessor": None}
ONE_HOT = "one_hot_encoding(OBSERVATION_SPACE, OBSERVATIONS)"
UNSORTED = spaces.Dict([("b", make_box(2, 9)), ("a", make_box(3, 9))])


@pytest.mark.parametrize(
    ("observation_space", "action_space", "policy", "settings"),
    [
        (BOX, make_box(2, 50), make_skrl_model("Gaussian"), {}),
        (BOX, make_box(1, 50), make_skrl_model("Gaussian"), {"separate": False}),
        (BOX, make_box(2, 2), make_skrl_model("Gaussian", "tanh(ACTIONS)"), {"store_separately": True}),
        (BOX, make_box(2, 2), make_skrl_model("Gaussian", "2 * tanh(ACTIONS)"), {"separate": False}),
        (BOX, make_box(2, 50), make_skrl_model("Gaussian", activations=["softsign", "leaky_relu"]), {}),
        (
            BOX,
            make_box(2, 50),
            make_skrl_model("Gaussian"),
            {"settings": {"observation_preprocessor_kwargs": {"clip_threshold": 1.0, "epsilon": 0.1}}},
        ),
        (UNSORTED, make_box(2, 50), make_skrl_model("Gaussian", source='OBSERVATIONS["b"]'), {}),
        (BOX, spaces.Discrete(3), make_skrl_model("Categorical"), {}),
        (BOX, spaces.MultiDiscrete([2, 3]), make_skrl_model("MultiCategorical"), {"settings": NO_SCALER}),
        (
            spaces.Discrete(9),
            make_box(2, 50),
            make_skrl_model("Gaussian", source=ONE_HOT),
            {"settings": NO_SCALER},
        ),
        (BOX, spaces.Discrete(3), make_skrl_model("Deterministic"), {"algorithm": "DQN"}),
    ],
)
def test_skrl_actions_match(tmp_path, observation_space, action_space, policy, settings):
    env = SampledEnv(observation_space, action_space)
    path, reference = save_skrl(tmp_path, env, policy, **settings)
    assert_same_actions(whyrl.load_agent(path, env), reference, env)


@pytest.mark.parametrize("settings", [{}, {"separate": False}, {"store_separately": True}])
def test_skrl_without_a_config(tmp_path, settings):
    env = SampledEnv(BOX, make_box(1, 2))
    path, reference = save_skrl(tmp_path, env, make_skrl_model("Gaussian", "tanh(ACTIONS)"), **settings)
    (tmp_path / "params/agent.yaml").unlink()
    with pytest.raises(whyrl.InputError, match=r"1\*tanh"):
        whyrl.load_agent(path, env, activation="elu,tanh")
    assert_same_actions(whyrl.load_agent(path, env, activation="elu,1*tanh"), reference, env)


def test_skrl_policy_file_without_its_preprocessor_is_refused(tmp_path):
    env = SampledEnv(BOX, make_box(2, 50))
    path, reference = save_skrl(tmp_path, env, make_skrl_model("Gaussian"), store_separately=True)
    moved = path.with_name("observation_preprocessor_7.pt").rename(tmp_path / "scaler.pt")
    with pytest.raises(whyrl.InputError, match="`normalize=PATH`"):
        whyrl.load_agent(path, env)
    assert_same_actions(whyrl.load_agent(path, env, normalize=moved), reference, env)


def test_a_recurrent_checkpoint_replays_and_resets_its_state(tmp_path):
    env = gym.make("Pendulum-v1", max_episode_steps=20)
    path, _ = save_rsl_rl(tmp_path, env, GAUSSIAN | {"class_name": "RNNModel", "rnn_hidden_dim": 6})
    agent = whyrl.load_agent(path, env)
    assert not agent.reactive
    together, alone = (whyrl.record(agent, env, seeds, workers=1) for seeds in ([0, 1], [1]))
    np.testing.assert_array_equal(together[1].actions, alone[0].actions)
