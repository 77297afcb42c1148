"""The statistics of two agents on the same seeds that `compare` and `repair` report."""

import enum
from typing import NamedTuple

from whyrl.core.evidence import Estimate
from whyrl.evaluation.pairing import Pairing
from whyrl.stats.intervals import compute_wilson_interval
from whyrl.stats.paired import MIN_PAIR_COUNT, estimate_mean

#: The fewest seeds that can confirm a change in the mean return, and in the failure rate.
MIN_RETURN_SEED_COUNT = MIN_PAIR_COUNT
MIN_FAILURE_SEED_COUNT = MIN_PAIR_COUNT + 1


class OutcomeChange(enum.StrEnum):
    """How the outcome of one seed differs under the new agent."""

    BROKEN = "broken"  # only the new agent fails
    FIXED = "fixed"  # only the old agent fails


class PairedEstimates(NamedTuple):
    """A quantity under each agent and its change, with 95% intervals."""

    old: Estimate
    new: Estimate
    change: Estimate


def estimate_returns(pairing: Pairing) -> PairedEstimates:
    """Return the mean return of each agent in `pairing`, and its change."""
    return PairedEstimates(
        estimate_mean(pairing.old.returns), estimate_mean(pairing.new.returns), pairing.return_change
    )


def estimate_failure_rates(pairing: Pairing) -> PairedEstimates | None:
    """Return the failure rate of each agent in `pairing` and its change, or None with no failure rule."""
    if not pairing.rule.expression:
        return None
    old_rate, new_rate = (
        compute_wilson_interval(int(failed.sum()), len(pairing.old)) for failed in pairing.failed
    )
    return PairedEstimates(old_rate, new_rate, pairing.failure_change)


def classify_outcome_changes(pairing: Pairing) -> dict[int, OutcomeChange]:
    """Return the change by episode index, for the seeds in `pairing` whose outcome changed."""
    fixed = dict.fromkeys(pairing.fixed, OutcomeChange.FIXED)
    return fixed | dict.fromkeys(pairing.broken, OutcomeChange.BROKEN)


def has_too_few_seeds(pairing: Pairing) -> bool:
    """Return whether `pairing` is too small to confirm a change in both the return and the failure rate."""
    return len(pairing.old) < MIN_FAILURE_SEED_COUNT


def compute_max_unobserved_rate(pairing: Pairing) -> float | None:
    """Return the 95% upper bound on the rate of an outcome that no seed in `pairing` showed.

    It is None if there are too few seeds for any test.
    """
    seed_count = len(pairing.old)
    if seed_count < MIN_RETURN_SEED_COUNT:
        return None
    return compute_wilson_interval(0, seed_count).high
