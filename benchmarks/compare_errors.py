"""How often `compare` reports a regression, on simulated returns and failures with a known true change.

    python benchmarks/compare_errors.py [TRIALS]

Each cell gives whyrl's rate, and in brackets that of percentile bootstrap intervals on the same samples.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from whyrl.core.episode import Episode, Episodes
from whyrl.core.failure import FailureRule
from whyrl.core.spaces import SpaceSpec
from whyrl.evaluation.pairing import Pairing

SEED_COUNTS = (1, 5, 20, 200)
SPACE_SPEC = SpaceSpec.create(spaces.Discrete(2))
RULE = FailureRule("terminated", SPACE_SPEC)

#: (generator, episode count) -> (returns, whether each episode failed)
Sampler = Callable[[np.random.Generator, int], tuple[np.ndarray, np.ndarray]]


class Scenario(NamedTuple):
    sample_old: Sampler
    sample_new: Sampler
    max_drop: float = 0.0
    max_failure_rise: float = 0.0


def create_sampler(
    distribution: str = "normal", shift: float = 0.0, failure_rate: float = 0.3, failure_cost: float = 0.0
) -> Sampler:
    def sample_episodes(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        noise = rng.standard_t(2, count) if distribution == "t" else getattr(rng, distribution)(size=count)
        failed = rng.random(count) < failure_rate
        return noise + shift - failure_cost * failed, failed

    return sample_episodes


SCENARIOS = {
    "Equal, normal": Scenario(create_sampler(), create_sampler()),
    "Equal, log-normal": Scenario(create_sampler("lognormal"), create_sampler("lognormal")),
    "Equal, Student's t with 2 degrees of freedom": Scenario(create_sampler("t"), create_sampler("t")),
    "Equal, 10% of episodes fail and lose 10": Scenario(
        *[create_sampler(failure_rate=0.1, failure_cost=10)] * 2
    ),
    "Exactly at both thresholds, log-normal": Scenario(
        create_sampler("lognormal"), create_sampler("lognormal", -1, 0.4), 1, 0.1
    ),
    "Exactly at both thresholds, by new failures that lose 10": Scenario(
        create_sampler(failure_rate=0), create_sampler(failure_rate=0.1, failure_cost=10), 1, 0.1
    ),
    "Equal means; only the old agent fails, in 10%, and loses 10": Scenario(
        create_sampler(shift=1, failure_rate=0.1, failure_cost=10), create_sampler(failure_rate=0)
    ),
    "Return lower by 0.3": Scenario(create_sampler(), create_sampler(shift=-0.3)),
    "Return lower by 1": Scenario(create_sampler(), create_sampler(shift=-1)),
    "Return lower by 1, log-normal": Scenario(create_sampler("lognormal"), create_sampler("lognormal", -1)),
    "Return lower by 4": Scenario(create_sampler(), create_sampler(shift=-4)),
    "Failures from 10% to 50%, each losing 10": Scenario(
        create_sampler(failure_rate=0.1, failure_cost=10), create_sampler(failure_rate=0.5, failure_cost=10)
    ),
    "Failures from 10% to 20%, at no loss": Scenario(
        create_sampler(failure_rate=0.1), create_sampler(failure_rate=0.2)
    ),
}


def build_episodes(returns: np.ndarray, failed: np.ndarray) -> Episodes:
    """Return one-step episodes with these returns, which terminate if they failed."""
    observations = np.zeros(2, int)
    actions = np.zeros(1, int)
    items = tuple(
        Episode(seed, seed, observations, actions, returns[seed : seed + 1], is_failure, not is_failure)
        for seed, is_failure in enumerate(failed.tolist())
    )
    return Episodes(items, SPACE_SPEC, SPACE_SPEC)


def is_bootstrap_regression(pairing: Pairing, scenario: Scenario, rng: np.random.Generator) -> bool:
    rows = rng.integers(len(pairing.old), size=(2000, len(pairing.old)))
    return_means = pairing.return_differences[rows].mean(axis=1)
    failure_means = np.diff(pairing.failed.astype(float), axis=0)[0][rows].mean(axis=1)
    return bool(
        np.percentile(return_means, 97.5) < -scenario.max_drop
        or np.percentile(failure_means, 2.5) > scenario.max_failure_rise
    )


def measure_rates(scenario: Scenario, seed_count: int, trial_count: int) -> np.ndarray:
    """Return the rate of reported regressions for whyrl, and for the bootstrap."""
    rng = np.random.default_rng(seed_count)
    decisions = []
    for _ in range(trial_count):
        old = build_episodes(*scenario.sample_old(rng, seed_count))
        new = build_episodes(*scenario.sample_new(rng, seed_count))
        pairing = Pairing(old, new, RULE)
        has_regressed = pairing.regressed(scenario.max_drop, scenario.max_failure_rise)
        decisions.append((has_regressed, is_bootstrap_regression(pairing, scenario, rng)))
    return np.mean(decisions, axis=0)


if __name__ == "__main__":
    trial_count = int(sys.argv[1]) if sys.argv[1:] else 1000
    for name, scenario in SCENARIOS.items():
        cells = (
            "{:.1%} ({:.1%})".format(*measure_rates(scenario, count, trial_count)) for count in SEED_COUNTS
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
