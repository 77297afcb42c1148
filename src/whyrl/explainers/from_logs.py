"""The default without a simulator: imagined branches if the logs support them, and otherwise AIRS."""

from dataclasses import dataclass
from typing import Self

from whyrl.core.branch import BranchRunner
from whyrl.core.episode import Episodes
from whyrl.explainers.airs import AIRS
from whyrl.explainers.base import Explainer, Explanation, MethodChoice
from whyrl.explainers.imagined import Imagined, find_unsupported_reason
from whyrl.explainers.step_filter import require_training_episodes

_MIN_ACTION_DIVERSITY = 0.05
_MIN_DYNAMICS_SCORE = 0.1


@dataclass
class FromLogs(Explainer):
    """Selects a method on validation episodes, and delegates to it. `choice_` gives the method and why.

    Args:
        window: The steps in a window. Default: 5% of each episode.
        random_state: The seed of the selected method.
    """

    window: int | None = None
    random_state: int = 0

    def fit(self, episodes: Episodes, simulator: BranchRunner | None = None) -> Self:
        require_training_episodes(episodes, "Explaining from logs")
        if reason := find_unsupported_reason(episodes):
            return self._fit_airs(episodes, reason)
        imagined = Imagined(self.window, self.random_state).fit(episodes)
        support = imagined.support_
        measurements = (
            f"actions vary {support.action_diversity:.0%} as much among nearby states as overall, and the "
            f"model predicts {max(0, support.dynamics_score):.0%} of each step's change"
        )
        if (
            support.action_diversity >= _MIN_ACTION_DIVERSITY
            and support.dynamics_score >= _MIN_DYNAMICS_SCORE
        ):
            reason = f"Branches were imagined in a model of the logs: on held-out episodes, {measurements}."
            return self._set_delegate(imagined, MethodChoice("imagined", reason, is_fallback=False))
        return self._fit_airs(episodes, f"The logs do not support imagined branches: {measurements}.")

    def explain(self, episodes: Episodes, simulator: BranchRunner | None = None) -> list[Explanation]:
        self._require_fitted("_delegate")
        return self._delegate.explain(episodes)

    def _fit_airs(self, episodes: Episodes, reason: str) -> Self:
        airs = AIRS(self.window, random_state=self.random_state).fit(episodes)
        choice = MethodChoice("airs", f"{reason} AIRS is used instead.", is_fallback=True)
        return self._set_delegate(airs, choice)

    def _set_delegate(self, delegate: Explainer, choice: MethodChoice) -> Self:
        self._delegate = delegate
        self.choice_ = choice
        self.quality_ = delegate.quality_
        return self
