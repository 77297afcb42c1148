"""How well a surrogate imitates the agent: agreement on held-out steps, and return as the policy."""

import enum
from typing import NamedTuple

import numpy as np

from whyrl.core.episode import Episodes
from whyrl.core.evidence import Estimate
from whyrl.core.failure import FailureRule
from whyrl.evaluation.pairing import Pairing
from whyrl.runners.simulator import Simulator
from whyrl.stats.intervals import bootstrap_mean, bootstrap_ratio
from whyrl.surrogates.surrogate import Surrogate
from whyrl.surrogates.teacher import collect_decisions, record_surrogate

#: A copy fails if it loses this fraction of the agent's return, or this fraction more of its episodes fail.
MAX_SHORTFALL = 0.25


class CopyVerdict(enum.StrEnum):
    """A surrogate's performance as the policy, relative to the agent.

    FAILS is a confirmed loss of at least `MAX_SHORTFALL`, and WORSE is a smaller confirmed loss.
    """

    FAILS = "fails"
    WORSE = "worse"
    NO_CONFIRMED_LOSS = "no_confirmed_loss"
    UNTESTED = "untested"


class AgreementScore(NamedTuple):
    """The agreement of one surrogate.

    Attributes:
        method: The surrogate's name.
        agreement: The fraction of steps at which it predicts the agent's action.
        size: The size of its model.
        unit: What `size` counts, such as "bones" or "leaves".
    """

    method: str
    agreement: Estimate
    size: int
    unit: str


class Returns(NamedTuple):
    """Mean returns over the same seeds.

    Attributes:
        agent: The agent's.
        surrogate: The surrogate's.
        difference: The surrogate's minus the agent's, paired by seed.
        episodes: The number of seeds.
    """

    agent: Estimate
    surrogate: Estimate
    difference: Estimate
    episodes: int


def measure_agreement(method: str, surrogate: Surrogate, episodes: Episodes) -> AgreementScore:
    """Return the agreement of `surrogate`, named `method`, on `episodes`. The interval resamples episodes."""
    lengths = np.array([episode.length for episode in episodes])
    is_match = surrogate.check_agreement(*collect_decisions(episodes))
    match_counts = np.add.reduceat(is_match.astype(int), np.cumsum(lengths) - lengths)
    agreement = bootstrap_ratio(match_counts, lengths)
    assert agreement is not None
    if len(episodes) == 1:  # resampling one episode would give an interval of zero width
        agreement = Estimate(agreement.value, 0.0, 1.0)
    return AgreementScore(method, agreement, surrogate.size_, surrogate.unit)


def run_beside_agent(
    surrogate: Surrogate, simulator: Simulator, seeds: list[int], failure: str | None
) -> Pairing:
    """Return the episodes of the simulator's agent and of `surrogate` on `seeds`.

    Args:
        surrogate: The fitted surrogate, whose episodes are `new`.
        simulator: The agent, whose episodes are `old`, and the environment.
        seeds: The reset seeds.
        failure: The failure rule. None takes the environment's default, if it has one.
    """
    original = simulator.record(seeds)
    rule = FailureRule(failure or original.failure, original.observation)
    return Pairing(original, record_surrogate(surrogate, simulator, seeds), rule)


def summarize_returns(pairing: Pairing) -> Returns:
    """Return the mean returns of the agent and the surrogate in `pairing`, and their difference."""
    return Returns(
        agent=bootstrap_mean(pairing.old.returns),
        surrogate=bootstrap_mean(pairing.new.returns),
        difference=pairing.return_change,
        episodes=len(pairing.old),
    )


def classify_copy(pairing: Pairing | None) -> CopyVerdict:
    """Return the verdict on the surrogate in `pairing`, which is None if it was never run."""
    if pairing is None:
        return CopyVerdict.UNTESTED
    if not pairing.regressed(0, 0):
        return CopyVerdict.NO_CONFIRMED_LOSS
    # The standard deviation gives a scale where the mean return is near zero.
    scale = max(abs(pairing.old.returns.mean()), pairing.old.returns.std())
    change = pairing.return_change
    failures = pairing.failure_change
    has_lost_return = change.high < 0 and -change.value >= MAX_SHORTFALL * scale
    has_more_failures = failures.low > 0 and failures.value >= MAX_SHORTFALL
    return CopyVerdict.FAILS if has_lost_return or has_more_failures else CopyVerdict.WORSE
