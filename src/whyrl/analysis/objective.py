"""The losses that an intervention can minimize: failure, or the negative return."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from whyrl.core.episode import Ending
from whyrl.core.evidence import Estimate
from whyrl.core.failure import FailureRule
from whyrl.stats.intervals import bootstrap_mean, compute_wilson_interval

_MIN_PROBABILITY_GAIN = 0.2
_MIN_RETURN_GAIN = 0.01  # as a fraction of the absolute return


class Objective(Protocol):
    """A loss on endings. `control_loss` is always the mean loss of the agent's own actions."""

    def compute_loss(self, ending: Ending) -> float:
        """Return a number that is lower for a better ending."""

    def get_min_gain(self, control_loss: float) -> float:
        """Return the smallest reduction of `control_loss` that is worth reporting."""

    def compute_score(self, loss: float, control_loss: float) -> float:
        """Return the score by which interventions that start at different steps are ranked."""

    def is_strong(self, loss: float, control_loss: float) -> bool:
        """Whether an intervention with this mean `loss` should be tested before the search goes on."""

    def is_decisive(self, loss: float, control_loss: float) -> bool:
        """Whether a mean `loss` over a few draws leaves no room for a much better intervention."""

    def estimate_mean(self, losses: np.ndarray) -> Estimate:
        """Return the failure probability or the mean return that `losses` stand for."""


@dataclass(frozen=True)
class FailureObjective:
    """The loss is 1 where `rule` holds, and otherwise 0."""

    rule: FailureRule

    def compute_loss(self, ending: Ending) -> float:
        return 1.0 if self.rule(ending) else 0.0

    def get_min_gain(self, control_loss: float) -> float:
        return min(_MIN_PROBABILITY_GAIN, control_loss / 2)

    def compute_score(self, loss: float, control_loss: float) -> float:
        # Between the absolute reduction, which favours late partial recoveries over preventing the failure,
        # and the relative one, which is mostly noise where failure is still unlikely.
        return (control_loss - loss) / max(control_loss, 0.05) ** 0.5

    def is_strong(self, loss: float, control_loss: float) -> bool:
        return control_loss >= 0.4 and loss <= 0.3 * control_loss

    def is_decisive(self, loss: float, control_loss: float) -> bool:
        return loss <= 0.1 and control_loss - loss > 0.7

    def estimate_mean(self, losses: np.ndarray) -> Estimate:
        return compute_wilson_interval(losses.sum(), len(losses))


class ReturnObjective:
    """The loss is the negative return."""

    def compute_loss(self, ending: Ending) -> float:
        return -ending.total_reward

    def get_min_gain(self, control_loss: float) -> float:
        return max(_MIN_RETURN_GAIN * abs(control_loss), 1e-9)

    def compute_score(self, loss: float, control_loss: float) -> float:
        return control_loss - loss

    def is_strong(self, loss: float, control_loss: float) -> bool:
        return True

    def is_decisive(self, loss: float, control_loss: float) -> bool:
        return False

    def estimate_mean(self, losses: np.ndarray) -> Estimate:
        return bootstrap_mean(0.0 - losses)
