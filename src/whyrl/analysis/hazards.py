"""Hazards: steps at which observation noise is likely to flip the action, and where a flip is costly.

`score_hazards` is the definition. `explain` tests the top-scoring steps by experiment, in `measure_flips`.
`Monitor` cannot branch a live episode, and flags the top-scoring steps untested.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from whyrl.analysis.candidates import Candidate, create_control
from whyrl.analysis.objective import FailureObjective, ReturnObjective
from whyrl.analysis.reruns import Reruns, list_draws
from whyrl.core.budget import BudgetedRunner, BudgetExhaustedError
from whyrl.core.episode import Episode, Window
from whyrl.core.evidence import Evidence
from whyrl.core.failure import FailureRule
from whyrl.core.seeding import Stream
from whyrl.core.spaces import SpaceSpec

#: A step with a lower risk is never a hazard.
MIN_RISK = 0.1
#: The number of flips that are tested in one episode.
MAX_TESTED_FLIPS = 2
_MAX_SCREENED_FLIPS = 8
_PRETEST_DRAW_COUNT = 4


class RiskProfile(NamedTuple):
    """The effect of observation noise on each decision of an episode.

    Attributes:
        risk: Shape (steps,). The probability that the noise flips the action.
        rivals: Shape (steps, ...). The action that it most likely flips to, or the agent's own if none.
        severity: Shape (steps,). The risk, with each flip weighted by how unlikely the new action is.
    """

    risk: np.ndarray
    rivals: np.ndarray
    severity: np.ndarray


class Flip(NamedTuple):
    """The test of a rival action against the agent's own.

    Attributes:
        step: The index of the flipped decision.
        evidence: Confirmed if the flip is harmful, which makes the step a hazard.
        measures_failure: Whether `evidence` is of the failure probability. Otherwise it is of the return.
    """

    step: int
    evidence: Evidence
    measures_failure: bool


def score_hazards(
    risk: np.ndarray, severity: np.ndarray, importance: np.ndarray, min_importance: float = -np.inf
) -> np.ndarray:
    """Return severity times importance for each step, or -inf for a step that cannot be a hazard.

    Risk alone ranks badly: it peaks on the decision boundary, where two actions are about equally good.

    Args:
        risk: Shape (steps,). It must be at least `MIN_RISK`.
        severity: Shape (steps,). Where it is unknown, pass `risk`, which weights all flips equally.
        importance: Shape (steps,). The sensitivity of the return to each step.
        min_importance: The value that `importance` must exceed.
    """
    is_eligible = (risk >= MIN_RISK) & (importance > min_importance)
    return np.where(is_eligible, severity * (importance + 1e-9), -np.inf)


def measure_flips(
    episode: Episode,
    profile: RiskProfile,
    importance: np.ndarray,
    runner: BudgetedRunner,
    *,
    action: SpaceSpec,
    rule: FailureRule,
    level: float,
    random_state: int,
) -> list[Flip]:
    """Flip the top-scoring steps under the recorded noise, and test the costliest flips on fresh noise.

    Args:
        episode: An episode that replays.
        profile: Its risk at each step.
        importance: Its importance at each step, with shape (steps,).
        runner: Runs the branches. When its budget runs out, the flips tested so far are returned.
        action: The action space.
        rule: The definition of failure.
        level: The significance level of each test.
        random_state: Seeds the fresh noise.
    """
    scores = score_hazards(profile.risk, profile.severity, importance)
    order = np.argsort(-scores, kind="stable")[:_MAX_SCREENED_FLIPS]
    steps = order[scores[order] > -np.inf].tolist()
    candidates = [Candidate(Window(step, step + 1), profile.rivals[step : step + 1]) for step in steps]
    return_reruns = Reruns(episode, runner, ReturnObjective(), random_state)
    failure_reruns = Reruns(episode, runner, FailureObjective(rule), random_state)
    flips = []
    with suppress(BudgetExhaustedError):
        endings = return_reruns.run_pairs([(candidate, None) for candidate in candidates])
        min_loss = return_reruns.objective.get_min_gain(episode.total_reward)
        costs = [
            (rule(ending) and not rule(episode.ending), episode.total_reward - ending.total_reward)
            for ending in endings
        ]
        for index in sorted(range(len(costs)), key=costs.__getitem__, reverse=True)[:MAX_TESTED_FLIPS]:
            causes_failure, lost_return = costs[index]
            reruns = return_reruns if lost_return >= min_loss else failure_reruns
            if lost_return < min_loss and not causes_failure:
                continue
            reruns.enable_jitter(action)
            if _is_harmful_in_pretest(reruns, candidates[index]):
                evidence = reruns.compare_with_control(
                    candidates[index], level, sample_counts=(16, 32), expects_harm=True
                )
                flips.append(Flip(steps[index], evidence, reruns is failure_reruns))
    return flips


def _is_harmful_in_pretest(reruns: Reruns, candidate: Candidate) -> bool:
    """Return whether a few draws show only harm. This cheaply rejects flips that just change the noise."""
    control = create_control(candidate.window.start)
    draws = list_draws(Stream.HAZARD, _PRETEST_DRAW_COUNT)
    losses, control_losses = reruns.sample_losses([candidate, control], draws)
    return bool((losses > control_losses).any() and not (losses < control_losses).any())
