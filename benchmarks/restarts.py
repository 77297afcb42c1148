"""Retraining from critical states against random restarts and plain fine-tuning, at equal simulator steps.

    python benchmarks/restarts.py ZOO [NAME ...]

The steps include the explanation and the replay up to each restart. Each run's last checkpoint is scored,
on the same unseen seeds.
"""

import sys
from typing import NamedTuple

import landers
import numpy as np

import whyrl
from whyrl.core.failure import FailureRule
from whyrl.evaluation.pairing import PenalizedReturn
from whyrl.repairs.retraining import Retraining
from whyrl.workflows.repair import RESTARTS

RANDOM_STATES = range(3)
FIRST_TEST_SEED = 7_000_000


class RunSize(NamedTuple):
    steps: int
    recorded_count: int
    test_count: int


SIZES = {
    "DQN lander": RunSize(500_000, 100, 100),
    "PPO lander, wind": RunSize(500_000, 100, 200),
    "driving": RunSize(6_000, 6, 8),
}


def compare_restarts(zoo_directory, name):
    size = SIZES[name]
    if name == "driving":
        agent = whyrl.load_agent("safe-driving")
        simulator = whyrl.Simulator(agent, "whyrl/SafeDriving-v0", max_steps=300, workers=1)
    else:
        simulator = landers.open_simulator(zoo_directory, name, workers=1)
    with simulator:
        episodes = simulator.record(range(size.recorded_count))
        test_seeds = range(FIRST_TEST_SEED, FIRST_TEST_SEED + size.test_count)
        rule = FailureRule(episodes.failure, episodes.observation)
        objective = PenalizedReturn(rule, episodes.returns.std())
        initial_return = simulator.record(test_seeds).returns.mean()
        for restarts in RESTARTS:
            gains = []
            for random_state in RANDOM_STATES:
                retraining = Retraining(simulator, objective, episodes, random_state, checkpoint_count=1)
                _, final_return = retraining.run(size.steps, restarts, test_seeds).curve[-1]
                gains.append(final_return - initial_return)
            label = f"{name}, from {initial_return:.1f}, restarts {restarts}"
            print(f"{label}: gain {np.mean(gains):.1f} {np.round(gains, 1)}", flush=True)


if __name__ == "__main__":
    for name in sys.argv[2:] or SIZES:
        compare_restarts(sys.argv[1], name)
