"""Reruns of one episode under fresh noise, and the paired test between two arms."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from whyrl.analysis.candidates import Candidate, create_control
from whyrl.analysis.objective import Objective
from whyrl.core.branch import Branch
from whyrl.core.budget import BudgetedRunner, BudgetExhaustedError
from whyrl.core.episode import Ending, Episode
from whyrl.core.evidence import Evidence, Source, get_status
from whyrl.core.seeding import Stream
from whyrl.core.spaces import SpaceSpec
from whyrl.stats.significance import compute_paired_p_value

#: The standard deviation of jitter, as a fraction of half the action range.
JITTER_FRACTION = 0.01
#: The sample counts at which a paired test may stop.
CONFIRMATION_SAMPLE_COUNTS = (24, 64, 160)
#: The significance level of tests that only extend a confirmed fix.
FOLLOW_UP_LEVEL = 0.05
_MIN_SAMPLE_COUNT = 4
_FUTILITY_P_VALUE = 0.02
_JITTER_PROBE_COUNT = 4

#: A stream and an index into it, or None for the noise of the recording.
Draw = tuple[Stream, int] | None


def list_draws(stream: Stream, stop: int, start: int = 0) -> list[Draw]:
    """Return the draws of `stream` with indices from `start` up to but not including `stop`."""
    return [(stream, index) for index in range(start, stop)]


class Reruns:
    """Runs candidates on numbered draws of noise, and caches the endings.

    A draw is the same for every candidate, so arms that start at the same step are paired.

    Args:
        episode: The episode to branch.
        runner: Runs the branches, and raises BudgetExhaustedError for a batch that does not fit.
        objective: Maps an ending to a loss.
        random_state: Seeds the draws.

    Attributes:
        jitter: The standard deviation of the noise on each action entry, once `enable_jitter` has set it.
    """

    def __init__(
        self, episode: Episode, runner: BudgetedRunner, objective: Objective, random_state: int
    ) -> None:
        self.episode = episode
        self.runner = runner
        self.objective = objective
        self.random_state = random_state
        self.jitter: tuple[float, ...] | None = None
        #: Whether two draws of any candidate have ended differently.
        self.has_varied = False
        #: Whether the budget stopped a test that might still have passed.
        self.has_unfinished_test = False
        self._endings: dict[tuple[Any, ...], Ending] = {}
        self._first_signatures: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        self._total_length = episode.length

    def enable_jitter(self, action: SpaceSpec) -> None:
        """Add jitter to continuous actions, unless noise still changes the result late in the episode."""
        if action.discrete.all():
            return
        late_step = self.episode.length - max(1, self.episode.length // 20)
        (endings,) = self.run([create_control(late_step)], list_draws(Stream.JITTER, _JITTER_PROBE_COUNT))
        if self.has_varied_results(endings):
            return
        max_magnitude = np.abs(self.episode.actions.reshape(self.episode.length, -1)).max(axis=0)
        half_range = (action.high - action.low) / 2
        scale = np.where(np.isfinite(half_range), half_range, np.where(max_magnitude > 0, max_magnitude, 1))
        self.jitter = tuple(np.where(action.discrete, 0, JITTER_FRACTION * scale).tolist())

    @property
    def source(self) -> Source:
        """What has varied between the reruns so far."""
        if not self.has_varied:
            return Source.DETERMINISTIC
        return Source.JITTER if self.jitter else Source.FRESH_NOISE

    def count_affordable(self, fraction: float = 1.0, limit: int = 10**6) -> int:
        """Return how many more reruns fit in `fraction` of the remaining budget, up to `limit`."""
        mean_length = self._total_length / (1 + len(self._endings))
        return self.runner.remaining.scale(fraction).count_branches(mean_length, limit)

    def create_branch(self, candidate: Candidate, draw: Draw) -> Branch:
        """Return the branch that applies `candidate` under the noise of `draw`."""
        noise = draw and (self.random_state, *draw)
        return Branch(self.episode, candidate.window, candidate.intervention, noise, jitter=self.jitter)

    def find_better_branch(self, candidate: Candidate) -> Branch | None:
        """Return a finished rerun of `candidate` that beat the recording, preferably under its noise."""
        recorded_loss = self.objective.compute_loss(self.episode.ending)
        draws = [
            draw
            for (key, draw), ending in self._endings.items()
            if key == candidate.key and self.objective.compute_loss(ending) < recorded_loss
        ]
        return self.create_branch(candidate, None if None in draws else draws[0]) if draws else None

    def run_pairs(self, pairs: Sequence[tuple[Candidate, Draw]]) -> list[Ending]:
        """Return the ending of each (candidate, draw) in `pairs`."""
        keys = [(candidate.key, draw) for candidate, draw in pairs]
        missing = {key: pair for key, pair in zip(keys, pairs, strict=True) if key not in self._endings}
        if missing:
            results = self.runner.run_branches([self.create_branch(*pair) for pair in missing.values()])
            for key, result in zip(missing, results, strict=True):
                self._endings[key] = result.ending
                self._total_length += result.ending.length
                signature = self._get_signature(result.ending)
                self.has_varied |= self._first_signatures.setdefault(key[0], signature) != signature
        return [self._endings[key] for key in keys]

    def run(self, candidates: Sequence[Candidate], draws: Sequence[Draw]) -> list[list[Ending]]:
        """Return the endings by candidate and then by draw."""
        endings = iter(self.run_pairs([(candidate, draw) for candidate in candidates for draw in draws]))
        return [[next(endings) for _ in draws] for _ in candidates]

    def sample_losses(self, candidates: Sequence[Candidate], draws: Sequence[Draw]) -> np.ndarray:
        """Return the losses, with shape (candidates, draws)."""
        losses = [self.compute_losses(endings) for endings in self.run(candidates, draws)]
        return np.reshape(losses, (len(candidates), len(draws)))

    def compute_losses(self, endings: Iterable[Ending]) -> np.ndarray:
        """Return the loss of each of `endings`."""
        return np.array([self.objective.compute_loss(ending) for ending in endings])

    def has_varied_results(self, endings: Iterable[Ending]) -> bool:
        """Whether `endings` differ in more than their observations."""
        return len({self._get_signature(ending)[:-1] for ending in endings}) > 1

    def has_varied_controls(self) -> bool:
        """Whether noise has changed the result of the agent's own actions, from any step."""
        endings = [ending for (key, _), ending in self._endings.items() if key[-1] is None]
        return self.has_varied_results([self.episode.ending, *endings])

    def compare_with_control(
        self,
        candidate: Candidate,
        level: float,
        *,
        test_count: int = 1,
        sample_counts: Sequence[int] = CONFIRMATION_SAMPLE_COUNTS,
        expects_harm: bool = False,
    ) -> Evidence:
        """Compare `candidate` with the agent's own actions, paired, on draws that nothing was selected on.

        Args:
            candidate: The intervention to test.
            level: The significance level.
            test_count: The number of tests in this one's family. The p-value is multiplied by it.
            sample_counts: The sample counts at which the test may stop. The p-value is multiplied by their
                number too.
            expects_harm: Test that `candidate` raises the loss, and not that it lowers it.

        Raises:
            BudgetExhaustedError: If the budget does not cover the minimum sample count.
        """
        arms = [candidate, create_control(candidate.window.start)]
        evidence = None
        sample_count = 0
        for planned_count in sample_counts:
            affordable_count = min(planned_count, sample_count + self.count_affordable() // 2)
            if affordable_count < sample_count + _MIN_SAMPLE_COUNT:
                self.has_unfinished_test = True
                break
            sample_count = affordable_count
            endings = self.run(arms, list_draws(Stream.CONFIRMATION, sample_count))
            is_constant = all(len(set(map(self._get_signature, arm))) == 1 for arm in endings)
            losses, control_losses = (self.compute_losses(arm[:1] if is_constant else arm) for arm in endings)
            gains = losses - control_losses if expects_harm else control_losses - losses
            min_gain = self.objective.get_min_gain((losses if expects_harm else control_losses).mean())
            p_value = None
            if not is_constant:
                p_value = min(1.0, compute_paired_p_value(gains) * test_count * len(sample_counts))
            is_confirmed = gains.mean() > 0 and gains.mean() >= min_gain and (p_value or 0) < level
            evidence = Evidence(
                self.objective.estimate_mean(losses),
                self.objective.estimate_mean(control_losses),
                len(losses),
                p_value,
                get_status(is_confirmed),
                Source.DETERMINISTIC if is_constant else self.source,
            )
            # A moderate effect passes at the first sample count only on draws that overstate it.
            is_premature = sample_count == CONFIRMATION_SAMPLE_COUNTS[0] and not self.objective.is_decisive(
                losses.mean(), control_losses.mean()
            )
            if is_constant or (is_confirmed and not is_premature) or gains.mean() <= min_gain / 2:
                break
            # More draws are wasted if this effect would not be significant even at the last sample count.
            if compute_paired_p_value(np.resize(gains, sample_counts[-1])) > _FUTILITY_P_VALUE:
                break
        if evidence is None:
            raise BudgetExhaustedError
        return evidence

    def _get_signature(self, ending: Ending) -> tuple[Any, ...]:
        loss = self.objective.compute_loss(ending)
        return loss, ending.total_reward, ending.length, hash(ending.observation.tobytes())
