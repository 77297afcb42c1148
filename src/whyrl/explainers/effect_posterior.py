"""The posterior over the effects of one episode's windows.

The prior mean comes from the effect model. Its residual is a Gaussian process over the window's start, so
a branch also informs nearby windows. The residual is scaled by the prior mean: large effects are noisier.
"""

from collections.abc import Sequence

import numpy as np

from whyrl.core.episode import Episode, Window

UCB_COEFFICIENT = 1.5  # posterior standard deviations
_STARTS_PER_WIDTH = 4  # windows closer than a quarter of their width are nearly identical
_KERNEL_LENGTH_SCALE = 2.0  # window widths
_CONSTANT_KERNEL_WEIGHT = 0.1  # the fraction of residual variance that the whole episode shares
_SIGNAL_FRACTION_GRID = np.array([0.01, 0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8])
_MAX_LIKELIHOOD_BRANCHES = 300  # per episode, for estimating the variances


class WindowPosterior:
    """A Gaussian process over a grid of windows in one episode.

    Args:
        episode: The episode.
        width: The steps in a window.
        distinct_draw_count: The number of branches after which a window's effect is exact. May be infinite.

    Attributes:
        starts: The first step of each window in the grid, of shape (windows,).
        indices: For each branch so far, its window's index in `starts`.
        effects: For each branch so far, the absolute change in return.
        draw_counts: The random draws used in each window, of shape (windows,).
        prior_mean: The predicted effect of each window, of shape (windows,).
        mean: The posterior mean as of the last `update`, of shape (windows,).
        std: The posterior standard deviation, likewise.
        is_finished: Whether more branches would add no information.
    """

    def __init__(self, episode: Episode, width: int, distinct_draw_count: float) -> None:
        self.episode = episode
        self.width = width
        self._distinct_draw_count = distinct_draw_count
        last_start = episode.length - width
        stride = max(1, width // _STARTS_PER_WIDTH)
        self.starts = np.union1d(np.arange(0, last_start, stride), [last_start])
        self.indices: list[int] = []
        self.effects: list[float] = []
        self.draw_counts = np.zeros(len(self.starts), int)
        self.prior_mean = np.zeros(len(self.starts))
        self.mean = np.zeros(len(self.starts))
        self.std = np.zeros(len(self.starts))
        self._scale = np.ones(len(self.starts))
        self.is_finished = False

    @property
    def is_exact(self) -> np.ndarray:
        """For each window, whether every distinct intervention has been run."""
        return self.draw_counts >= self._distinct_draw_count

    @property
    def has_effect(self) -> np.ndarray:
        """For each window, whether a branch in it changed the return."""
        return np.bincount(self.indices, self.effects, len(self.starts)) > 0

    def get_window(self, index: int) -> Window:
        start = int(self.starts[index])
        return Window(start, start + self.width)

    def add_effect(self, index: int, effect: float) -> None:
        self.indices.append(index)
        self.effects.append(effect)

    def set_prior(self, prior_mean: np.ndarray, mean_effect: float) -> None:
        """Set the predicted effect of each window. `mean_effect` is the mean over all episodes."""
        self.prior_mean = prior_mean
        self._scale = np.sqrt(prior_mean + 0.3 * mean_effect) if mean_effect else np.ones(len(prior_mean))

    def update(self, signal_variance: float, noise_variance: float) -> None:
        """Condition `mean` and `std` on the branches so far, with the variances of `estimate_variances`."""
        measured, inverse, counts = np.unique(self.indices, return_inverse=True, return_counts=True)
        sample_means = np.bincount(inverse, self.effects) / counts
        covariance = signal_variance * self._compute_kernel(measured, np.arange(len(self.starts)))
        weights = np.linalg.solve(covariance[:, measured] + np.diag(noise_variance / counts), covariance)
        residuals = (sample_means - self.prior_mean[measured]) / self._scale[measured]
        self.mean = np.maximum(self.prior_mean + self._scale * (residuals @ weights), 0)
        variance = signal_variance - (weights * covariance).sum(axis=0)
        self.std = self._scale * np.sqrt(np.maximum(variance, 0))

        is_exact = self.is_exact[measured]
        self.mean[measured[is_exact]] = sample_means[is_exact]
        self.std[measured[is_exact]] = 0
        if self.is_exact.all():
            self.is_finished = True

    def rank_windows(self) -> list[int]:
        """Return the indices of the windows that are not exact, by descending upper confidence bound."""
        bounds = self._compute_upper_bounds()
        return np.argsort(-bounds, kind="stable")[: np.isfinite(bounds).sum()].tolist()

    def compute_ucb_gap(self) -> float:
        """Return how far another window's upper bound exceeds the best window's mean.

        Windows that overlap the best one by more than half do not count.
        """
        best = self.mean.argmax()
        is_distant = np.abs(self.starts - self.starts[best]) >= self.width / 2
        return float(self._compute_upper_bounds()[is_distant].max(initial=-np.inf) - self.mean[best])

    def decompose_residuals(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the scaled residuals in the kernel's eigenbasis, and the kernel's eigenvalues."""
        indices = np.array(self.indices[-_MAX_LIKELIHOOD_BRANCHES:])
        effects = self.effects[-_MAX_LIKELIHOOD_BRANCHES:]
        eigenvalues, eigenvectors = np.linalg.eigh(self._compute_kernel(indices, indices))
        residuals = (effects - self.prior_mean[indices]) / self._scale[indices]
        return residuals @ eigenvectors, eigenvalues

    def _compute_upper_bounds(self) -> np.ndarray:
        return np.where(self.is_exact, -np.inf, self.mean + UCB_COEFFICIENT * self.std)

    def _compute_kernel(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return a constant plus an exponential kernel between two arrays of window indices."""
        distance = np.abs(self.starts[rows, None] - self.starts[columns]) / (
            _KERNEL_LENGTH_SCALE * self.width
        )
        return _CONSTANT_KERNEL_WEIGHT + (1 - _CONSTANT_KERNEL_WEIGHT) * np.exp(-distance)


def estimate_variances(posteriors: Sequence[WindowPosterior]) -> tuple[float, float]:
    """Return the variance of the prior's residual (signal) and of one branch (noise).

    The likelihood is maximised over a grid of signal fractions. The total variance has a closed form.
    """
    decompositions = [posterior.decompose_residuals() for posterior in posteriors]
    residuals = np.concatenate([residuals for residuals, _ in decompositions])
    eigenvalues = np.concatenate([eigenvalues for _, eigenvalues in decompositions])
    relative_variances = np.outer(_SIGNAL_FRACTION_GRID, eigenvalues) + (1 - _SIGNAL_FRACTION_GRID)[:, None]
    total_variances = np.mean(residuals**2 / relative_variances, axis=1) + 1e-300
    best = np.argmin(np.log(total_variances) + np.log(relative_variances).mean(axis=1))
    signal_fraction = _SIGNAL_FRACTION_GRID[best]
    return total_variances[best] * signal_fraction, total_variances[best] * (1 - signal_fraction)
