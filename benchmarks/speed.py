"""Steps per second on one core: whyrl against a plain `model.predict` loop and the bare simulator.

    python benchmarks/speed.py ZOO

The Stable-Baselines3 models are rebuilt from the archives' weights, since their pickles no longer load.
The workloads are interleaved, and each reports its best of three runs.
"""

import io
import sys
import time
import zipfile
from pathlib import Path

import gymnasium as gym
import landers
import numpy as np
import torch
from stable_baselines3 import DQN, PPO
from tabulate import tabulate

from whyrl.core.branch import Branch
from whyrl.core.episode import Window
from whyrl.core.intervention import RandomActions
from whyrl.core.seeding import Stream
from whyrl.explainers.base import get_window_width

SEEDS = range(2000, 2020)


def build_sb3_model(archive_path, env, agent):
    policy_kwargs = {"net_arch": [len(layer.bias) for layer in agent.layers[:-1]]}
    if "DQN" in agent.description:
        model = DQN("MlpPolicy", env, policy_kwargs=policy_kwargs, device="cpu", buffer_size=1)
    else:
        model = PPO("MlpPolicy", env, policy_kwargs=policy_kwargs, device="cpu")
    with zipfile.ZipFile(archive_path) as archive:
        weights = torch.load(io.BytesIO(archive.read("policy.pth")), map_location="cpu", weights_only=True)
    model.policy.load_state_dict(weights)
    return model


def run_plain_loop(env, policies):
    """Run one episode for each of SEEDS, with its own policy function, and return the number of steps."""
    step_count = 0
    for seed, select_action in zip(SEEDS, policies, strict=True):
        observation, _ = env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            observation, _, terminated, truncated, _ = env.step(select_action(observation))
            step_count += 1
    return step_count


def create_replay_policy(episode):
    actions = iter(episode.actions if episode.actions.ndim > 1 else episode.actions.tolist())
    return lambda observation: next(actions)


def create_random_branch(episode, rng):
    width = get_window_width(episode.length, None)
    start = int(rng.integers(episode.length - width + 1))
    return Branch(episode, Window(start, start + width), RandomActions(0, Stream.SEARCH))


def measure_step_rate(run_workload):
    """Return the steps per CPU second of a function that returns its number of steps."""
    start_time = time.process_time()
    step_count = run_workload()
    return step_count / (time.process_time() - start_time)


def measure_agent(zoo_directory, name):
    """Return one row of the table."""
    archive, env_id, env_args = landers.LANDERS[name]
    env = gym.make(env_id, **env_args)
    rng = np.random.default_rng(0)
    with landers.open_simulator(zoo_directory, name, workers=1) as simulator:
        model = build_sb3_model(Path(zoo_directory) / archive, env, simulator.agent)
        episodes = simulator.record(SEEDS)
        branches = [create_random_branch(episode, rng) for episode in episodes]
        sb3_policies = [lambda observation: model.predict(observation, deterministic=True)[0]] * len(SEEDS)
        workloads = [
            lambda: run_plain_loop(env, sb3_policies),
            lambda: sum(episode.length for episode in simulator.record(SEEDS)),
            lambda: sum(result.ending.length for result in simulator.run_branches(branches)),
            lambda: run_plain_loop(env, map(create_replay_policy, episodes)),
        ]
        rates = [[measure_step_rate(workload) for workload in workloads] for _ in range(3)]
    sb3_rate, *other_rates = np.max(rates, axis=0)
    return [name, f"{sb3_rate:,.0f}", *(f"{rate:,.0f} ({rate / sb3_rate:.1f}x)" for rate in other_rates)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    rows = [measure_agent(sys.argv[1], name) for name in landers.LANDERS]
    print(tabulate(rows, ["agent", "model.predict", "record", "branch", "bare simulator"], "github"))
