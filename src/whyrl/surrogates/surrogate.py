"""The interface that BET and its baselines share: a scikit-learn classifier from states to actions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, validate_data
from threadpoolctl import threadpool_limits

from whyrl.core.errors import InputError, require_count
from whyrl.core.limits import MAX_FEATURE_COUNT
from whyrl.core.spaces import SpaceSpec
from whyrl.policies.env_setup import EnvSetup
from whyrl.surrogates.backbone import select_mask_rows
from whyrl.surrogates.state_space import StateSpace

MAX_ACTIONS = 256
_BLOCK_COUNT = 100  # of consecutive rows; every tenth is held out
_MIN_ROWS_TO_SPLIT = 200
_MIN_ROWS_PER_ACTION_TO_SPLIT = 20


class Decisions(NamedTuple):
    """States and the actions taken in them.

    Attributes:
        states: Of shape (rows, features).
        actions: Of shape (rows,), or (rows, entries) for an action with several entries.
        masks: Of shape (rows, actions), True where the action with that index is legal. None if all are.
    """

    states: np.ndarray
    actions: np.ndarray
    masks: np.ndarray | None = None

    def take(self, rows: Any) -> Decisions:
        """Return the rows that the NumPy index `rows` selects."""
        return Decisions(self.states[rows], self.actions[rows], select_mask_rows(self.masks, rows))

    def subsample(self, limit: int) -> Decisions:
        """Return at most `limit` evenly spaced rows."""
        return self.take(slice(None, None, math.ceil(len(self.actions) / limit)))

    def concatenate(self, other: Decisions | None) -> Decisions:
        """Append the rows of `other`, if given. The result has masks only if both have."""
        if other is None:
            return self
        masks = None
        if self.masks is not None and other.masks is not None:
            masks = np.concatenate([self.masks, other.masks])
        states = np.concatenate([self.states, other.states])
        return Decisions(states, np.concatenate([self.actions, other.actions]), masks)


class Oracle(Protocol):
    """The queries that a surrogate may make of the real agent. `Teacher` implements them."""

    def label(self, states: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Return the agent's action in each state."""

    def get_value_gaps(self, states: np.ndarray) -> np.ndarray | None:
        """Return the range of the agent's action values in each state, or None if it has no values."""

    def label_visited_states(self, student: Surrogate, seeds: Iterable[int]) -> Decisions:
        """Run `student` from `seeds`, and return the agent's actions in the states that it visits."""


class TrainingData(NamedTuple):
    """The input of `Surrogate._fit_model`. Actions and mask columns are indices into `classes_`.

    Attributes:
        training: The rows to train on, including extra labels.
        validation: The rows on which the model's size is chosen.
        recorded: All rows that `fit` was given as `X` and `y`.
        oracle: The real agent, if it can be queried.
        validation_masks: The validation masks with a column per environment action, as `oracle` takes them.
    """

    training: Decisions
    validation: Decisions
    recorded: Decisions
    oracle: Oracle | None
    validation_masks: np.ndarray | None


