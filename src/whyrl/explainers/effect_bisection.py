"""Finds a single decisive step in an episode where no sampled window has changed the return.

The whole episode is randomised until the return changes. Those actions are then bisected down to one step.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from whyrl.core.branch import Branch, BranchRunner
from whyrl.core.episode import Window
from whyrl.core.intervention import FixedActions, RandomActions
from whyrl.core.seeding import Stream
from whyrl.explainers.effect_posterior import WindowPosterior

_MAX_FULL_DRAWS = 16  # an episode is finished if this many whole-episode branches have no effect


class _EffectiveActions(NamedTuple):
    """Random actions for a whole episode, which changed its return."""

    posterior: WindowPosterior
    actions: np.ndarray

    def create_branch(self, window: Window) -> Branch:
        """Return the branch that takes these actions inside `window` only."""
        first_step = min(window.start, len(self.actions) - 1)
        return Branch(self.posterior.episode, window, FixedActions(self.actions[first_step:]))


def search_decisive_steps(
    posteriors: Sequence[WindowPosterior], runner: BranchRunner, budget: int, random_state: int
) -> int:
    """Add a measured window to each posterior that has no effect yet, or else mark it as finished.

    Args:
        posteriors: One per episode. Those that are finished or have an effect are skipped.
        runner: Runs the branches.
        budget: The maximum number of branches.
        random_state: The seed of the random actions.

    Returns:
        The number of branches that were run.
    """
    pending = [item for item in posteriors if not (item.is_finished or item.has_effect.any())]
    max_length = max((posterior.episode.length for posterior in pending), default=1)
    bisection_cost = math.ceil(math.log2(max_length)) + 1
    branch_count = 0
    sequences: list[_EffectiveActions] = []
    for draw in range(_MAX_FULL_DRAWS):
        reserved_count = bisection_cost * len(sequences)
        batch = pending[: max(0, budget - branch_count - reserved_count)]
        intervention = RandomActions(random_state, Stream.SEARCH, draw)
        branches = [Branch(item.episode, Window(0, item.episode.length), intervention) for item in batch]
        branch_count += len(branches)
        pending = []
        for posterior, result in zip(batch, runner.run_branches(branches), strict=True):
            if result.ending.total_reward == posterior.episode.total_reward:
                pending.append(posterior)
            else:
                sequences.append(_EffectiveActions(posterior, result.actions))
    for posterior in pending:
        posterior.is_finished = True

    sequences = sequences[: (budget - branch_count) // bisection_cost]
    steps, bisection_count = _bisect_actions(sequences, runner)
    _measure_windows(sequences, steps, runner)
    return branch_count + bisection_count + len(sequences)


def _bisect_actions(sequences: Sequence[_EffectiveActions], runner: BranchRunner) -> tuple[list[int], int]:
    """Return the step of each sequence that changes the return, and the number of branches run."""
    intervals = [Window(0, sequence.posterior.episode.length) for sequence in sequences]
    branch_count = 0
    while True:
        first_halves = {
            index: Window(start, (start + stop) // 2)
            for index, (start, stop) in enumerate(intervals)
            if stop - start > 1
        }
        if not first_halves:
            return [interval.start for interval in intervals], branch_count
        branches = [sequences[index].create_branch(half) for index, half in first_halves.items()]
        branch_count += len(branches)
        for (index, half), effect in zip(first_halves.items(), runner.measure_effects(branches), strict=True):
            intervals[index] = half if effect else Window(half.stop, intervals[index].stop)


def _measure_windows(
    sequences: Sequence[_EffectiveActions], steps: Sequence[int], runner: BranchRunner
) -> None:
    """Add the effect of the window that is centred on each of `steps` to its posterior."""
    indices = []
    branches = []
    for sequence, step in zip(sequences, steps, strict=True):
        posterior = sequence.posterior
        centers = posterior.starts + (posterior.width - 1) / 2
        index = int(np.abs(centers - step).argmin())
        indices.append(index)
        branches.append(sequence.create_branch(posterior.get_window(index)))
    for sequence, index, effect in zip(sequences, indices, runner.measure_effects(branches), strict=True):
        sequence.posterior.add_effect(index, effect)
