"""Tests whether fixes help in many separate parts of an episode, which makes its failure systematic."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np

from whyrl.analysis.candidate_selection import CandidateSelector
from whyrl.analysis.candidates import Candidate
from whyrl.analysis.counterfactual import Fix
from whyrl.analysis.reruns import FOLLOW_UP_LEVEL
from whyrl.core.budget import BudgetExhaustedError
from whyrl.core.episode import Window

_PART_COUNT = 8
_MIN_FIX_COUNT = 3
_MIN_GAP_FRACTION = 0.2  # of the episode, between the first fix and the last


def find_widespread_fixes(selector: CandidateSelector, fix: Fix) -> list[Fix]:
    """Return `fix` and other confirmed fixes in step order, or an empty list if they are not widespread.

    Widespread means three disjoint windows, with a fifth of the episode between the first and the last. Each
    new fix must halve the failure probability.

    Args:
        selector: The selector of the search that found `fix`.
        fix: A confirmed fix.
    """
    length = selector.reruns.episode.length
    edges = np.linspace(0, length, _PART_COUNT + 1).round().astype(int).tolist()
    fix_start = fix.candidate.window.start
    parts = [
        Window(start, stop)
        for start, stop in pairwise(edges)
        if start < stop and not start <= fix_start < stop
    ]
    fixes = [fix]
    with suppress(BudgetExhaustedError):
        selector.screen_candidates(selector.coarse_tiles, [None])
        helpful_starts = np.array([candidate.window.start for candidate in selector.helpful.values()])

        def get_priority(part: Window) -> tuple[bool, int]:
            has_helpful = ((part.start <= helpful_starts) & (helpful_starts < part.stop)).any()
            return not has_helpful, -abs(part.start - fix_start)

        for part in sorted(parts, key=get_priority):
            windows = [confirmed.candidate.window for confirmed in fixes]
            if new_fix := _find_fix_in_part(selector, fix.candidate, part, windows):
                fixes = sorted([*fixes, new_fix], key=lambda confirmed: confirmed.candidate.window)
            gap = fixes[-1].candidate.window.start - fixes[0].candidate.window.stop
            if len(fixes) >= _MIN_FIX_COUNT and gap >= _MIN_GAP_FRACTION * length:
                return fixes
    return []


def _find_fix_in_part(
    selector: CandidateSelector, fix: Candidate, part: Window, excluded_windows: Sequence[Window]
) -> Fix | None:
    """Test the best of the helpful candidates in `part` and of `fix` shifted there."""
    # `fix` was shortened for its own state, so elsewhere it may need a wider window.
    widths = sorted({fix.width, max(fix.width, min(3 * fix.width, part.stop - part.start))})
    middle = (part.start + part.stop) // 2
    shifted = [fix.shift(start, width) for start in (part.start, middle) for width in widths]
    candidates = [
        candidate
        for candidate in (*shifted, *selector.helpful.values())
        if part.start <= candidate.window.start < part.stop
        and not any(_has_overlap(candidate.window, window) for window in excluded_windows)
    ]
    if best := selector.select_best(selector.screen_candidates(candidates, [None]), 0.15):
        evidence = selector.reruns.compare_with_control(best, FOLLOW_UP_LEVEL, sample_counts=(10, 32))
        # Whether the search finds a weak fix depends on the draws, so only strong ones count here.
        if evidence.is_confirmed and evidence.estimate.value <= evidence.control.value / 2:
            return Fix(best, evidence)
    return None


def _has_overlap(first: Window, second: Window) -> bool:
    return first.start < second.stop and second.start < first.stop
