"""The interface of every explainer, and the window arithmetic that they share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from whyrl.core.branch import BranchRunner
from whyrl.core.episode import Episodes, Window
from whyrl.core.errors import InputError, require_count

DEFAULT_WINDOW_FRACTION = 0.05  # of the episode's length (AIRS section 6.1.2)
OUTLIER_RATIO = 1.2  # the best window's score must exceed the mean score by this factor to be critical


@dataclass(frozen=True, eq=False)
class Explanation:
    """The importance of each step of one episode.

    Attributes:
        importance: Non-negative scores, of shape (steps,).
        window: The highest-ranked window.
        stands_out: Whether that window's score exceeds `OUTLIER_RATIO` times the mean of all windows.
    """

    importance: np.ndarray
    window: Window
    stands_out: bool

    @property
    def critical(self) -> Window | None:
        """`window` if it stands out, and otherwise None."""
        return self.window if self.stands_out else None

    @classmethod
    def from_steps(cls, importance: np.ndarray, width: int) -> Self:
        """Select the window of `width` steps with the highest mean `importance`."""
        means = compute_window_means(importance, width)
        start = int(means.argmax())
        return cls(importance, Window(start, start + width), is_outlier_window(means, start))

    @classmethod
    def from_windows(cls, effects: np.ndarray, width: int, start: int | None = None) -> Self:
        """Give each step the mean effect of the windows that contain it.

        Args:
            effects: The effect of each window by its start, of shape (steps - width + 1,).
            width: The steps in a window.
            start: The start of the selected window. Default: the one with the largest effect.
        """
        if start is None:
            start = int(effects.argmax())
        kernel = np.ones(width)
        importance = np.convolve(effects, kernel) / np.convolve(np.ones(len(effects)), kernel)
        return cls(importance, Window(start, start + width), is_outlier_window(effects, start))


class FitQuality(NamedTuple):
    """How well a model predicts the returns of the validation episodes.

    Attributes:
        r2: The coefficient of determination, or None if those returns are all equal.
        rmse: The root mean squared error, in units of return.
        training_episodes: The number of episodes trained on.
        validation_episodes: The number held out.
        epochs: The epoch whose weights were kept.
    """

    r2: float | None
    rmse: float
    training_episodes: int
    validation_episodes: int
    epochs: int


class MethodChoice(NamedTuple):
    """The method that an explainer delegates to.

    Attributes:
        method: Its name in `METHODS`.
        reason: The measurements behind the choice, as sentences for the user.
        is_fallback: Whether it was chosen only because the data do not support the preferred method.
    """

    method: str
    reason: str
    is_fallback: bool


class Explainer(ABC):
    """Ranks the steps of episodes. Settings go to the constructor, and learning happens in `fit`.

    Callers read these attributes, and never test a method's name.

    Attributes:
        verifies: Whether it branches the explained episodes in a simulator, which verifies its result.
        accepts_budget: Whether the constructor takes `budget`, a limit on simulator branches.
        is_ceiling: Whether it branches every window, so that its fidelity is the upper bound for others.
        window: The steps in a window, or None for 5% of each episode.
        random_state: The seed of the explainer's own random draws.
        quality_: After `fit`, the validation error of its return model, or None if it has none.
        choice_: After `fit`, the method that it delegates to, or None if it does not delegate.
    """

    verifies: ClassVar[bool] = False
    accepts_budget: ClassVar[bool] = False
    is_ceiling: ClassVar[bool] = False
    window: int | None
    random_state: int
    quality_: FitQuality | None = None
    choice_: MethodChoice | None = None

    def fit(self, episodes: Episodes, simulator: BranchRunner | None = None) -> Self:
        """Learn from `episodes`, and return self. A method with no model does nothing.

        Args:
            episodes: The training episodes.
            simulator: The agent and environment that played them, for the methods that need one.
        """
        return self

    @abstractmethod
    def explain(self, episodes: Episodes, simulator: BranchRunner | None = None) -> list[Explanation]:
        """Return an explanation of each of `episodes`, in order. `simulator` is as in `fit`."""

    @classmethod
    def match_step_budget(cls, step_count: int) -> dict[str, Any]:
        """Return the settings that allow training at least `step_count` simulator steps.

        Benchmarks use it for a fair comparison. It is empty for a method that does not train in a simulator.
        """
        return {}

    def _require_simulator(self, simulator: BranchRunner | None) -> BranchRunner:
        if simulator is None:
            raise InputError(
                f"{type(self).__name__} needs the agent and its environment. Give `agent` and `env`, "
                "or pass a whyrl.Simulator."
            )
        return simulator

    def _require_fitted(self, attribute: str) -> None:
        """Raise InputError unless `fit` has set `attribute`."""
        if not hasattr(self, attribute):
            raise InputError(f"This {type(self).__name__} is not fitted. Call fit(episodes) first.")


def get_window_width(length: int, window: int | None) -> int:
    """Return the steps in a window of an episode of `length` steps: `window` if given, and otherwise 5%."""
    if window is None:
        return max(1, round(DEFAULT_WINDOW_FRACTION * length))
    require_count("window", window)
    return min(window, length)


def compute_window_means(values: np.ndarray, width: int) -> np.ndarray:
    """Return the mean of `values` in each window by its start, of shape (len(values) - width + 1,)."""
    return np.convolve(values, np.ones(width), "valid") / width


def is_outlier_window(scores: np.ndarray, start: int) -> bool:
    """Return whether `scores[start]` exceeds `OUTLIER_RATIO` times the mean, or 0 if it is the only one."""
    threshold = OUTLIER_RATIO * scores.mean() if len(scores) > 1 else 0
    return bool(scores[start] > threshold)
