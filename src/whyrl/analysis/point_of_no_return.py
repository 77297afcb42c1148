"""The search for the last step from which a failure could still be prevented."""

from contextlib import suppress
from itertools import compress
from typing import NamedTuple

import numpy as np

from whyrl.analysis.candidate_selection import CandidateSelector
from whyrl.analysis.candidates import Candidate
from whyrl.analysis.reruns import FOLLOW_UP_LEVEL, list_draws
from whyrl.core.budget import BudgetExhaustedError
from whyrl.core.seeding import Stream

_LATER_START_COUNT = 6
_MAX_LATER_CANDIDATES = 16
_MAX_TERMINAL_CANDIDATES = 140  # those that start shortly before a termination
_MAX_TEST_COUNT = 2


class PointOfNoReturn(NamedTuple):
    """A lower bound on the last step from which the failure could be prevented.

    Attributes:
        step: The last step from which a fix was confirmed.
        later_tries: The number of screened candidates that start after it.
    """

    step: int
    later_tries: int


def find_point_of_no_return(selector: CandidateSelector, fix: Candidate) -> PointOfNoReturn:
    """Return the latest start at which `fix`, or another helpful candidate, is confirmed.

    Args:
        selector: The selector of the search that found `fix`.
        fix: The candidate of a confirmed fix.
    """
    step = fix.window.start
    with suppress(BudgetExhaustedError):
        selector.screen_candidates(_generate_later_candidates(selector, fix), [None])
        step = _confirm_latest_start(selector, step)
    later_count = sum(candidate.window.start > step for candidate in selector.screened.values())
    return PointOfNoReturn(step, later_count)


def _generate_later_candidates(selector: CandidateSelector, fix: Candidate) -> list[Candidate]:
    """Return `fix` and new candidates at geometrically spaced later starts, and before a termination."""
    reruns = selector.reruns
    length = reruns.episode.length
    step = fix.window.start
    offsets = np.geomspace(2, length - step + 1, _LATER_START_COUNT + 1)[:-1].astype(int) - 1
    starts = [start for start in np.unique(step + offsets).tolist() if start < length]
    return [
        *(fix.shift(start) for start in starts),
        *selector.generator.generate_late(reruns.count_affordable(0.55, _MAX_TERMINAL_CANDIDATES), step + 1),
        *selector.generator.generate_at(starts, reruns.count_affordable(0.1, _MAX_LATER_CANDIDATES)),
    ]


def _confirm_latest_start(selector: CandidateSelector, confirmed_step: int) -> int:
    """Return the start of the latest helpful candidate that passes a test, or else `confirmed_step`."""
    reruns = selector.reruns
    candidates = [
        candidate for candidate in selector.helpful.values() if candidate.window.start > confirmed_step
    ]
    candidates.sort(key=lambda candidate: -candidate.window.start)
    candidates = candidates[:: len(candidates) // _MAX_LATER_CANDIDATES + 1]
    # Many helped only under the recorded noise, which two more draws show.
    losses = reruns.sample_losses(candidates, list_draws(Stream.SELECTION, 2)).sum(axis=1)
    for candidate in list(compress(candidates, losses == 0))[:_MAX_TEST_COUNT]:
        evidence = reruns.compare_with_control(
            candidate, FOLLOW_UP_LEVEL, test_count=_MAX_TEST_COUNT, sample_counts=(10,)
        )
        if evidence.is_confirmed:
            return candidate.window.start
    return confirmed_step
