"""Runs the branches of one episode from forks of a single rollout, so that their prefix runs once."""

import logging
import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from whyrl.core.branch import Branch, BranchResult
from whyrl.core.episode import Episode
from whyrl.core.errors import InputError
from whyrl.envs import snapshots
from whyrl.runners.divergence import require_same_episode
from whyrl.runners.rollout import Rollout

if TYPE_CHECKING:
    from whyrl.runners.serial import SerialRunner

_LOGGER = logging.getLogger(__name__)
_MIN_BRANCHES_TO_VALIDATE = 3  # a smaller group would not recover the cost of validation
_BASE_TIMEOUT_SECONDS = 10
_TIMEOUT_REPLAY_COUNT = 50  # durations of one branch that are added to the timeout of a fork


class SnapshotBrancher:
    """An optimisation that is used only while it reproduces plain replay, so it never changes a result."""

    def __init__(self, runner: SerialRunner) -> None:
        self._runner = runner
        self._is_disabled = not snapshots.AVAILABLE
        self._is_validated = False
        self._branch_seconds = 0.0

    def try_branches(self, branches: Sequence[Branch]) -> list[BranchResult] | None:
        """Return the results of `branches`, or None if the caller must run them by replay.

        They are of one episode, and sorted by `window.start`.
        """
        if not (self._is_disabled or self._is_validated) and len(branches) >= _MIN_BRANCHES_TO_VALIDATE:
            self._validate_snapshots(branches[-1])
        if self._is_disabled or not self._is_validated or len(branches) < 2:
            return None
        return self._run_in_forks(branches)

    def _validate_snapshots(self, branch: Branch) -> None:
        """Compare two forks with a replay. The second fork reveals state that is outside the process."""
        branch = branch._replace(keep=True)
        start_time = time.perf_counter()
        replayed = self._runner.run_branch(branch).episode
        self._branch_seconds = time.perf_counter() - start_time
        self._runner.require_no_leak(branch.episode)
        results = self._run_in_forks([branch, branch])
        if results is None:
            return
        self._is_validated = all(
            np.array_equal(getattr(result.episode, field), getattr(replayed, field))
            for result in results
            for field in ("observations", "actions", "rewards")
        )
        if not self._is_validated:
            self._disable("A fork and a replay of the same branch differ.")

    def _run_in_forks(self, branches: Sequence[Branch]) -> list[BranchResult] | None:
        """Return None, and disable snapshots, unless the rest of the episode matches its recording twice.

        It is checked in a fork, which lacks this process's threads, and afterwards in this process, whose
        files and sockets the forks share.
        """
        episode = branches[0].episode
        timeout_seconds = _BASE_TIMEOUT_SECONDS + _TIMEOUT_REPLAY_COUNT * self._branch_seconds
        rollout = self._runner.resume_episode(episode, branches[0].window.start)
        results = []
        try:
            snapshots.run_in_fork(partial(self._require_recorded_ending, episode, rollout), timeout_seconds)
            for branch in branches:
                self._runner.resume_episode(episode, branch.window.start, rollout)
                run_branch = partial(self._runner.run_branch, branch, rollout)
                results.append(snapshots.run_in_fork(run_branch, timeout_seconds))
            self._require_recorded_ending(episode, rollout)
        except (snapshots.ForkError, InputError) as error:
            self._disable(str(error))  # if the environment is at fault, the replay raises this again
            return None
        return results

    def _require_recorded_ending(self, episode: Episode, rollout: Rollout) -> None:
        require_same_episode(
            episode, self._runner.resume_episode(episode, episode.length, rollout).to_episode()
        )

    def _disable(self, reason: str) -> None:
        self._is_disabled = True
        _LOGGER.info("Branches are run by replay, and not from snapshots: %s", reason)
