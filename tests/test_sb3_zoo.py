"""An RL Zoo run's wrappers and environment arguments."""

import sys
import zipfile
from collections import OrderedDict

import gymnasium as gym
import numpy as np
import pytest
import yaml
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from sb3_helpers import SampledEnv, assert_same_actions, create_box, randomize_weights
from stable_baselines3 import PPO
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import whyrl
from whyrl.io.files import write_weights
from whyrl.policies.env_setup import EnvSetup, WrapperSpec
from whyrl.policies.patched import PatchedAgent

PENDULUM = "Pendulum-v1"
TIME_FEATURE = "sb3_contrib.common.wrappers.TimeFeatureWrapper"


def save_run(directory, env, config, *, env_id=PENDULUM, layout="training", policy="MlpPolicy", **arguments):
    """Save a model of `env` as the Zoo does. Return the model and the archive's path."""
    model = randomize_weights(PPO(policy, env, n_steps=4, batch_size=4, device="cpu", seed=0))
    path = directory / ("best_model.zip" if layout == "training" else f"ppo-{env_id}.zip")
    settings_directory = directory / env_id if layout == "training" else directory
    settings_directory.mkdir(exist_ok=True)
    model.save(path)
    (settings_directory / "config.yml").write_text(yaml.dump(OrderedDict(config)))
    (settings_directory / "args.yml").write_text(yaml.dump(OrderedDict(env=env_id, **arguments)))
    if wrapper := model.get_vec_normalize_env():
        wrapper.save(settings_directory / "vec_normalize.pkl")
    return model, path


def predict_episode(model, step_count):
    """Return the actions of `model` in its own training environment, from reset seed 0."""
    env = model.get_env()
    env.seed(0)
    observation, actions = env.reset(), []
    for _ in range(step_count):
        actions.append(model.predict(observation, deterministic=True)[0][0])
        observation = env.step(np.array(actions[-1:]))[0]
    return actions


def create_timed_pendulum():
    return TimeFeatureWrapper(gym.make(PENDULUM))


@pytest.mark.parametrize("layout", ["training", "hub"])
def test_wrappers_statistics_and_frame_stack_are_applied_in_the_zoos_order(tmp_path, layout):
    wrapper = VecNormalize(DummyVecEnv([create_timed_pendulum]), training=False)
    wrapper.obs_rms.update(np.random.default_rng(0).normal(0.3, 2, (20, 4)))
    config = {"env_wrapper": [TIME_FEATURE], "normalize": True, "frame_stack": 2}
    model, path = save_run(tmp_path, VecFrameStack(wrapper, 2), config, layout=layout)
    expected = predict_episode(model, 40)
    for env in (PENDULUM, create_timed_pendulum):  # the factory's wrapper is not added again
        assert_same_actions(whyrl.record(path, env, 0, max_steps=40, workers=1)[0].actions, expected)
    next(tmp_path.rglob("vec_normalize.pkl")).unlink()
    with pytest.raises(whyrl.InputError, match="trained under VecNormalize"):
        whyrl.load_agent(path)


def test_stored_and_patched_agents_keep_their_wrappers(tmp_path):
    model, path = save_run(tmp_path, create_timed_pendulum(), {"env_wrapper": TIME_FEATURE})
    episodes, agent = whyrl.record(path, PENDULUM, 0, max_steps=20), whyrl.load_agent(path)
    agent.save(tmp_path / "converted")
    patch = PatchedAgent(agent, [], episodes.observation, episodes.action)
    write_weights(tmp_path / "patch", *patch.to_stored())
    for name in ("converted", "patch"):
        assert_same_actions(
            whyrl.record(tmp_path / name, PENDULUM, 0)[0].actions[:20], predict_episode(model, 20)
        )
        assert "TimeFeatureWrapper" in " ".join(whyrl.load_agent(tmp_path / name, PENDULUM).assumptions)


def test_a_distilled_agent_keeps_its_wrappers(tmp_path):
    _, path = save_run(tmp_path, create_timed_pendulum(), {"env_wrapper": TIME_FEATURE})
    episodes = whyrl.record(path, PENDULUM, range(10), max_steps=5, workers=1)
    result = whyrl.distill(episodes, path, PENDULUM, method="bet-paper", baselines=False, workers=1)
    result.bet.save(tmp_path / "copy")
    (episode,) = whyrl.record(tmp_path / "copy", PENDULUM, 0, max_steps=2)
    np.testing.assert_allclose(episode.observations[:, -1], [1, 0.995, 0.99])