class Surrogate(ClassifierMixin, BaseEstimator, ABC):
    """A classifier that imitates a policy. A subclass implements `_fit_model` and `_predict_posterior`.

    In every method, `X` has shape (rows, features). `masks` has shape (rows, actions) and is True for a
    legal action, or is None if all are legal.

    Args:
        action_bins: The number of k-means classes into which continuous or multi-part actions are grouped.
        random_state: The seed of all random draws.

    Attributes:
        unit: What `size_` counts.
        size_: The size of the fitted model.
        classes_: The distinct actions, or the bin indices with `action_bins`.
        codebook_: With `action_bins`, the recorded action nearest each bin's centre. `predict` returns these.
        space_: The scale and bounds of the states.
        env_setup: The wrappers and arguments of the imitated agent's environment.
    """

    unit: str
    size_: int
    env_setup: EnvSetup = EnvSetup()

    def __init__(self, action_bins: int | None = None, random_state: int = 0) -> None:
        self.action_bins = action_bins
        self.random_state = random_state

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        masks: ArrayLike | None = None,
        *,
        validation: Decisions | None = None,
        extra: Decisions | None = None,
        space: Space | SpaceSpec | None = None,
        oracle: Oracle | None = None,
    ) -> Self:
        """Learn the actions `y` from the states `X`, and return self.

        Args:
            X: The recorded states, of shape (rows, features).
            y: The actions, of shape (rows,). With `action_bins`, it may be (rows, entries).
            masks: The legal actions, of shape (rows, actions).
            validation: The decisions on which the size is chosen. Default: every tenth block of rows.
            extra: More training decisions, in states that were never recorded.
            space: The observation space, which gives the bounds. Default: the range of `X`.
            oracle: The real agent, as a `whyrl.Teacher`. BET calibrates its risk against it.
        """
        states, actions = validate_data(
            self, X, y, dtype=np.float64, multi_output=self.action_bins is not None
        )
        require_features(states.shape[1])
        given = Decisions(states, actions, _convert_masks(masks))
        # One thread: the matrices are small, and the result then does not depend on the core count.
        with threadpool_limits(1):
            self._fit_classes(actions, extra)
            self.space_ = StateSpace.create(
                states, SpaceSpec.create(space) if isinstance(space, Space) else space
            )
            recorded = self._encode_decisions(given)
            _require_legal_actions(recorded)
            training = recorded
            if validation is None:
                is_training, is_validation = _split_rows(recorded.actions)
                training = recorded.take(is_training)
                validation = given.take(is_validation)
            if extra is not None:
                training = training.concatenate(self._encode_decisions(extra))
            encoded_validation = self._encode_decisions(validation)
            self._fit_model(TrainingData(training, encoded_validation, recorded, oracle, validation.masks))
        return self

    def predict_proba(self, X: ArrayLike, masks: ArrayLike | None = None) -> np.ndarray:
        """Return the probabilities of `classes_`, of shape (rows, classes). An illegal action has 0."""
        states, action_masks = self._validate_inputs(X, masks)
        return self._predict_posterior(states, self.select_class_masks(action_masks))

    def predict(self, X: ArrayLike, masks: ArrayLike | None = None) -> np.ndarray:
        """Return the most probable legal action in each row of `X`."""
        return self.predict_unchecked(*self._validate_inputs(X, masks))

    def predict_unchecked(self, states: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """`predict` without input validation, which takes longer than a single prediction."""
        best = self._predict_posterior(states, self.select_class_masks(masks)).argmax(axis=1)
        if masks is None:
            return self._decode_actions(best)
        # If no recorded action is legal, the first legal action is taken.
        return np.where(masks[:, self.classes_].any(axis=1), self.classes_[best], masks.argmax(axis=1))

    def risk(self, X: ArrayLike, masks: ArrayLike | None = None) -> np.ndarray:
        """Return how error-prone each decision is: by default, the probability of all other actions."""
        return np.sort(self.predict_proba(X, masks), axis=1)[:, :-1].sum(axis=1)

    def check_agreement(self, X: ArrayLike, y: ArrayLike, masks: ArrayLike | None = None) -> np.ndarray:
        """Return for each row whether the predicted action equals `y`, or is in the same bin."""
        predicted = self.predict(X, masks)
        if self.codebook_ is None:
            return predicted == np.asarray(y).reshape(len(predicted))
        return self._encode_actions(predicted) == self._encode_actions(np.asarray(y))

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the agreement: the fraction of rows whose predicted action is `y`."""
        return float(np.average(self.check_agreement(X, y), weights=sample_weight))

    def select_class_masks(self, masks: np.ndarray | None) -> np.ndarray | None:
        """Return the columns of `masks` for `classes_`. A row with no legal class allows all of them."""
        if masks is None:
            return None
        class_masks = masks[:, self.classes_]
        return class_masks | ~class_masks.any(axis=1, keepdims=True)

    @abstractmethod
    def _fit_model(self, data: TrainingData) -> None:
        """Fit the model, and set `size_`."""

    @abstractmethod
    def _predict_posterior(self, states: np.ndarray, class_masks: np.ndarray | None) -> np.ndarray:
        """Return (rows, classes) probabilities for unstandardised `states`."""

    def _fit_classes(self, actions: np.ndarray, extra: Decisions | None) -> None:
        self.codebook_: np.ndarray | None = None
        if self.action_bins is not None:
            require_count("action_bins", self.action_bins)
            self.codebook_ = _build_codebook(actions, self.action_bins, self.random_state)
            self.classes_ = np.arange(len(self.codebook_))
        elif type_of_target(actions, "y") == "continuous":
            # scikit-learn's estimator checks require the first three words.
            raise InputError("Unknown label type: y is continuous. Set `action_bins` to discretise it.")
        else:
            check_classification_targets(actions)
            self.classes_ = np.unique(actions if extra is None else np.concatenate([actions, extra.actions]))
        if len(self.classes_) > MAX_ACTIONS:
            raise InputError(
                f"There are {len(self.classes_)} distinct actions, and the limit is {MAX_ACTIONS}. "
                "Set `action_bins` to at most that."
            )

    def _encode_actions(self, actions: np.ndarray) -> np.ndarray:
        """Return each action's index in `classes_`, or -1 if it is not there."""
        if self.codebook_ is not None:
            return pairwise_distances_argmin(_flatten_actions(actions), _flatten_actions(self.codebook_))
        indices = np.searchsorted(self.classes_, actions).clip(max=len(self.classes_) - 1)
        return np.where(self.classes_[indices] == actions, indices, -1)

    def _decode_actions(self, indices: Any) -> Any:
        actions = self.classes_ if self.codebook_ is None else self.codebook_
        return actions[indices]

    def _encode_decisions(self, decisions: Decisions) -> Decisions:
        """Return `decisions` with class indices as actions and mask columns."""
        states = np.asarray(decisions.states, np.float64)
        masks = self._validate_masks(decisions.masks, len(states))
        actions = self._encode_actions(np.asarray(decisions.actions))
        return Decisions(states, actions, self.select_class_masks(masks))

    def _standardize_decisions(self, decisions: Decisions) -> Decisions:
        return decisions._replace(states=self.space_.standardize(decisions.states))

    def _validate_inputs(self, X: ArrayLike, masks: ArrayLike | None) -> tuple[np.ndarray, np.ndarray | None]:
        check_is_fitted(self)
        states = validate_data(self, X, dtype=np.float64, reset=False)
        return states, self._validate_masks(masks, len(states))

    def _validate_masks(self, masks: ArrayLike | None, row_count: int) -> np.ndarray | None:
        array = _convert_masks(masks)
        if array is None:
            return None
        if self.codebook_ is not None or self.classes_.dtype.kind not in "iu" or self.classes_[0] < 0:
            raise InputError("`masks` requires actions that are non-negative integers, and no `action_bins`.")
        column_count = self.classes_[-1] + 1
        if array.ndim != 2 or len(array) != row_count or array.shape[1] < column_count:
            raise InputError(
                f"`masks` must have {row_count} rows and at least {column_count} columns, one per action, "
                f"not shape {array.shape}."
            )
        has_legal_action = array.any(axis=1)
        if not has_legal_action.all():
            raise InputError(f"`masks` allows no action in row {has_legal_action.argmin()}.")
        return array


def require_features(count: int) -> None:
    """Raise InputError if states with `count` features are too large for a surrogate."""
    if count > MAX_FEATURE_COUNT:
        raise InputError(
            f"States have {count:,} features, and a surrogate takes at most {MAX_FEATURE_COUNT:,}."
        )


def _require_legal_actions(decisions: Decisions) -> None:
    if decisions.masks is None:
        return
    is_legal = decisions.masks[np.arange(len(decisions.actions)), decisions.actions]
    if not is_legal.all():
        raise InputError(f"`masks` says that the action in row {is_legal.argmin()} was illegal.")


def _flatten_actions(actions: np.ndarray) -> np.ndarray:
    return actions.reshape(len(actions), -1).astype(float)


def _build_codebook(actions: np.ndarray, bin_count: int, random_state: int) -> np.ndarray:
    """Return the recorded action nearest each of at most `bin_count` k-means centres."""
    actions = actions[:: len(actions) // 50_000 + 1]
    distinct_actions = np.unique(actions, axis=0)
    if len(distinct_actions) <= bin_count:
        return distinct_actions
    points = _flatten_actions(actions)
    centers = KMeans(bin_count, n_init=1, random_state=random_state).fit(points).cluster_centers_
    return np.unique(actions[pairwise_distances_argmin(centers, points)], axis=0)


def _convert_masks(masks: ArrayLike | None) -> np.ndarray | None:
    return None if masks is None else np.asarray(masks, bool)


def _split_rows(actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return Boolean masks of the training and the validation rows.

    Whole blocks are held out, because consecutive steps are nearly identical. A rare action's rows are always
    trained on, and a small data set is used for both.
    """
    row_count = len(actions)
    if row_count < _MIN_ROWS_TO_SPLIT:
        return np.ones(row_count, bool), np.ones(row_count, bool)
    blocks = np.arange(row_count) * _BLOCK_COUNT // row_count
    is_validation = blocks % 10 == 5
    is_rare = np.bincount(actions)[actions] < _MIN_ROWS_PER_ACTION_TO_SPLIT
    return ~is_validation | is_rare, is_validation
