"""The search for an intervention that does better than the agent.

A candidate is screened, ranked and shortened on one set of draws, and then tested on another.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from whyrl.analysis.candidate_selection import WEAK_TEST_BRANCH_COUNT, CandidateSelector
from whyrl.analysis.candidates import Candidate, create_control
from whyrl.analysis.references import Transfer, measure_transfer
from whyrl.analysis.reruns import Draw, list_draws
from whyrl.core.budget import BudgetExhaustedError
from whyrl.core.episode import Episode, Window
from whyrl.core.evidence import Evidence, Source
from whyrl.core.seeding import Stream

_MAX_TEST_COUNT = 3  # candidates that are tested for one episode
_MAX_RETRY_DRAWS = 5
_COARSE_ROUND_INDEX = 1  # the first round that covers the whole episode
_MIN_CONCLUSIVE_COUNT = 30  # candidates


class Fix(NamedTuple):
    """A candidate that was tested against the agent's own actions.

    Attributes:
        candidate: The intervention.
        evidence: Its paired test on fresh noise.
        transfer: Its effect on other seeds. None if that was not measured.
    """

    candidate: Candidate
    evidence: Evidence
    transfer: Transfer | None = None

    @property
    def is_confirmed(self) -> bool:
        """Whether the test passed without hindsight. With identical reruns, that takes other seeds."""
        if self.transfer is None:
            return self.evidence.is_confirmed and self.evidence.source is not Source.DETERMINISTIC
        return self.evidence.is_confirmed and not self.transfer.is_hindsight


class CounterfactualSearch:
    """Finds and tests a fix for one episode.

    Args:
        selector: Generates and ranks the episode's candidates.
        get_references: Returns episodes of other seeds. It is called only once a candidate has passed.
        level: The significance level of `find_fix`.
    """

    def __init__(
        self, selector: CandidateSelector, get_references: Callable[[], Sequence[Episode]], level: float
    ) -> None:
        self.selector = selector
        self._reruns = selector.reruns
        self._get_references = get_references
        self._level = level
        self._tested: list[Fix] = []
        self._has_covered_episode = False

    @property
    def is_conclusive(self) -> bool:
        """Whether finding no fix is evidence: enough candidates were screened, and every test finished."""
        min_count = len(self.selector.generator.generate_coarse_tiles(_MIN_CONCLUSIVE_COUNT))
        has_screened_enough = self._has_covered_episode and len(self.selector.screened) >= min_count
        return has_screened_enough and not self._reruns.has_unfinished_test

    def find_fix(self, focus: Window | None) -> Fix | None:
        """Return the first strong fix that is confirmed, or else the best confirmed or tested one.

        Args:
            focus: The window around which the search starts.

        Returns:
            None if no candidate was worth a test.
        """
        objective = self._reruns.objective
        with suppress(BudgetExhaustedError):
            for candidate in self._propose_candidates(focus):
                if any(fix.candidate.key == candidate.key for fix in self._tested):
                    continue
                fix = self._test_candidate(candidate)
                self._tested.append(fix)
                if fix.is_confirmed and objective.is_strong(*self._get_tested_losses(fix)):
                    return fix
                if len(self._tested) == _MAX_TEST_COUNT:
                    break
        if confirmed := [fix for fix in self._tested if fix.is_confirmed]:
            return max(confirmed, key=lambda fix: objective.compute_score(*self._get_tested_losses(fix)))
        return max(self._tested, key=lambda fix: fix.evidence.is_confirmed, default=None)

    def _propose_candidates(self, focus: Window | None) -> Iterator[Candidate]:
        """Yield each round's best candidate if it is strong. Weak ones are costly to test, and come last."""
        selector = self.selector
        weak_candidates: list[Candidate] = []
        for round_index, (candidates, draws) in enumerate(self._generate_rounds(focus)):
            best = selector.select_best(selector.screen_candidates(candidates, draws), 0.25)
            self._has_covered_episode |= round_index >= _COARSE_ROUND_INDEX
            if best is not None and selector.is_strong(best):
                yield selector.refine_window(best)
            elif best is not None:
                weak_candidates.append(best)
            reserved_count = WEAK_TEST_BRANCH_COUNT
            if round_index <= _COARSE_ROUND_INDEX:
                reserved_count //= 2
            has_result = weak_candidates or self._has_confirmed_fix()
            if has_result and self._reruns.count_affordable() < reserved_count:
                break
        for candidate in selector.sort_best_first(weak_candidates):
            if not self._has_confirmed_fix():
                yield selector.refine_window(candidate)

    def _generate_rounds(self, focus: Window | None) -> Iterator[tuple[list[Candidate], list[Draw]]]:
        """Yield each round's candidates, and the draws to screen them on."""
        reruns = self._reruns
        generator = self.selector.generator
        near_focus = generator.generate_near(focus, reruns.count_affordable(0.2)) if focus else []
        yield near_focus, [None]
        yield self.selector.coarse_tiles, [None]
        yield generator.generate_late(reruns.count_affordable(0.35)), [None]
        yield generator.generate_other_tiles(reruns.count_affordable(0.35)), [None]
        # A better action need not succeed under the recorded noise.
        for candidates in (near_focus, self.selector.coarse_tiles):
            draw_count = min(_MAX_RETRY_DRAWS, reruns.count_affordable(0.2) // max(1, len(candidates)))
            yield candidates, list_draws(Stream.CANDIDATES, draw_count)

    def _test_candidate(self, candidate: Candidate) -> Fix:
        reruns = self._reruns
        evidence = reruns.compare_with_control(candidate, self._level, test_count=_MAX_TEST_COUNT)
        if not evidence.is_confirmed:
            return Fix(candidate, evidence)
        source = Source.DETERMINISTIC
        if reruns.has_varied_controls():
            source = Source.JITTER if reruns.jitter else Source.FRESH_NOISE
        transfer = None
        with suppress(BudgetExhaustedError):
            transfer = measure_transfer(reruns, candidate, source, self._get_references())
        return Fix(candidate, evidence, transfer)

    def _has_confirmed_fix(self) -> bool:
        return any(fix.is_confirmed for fix in self._tested)

    def _get_tested_losses(self, fix: Fix) -> tuple[float, float]:
        """Return the mean losses of `fix` and of its control in the test."""
        arms = [fix.candidate, create_control(fix.candidate.window.start)]
        draws = list_draws(Stream.CONFIRMATION, fix.evidence.sample_count)
        loss, control_loss = self._reruns.sample_losses(arms, draws).mean(axis=1)
        return loss, control_loss
