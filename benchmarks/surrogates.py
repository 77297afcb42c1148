"""BET against its baselines in agreement, return, risk and perturbations.

    python benchmarks/surrogates.py ZOO [AGENT ...]

Every surrogate has the default settings of `distill`.
"""

import sys

import numpy as np
import teachers
from sklearn.metrics import roc_auc_score
from tabulate import tabulate

from whyrl.evaluation import agreement
from whyrl.surrogates.perturbation import find_first_flip
from whyrl.surrogates.teacher import collect_decisions
from whyrl.workflows.distill import DEFAULT_SEEDS, METHODS, DistillConfig, create_surrogates, prepare_dataset

RETURN_SEEDS = range(5000, 5200)
NOISY_STATE_COUNT = 20_000
PERTURBED_STATE_COUNT = 500
DIRECTIONS_PER_STATE = 5


def sample_decisions(episodes, count, rng):
    """Return `count` states and their actions, drawn with replacement."""
    decisions = collect_decisions(episodes)
    states, actions, _ = decisions.take(rng.integers(len(decisions.actions), size=count))
    return states, actions


def compare_surrogates(surrogates, test_episodes, teacher, rng):
    """Print each surrogate's agreement, and its AUROC for which decisions flip under 2% noise."""
    bet = surrogates["BET"]
    states, actions = sample_decisions(test_episodes, NOISY_STATE_COUNT, rng)
    noisy_states = bet.space_.add_noise(states, bet.noise * rng.normal(size=states.shape))
    is_flipped = teacher.label(noisy_states) != actions
    rows = []
    for name, surrogate in surrogates.items():
        score = agreement.measure_agreement(name, surrogate, test_episodes)
        auroc = roc_auc_score(is_flipped, surrogate.risk(states))
        rows.append([name, f"{score.agreement:.2%}", f"{score.size:,} {score.unit}", f"{auroc:.3f}"])
    print(tabulate(rows, ["surrogate", "agreement", "size", "AUROC"], "github"))

    risks = bet.risk(states)
    deciles = np.array_split(np.argsort(risks), 10)
    error = np.mean([abs(risks[indices].mean() - is_flipped[indices].mean()) for indices in deciles])
    print(f"Flips {is_flipped.mean():.3f}, mean risk {risks.mean():.3f}, calibration error {error:.3f}")
    for name in METHODS.values():
        auroc = roc_auc_score(is_flipped, surrogates[name].remoteness(states))
        print(f"AUROC of distance to the nearest bone, {name}: {auroc:.3f}")


def compare_perturbations(bet, test_episodes, teacher, rng):
    """Print how often BET's perturbations, and those in random directions, change the agent's action."""
    states, actions = sample_decisions(test_episodes, PERTURBED_STATE_COUNT, rng)
    indices = np.repeat(np.arange(len(states)), DIRECTIONS_PER_STATE)
    starts = states[indices]

    def is_action_changed(candidates, state_indices):
        return teacher.label(candidates) != actions[state_indices]

    directions = rng.normal(size=starts.shape)
    ends, is_found = find_first_flip(bet.space_, starts, directions, indices, is_action_changed)
    sizes = np.linalg.norm((ends - starts) / bet.space_.scale, axis=1)
    print(
        f"Random directions: {is_found.mean():.1%} flip; their median size {np.median(sizes[is_found]):.3f}"
    )

    for label, oracle in (("asking the agent", teacher), ("from BET alone", None)):
        perturbations = bet.perturb(states, oracle=oracle)
        perturbed_states = [
            perturbation.state if perturbation else state
            for perturbation, state in zip(perturbations, states, strict=True)
        ]
        flip_rate = np.mean(teacher.label(np.array(perturbed_states)) != actions)
        size = np.median([perturbation.size if perturbation else np.inf for perturbation in perturbations])
        print(f"Proposed {label}: {flip_rate:.1%} flip; median size {size:.3f}")


def measure_agent(zoo_directory, name):
    rng = np.random.default_rng(0)
    config = DistillConfig()
    print(f"\n{name}")
    with teachers.open_simulator(zoo_directory, name) as simulator:
        episodes = simulator.record(DEFAULT_SEEDS)
        dataset, test_episodes = prepare_dataset(episodes, simulator, config)
        surrogates = create_surrogates(dataset, config)
        for surrogate in surrogates.values():
            dataset.fit_surrogate(surrogate)
        compare_surrogates(surrogates, test_episodes, dataset.teacher, rng)
        compare_perturbations(surrogates["BET"], test_episodes, dataset.teacher, rng)
        pairing = agreement.run_beside_agent(
            surrogates["BET"], simulator, list(RETURN_SEEDS), episodes.failure
        )
    returns = agreement.summarize_returns(pairing)
    print(
        f"Return: agent {returns.agent:.1f}, BET {returns.surrogate:.1f}, gap {returns.difference:.1f}",
        flush=True,
    )


if __name__ == "__main__":
    for name in sys.argv[2:] or teachers.TEACHERS:
        measure_agent(sys.argv[1], name)
