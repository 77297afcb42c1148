"""Tests whether the return is more sensitive to an explainer's windows than to random ones."""

import math
from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np

from whyrl.core.branch import Branch, BranchRunner
from whyrl.core.episode import Episode, Window
from whyrl.core.evidence import Evidence, Source, Status, get_status
from whyrl.core.intervention import ByMember, RandomActions
from whyrl.core.seeding import Stream
from whyrl.evaluation.fidelity import measure_fresh_effects
from whyrl.stats.intervals import bootstrap_mean
from whyrl.stats.significance import compute_paired_p_value, select_discoveries

MEMBER_DRAW_COUNT = 8
_MEMBER_ROUND_COUNT = 4
_MIN_DRAW_COUNT = 16
_MAX_DRAW_COUNT = 40
_MAX_TESTED_EPISODES = 40
_STEP_ALLOWANCE = 400_000
_POOLED_PAIR_COUNT = 64
_POOLED_LEVEL = 0.005
_MIN_RATIO = 2.0

EpisodeWindow = tuple[Episode, Window]


class WindowTest(NamedTuple):
    """Whether an explainer's window may be reported.

    Attributes:
        evidence: The window's own test, or else the pooled one, which is marked untested.
        is_critical: Its own test is confirmed. Or the episodes together show that windows differ, and this
            one was either not tested or measured at over twice the effect of a random window.
    """

    evidence: Evidence | None
    is_critical: bool


def count_confirmation_branches(episodes: Sequence[Episode]) -> int:
    """Return the branches that `confirm_windows` gets by default."""
    tested_count = min(len(episodes), _MAX_TESTED_EPISODES)
    mean_length = np.mean([episode.length for episode in episodes])
    draw_count = int(
        np.clip(_STEP_ALLOWANCE / (2 * tested_count * mean_length), _MIN_DRAW_COUNT, _MAX_DRAW_COUNT)
    )
    pooled_count = _POOLED_PAIR_COUNT if len(episodes) > tested_count else 0
    return 2 * (tested_count * draw_count + pooled_count)


def confirm_windows(
    windows: Sequence[EpisodeWindow], runner: BranchRunner, branch_count: int, random_state: int
) -> list[WindowTest]:
    """Compare each window with random ones of its episode, on draws that no explainer saw.

    The first windows are tested one by one, at a false discovery rate of 5%. Where `branch_count` does not
    cover all, a sample of the rest is tested together.

    Args:
        windows: (episode, window) pairs, in order of priority.
        runner: Runs the branches.
        branch_count: The limit on branches.
        random_state: Seeds the random windows and actions.

    Returns:
        A result for each of `windows`.
    """
    pair_count = branch_count // 2
    pooled_pair_count = 0
    if pair_count < _MIN_DRAW_COUNT * len(windows) and len(windows) > 1:
        pooled_pair_count = min(_POOLED_PAIR_COUNT, pair_count)
    tested = windows[: (pair_count - pooled_pair_count) // _MIN_DRAW_COUNT]
    results = _test_separately(tested, runner, pair_count - pooled_pair_count, random_state) if tested else []
    untested = windows[len(tested) :]
    pooled_test = WindowTest(evidence=None, is_critical=False)
    if untested and pooled_pair_count:
        sample = untested[:: math.ceil(len(untested) / pooled_pair_count)]
        chosen, control = _measure_effects(sample, runner, pooled_pair_count // len(sample), random_state)
        if _is_pooled_difference_significant(chosen, control):
            pooled_test = WindowTest(
                _summarize_effects(chosen.ravel(), control.ravel(), Source.OTHER_EPISODES), True
            )
    return results + [pooled_test] * len(untested)


def measure_member_effects(
    windows: Sequence[EpisodeWindow],
    members: Sequence[str],
    runner: BranchRunner,
    branch_count: int,
    random_state: int,
) -> list[dict[str, float] | None]:
    """Randomise each team member alone in each window. Return its mean effect on the return, by name.

    Later rounds go to the windows in which no member has moved the return yet.

    Args:
        windows: (episode, window) pairs.
        members: The names of the team's members, in order.
        runner: Runs the branches.
        branch_count: The limit on branches.
        random_state: Seeds the random actions.

    Returns:
        An entry for each of `windows`, which is None where `branch_count` did not cover it.
    """
    results: list[dict[str, float] | None] = [None] * len(windows)
    for round_index in range(_MEMBER_ROUND_COUNT):
        pending = [index for index, effects in enumerate(results) if not (effects and any(effects.values()))]
        draw_count = min(MEMBER_DRAW_COUNT, branch_count // max(1, len(pending) * len(members)))
        if not (pending and draw_count):
            break
        first_draw = round_index * MEMBER_DRAW_COUNT
        branches = [
            Branch(*windows[index], ByMember(member, RandomActions(random_state, Stream.SELECTION, draw)))
            for index in pending
            for member in range(len(members))
            for draw in range(first_draw, first_draw + draw_count)
        ]
        branch_count -= len(branches)
        effects = runner.measure_effects(branches, "Testing each member")
        means = effects.reshape(len(pending), len(members), draw_count).mean(axis=2)
        for index, row in zip(pending, means.tolist(), strict=True):
            results[index] = dict(zip(members, row, strict=True))
    return results


def _test_separately(
    windows: Sequence[EpisodeWindow], runner: BranchRunner, pair_count: int, random_state: int
) -> list[WindowTest]:
    draw_count = min(_MAX_DRAW_COUNT, pair_count // len(windows))
    chosen, control = _measure_effects(windows, runner, draw_count, random_state)
    summaries = list(map(_summarize_effects, chosen, control, repeat(Source.RANDOM_ACTIONS)))
    discoveries = select_discoveries([summary.p_value or 0 for summary in summaries])
    is_pooled_significant = _is_pooled_difference_significant(chosen, control)
    return [
        WindowTest(
            summary._replace(status=get_status(is_discovery)),
            is_discovery
            or (is_pooled_significant and summary.estimate.value > _MIN_RATIO * summary.control.value),
        )
        for summary, is_discovery in zip(summaries, discoveries, strict=True)
    ]


def _is_pooled_difference_significant(chosen: np.ndarray, control: np.ndarray) -> bool:
    return compute_paired_p_value((chosen - control).ravel()) < _POOLED_LEVEL


def _measure_effects(
    windows: Sequence[EpisodeWindow], runner: BranchRunner, draw_count: int, random_state: int
) -> list[np.ndarray]:
    """Return the effects of the windows, and of random ones, each with shape (windows, draws)."""
    episodes = [episode for episode, _ in windows]
    widths = [window.stop - window.start for _, window in windows]
    arms: list[Window | None] = [*(window for _, window in windows), *[None] * len(windows)]
    effects = measure_fresh_effects(
        episodes * 2, arms, widths * 2, runner, draw_count, random_state, Stream.SENSITIVITY
    )
    return np.split(effects, 2)


def _summarize_effects(chosen: np.ndarray, control: np.ndarray, source: Source) -> Evidence:
    p_value = compute_paired_p_value(chosen - control)
    return Evidence(
        bootstrap_mean(chosen), bootstrap_mean(control), len(chosen), p_value, Status.UNTESTED, source
    )
