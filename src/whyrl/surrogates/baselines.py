"""The seven baselines of the BET paper (Liu et al., 2024). Each selects its size on the validation rows."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from sklearn.tree import DecisionTreeClassifier

from whyrl.core.errors import InputError
from whyrl.surrogates.surrogate import Decisions, Oracle, Surrogate, TrainingData

_MAX_VALIDATION_ROWS = 10_000
_MIN_LEAF_SIZES = (1, 4, 16)
_NEIGHBOR_COUNTS = (1, 5, 15)
_DAGGER_SEEDS_BY_ROUND = [range(first, first + 15) for first in range(3_000_000, 3_000_060, 15)]


class _Candidate(NamedTuple):
    model: Any  # a fitted scikit-learn classifier
    size: int


class Baseline(Surrogate):
    """A scikit-learn classifier on standardised states, which is `model_` after `fit`."""

    @abstractmethod
    def _fit_candidates(self, training: Decisions, data: TrainingData) -> Iterator[_Candidate]:
        """Yield models fitted on `training`, which is `data.training` standardised."""

    def _fit_model(self, data: TrainingData) -> None:
        """Keep the candidate with the fewest validation errors, and on a tie the smallest."""
        training = self._standardize_decisions(data.training)
        if len(np.unique(training.actions)) == 1:
            self.model_ = DummyClassifier().fit(training.states, training.actions)
            self.size_ = 1
            return
        validation = data.validation.subsample(_MAX_VALIDATION_ROWS)
        results = []
        for candidate in self._fit_candidates(training, data):
            self.model_, self.size_ = candidate
            predicted = self._predict_posterior(validation.states, validation.masks).argmax(axis=1)
            error_count = np.sum(predicted != validation.actions)
            results.append((error_count, candidate.size, candidate.model))
        _, self.size_, self.model_ = min(results, key=lambda result: result[:2])

    def _predict_posterior(self, states: np.ndarray, class_masks: np.ndarray | None) -> np.ndarray:
        probabilities = np.zeros((len(states), len(self.classes_)))
        probabilities[:, self.model_.classes_] = self._predict_standardized(self.space_.standardize(states))
        if class_masks is not None:
            probabilities = (probabilities + 1e-12) * class_masks
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def _predict_standardized(self, points: np.ndarray) -> np.ndarray:
        return self.model_.predict_proba(points)


class CART(Baseline):
    """A decision tree that splits by Gini impurity."""

    unit = "leaves"
    _criterion = "gini"

    def _fit_candidates(self, training: Decisions, data: TrainingData) -> Iterator[_Candidate]:
        for min_leaf_size in _MIN_LEAF_SIZES:
            yield self._fit_tree(training, min_leaf_size)

    def _fit_tree(
        self, training: Decisions, min_leaf_size: int, weights: np.ndarray | None = None
    ) -> _Candidate:
        tree = DecisionTreeClassifier(
            criterion=self._criterion, min_samples_leaf=min_leaf_size, random_state=self.random_state
        )
        tree.fit(training.states, training.actions, weights)
        return _Candidate(tree, int(tree.get_n_leaves()))

    def _predict_standardized(self, points: np.ndarray) -> np.ndarray:
        if isinstance(self.model_, DummyClassifier):
            return super()._predict_standardized(points)
        # Input validation would dominate the time in DAgger, which predicts one step at a time.
        return self.model_.predict_proba(points.astype(np.float32), check_input=False)


class ID3(CART):
    """A decision tree that splits by information gain, with thresholds for continuous features."""

    _criterion = "entropy"


class DAgger(CART):
    """A tree that is refitted four times, with the agent's labels for the states that the tree visits."""

    def _fit_candidates(self, training: Decisions, data: TrainingData) -> Iterator[_Candidate]:
        oracle = data.oracle
        if oracle is None:
            raise InputError(
                f"{type(self).__name__} queries the agent for labels, and `oracle` is None. "
                "Pass a whyrl.Teacher, or use whyrl.distill with the agent."
            )
        weights = self._compute_weights(data.training.states, oracle)
        for seeds in _DAGGER_SEEDS_BY_ROUND:
            # `_fit_model` installs each candidate as `model_`, so this is the tree that acts next.
            yield self._fit_tree(training, 2, weights)
            visited = self._encode_decisions(oracle.label_visited_states(self, seeds))
            visited = visited.take(visited.actions >= 0)
            training = training.concatenate(self._standardize_decisions(visited))
            weights = np.concatenate([weights, self._compute_weights(visited.states, oracle)])
        for min_leaf_size in _MIN_LEAF_SIZES:
            yield self._fit_tree(training, min_leaf_size, weights)

    def _compute_weights(self, states: np.ndarray, oracle: Oracle) -> np.ndarray:
        return np.ones(len(states))


class VIPER(DAgger):
    """DAgger with each state weighted by the gap between the agent's best and worst action values."""

    def _compute_weights(self, states: np.ndarray, oracle: Oracle) -> np.ndarray:
        gaps = oracle.get_value_gaps(states)
        if gaps is None:
            raise InputError("VIPER needs the agent's action values, and this agent gives none.")
        return gaps + 1e-12


class KNN(Baseline):
    """k nearest neighbours, weighted by inverse distance."""

    unit = "states"

    def _fit_candidates(self, training: Decisions, data: TrainingData) -> Iterator[_Candidate]:
        row_count = len(training.actions)
        for neighbor_count in sorted({min(count, row_count) for count in _NEIGHBOR_COUNTS}):
            model = KNeighborsClassifier(neighbor_count, weights="distance")
            yield _Candidate(model.fit(training.states, training.actions), row_count)


class BOCMER(Baseline):
    """One nearest neighbour among the boundary states.

    A boundary state is, for some training state, the nearest one with a different action.
    """

    unit = "states"

    def _fit_candidates(self, training: Decisions, data: TrainingData) -> Iterator[_Candidate]:
        states, actions, _ = training
        is_boundary = np.zeros(len(actions), bool)
        for action in np.unique(actions):
            other_rows = np.flatnonzero(actions != action)
            index = NearestNeighbors(n_neighbors=1).fit(states[other_rows])
            nearest = index.kneighbors(states[actions == action], return_distance=False)
            is_boundary[other_rows[nearest]] = True
        model = KNeighborsClassifier(1).fit(states[is_boundary], actions[is_boundary])
        yield _Candidate(model, int(is_boundary.sum()))


class GBDT(Baseline):
    """Histogram gradient boosting: up to 400 rounds of 63-leaf trees, with early stopping."""

    unit = "leaves"

    def _fit_candidates(self, training: Decisions, data: TrainingData) -> Iterator[_Candidate]:
        validation = self._standardize_decisions(data.validation.subsample(_MAX_VALIDATION_ROWS))
        validation = validation.take(np.isin(validation.actions, training.actions))
        model = HistGradientBoostingClassifier(
            max_iter=400,
            max_leaf_nodes=63,
            min_samples_leaf=int(np.clip(len(training.actions) // 50, 1, 20)),
            l2_regularization=1.0,
            early_stopping=True,
            n_iter_no_change=25,
            random_state=self.random_state,
        )
        model.fit(training.states, training.actions, X_val=validation.states, y_val=validation.actions)
        yield _Candidate(model, sum(tree.get_n_leaf_nodes() for trees in model._predictors for tree in trees))


BASELINES: tuple[type[Baseline], ...] = (ID3, CART, KNN, GBDT, DAgger, VIPER, BOCMER)
