"""The result of `check` and `record`."""

from collections.abc import Sequence
from dataclasses import dataclass

from whyrl.core.episode import Episodes
from whyrl.results.result import PrintableResult


@dataclass(frozen=True)
class Check(PrintableResult):
    """The episodes of a source, and whether they failed and replay.

    Attributes:
        episodes: The episodes that were read or recorded.
        failed: For each episode, whether it failed.
        failure: The expression of the failure rule, or None if there is no rule.
        assumptions: What was inferred about the source.
        replays: For each episode, whether a second run matched it. None if that was not tested.
        notes: Warnings for the user.
    """

    episodes: Episodes
    failed: Sequence[bool]
    failure: str | None
    assumptions: Sequence[str]
    replays: Sequence[bool] | None
    notes: Sequence[str]

    @property
    def is_replayable(self) -> bool | None:
        """Whether every episode replays, or None if that was not tested."""
        return all(self.replays) if self.replays else None
