"""The failure probability learned from logs, and checked on held-out episodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from whyrl.analysis.failure_probability import Onset, ProbabilityPoint
from whyrl.analysis.features import select_columns
from whyrl.core.episode import Episode, Window
from whyrl.core.evidence import Estimate, Evidence, Source, Status, get_status
from whyrl.stats.intervals import bootstrap_mean, compute_wilson_interval

#: The number of failures, and of successes, that a model needs.
MIN_CLASS_SIZE = 5
_FOLD_COUNT = 4
_TREES_PER_FOLD = 16
_MAX_EPISODES = 1000
_MAX_TRAINING_ROWS = 24_000
_CHECKED_FRACTION = 0.1  # of a failure's steps, at its end
_MIN_ONSET_AUROC = 0.9
# Limits on the lower end of the AUROC's interval.
_MIN_ONSET_AUROC_BOUND = 0.8
_MIN_INFORMATIVE_AUROC_BOUND = 0.6
_BIN_COUNT = 10
_MAX_POINT_COUNT = 40


def build_inputs(states: np.ndarray, previous_states: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return the model's input rows: each flattened state, its change in one step, and the step index.

    Args:
        states: Shape (rows, features).
        previous_states: The state one step before each, with the same shape.
        steps: Shape (rows,).
    """
    current = select_columns(states)
    return np.column_stack([current, current - select_columns(previous_states), steps]).astype(np.float32)


