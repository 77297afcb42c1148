"""The stages of `explain` that learn from recorded episodes, and run no branches."""

import importlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from whyrl.analysis.cause import Diagnosis
from whyrl.analysis.failure_model import MIN_CLASS_SIZE, FailureModel
from whyrl.core.episode import Episode, Episodes
from whyrl.core.errors import InputError, needs_extra
from whyrl.core.failure import FailureRule
from whyrl.core.seed_allocation import FIRST_TRAINING_SEED
from whyrl.explainers import explainer
from whyrl.explainers.base import Explanation, get_window_width
from whyrl.explainers.step_filter import MIN_EPISODES
from whyrl.runners.simulator import Simulator
from whyrl.workflows.explain_experiments import record_unused_seeds

#: The default method where PyTorch is not installed.
TORCH_FREE_METHOD = "pca-linear"
#: The method name of a ranking in which no step has any importance.
NO_METHOD = "none"
# The size of the training set, where an agent can record more episodes.
_TRAINING_EPISODE_RANGE = (30, 300)
_TRAINING_STEPS = 100_000


class Ranking(NamedTuple):
    """Importance from a learned method.

    Attributes:
        explanations: One for each episode, in order.
        method: The name of the method that was used.
        fit: The quality of its return model on held-out episodes, if it has one.
        notes: Sentences on how the method was chosen.
        weakness: Why its windows cannot be trusted without an experiment, or None if they can.
    """

    explanations: list[Explanation]
    method: str
    fit: dict[str, Any] | None
    notes: list[str]
    weakness: str | None


def describe_missing_torch(feature: str) -> str | None:
    """Return a message that `feature` needs PyTorch, with the install command. None if it is installed."""
    try:
        with needs_extra("torch", feature):
            importlib.import_module("torch")
    except InputError as error:
        return str(error)
    return None


def extend_for_training(episodes: Episodes, simulator: Simulator | None) -> Episodes:
    """Return `episodes`, followed by enough new ones from `simulator`, if given, to train a model."""
    affordable_count = math.ceil(_TRAINING_STEPS / np.mean([episode.length for episode in episodes]))
    missing_count = int(np.clip(affordable_count, *_TRAINING_EPISODE_RANGE)) - len(episodes)
    if simulator is None or missing_count <= 0:
        return episodes
    extra = record_unused_seeds(episodes, simulator, FIRST_TRAINING_SEED, missing_count)
    return episodes.with_items([*episodes, *extra])


def rank_steps(
    episodes: Episodes,
    training: Episodes,
    simulator: Simulator | None,
    rule: FailureRule,
    *,
    method: str | None,
    window: int | None,
    random_state: int,
    is_optional: bool = False,
) -> Ranking:
    """Fit an explainer, and return the importance of each step.

    Args:
        episodes: The episodes to explain.
        training: The episodes to fit on.
        simulator: For a method that queries the agent.
        rule: Supplies the reward of a log that has none.
        method: The explainer. With None, the best that the logs support, or else `TORCH_FREE_METHOD` where
            PyTorch is not installed. The result names it.
        window: The number of steps in a window. With None, 5% of each episode.
        random_state: Seeds the explainer.
        is_optional: Whether other results stand without this one. Too few episodes then give no ranking,
            and no error.
    """
    training = _add_outcome_rewards(training, rule)
    episodes = _add_outcome_rewards(episodes, rule)
    problem = None if method else describe_missing_torch("The default method for logs")
    if (problem or is_optional) and len(training) < MIN_EPISODES:
        return _create_empty_ranking(episodes, len(training), window)
    if problem:
        return _rank_without_torch(episodes, training, problem, window, random_state)
    fitted = explainer(method or "logs", window=window, random_state=random_state).fit(training, simulator)
    explanations = fitted.explain(episodes, simulator)
    quality = fitted.quality_
    choice = fitted.choice_
    weakness = None
    if not np.ptp(training.returns) or (quality and quality.r2 is None):
        weakness = "The episodes all have the same return, so nothing shows what changes it"
    elif quality and quality.r2 is not None and quality.r2 <= 0:
        weakness = "The model predicts held-out returns no better than their mean"
    elif not episodes.action.discrete.all():
        weakness = "With continuous actions, windows chosen from logs have measured worse than random ones"
    elif choice and choice.is_fallback:
        weakness = "AIRS's windows have measured worse than random ones on half of the benchmark tasks"
    return Ranking(
        explanations,
        choice.method if choice else method or "logs",
        quality and quality._asdict(),
        [choice.reason] if choice else [],
        weakness,
    )


def predict_failures(failures: Sequence[Episode], model: FailureModel | None) -> dict[Episode, Diagnosis]:
    """Return the probability and onset of each of `failures`, or none if `model` is uninformative."""
    if model is None or not model.is_informative:
        return {}
    analyses = {episode: model.analyze_episode(episode) for episode in failures}
    return {
        episode: Diagnosis(probability=points, onset=onset) for episode, (points, onset) in analyses.items()
    }


def describe_failure_model(model: FailureModel | None) -> str:
    """Return a note on the held-out accuracy of `model`, or on why there is no model."""
    if model is None:
        return (
            f"No onset is given: learning the failure probability needs at least {MIN_CLASS_SIZE} failures "
            "and as many successes."
        )
    auroc = f"AUROC {model.evidence.estimate:.2f} on {model.evidence.sample_count} held-out episodes"
    if model.evidence.is_confirmed:
        return f"The failure probability was learned from the logs, with {auroc}."
    return f"No onset is given: the observations do not predict failure well enough, with {auroc}."


def _create_empty_ranking(episodes: Episodes, training_count: int, window: int | None) -> Ranking:
    """Return a ranking in which every step has zero importance, for too few training episodes."""
    explanations = [
        Explanation.from_steps(np.zeros(episode.length), get_window_width(episode.length, window))
        for episode in episodes
    ]
    weakness = (
        f"Importance from logs is left at zero: it needs at least {MIN_EPISODES} episodes, "
        f"not {training_count}"
    )
    return Ranking(explanations, NO_METHOD, None, [], weakness)


def _rank_without_torch(
    episodes: Episodes, training: Episodes, problem: str, window: int | None, random_state: int
) -> Ranking:
    """Rank with `TORCH_FREE_METHOD`. `problem` says how to install PyTorch."""
    fitted = explainer(TORCH_FREE_METHOD, window=window, random_state=random_state).fit(training)
    note = f"Importance from logs is by the {TORCH_FREE_METHOD} method. {problem}"
    weakness = f"The {TORCH_FREE_METHOD} method scores a step by its index alone, whatever happened in it"
    return Ranking(fitted.explain(episodes), TORCH_FREE_METHOD, None, [note], weakness)


def _add_outcome_rewards(episodes: Episodes, rule: FailureRule) -> Episodes:
    """Give each failure in a log without rewards a final reward of -1."""
    if "log" not in episodes.origin or any(episode.rewards.any() for episode in episodes):
        return episodes
    if rule.expression is None:
        raise InputError(
            f"{episodes.origin['log']} has no rewards, so nothing says how an episode went. Name them with "
            "`columns={'reward': 'NAME'}`, or define failure, as in `fail='length < 50'`."
        )
    return episodes.with_items(
        replace(episode, rewards=np.append(episode.rewards[1:], -1.0 if rule(episode.ending) else 0.0))
        for episode in episodes
    )
