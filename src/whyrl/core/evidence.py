"""The measurement behind a claim."""

import enum
from typing import NamedTuple


class Estimate(NamedTuple):
    """A measured `value`, with the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


class Status(enum.StrEnum):
    """The result of testing a claim."""

    CONFIRMED = "confirmed"
    NOT_CONFIRMED = "not_confirmed"
    UNTESTED = "untested"


class Source(enum.StrEnum):
    """What varied between the samples."""

    FRESH_NOISE = "fresh_noise"  # the generators of the environment and the agent
    JITTER = "jitter"  # those, and noise added to each continuous action
    DETERMINISTIC = "deterministic"  # nothing: the reruns were identical, and count as one sample
    RANDOM_ACTIONS = "random_actions"  # the intervention, under the recorded noise
    OTHER_EPISODES = "other_episodes"
    HELD_OUT = "held_out"  # the episodes that a model was not fitted on


class Evidence(NamedTuple):
    """A measurement with its control and its test. Analyses set `status`, and reports only format it.

    Attributes:
        estimate: The measured quantity, with its 95% interval.
        control: The same quantity without the intervention, or what chance would give.
        sample_count: The samples behind `estimate`.
        p_value: One-sided, adjusted for repeated tests within the episode. None where no test applies.
        status: Whether the claim was confirmed.
        source: What varied between the samples.
    """

    estimate: Estimate
    control: Estimate
    sample_count: int
    p_value: float | None
    status: Status
    source: Source

    @property
    def is_confirmed(self) -> bool:
        return self.status is Status.CONFIRMED


def get_status(is_confirmed: bool) -> Status:
    """Return the status of a claim that was tested."""
    return Status.CONFIRMED if is_confirmed else Status.NOT_CONFIRMED
