"""A model gets its own VecNormalize statistics or is refused."""

import shutil
import zipfile
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import ARS
from sb3_helpers import SampledEnv, assert_acts_as, create_box, randomize_weights
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import whyrl
from whyrl.io.files import ARCHIVE_MARK
from whyrl.policies.loaders.sb3_evidence import RawObservationCheck, TrainingEvidence

PENDULUM = "Pendulum-v1"
OFF_POLICY_CASES = [(SAC, PENDULUM), (DQN, "CartPole-v1"), (DQN, "MountainCar-v0"), (DQN, "LunarLander-v3")]


def train_model(algorithm, env_id=PENDULUM, *, normalize=None, seed=0, step_count=96, callback=None):
    """Return a model trained under VecNormalize with the arguments `normalize`, or without it for None."""
    env = DummyVecEnv([lambda: gym.make(env_id)])
    env = env if normalize is None else VecNormalize(env, **normalize)
    settings = {
        PPO: {"n_steps": 32, "batch_size": 32, "n_epochs": 1},
        ARS: {"n_delta": 1},
    }.get(algorithm, {"learning_starts": 1000, "buffer_size": 1000})
    model = algorithm("MlpPolicy", env, policy_kwargs={"net_arch": [16]}, seed=seed, device="cpu", **settings)
    return randomize_weights(model.learn(step_count, callback))