class FailureModel:
    """Extra trees from a state to the probability that its episode fails.

    Each fold's trees never see that fold's episodes, so every prediction for a logged episode is held out.

    Args:
        episodes: At least `MIN_CLASS_SIZE` failures, and as many successes.
        is_failed: The outcome of each episode.
        random_state: Seeds the trees and the sample of steps.

    Attributes:
        failure_rate: The fraction of `episodes` that failed.
        evidence: The held-out AUROC between the last tenth of each failure and the successes that were still
            running at the same steps. Unless it is confirmed, the model gives no onset.
        is_informative: That AUROC is clearly above chance. Otherwise the model should not be used.
    """

    def __init__(self, episodes: Sequence[Episode], is_failed: Sequence[bool], random_state: int) -> None:
        from sklearn.isotonic import IsotonicRegression

        self.failure_rate = float(np.mean(is_failed))
        # Sorting by outcome stratifies the folds and the subsample.
        order = sorted(range(len(episodes)), key=is_failed.__getitem__)
        failure_count = min(_MAX_EPISODES // 2, sum(is_failed))
        success_count = min(_MAX_EPISODES - failure_count, len(episodes) - sum(is_failed))
        sample = [episodes[index] for index in order[:success_count] + order[len(order) - failure_count :]]
        labels = np.arange(len(sample)) >= success_count
        self._folds = {episode: index % _FOLD_COUNT for index, episode in enumerate(sample)}
        self._trees = _fit_forests(sample, labels, random_state)
        scores = [self._score_episode(episode) for episode in sample]

        # Weights undo the over-representation of the rarer outcome in the sample.
        success_weight = (1 - self.failure_rate) / success_count
        failure_weight = self.failure_rate / failure_count
        step_labels = np.repeat(labels, [episode.length for episode in sample])
        calibration = IsotonicRegression().fit(
            np.concatenate(scores), step_labels, np.where(step_labels, failure_weight, success_weight)
        )
        self._calibration = calibration.X_thresholds_, calibration.y_thresholds_
        # Steps of one episode are not independent, so an interval counts the episodes that reach its bin.
        bins = [np.unique(_get_bin(np.interp(row, *self._calibration))) for row in scores]
        self._bin_counts = np.bincount(np.concatenate(bins), minlength=_BIN_COUNT)

        success_scores = scores[:success_count]
        failure_scores = scores[success_count:]
        #: Past this step few successes are still running, and the clock alone would predict failure.
        self._horizon = int(np.quantile([len(row) for row in success_scores], 0.8))
        auroc = bootstrap_mean(_compute_concordance(failure_scores, success_scores, self._horizon))
        is_confirmed = auroc.value >= _MIN_ONSET_AUROC and auroc.low >= _MIN_ONSET_AUROC_BOUND
        self.is_informative = auroc.low >= _MIN_INFORMATIVE_AUROC_BOUND
        self.evidence = Evidence(
            auroc, Estimate(0.5, 0.5, 0.5), len(sample), None, get_status(is_confirmed), Source.HELD_OUT
        )

    def predict_probability(self, inputs: np.ndarray) -> float:
        """Return the probability for one row of `build_inputs`, from a new episode."""
        trees = self._trees[0]
        score = sum(tree.predict(inputs).item() for tree in trees) / len(trees)
        return float(np.interp(score, *self._calibration))

    def analyze_episode(self, episode: Episode) -> tuple[list[ProbabilityPoint], Onset | None]:
        """Return the probability along a failed episode, and the window after which it stays high."""
        from scipy.ndimage import median_filter

        probability = np.interp(self._score_episode(episode), *self._calibration)
        onset = self._find_onset(median_filter(probability, 5 if episode.length > 50 else 1, mode="nearest"))
        steps = np.linspace(0, episode.length - 1, _MAX_POINT_COUNT).astype(int).tolist()
        points = {step: self._estimate_interval(probability[step]) for step in steps}
        if onset:
            points |= {onset.window.start: onset.evidence.control, onset.window.stop: onset.evidence.estimate}
        return [ProbabilityPoint(step, *points[step]) for step in sorted(points)], onset

    def _find_onset(self, probability: np.ndarray) -> Onset | None:
        low, high = self.failure_rate + (1 - self.failure_rate) * np.array([0.2, 0.5])
        stop = int(np.flatnonzero(probability < high).max(initial=-1)) + 1
        start = int(np.flatnonzero(probability[:stop] <= low).max(initial=-1))
        if not self.evidence.is_confirmed or start < 0 or stop >= min(len(probability), self._horizon):
            return None
        before = self._estimate_interval(probability[start])
        after = self._estimate_interval(probability[stop])
        sample_count = int(self._bin_counts[_get_bin(probability[stop])])
        return Onset(
            Window(start, stop),
            Evidence(after, before, sample_count, None, Status.CONFIRMED, Source.HELD_OUT),
        )

    def _estimate_interval(self, probability: float) -> Estimate:
        episode_count = max(1, int(self._bin_counts[_get_bin(probability)]))
        return compute_wilson_interval(probability * episode_count, episode_count)

    def _score_episode(self, episode: Episode) -> np.ndarray:
        inputs = _build_episode_inputs(episode, np.arange(episode.length))
        return np.mean(
            [tree.predict(inputs).ravel() for tree in self._trees[self._folds.get(episode, 0)]], axis=0
        )


def fit_failure_model(
    episodes: Sequence[Episode], is_failed: Sequence[bool], random_state: int
) -> FailureModel | None:
    """Return a `FailureModel` with these arguments, or None if there are too few failures or successes."""
    if min(sum(is_failed), len(episodes) - sum(is_failed)) < MIN_CLASS_SIZE:
        return None
    return FailureModel(episodes, is_failed, random_state)


def _build_episode_inputs(episode: Episode, steps: np.ndarray) -> np.ndarray:
    states = episode.states
    return build_inputs(states[steps], states[np.maximum(steps - 1, 0)], steps)


def _fit_forests(episodes: Sequence[Episode], labels: np.ndarray, random_state: int) -> list[list[Any]]:
    """Return each fold's trees as scikit-learn's `tree_` objects, which predict one row in microseconds."""
    from sklearn.ensemble import ExtraTreesRegressor

    rng = np.random.default_rng(random_state)
    kept_fraction = min(1, _MAX_TRAINING_ROWS / sum(episode.length for episode in episodes))
    steps = [
        rng.permutation(episode.length)[: max(1, round(kept_fraction * episode.length))]
        for episode in episodes
    ]
    inputs = np.concatenate(list(map(_build_episode_inputs, episodes, steps, strict=True)))
    episode_indices = np.repeat(np.arange(len(episodes)), list(map(len, steps)))
    forests = []
    for fold in range(_FOLD_COUNT):
        rows = episode_indices % _FOLD_COUNT != fold
        forest = ExtraTreesRegressor(
            _TREES_PER_FOLD, min_samples_leaf=10, max_features=0.5, random_state=random_state
        )
        forests.append(
            [estimator.tree_ for estimator in forest.fit(inputs[rows], labels[episode_indices[rows]])]
        )
    return forests


def _compute_concordance(
    failure_scores: Sequence[np.ndarray], success_scores: Sequence[np.ndarray], horizon: int
) -> np.ndarray:
    """Return, for each failure, the fraction of successes that score lower at the same late steps."""
    padded_scores = np.full((len(success_scores), horizon), np.nan)
    for row, scores in zip(padded_scores, success_scores, strict=True):
        row[: len(scores)] = scores[:horizon]
    concordances = []
    for scores in failure_scores:
        stop = min(len(scores), horizon)
        steps = slice(stop - max(1, round(_CHECKED_FRACTION * stop)), stop)
        concordances.append(0.5 + np.nanmean(np.sign(scores[steps] - padded_scores[:, steps])) / 2)
    return np.array(concordances)


def _get_bin(probability: Any) -> Any:
    return np.minimum(np.multiply(probability, _BIN_COUNT).astype(int), _BIN_COUNT - 1)
