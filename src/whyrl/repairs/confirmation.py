"""Tests a suspected reward defect on noise that played no part in finding it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import numpy as np

from whyrl.core.branch import Branch
from whyrl.core.episode import Episode, Episodes, Window
from whyrl.core.evidence import Estimate, Evidence, Source, get_status
from whyrl.core.intervention import Intervention, create_open_window
from whyrl.core.seeding import Stream
from whyrl.repairs.branching import StepCountingRunner, record_branches
from whyrl.repairs.states import StateHasher
from whyrl.stats.paired import MIN_PAIR_COUNT, compute_mean_p_value, estimate_mean

#: At each of these draw counts a test is abandoned unless every t statistic is above the value.
#: Stopping only to reject a claim does not raise the rate of false findings.
_FUTILITY_BOUNDS = {12: -1.0, 48: 0.5}
_MIN_DRAW_COUNT = 64
_MAX_DRAW_COUNT = 256
_MAX_COMPARABLE_COUNT = 32


class Claim(NamedTuple):
    """The hypothesis that the mean of each of several measurements is above its threshold.

    Attributes:
        episode: The recorded episode that every arm branches from.
        step: The step at which the arms start and the noise is reseeded.
        arms: The intervention of each arm. None is the agent's own actions.
        measure: Maps one run of each arm, on the same noise, to the measurements. NaN marks one that does
            not apply.
        thresholds: One for each measurement.
        width: The steps for which an arm replaces actions. None is until the end.
        min_valid_fraction: The fraction of draws in which a measurement must apply. Below it the first
            measurement refutes the claim, and any other is left out.
    """

    episode: Episode
    step: int
    arms: Sequence[Intervention | None]
    measure: Callable[..., Sequence[float]]
    thresholds: Sequence[float]
    width: int | None = None
    min_valid_fraction: float = 0.5


@dataclass(frozen=True)
class ClaimTester:
    """Runs the arms of a claim on shared draws of fresh noise.

    Attributes:
        episodes: The recorded episodes.
        runner: Runs the arms.
        hasher: Reduces observations to states.
        step_budget: The simulator steps that one test aims to stay within.
        level: The significance level of one test.
        random_state: Seeds the noise.
    """

    episodes: Episodes
    runner: StepCountingRunner
    hasher: StateHasher
    step_budget: int
    level: float
    random_state: int

    def test_claim(self, claim: Claim, claim_index: int) -> Evidence | None:
        """Return the evidence on the first measurement if `claim` is confirmed, else None.

        Args:
            claim: The hypothesis to test.
            claim_index: Selects the draws, so that no two claims share any.
        """
        draws: list[tuple[Episode, ...]] = []

        def measure_draws(draw_count: int) -> np.ndarray:
            noises = [
                (self.random_state, Stream.CONFIRMATION, claim_index, index)
                for index in range(len(draws), draw_count)
            ]
            draws.extend(self._run_arms(claim, [(claim.episode, claim.step, noise) for noise in noises]))
            return np.array([claim.measure(*runs) for runs in draws], float)

        for draw_count, min_statistic in _FUTILITY_BOUNDS.items():
            values = measure_draws(draw_count)
            if len({tuple(run.digest for run in runs) for runs in draws}) == 1:
                return self._test_deterministic(claim, values[0])
            if _is_futile(claim, values, min_statistic):
                return None
        steps_per_draw = sum(run.length for runs in draws for run in runs) / len(draws)
        draw_count = int(np.clip(self.step_budget / steps_per_draw, _MIN_DRAW_COUNT, _MAX_DRAW_COUNT))
        return self._test_samples(claim, measure_draws(draw_count), Source.FRESH_NOISE)

    def _test_deterministic(self, claim: Claim, values: np.ndarray) -> Evidence | None:
        """Test a claim whose reruns were identical, and are therefore one sample.

        The noise may have been drawn at reset. So the arms are also run from the same state of other
        episodes, and if their measurements differ from `values`, those are the samples.
        """
        if math.isnan(values[0]) or (values <= claim.thresholds).any():
            return None
        starts = [(episode, step, None) for episode, step in self._find_comparable_starts(claim)]
        other_values = np.array([claim.measure(*runs) for runs in self._run_arms(claim, starts)], float)
        if starts and not np.allclose(other_values, values, equal_nan=True):
            return self._test_samples(claim, other_values, Source.OTHER_EPISODES)
        return _build_evidence(claim, _create_point_estimate(values[0]), 1, None, Source.DETERMINISTIC)

    def _test_samples(self, claim: Claim, values: np.ndarray, source: Source) -> Evidence | None:
        """Test `values`, of shape (draws, measurements).

        Every measurement must pass, so the largest p-value is valid with no correction.
        """
        is_valid = ~np.isnan(values)
        is_used = is_valid.sum(axis=0) >= max(MIN_PAIR_COUNT, claim.min_valid_fraction * len(values))
        if not is_used[0]:
            return None
        p_value = max(
            compute_mean_p_value(values[is_valid[:, index], index] - claim.thresholds[index])
            for index in np.flatnonzero(is_used)
        )
        if p_value >= self.level:
            return None
        samples = values[is_valid[:, 0], 0]
        return _build_evidence(claim, estimate_mean(samples), len(samples), p_value, source)

    def _find_comparable_starts(self, claim: Claim) -> list[tuple[Episode, int]]:
        """Return each (episode, step) of another seed that is in the claim's state by `claim.step`."""
        state = self.hasher.get_states(claim.episode)[claim.step]
        starts = []
        for episode in self.episodes:
            states = self.hasher.get_states(episode)[: min(claim.step + 1, episode.length)]
            steps = np.flatnonzero((states == state).all(axis=1))
            if len(steps) and episode.seed != claim.episode.seed:
                starts.append((episode, int(steps[-1])))
        return starts[:_MAX_COMPARABLE_COUNT]

    def _run_arms(
        self, claim: Claim, starts: Sequence[tuple[Episode, int, tuple[int, ...] | None]]
    ) -> list[tuple[Episode, ...]]:
        """Return the run of each arm, for each (episode, step, noise) in `starts`."""
        branches: list[Branch] = []
        for episode, step, noise in starts:
            window = Window(step, step + claim.width) if claim.width else create_open_window(step)
            branches += [Branch(episode, window, arm, noise) for arm in claim.arms]
        runs = record_branches(self.runner, branches, "Confirming") if branches else []
        return list(batched(runs, len(claim.arms), strict=True))


def _is_futile(claim: Claim, values: np.ndarray, min_statistic: float) -> bool:
    """Return whether the first measurement rarely applies, or a t statistic is at most `min_statistic`."""
    if np.mean(~np.isnan(values[:, 0])) < claim.min_valid_fraction / 2:
        return True
    for column, threshold in zip(values.T, claim.thresholds, strict=True):
        margins = column[~np.isnan(column)] - threshold
        if len(margins) < MIN_PAIR_COUNT:
            continue
        if margins.mean() <= min_statistic * margins.std(ddof=1) / math.sqrt(len(margins)):
            return True
    return False


def _create_point_estimate(value: float) -> Estimate:
    return Estimate(float(value), float(value), float(value))


def _build_evidence(
    claim: Claim, estimate: Estimate, sample_count: int, p_value: float | None, source: Source
) -> Evidence:
    control = _create_point_estimate(claim.thresholds[0])
    return Evidence(estimate, control, sample_count, p_value, get_status(True), source)
