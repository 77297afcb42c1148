"""The goal that a reward function is audited against."""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from whyrl.core.episode import Ending, Episode
from whyrl.core.failure import FailureRule
from whyrl.stats.significance import compute_unpaired_p_value

_SIGNIFICANCE_LEVEL = 0.001


class Goal(NamedTuple):
    """A definition of failure that does not depend on the return.

    Attributes:
        is_failure: Whether an ending misses the goal. It is always False if no goal is known.
        expression: The same as a failure expression, or None if no goal is known.
    """

    is_failure: Callable[[Ending], bool]
    expression: str | None


def infer_goal(rule: FailureRule, runs: Sequence[Episode]) -> Goal:
    """Return `rule` as the goal, unless it is empty or refers to the return.

    Such a rule cannot judge the reward. The goal is then a terminal step whose reward is above the median
    reward of `runs`, or any termination if each step has the same cost.
    """
    if rule.expression and not re.search(r"\breturn\b", rule.expression):
        return Goal(rule, rule.expression)
    median_reward = float(np.median(np.concatenate([run.rewards for run in runs])))
    max_terminal_reward = max((run.rewards[-1] for run in runs if run.terminated), default=-math.inf)
    threshold = (max_terminal_reward + median_reward) / 2
    has_step_cost = max_terminal_reward == median_reward < 0
    has_bonus = max_terminal_reward > median_reward and _has_terminal_bonus(runs, threshold)
    if not (has_step_cost or has_bonus):
        return Goal(lambda ending: False, None)
    return Goal(
        lambda ending: not ending.terminated or ending.final_reward < threshold,
        f"not terminated or final_reward < {threshold:.3g}",
    )


def _has_terminal_bonus(runs: Sequence[Episode], threshold: float) -> bool:
    """Return whether terminal rewards reach `threshold` significantly more often than other rewards.

    Runs of one seed share their noise, so equal rewards at one step of one seed are one sample.
    """
    terminal_samples = {(run.seed, run.length, run.rewards[-1]) for run in runs if run.terminated}
    other_samples = {
        (run.seed, step, reward)
        for run in runs
        for step, reward in enumerate((run.rewards[:-1] if run.terminated else run.rewards).tolist())
    }
    terminal_hits = np.array([reward >= threshold for _, _, reward in terminal_samples])
    other_hits = np.array([reward >= threshold for _, _, reward in other_samples])
    return not other_hits.any() or compute_unpaired_p_value(terminal_hits, other_hits) < _SIGNIFICANCE_LEVEL
