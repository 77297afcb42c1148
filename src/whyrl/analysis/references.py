"""Tests on other seeds. Fresh noise cannot vary what was drawn at reset, but another episode does."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from whyrl.analysis.candidates import Candidate
from whyrl.analysis.features import compute_typical_change, flatten_observations, select_columns
from whyrl.analysis.reruns import Reruns
from whyrl.core.branch import Branch
from whyrl.core.episode import Episode
from whyrl.core.evidence import Evidence, Source, Status, get_status
from whyrl.core.failure import FailureRule
from whyrl.stats.intervals import compute_wilson_interval
from whyrl.stats.significance import compute_paired_p_value

MIN_REFERENCE_COUNT = 6
_MIN_MATCH_COUNT = 24
_TRANSFER_LEVEL = 0.02
_MAX_DISTANCE_RATIO = 1.25
_IDENTICAL_OFFSET = 0.4  # of each feature's typical change in one step
_MIN_CLASS_SIZE = 4
_MIN_AUROC = 0.75
_DECISIVE_AUROC = 0.95
_PREDICTION_LEVEL = 0.01


class Transfer(NamedTuple):
    """The same intervention in other episodes, each at its most similar state and under its recorded noise.

    Attributes:
        helped_count: The episodes whose loss it lowered.
        harmed_count: The episodes whose loss it raised.
        evidence: Confirmed if it helps more often than it harms.
        is_hindsight: It works here only because of something that the agent could not observe.
    """

    helped_count: int
    harmed_count: int
    evidence: Evidence
    is_hindsight: bool


class _Match(NamedTuple):
    distance: float
    episode: Episode
    step: int
    offset: np.ndarray


class _Prediction(NamedTuple):
    held_out: np.ndarray  # the out-of-bag probability of each label
    query: float
    auroc: float
    p_value: float

    @property
    def is_reliable(self) -> bool:
        return self.auroc >= _MIN_AUROC and self.p_value < _PREDICTION_LEVEL


def measure_transfer(
    reruns: Reruns, candidate: Candidate, source: Source, references: Sequence[Episode]
) -> Transfer | None:
    """Run `candidate` in the `references` that come closest to its state. None if too few can be run.

    Args:
        reruns: The reruns of the episode for which `candidate` was confirmed.
        candidate: The intervention.
        source: What made that episode's result vary between reruns.
        references: Episodes of the same agent on other seeds.
    """
    match_count = min(len(references), max(_MIN_MATCH_COUNT, len(references) // 3))
    match_count = reruns.count_affordable(0.8, match_count)
    if match_count < MIN_REFERENCE_COUNT:
        return None
    matches, offsets = _match_states(reruns.episode, candidate.window.start, references, match_count)
    branches = [
        Branch(episode, candidate.shift(step).window, candidate.intervention) for episode, step in matches
    ]
    losses = reruns.compute_losses(result.ending for result in reruns.runner.run_branches(branches))
    control_losses = reruns.compute_losses(episode.ending for episode, _ in matches)
    gains = control_losses - losses
    p_value = compute_paired_p_value(gains)
    evidence = Evidence(
        reruns.objective.estimate_mean(losses),
        reruns.objective.estimate_mean(control_losses),
        match_count,
        p_value,
        get_status(p_value < _TRANSFER_LEVEL),
        Source.OTHER_EPISODES,
    )
    is_hindsight = not evidence.is_confirmed and _is_hindsight(gains, offsets, source)
    return Transfer(int((gains > 0).sum()), int((gains < 0).sum()), evidence, is_hindsight)


def evaluate_initial_state(episode: Episode, references: Sequence[Episode], rule: FailureRule) -> Evidence:
    """Test whether first observations predict failure in `references`, and predict it for `episode`.

    Args:
        episode: The failed episode.
        references: Episodes of the same agent on other seeds.
        rule: The definition of failure.

    Returns:
        If confirmed, the failure rate of the references that were predicted to fail, against that of the
        rest. Otherwise the failure rate of all, as both estimate and control.
    """
    is_failed = np.array([rule(reference.ending) for reference in references])
    query, *states = (select_columns(other.observations[0].ravel()) for other in (episode, *references))
    prediction = _fit_and_predict(np.array(states), is_failed, query)
    if prediction and prediction.is_reliable:
        # With a nearly perfect classifier, a failure near its decision boundary counts as predicted.
        threshold = 0.1 if prediction.auroc >= _DECISIVE_AUROC else 0.5
        is_predicted = prediction.held_out >= 0.5
        if prediction.query >= threshold and 0 < is_predicted.sum() < len(references):
            predicted = is_failed[is_predicted]
            others = is_failed[~is_predicted]
            return Evidence(
                compute_wilson_interval(predicted.sum(), len(predicted)),
                compute_wilson_interval(others.sum(), len(others)),
                len(predicted),
                prediction.p_value,
                Status.CONFIRMED,
                Source.OTHER_EPISODES,
            )
    rate = compute_wilson_interval(is_failed.sum(), len(references))
    return Evidence(rate, rate, len(references), None, Status.NOT_CONFIRMED, Source.OTHER_EPISODES)


def _is_hindsight(gains: np.ndarray, offsets: np.ndarray, source: Source) -> bool:
    """Return whether a fix depends on hidden state. `offsets` are the matched states minus its own."""
    from scipy.spatial.distance import pdist

    is_harmful = compute_paired_p_value(-gains) < _TRANSFER_LEVEL
    # The matches stand for this state only if it is about as close to them as they are to one another.
    distance = np.median(np.linalg.norm(offsets, axis=1))
    is_comparable = distance <= _MAX_DISTANCE_RATIO * np.median(pdist(offsets)) + 1e-9
    if source is Source.DETERMINISTIC:
        is_contradicted = is_harmful or (is_comparable and (gains < 0).sum() >= max(2, (gains > 0).sum() / 3))
    elif source is Source.JITTER:
        is_contradicted = is_harmful and is_comparable
    else:  # it was confirmed under fresh noise, so only harm in nearly identical states counts
        is_contradicted = is_harmful and distance <= _IDENTICAL_OFFSET * offsets.shape[1] ** 0.5
    if not is_contradicted:
        return False
    # If the observation tells where the intervention helps, the agent could have known.
    is_affected = gains != 0
    prediction = _fit_and_predict(offsets[is_affected], gains[is_affected] > 0, np.zeros(offsets.shape[1]))
    return not (prediction and prediction.is_reliable and prediction.query >= 0.25)


def _match_states(
    episode: Episode, step: int, references: Sequence[Episode], count: int
) -> tuple[list[tuple[Episode, int]], np.ndarray]:
    """Return the `count` closest references, each with its closest step, and those states' scaled offsets.

    A feature's unit is its typical change in one step, so a clock is matched tightly and noise loosely.
    """
    trajectories = [select_columns(flatten_observations(item)) for item in (episode, *references)]
    state = trajectories[0][step]
    std = np.concatenate(trajectories).std(axis=0)
    scale = np.maximum(compute_typical_change(trajectories, 1), 0.05 * std) + 1e-12
    matches = []
    for reference, observations in zip(references, trajectories[1:], strict=True):
        offsets = (observations[:-1] - state) / scale
        time_penalty = 1e-3 * np.abs(np.arange(reference.length) - step)  # breaks ties
        distances = np.linalg.norm(offsets, axis=1) + time_penalty
        closest_step = int(distances.argmin())
        matches.append(_Match(distances[closest_step], reference, closest_step, offsets[closest_step]))
    matches = sorted(matches, key=lambda match: match.distance)[:count]
    return [(match.episode, match.step) for match in matches], np.array([match.offset for match in matches])


def _fit_and_predict(states: np.ndarray, labels: np.ndarray, query: np.ndarray) -> _Prediction | None:
    """Predict binary `labels` from `states` with a forest. None if either class is too small."""
    from scipy.stats import mannwhitneyu
    from sklearn.ensemble import ExtraTreesClassifier

    if min(labels.sum(), (~labels).sum()) < _MIN_CLASS_SIZE:
        return None
    forest = ExtraTreesClassifier(64, max_features=0.7, bootstrap=True, oob_score=True, random_state=0)
    held_out = forest.fit(states, labels).oob_decision_function_[:, 1]
    test = mannwhitneyu(held_out[labels], held_out[~labels], alternative="greater")
    auroc = test.statistic / (labels.sum() * (~labels).sum())
    return _Prediction(held_out, float(forest.predict_proba([query])[0, 1]), float(auroc), float(test.pvalue))
