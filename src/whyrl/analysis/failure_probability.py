"""p(t): the probability of failure when the same agent goes on from step t with fresh noise."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from whyrl.analysis.candidates import create_control
from whyrl.analysis.reruns import Reruns, list_draws
from whyrl.core.episode import Window
from whyrl.core.evidence import Estimate, Evidence, Status
from whyrl.core.seeding import Stream
from whyrl.stats.intervals import compute_wilson_interval
from whyrl.stats.significance import compute_unpaired_p_value

_BUDGET_FRACTION = 0.35
_BATCHES_PER_CURVE = 24
_MIN_BATCH_SIZE = 4
_MAX_BATCH_SIZE = 32
_GRID_INTERVALS = 5
_MIN_RISE = 0.15
_MIN_EXTRA_FAILURES = 4  # per batch: a smaller rise could not be confirmed
_SHARP_RISE_FRACTION = 0.3  # of the whole rise. An interval that holds less is not bisected
_ONSET_RISE_FRACTIONS = (0.5, 0.7, 0.85)  # of the whole rise, by attempt
_ONSET_LEVEL = 0.05
_MAX_START_SAMPLES = 160
_DRAWS_PER_STEP = 10_000  # keeps the draws of different steps independent


class ProbabilityPoint(NamedTuple):
    """The failure probability before the action of `step`, with its 95% interval."""

    step: int
    value: float
    low: float
    high: float


class Onset(NamedTuple):
    """The steps over which the probability rose: from `evidence.control` to `evidence.estimate`."""

    window: Window
    evidence: Evidence


class FailureCurve:
    """Samples p(t) for one failed episode: on a coarse grid, and then wherever it rises most.

    Args:
        reruns: The reruns of the episode, with a `FailureObjective`.
    """

    def __init__(self, reruns: Reruns) -> None:
        self._reruns = reruns
        self._length = reruns.episode.length
        self._outcomes: dict[int, list[float]] = defaultdict(list)  # by step; 1 is a failure
        self._search_allowance = reruns.count_affordable(_BUDGET_FRACTION)
        batch_size = self._search_allowance // _BATCHES_PER_CURVE
        self._batch_size = int(np.clip(batch_size, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE))
        self._min_rise = float(np.clip(_MIN_EXTRA_FAILURES / self._batch_size, _MIN_RISE, 0.4))

    def measure_grid(self) -> None:
        """Sample p at evenly spaced steps. It need not be monotonic, so bisection could miss a dip."""
        self._sample_steps([0], 2 * self._batch_size)
        grid = np.linspace(0, self._length, _GRID_INTERVALS, endpoint=False).astype(int)
        steps = sorted(set(grid.tolist()) - {0})
        if not self._reruns.has_varied:
            self._sample_steps(steps, 1)
        elif all(self._outcomes[0]):
            self._sample_steps(steps, self._batch_size // 2)
        else:
            self._sample_steps(steps, self._batch_size)

    def locate_onset(self) -> Onset | None:
        """Return the shortest window that holds at least half of the rise, if new draws confirm it."""
        for attempt, rise_fraction in enumerate(_ONSET_RISE_FRACTIONS, 1):
            self._bisect()
            window = self._select_window(rise_fraction)
            sample_count = min((1 + attempt) * self._batch_size, self._reruns.count_affordable(0.3) // 2)
            if window is None or sample_count < _MIN_BATCH_SIZE:
                return None
            before = self._sample_held_out(window.start, sample_count, attempt)
            after = self._sample_held_out(window.stop, sample_count, attempt)
            p_value = compute_unpaired_p_value(after, before) * len(_ONSET_RISE_FRACTIONS)
            if p_value < _ONSET_LEVEL:
                evidence = Evidence(
                    compute_wilson_interval(after.sum(), sample_count),
                    compute_wilson_interval(before.sum(), sample_count),
                    sample_count,
                    p_value,
                    Status.CONFIRMED,
                    self._reruns.source,
                )
                return Onset(window, evidence)
            self._search_allowance += 4 * self._batch_size
        return None

    def is_start_above(self, threshold: float) -> bool:
        """Whether p(0) exceeds `threshold`. It samples more while the interval includes that."""
        while self._reruns.has_varied and len(self._outcomes[0]) < _MAX_START_SAMPLES:
            estimate = self.estimate_step(0)
            sample_count = self._reruns.count_affordable(0.1, 32)
            if not estimate.low < threshold < estimate.high or sample_count < _MIN_BATCH_SIZE:
                break
            self._sample_steps([0], sample_count)
        return self.estimate_step(0).value > threshold

    def count_samples(self, step: int) -> int:
        """Return the number of independent samples at `step`. Identical reruns count as one."""
        return len(self._outcomes[step]) if self._reruns.has_varied else 1

    def estimate_step(self, step: int) -> Estimate:
        """Return p at `step`, which must have been sampled."""
        sample_count = self.count_samples(step)
        return compute_wilson_interval(sum(self._outcomes[step][:sample_count]), sample_count)

    def list_points(self) -> list[ProbabilityPoint]:
        """Return the measured points. The last is the end of the episode, where failure is certain."""
        points = [ProbabilityPoint(step, *self.estimate_step(step)) for step in sorted(self._outcomes)]
        return [*points, ProbabilityPoint(self._length, 1.0, 1.0, 1.0)] if points else []

    def fit_monotonic(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sampled steps and the end, with a non-decreasing fit of p at each."""
        from scipy.optimize import isotonic_regression

        steps = sorted(self._outcomes)
        means = [np.mean(self._outcomes[step]) for step in steps]
        weights = [len(self._outcomes[step]) for step in steps]
        return np.array([*steps, self._length]), np.append(isotonic_regression(means, weights=weights).x, 1.0)

    def _bisect(self) -> None:
        """Split the interval with the largest rise. Refitting after each batch corrects sampling error."""
        while self._search_allowance >= self._batch_size:
            steps, values = self.fit_monotonic()
            index = int(np.diff(values).argmax())
            rise = values[index + 1] - values[index]
            total_rise = 1 - values[0]
            if total_rise < self._min_rise or rise < max(_MIN_RISE, _SHARP_RISE_FRACTION * total_rise):
                return
            start, stop = steps[index : index + 2].tolist()
            if stop - start > 1:
                self._sample_steps([(start + stop) // 2], self._batch_size)
                continue
            ends = [step for step in (start, stop) if step < self._length]
            uncertain_ends = [step for step in ends if len(self._outcomes[step]) < 2 * self._batch_size]
            if rise > 0.7 or not uncertain_ends:
                return
            self._sample_steps(uncertain_ends, self._batch_size)

    def _select_window(self, rise_fraction: float) -> Window | None:
        steps, values = self.fit_monotonic()
        total_rise = 1 - values[0]
        if total_rise < self._min_rise:
            return None
        rises = values[None] - values[:, None]
        _, _, start, stop = min(
            (steps[last] - steps[first], -rises[first, last], steps[first], steps[last])
            for first, last in np.argwhere(rises >= rise_fraction * total_rise)
        )
        return Window(int(start), int(stop))

    def _sample_steps(self, steps: Iterable[int], sample_count: int) -> None:
        pairs = []
        for step in steps:
            first = step * _DRAWS_PER_STEP + len(self._outcomes.get(step, ()))
            draws = list_draws(Stream.PROBABILITY, first + sample_count, first)
            pairs += [(create_control(step), draw) for draw in draws]
        losses = self._reruns.compute_losses(self._reruns.run_pairs(pairs))
        for (control, _), loss in zip(pairs, losses.tolist(), strict=True):
            self._outcomes[control.window.start].append(loss)
        self._search_allowance -= len(pairs)

    def _sample_held_out(self, step: int, sample_count: int, attempt: int) -> np.ndarray:
        """Return outcomes on draws that no window was selected on, and add them to the curve."""
        if step == self._length:
            return np.ones(sample_count)
        first = (step * len(_ONSET_RISE_FRACTIONS) + attempt) * _DRAWS_PER_STEP
        draws = list_draws(Stream.ONSET, first + sample_count, first)
        (losses,) = self._reruns.sample_losses([create_control(step)], draws)
        self._outcomes[step] += losses.tolist()
        return losses
