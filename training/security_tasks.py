"""Train the bundled agents of the security tasks, and overwrite their files.

    python training/security_tasks.py [TASK ...]

Each keeps the checkpoint that does best on selection seeds, and takes a minute or two on one core.
"""

import sys
from dataclasses import replace

import gymnasium as gym
import numpy as np
from masked_dqn import InputScaling, train_dqn

import whyrl
from whyrl.core.failure import FailureRule
from whyrl.tasks import TASKS, get_agent_path
from whyrl.tasks.graph_mutation import get_detector

SELECTION_SEEDS = range(1_000_000, 1_000_100)
TARGET_REVENUE = 0.57
LATERAL_EPSILON = 0.3  # the game is deterministic, so without random actions every episode is the same


def shape_mining_reward(reward, info):
    """Subtract TARGET_REVENUE for each accepted block, which turns the revenue ratio into a sum."""
    return (1 - TARGET_REVENUE) * info["attacker_blocks"] - TARGET_REVENUE * info["honest_blocks"]


def train_mining_checkpoints(env, steps=240_000):
    return train_dqn(
        env,
        steps=steps,
        hidden_size=64,
        discount=0.98,
        shape_reward=shape_mining_reward,
        scaling=InputScaling(1, 2),
    )


def train_selfish_mining(env_id):
    def estimate_revenue(checkpoint):
        env = gym.make(env_id, horizon=100_000, disable_env_checker=True).unwrapped
        agent = whyrl.load_agent(checkpoint, env)
        observation, _ = env.reset(seed=SELECTION_SEEDS[0])
        attacker_blocks = honest_blocks = 0
        for _ in range(env.horizon):
            observation, *_, info = env.step(agent.act(observation, mask=env.action_masks())[0])
            attacker_blocks += info["attacker_blocks"]
            honest_blocks += info["honest_blocks"]
        return attacker_blocks / (attacker_blocks + honest_blocks)

    checkpoints = list(train_mining_checkpoints(gym.make(env_id, horizon=1000)))
    return max(checkpoints[-8:], key=estimate_revenue)


def train_lateral_checkpoints(env, steps=100_000):
    checkpoints = train_dqn(
        env,
        steps=steps,
        hidden_size=96,
        discount=0.8,
        epsilon=LATERAL_EPSILON,
        shape_reward=lambda reward, info: min(reward, 200) / 100,
    )
    return (replace(checkpoint, exploration=LATERAL_EPSILON) for checkpoint in checkpoints)


def train_lateral_movement(env_id):
    """Train on the default reward, with both of its defects."""
    return select_checkpoint(train_lateral_checkpoints(gym.make(env_id)), env_id)


def train_graph_mutation(env_id):
    detector = get_detector()
    checkpoints = train_dqn(
        gym.make(env_id),
        steps=80_000,
        hidden_size=64,
        discount=0.98,
        shape_reward=lambda reward, info: reward / 10,
        scaling=InputScaling(detector.examples.mean(axis=0) * detector.scale, detector.scale),
    )
    return select_checkpoint(list(checkpoints)[-8:], env_id)


def select_checkpoint(checkpoints, env_id):
    """Return the checkpoint with the highest mean return, preferring a failure rate of 3% to 50%."""

    def score_checkpoint(checkpoint):
        episodes = whyrl.record(checkpoint, env_id, SELECTION_SEEDS, workers=1)
        rule = FailureRule(episodes.failure, episodes.observation)
        failure_rate = np.mean([rule(episode.ending) for episode in episodes])
        print(f"return {episodes.returns.mean():.1f}, {failure_rate:.0%} fail", flush=True)
        return 0.03 <= failure_rate <= 0.5, 0 < failure_rate <= 0.5, episodes.returns.mean()

    return max(checkpoints, key=score_checkpoint)


TRAINERS = {
    "selfish-mining": train_selfish_mining,
    "lateral-chain": train_lateral_movement,
    "lateral-random": train_lateral_movement,
    "graph-mutation": train_graph_mutation,
}

if __name__ == "__main__":
    for task in sys.argv[1:] or TRAINERS:
        TRAINERS[task](TASKS[task].env).save(get_agent_path(task))