def save_model(model, path, statistics_path=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    model.save(path)
    if statistics_path:
        statistics_path.parent.mkdir(parents=True, exist_ok=True)
        model.get_vec_normalize_env().save(statistics_path)
    return path


def assert_loads_as(source, model, env_id=PENDULUM, **options):
    agent, wrapper = whyrl.load_agent(source, env_id, **options), model.get_vec_normalize_env()
    space = gym.make(env_id).observation_space
    if (
        wrapper and wrapper.norm_obs
    ):  # near the training observations, since the others are all clipped to the same input
        mean, radius = wrapper.obs_rms.mean, 3 * np.sqrt(wrapper.obs_rms.var)
        space = spaces.Box(mean - radius, mean + radius, dtype=np.float64)
    assert_acts_as(agent, model, space, *([wrapper.normalize_obs] if wrapper else []))
    return " ".join(agent.assumptions)


@pytest.mark.parametrize(("algorithm", "env_id"), [*OFF_POLICY_CASES, (PPO, PENDULUM), (ARS, PENDULUM)])
def test_an_archive_needs_its_statistics(tmp_path, algorithm, env_id):
    model = train_model(algorithm, env_id, normalize={})
    path = save_model(model, tmp_path / "run/models/model.zip")
    with pytest.raises(whyrl.InputError, match=r"trained under VecNormalize.*`normalize"):
        whyrl.load_agent(path, env_id)
    assert "as requested" in " ".join(whyrl.load_agent(path, env_id, normalize="none").assumptions)
    save_model(model, path, path.parent / "vecnormalize.pkl")
    assert ("They reproduce" in assert_loads_as(path, model, env_id)) == (algorithm is not ARS)


@pytest.mark.parametrize(("algorithm", "env_id"), OFF_POLICY_CASES)
@pytest.mark.parametrize("step_count", [7, 96, 200])  # at 200, two of them have just been reset
def test_an_off_policy_archive_without_normalization_is_accepted(tmp_path, algorithm, env_id, step_count):
    model = train_model(algorithm, env_id, step_count=step_count)
    agent = whyrl.load_agent(save_model(model, tmp_path / "model.zip"), env_id)
    assert any("not normalised" in line for line in agent.assumptions)


def test_a_landing_followed_by_a_reset_is_not_taken_for_normalization():
    env = gym.make("LunarLander-v3")
    landed = np.float32([[0.1, 0, 1e-9, 0, 0.002, 0, 1, 1]])
    last = env.reset(seed=1000)[0][None]
    evidence = TrainingEvidence({"": last}, {"": landed}, env.observation_space, True, True)
    assert evidence.infer_normalization() is None
    RawObservationCheck(evidence, "refused")(env)
    with pytest.raises(whyrl.InputError, match="refused"):
        RawObservationCheck(
            replace(evidence, last={"": np.float32([[0.1, 0, 0.01, 0.01, 0.01, 0.01, 0.8, 0.8]]) + 1e-3}),
            "refused",
        )(env)


def test_a_check_that_cannot_run_gives_a_warning():
    class StrictEnv(SampledEnv):
        def step(self, action):
            raise ValueError("illegal action")

    env = StrictEnv(create_box(), create_box())
    observation = np.float32([[0.5, 1.5, 0.25]])
    evidence = TrainingEvidence({"": observation}, {"": -observation}, env.observation_space, True, True)
    with pytest.warns(UserWarning, match="could not check.*illegal action"):
        RawObservationCheck(evidence, "refused")(env)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_reward_normalization_needs_no_file(tmp_path, algorithm):
    model = train_model(algorithm, normalize={"norm_obs": False})
    assert_loads_as(save_model(model, tmp_path / "model.zip"), model)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_a_loaded_model_without_its_statistics_is_refused(tmp_path, algorithm):
    model = train_model(algorithm, normalize={})
    path = save_model(model, tmp_path / "model.zip", statistics_path := tmp_path / "vecnormalize.pkl")
    with pytest.raises(whyrl.InputError, match="trained under VecNormalize"):
        whyrl.load_agent(algorithm.load(path, device="cpu"), PENDULUM)
    assert_loads_as(algorithm.load(path, device="cpu"), model, normalize=statistics_path)
    env = DummyVecEnv([lambda: gym.make(PENDULUM)])
    with pytest.raises(whyrl.InputError, match="not trained with"):
        whyrl.load_agent(algorithm.load(path, VecNormalize(env), device="cpu"), PENDULUM)
    assert_loads_as(algorithm.load(path, VecNormalize.load(statistics_path, env), device="cpu"), model)
    plain = train_model(algorithm)
    assert_loads_as(algorithm.load(save_model(plain, tmp_path / "plain.zip"), device="cpu"), plain)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_another_models_statistics_are_not_used(tmp_path, algorithm):
    owner, other = (train_model(algorithm, normalize={}, seed=seed) for seed in (1, 2))
    owner_path = save_model(owner, tmp_path / "a.zip", tmp_path / "vecnormalize.pkl")
    other_path = save_model(other, tmp_path / "b.zip")
    plain = train_model(algorithm)
    plain_path = save_model(plain, tmp_path / "c.zip")
    assert_loads_as(owner_path, owner)
    assert_loads_as(plain_path, plain)
    with pytest.raises(whyrl.InputError, match="were not found"):
        whyrl.load_agent(other_path)
    with pytest.raises(whyrl.InputError, match="does not belong"):
        whyrl.load_agent(plain_path, normalize=tmp_path / "vecnormalize.pkl")
    owner_path.unlink()
    with pytest.raises(whyrl.InputError, match="cannot be shown to belong"):
        whyrl.load_agent(other_path)
    save_model(other, other_path, tmp_path / "unrelated_name.pkl")
    assert_loads_as(other_path, other)


def test_statistics_in_a_sibling_directory_are_named(tmp_path):
    model = train_model(SAC, normalize={})
    statistics_path = tmp_path / "statistics/vec_normalize.pkl"
    path = save_model(model, tmp_path / "models/sac.zip", statistics_path)
    with pytest.raises(whyrl.InputError, match=f"`normalize='{statistics_path}'`"):
        whyrl.load_agent(path)
    assert_loads_as(path, model, normalize=statistics_path)


def test_each_checkpoint_gets_the_statistics_of_its_step_or_its_run(tmp_path):
    model = train_model(PPO, normalize={}, callback=CheckpointCallback(40, tmp_path, save_vecnormalize=True))
    for step in (40, 80):
        agent = whyrl.load_agent(tmp_path / f"rl_model_{step}_steps.zip")
        assert f"rl_model_vecnormalize_{step}_steps.pkl" in " ".join(agent.assumptions)
    save_model(model, tmp_path / "run/final.zip", tmp_path / "run/vecnormalize.pkl")
    best_path = shutil.copy(tmp_path / "rl_model_40_steps.zip", tmp_path / "run/best_model.zip")
    assert "same training run" in " ".join(whyrl.load_agent(best_path).assumptions)


def test_a_retrained_archive_ignores_the_originals_statistics(tmp_path):
    save_model(train_model(PPO, normalize={}), tmp_path / "ppo.zip", tmp_path / "vecnormalize.pkl")
    retrained = randomize_weights(PPO("MlpPolicy", PENDULUM, device="cpu"))
    with zipfile.ZipFile(save_model(retrained, tmp_path / "retrained.zip"), "a") as archive:
        archive.writestr(ARCHIVE_MARK, "")
    assert_loads_as(tmp_path / "retrained.zip", retrained)
    assert_loads_as(tmp_path / "retrained.zip", retrained, normalize=tmp_path / "vecnormalize.pkl")


@pytest.mark.parametrize(
    ("policy", "space", "arguments"),
    [
        (
            "MultiInputPolicy",
            spaces.Dict([("z", create_box()), ("k", spaces.Discrete(3)), ("b", create_box(2))]),
            {"norm_obs_keys": ["z"], "clip_obs": 0.7},
        ),
        ("MlpPolicy", spaces.Box(0, 255, (8, 9, 3), np.uint8), {}),
    ],
)
def test_dict_and_image_observations_are_normalised(tmp_path, policy, space, arguments):
    env = SampledEnv(space, create_box(2))
    wrapper = VecNormalize(DummyVecEnv([lambda: env]), **arguments)
    model = randomize_weights(PPO(policy, wrapper, n_steps=64, n_epochs=1, device="cpu", seed=0).learn(64))
    for source in (save_model(model, tmp_path / "model.zip", tmp_path / "vecnormalize.pkl"), model):
        assert_acts_as(whyrl.load_agent(source, env), model, space, wrapper.normalize_obs)
