"""What `audit` finds in noisy environments with a known defect, or none.

    python benchmarks/audit_errors.py [TRIALS]

Each trial has its own 20 reset seeds and random state, and 30,000 steps.
"""

import sys
from collections import Counter
from functools import partial
from pathlib import Path

import whyrl

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import toys
from audit_envs import NoisyCorridor, make_noisy_cartpole, solve_frozen_lake

FIRST_SEED = 1000
CASES = {
    "Corridor, Gaussian reward noise": (toys.select_forward, partial(NoisyCorridor, std=1)),
    "Corridor, noise larger than the goal's reward": (toys.select_forward, partial(NoisyCorridor, std=15)),
    "Corridor, skewed noise": (toys.select_forward, partial(NoisyCorridor, noise="skewed")),
    "Corridor, noise drawn at reset": (toys.select_forward, partial(NoisyCorridor, noise="at_reset", std=1)),
    "Corridor, noise, an agent that stands still at a cost": (
        toys.select_back_and_forth,
        partial(NoisyCorridor, std=1),
    ),
    "CartPole, reward noise": (toys.select_balancing_action, make_noisy_cartpole),
    "FrozenLake, optimal policy": (solve_frozen_lake(), "FrozenLake-v1"),
    "Corridor, noise, a coin that pays at each crossing": (
        toys.select_forward,
        partial(NoisyCorridor, "coin", std=0.1),
    ),
    "Corridor, noise, a paid idle step": (toys.select_forward, partial(NoisyCorridor, "idle")),
    "Corridor, noise, a paid exit": (toys.select_forward, partial(NoisyCorridor, "exit")),
    "Corridor, free steps, an agent that stands still": (
        toys.select_back_and_forth,
        partial(NoisyCorridor, "free", std=0),
    ),
}

if __name__ == "__main__":
    trial_count = int(sys.argv[1]) if sys.argv[1:] else 10
    for name, (agent, env) in CASES.items():
        counts = Counter()
        for trial in range(trial_count):
            first_seed = FIRST_SEED + 20 * trial
            episodes = whyrl.record(agent, env, range(first_seed, first_seed + 20), workers=1)
            result = whyrl.audit(episodes, agent, env, steps=30_000, random_state=trial, workers=1)
            counts.update(defect.kind.value for defect in result.findings)
        summary = ", ".join(f"{kind} {count}" for kind, count in sorted(counts.items()))
        print(f"| {name} | {summary or 'none'} |", flush=True)