def test_a_built_environment_is_not_changed(tmp_path):
    _, path = save_run(tmp_path, create_timed_pendulum(), {"env_wrapper": TIME_FEATURE})
    env = gym.make(PENDULUM)
    assert whyrl.record(path, env, 0).returns == whyrl.record(path, env, 0).returns
    assert env.observation_space.shape == (3,)


def test_an_unknown_wrapper_is_never_imported_and_must_be_present(tmp_path, monkeypatch):
    (tmp_path / "unlisted_wrappers.py").write_text("class FrameSkip: ...")
    monkeypatch.syspath_prepend(tmp_path)
    _, path = save_run(tmp_path, gym.make(PENDULUM), {"env_wrapper": ["unlisted_wrappers.FrameSkip"]})
    with pytest.raises(whyrl.InputError, match=r"unlisted_wrappers\.FrameSkip.*`env='module:factory'`"):
        whyrl.record(path, PENDULUM, 0)
    assert "unlisted_wrappers" not in sys.modules

    class FrameSkip(gym.Wrapper):
        pass

    assert whyrl.record(path, FrameSkip(gym.make(PENDULUM)), 0)[0].length == 200


def test_a_missing_inner_wrapper_is_refused(tmp_path):
    config = {"env_wrapper": ["rl_zoo3.wrappers.FrameSkip", TIME_FEATURE]}
    _, path = save_run(tmp_path, create_timed_pendulum(), config)
    with pytest.raises(whyrl.InputError, match="FrameSkip inside TimeFeatureWrapper"):
        whyrl.record(path, create_timed_pendulum, 0)


def test_another_runs_settings_are_not_applied(tmp_path):
    (tmp_path / "download").mkdir()
    save_run(tmp_path / "download", create_timed_pendulum(), {"env_wrapper": TIME_FEATURE}, layout="hub")
    PPO("MlpPolicy", PENDULUM, device="cpu").save(tmp_path / "own.zip")
    (tmp_path / "config.yml").write_text("normalize: true")  # of some other program
    assert whyrl.record(tmp_path / "own.zip", PENDULUM, 0).observation.shape == (3,)


def test_a_factory_without_the_training_arguments_is_refused(tmp_path):
    model, path = save_run(tmp_path, gym.make(PENDULUM, g=2.0), {}, env_kwargs={"g": 2.0})
    with pytest.raises(whyrl.InputError, match=r"trained with g=2\.0"):
        whyrl.record(path, lambda: gym.make(PENDULUM), 0)
    (episode,) = whyrl.record(path, lambda: gym.make(PENDULUM, g=2.0), 0, max_steps=20)
    assert_same_actions(episode.actions, predict_episode(model, 20))


def test_an_agent_trained_without_velocities_does_not_see_them(tmp_path):
    _, path = save_run(tmp_path, gym.make(PENDULUM), {}, env_id="PendulumNoVel-v1")
    (episode,) = whyrl.record(path, PENDULUM, 0)
    assert episode.observations.any(axis=0).tolist() == [True, True, False]


def test_minigrids_flat_observations_are_applied(tmp_path):
    wrappers, env_id = pytest.importorskip("minigrid.wrappers"), "MiniGrid-Dynamic-Obstacles-8x8-v0"
    config = {"env_wrapper": "minigrid.wrappers.FlatObsWrapper"}
    model, path = save_run(tmp_path, wrappers.FlatObsWrapper(gym.make(env_id)), config, env_id=env_id)
    (episode,) = whyrl.record(path, env_id, 0, max_steps=20)
    assert episode.observations.shape[1] == 2835
    assert episode.actions.tolist() == predict_episode(model, episode.length)


def test_an_atari_agent_runs_and_replays(tmp_path):
    pytest.importorskip("cv2")
    gym.register_envs(pytest.importorskip("ale_py"))
    env_id = "BreakoutNoFrameskip-v4"
    env = VecFrameStack(DummyVecEnv([lambda: AtariWrapper(gym.make(env_id))]), 4)
    config = {"env_wrapper": ["stable_baselines3.common.atari_wrappers.AtariWrapper"], "frame_stack": 4}
    model, path = save_run(tmp_path, env, config, env_id=env_id, policy="CnnPolicy")
    with whyrl.Simulator(whyrl.load_agent(path), env_id, workers=1) as simulator:
        episodes = simulator.record([0])
        simulator.replay(episodes)
    assert episodes[0].actions.tolist() == predict_episode(model, episodes[0].length)


