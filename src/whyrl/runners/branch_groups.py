"""Splits a batch of branches into the jobs that workers receive."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

from whyrl.core.branch import Branch, BranchResult
from whyrl.core.episode import Episode
from whyrl.runners.serial import SerialRunner

_MAX_GROUP_SIZE = 32


@dataclass(frozen=True)
class BranchGroup:
    """Branches that run consecutively in one process.

    Attributes:
        branches: Sorted by `window.start`.
        indices: The index of each branch in its batch.
        use_snapshots: Whether they may share a prefix. If so, they are all of one episode.
    """

    branches: Sequence[Branch]
    indices: Sequence[int]
    use_snapshots: bool

    @property
    def description(self) -> str:
        return self.branches[0].episode.name

    def run(self, runner: SerialRunner) -> list[BranchResult]:
        return runner.run_branch_group(self.branches, self.use_snapshots)


def group_branches(branches: Sequence[Branch], worker_count: int, use_snapshots: bool) -> list[BranchGroup]:
    """Return groups that are small enough to occupy `worker_count` workers."""
    indices_by_episode: dict[Episode | None, list[int]] = {}
    for index, branch in enumerate(branches):
        indices_by_episode.setdefault(branch.episode if use_snapshots else None, []).append(index)
    group_size = min(_MAX_GROUP_SIZE, max(1, math.ceil(len(branches) / worker_count)))
    groups = []
    for episode_indices in indices_by_episode.values():
        for batch in batched(episode_indices, group_size, strict=False):
            indices = sorted(batch, key=lambda index: branches[index].window.start)
            groups.append(BranchGroup([branches[index] for index in indices], indices, use_snapshots))
    return groups
