"""AIRS table 4: the same DQN trained under the original lateral-movement reward, each fix, and both.

    python benchmarks/reward_fixes.py

Each cell is the success rate of the last checkpoint over 500 episodes, for one training seed.
"""

import sys
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np

import whyrl

sys.path.insert(0, str(Path(__file__).parents[1] / "training"))
from security_tasks import train_lateral_checkpoints

TRAINING_STEPS = 40_000
TEST_SEEDS = range(500)
ENV_ARGS_BY_REWARD = {
    "original": {},
    "penalties count": {"clamp_rewards": False},
    "owned probes unpaid": {"pay_owned_probes": False},
    "both": {"clamp_rewards": False, "pay_owned_probes": False},
}


def measure_success_rate(agent, env_id, env_args):
    episodes = whyrl.record(agent, env_id, TEST_SEEDS, env_args=env_args, workers=1)
    return np.mean([episode.terminated for episode in episodes])


def main():
    for env_id in ("whyrl/LateralChain-v0", "whyrl/LateralRandom-v0"):
        for name, env_args in ENV_ARGS_BY_REWARD.items():
            *_, agent = train_lateral_checkpoints(gym.make(env_id, **env_args), steps=TRAINING_STEPS)
            rate = measure_success_rate(agent, env_id, env_args)
            greedier_rate = measure_success_rate(replace(agent, exploration=0.05), env_id, env_args)
            print(f"{env_id}, {name}: {rate:.1%} at 30% exploration, {greedier_rate:.1%} at 5%", flush=True)


if __name__ == "__main__":
    main()