def step_wrapper(name, actions, **arguments):
    """Return the environment under the Zoo's wrapper `name`, and the wrapper's results for `actions`."""
    env = SampledEnv(create_box(1), create_box(1), step_count=5)
    wrapped = EnvSetup((WrapperSpec(f"rl_zoo3.wrappers.{name}", arguments),)).wrap(env)
    for _ in range(2):  # the second episode shows state that survives reset
        wrapped.reset(seed=0)
        results = [wrapped.step(np.float32([action])) for action in actions]
    return env, results


def test_history_holds_observations_and_then_actions():
    env, results = step_wrapper("HistoryWrapper", [1, 2], horizon=3)
    first, second, third = np.ravel(env.observations)
    assert [result[0].tolist() for result in results] == [
        [0, first, second, 0, 0, 1],
        [first, second, third, 0, 1, 2],
    ]


def test_frame_skip_repeats_actions_until_the_episode_ends():
    env, results = step_wrapper("FrameSkip", [1, 2], skip=3)
    assert np.ravel(env.actions).tolist() == [1, 1, 1, 2, 2]
    assert [result[1] for result in results] == [3, 2]


def test_actions_are_smoothed():
    env, _ = step_wrapper("ActionSmoothingWrapper", [2, 2, 0], smoothing_coef=0.75)
    assert np.ravel(env.actions).tolist() == [0.5, 0.875, 0.65625]


def test_noisy_actions_stay_within_their_bounds():
    env, _ = step_wrapper("ActionNoiseWrapper", [0] * 5, noise_std=1e9)
    assert np.abs(env.actions).ravel().tolist() == [3] * 5


def test_rewards_are_delayed():
    _, results = step_wrapper("DelayedRewardWrapper", [0] * 5, delay=3)
    assert [result[1] for result in results] == [0, 0, 3, 0, 2]


def test_consecutive_successes_truncate():
    class SuccessEnv(SampledEnv):
        def step(self, action):
            return *super().step(action)[:4], {"is_success": action}

    spec = WrapperSpec("utils.wrappers.DoneOnSuccessWrapper", {"n_successes": 2, "reward_offset": 0.5})
    env = EnvSetup((spec,)).wrap(SuccessEnv(create_box(), gym.spaces.Discrete(2)))
    env.reset(seed=0)
    assert [env.step(action)[1:4:2] for action in (1, 0, 1, 1)] == [(1.5, False)] * 3 + [(1.5, True)]


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize(
    ("run_directory", "env_id", "min_return"),
    [
        ("ars/CartPole-v1_1", "CartPole-v1", 500),
        ("ppo/BipedalWalker-v3_1", "BipedalWalker-v3", 250),
        ("ppo/Walker2d-v3_1", "Walker2d-v4", 2000),
    ],
)
def test_public_agents_run_and_replay_with_only_the_environment(samples, run_directory, env_id, min_return):
    if env_id.startswith("Walker2d"):
        pytest.importorskip("mujoco")
    agent = whyrl.load_agent(samples / "agents/zoo" / run_directory)
    with whyrl.Simulator(agent, env_id, workers=1) as simulator:
        episodes = simulator.record(range(3))
        simulator.replay(episodes)
    assert episodes.returns.max() >= min_return


def test_training_arguments_are_the_defaults_for_an_environment_id(tmp_path):
    model, path = save_run(tmp_path, gym.make(PENDULUM, g=2.0), {}, env_kwargs={"g": 2.0}, layout="hub")
    zipfile.ZipFile(tmp_path / "train_eval_metrics.zip", "w").close()
    trained, changed = (
        whyrl.record(source, PENDULUM, 0, max_steps=20, env_args=env_args)[0].actions
        for source, env_args in ((tmp_path, {}), (path, {"g": 10.0}))
    )
    assert_same_actions(trained, predict_episode(model, 20))
    assert not np.allclose(trained, changed)
