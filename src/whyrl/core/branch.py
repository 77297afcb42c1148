"""A branch is an episode rerun from its seed, with something changed from one step on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from whyrl.core.episode import Ending, Episode, Window
from whyrl.core.intervention import Intervention


class Branch(NamedTuple):
    """A rerun of an episode. With no intervention, noise or jitter, it is an exact replay.

    Attributes:
        episode: The recording, whose steps before `window.start` are repeated.
        window: The steps to which `intervention` applies.
        intervention: What replaces the agent's actions in `window`.
        noise: Entropy with which the environment and the agent are reseeded at `window.start`.
        keep: Whether the result holds the whole episode.
        jitter: The standard deviation of Gaussian noise on each action entry from `window.start` on.
            Requires `noise`.
    """

    episode: Episode
    window: Window
    intervention: Intervention | None = None
    noise: tuple[int, ...] | None = None
    keep: bool = False
    jitter: tuple[float, ...] | None = None


class BranchResult(NamedTuple):
    """The result of one branch.

    Attributes:
        ending: The return, length and final step.
        actions: The actions taken inside the window, of shape (steps, ...).
        episode: Every step, if `Branch.keep` was set.
    """

    ending: Ending
    actions: np.ndarray
    episode: Episode | None = None


class Capabilities(NamedTuple):
    """What a runner supports.

    Attributes:
        exact_replay: It reproduces every step of a recording, which `Branch.keep` requires.
        reseeding: It redraws the remaining randomness, which `Branch.noise` requires.
        closed_loop: An agent reacts to the intervention.
    """

    exact_replay: bool
    reseeding: bool
    closed_loop: bool

    def require_support(self, branches: Sequence[Branch]) -> None:
        """Raise ValueError if a branch has a field that the runner would ignore."""
        if not self.reseeding and any(branch.noise for branch in branches):
            raise ValueError("Branch.noise requires a runner with reseeding=True.")
        if not self.exact_replay and any(branch.keep for branch in branches):
            raise ValueError("Branch.keep requires a runner with exact_replay=True.")


class BranchRunner(ABC):
    """Runs branches, in the real simulator or in one learned from logs."""

    capabilities: Capabilities
    #: The branches run so far.
    branches = 0

    @abstractmethod
    def run_branches(self, branches: Sequence[Branch], label: str = "Branching") -> list[BranchResult]:
        """Return the result of each branch, in order. `label` names the progress bar."""

    def measure_effects(self, branches: Sequence[Branch], label: str = "Branching") -> np.ndarray:
        """Return the absolute change in return of each branch, of shape (len(branches),)."""
        self.capabilities.require_support(branches)
        returns = [result.ending.total_reward for result in self.run_branches(branches, label)]
        return np.abs(np.subtract(returns, [branch.episode.total_reward for branch in branches]))
