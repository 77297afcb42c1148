"""Describes how an episode ended."""

import numpy as np

from whyrl.analysis.features import flatten_observations, select_columns
from whyrl.core.episode import Episode, Episodes
from whyrl.core.failure import FailureRule
from whyrl.envs.accidents import find_accident_keys
from whyrl.envs.known import EndingDescription, describe_event, get_known_env

_MAX_LOOP_PERIOD = 50
_MIN_LOOP_REPEATS = 3
_MIN_LOOP_STEPS = 8


def describe_ending(
    episode: Episode, episodes: Episodes, rule: FailureRule | None = None
) -> EndingDescription:
    """Return the kind of ending, and a phrase that describes it.

    Args:
        episode: The episode to describe.
        episodes: Its collection, which supplies the feature names and the environment family.
        rule: If the episode failed by this rule, the phrase includes the values that the rule read.
    """
    description = _describe_last_step(episode, episodes)
    if rule is None or not rule(episode.ending) or not (values := rule.get_values(episode.ending)):
        return description
    accident_keys = find_accident_keys(episode.info)
    phrases = [
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in values.items()
        if name not in accident_keys
    ]
    if not phrases:
        return description
    return description._replace(text=f"{description.text} with {', '.join(phrases)}")


def find_loop(episode: Episode) -> tuple[int, int] | None:
    """Return the first step and the period of a cycle of observations that lasts to the end, if there is one.

    Features that only count time are ignored.
    """
    all_columns = flatten_observations(episode)
    observations = select_columns(all_columns)
    is_subsampled = observations.shape != all_columns.shape
    changes = np.diff(observations, axis=0)
    is_clock = (changes != 0).all(axis=0) & (np.ptp(changes, axis=0) <= 1e-3 * np.abs(changes[0]))
    if is_clock.all():
        return None
    observations = observations[:, ~is_clock]
    tolerance = 1e-6 * np.ptp(observations, axis=0)
    for period in range(1, min(_MAX_LOOP_PERIOD, episode.length // _MIN_LOOP_REPEATS) + 1):
        if (np.abs(observations[-1] - observations[-1 - period]) > tolerance).any():
            continue
        differs = (np.abs(observations[period:] - observations[:-period]) > tolerance).any(axis=1)
        if is_subsampled:
            differs = (all_columns[period:] != all_columns[:-period]).any(axis=1)
        start = int(np.flatnonzero(differs).max(initial=-1)) + 1
        if episode.length - start >= max(_MIN_LOOP_REPEATS * period, _MIN_LOOP_STEPS):
            return start, period
    return None


def _describe_last_step(episode: Episode, episodes: Episodes) -> EndingDescription:
    if episode.cut:
        return describe_event("reached the end of its log", episode)
    known = get_known_env(episodes.origin.get("env_family"))
    if known.describe_ending:
        features = dict(zip(episodes.observation.names or (), flatten_observations(episode).T, strict=False))
        if description := known.describe_ending(episode, features):
            return description
    if episode.terminated:
        accidents = (kind for key, kind in find_accident_keys(episode.info).items() if episode.info[key])
        return describe_event(next(accidents, "ended"), episode)
    if (loop := find_loop(episode)) is None:
        return describe_event("reached the time limit", episode)
    start, period = loop
    detail = "stuck in one state" if period == 1 else f"repeating {period} states"
    return EndingDescription(
        "ran out of time in a loop", f"ran out of time in a loop, {detail} from step {start}"
    )
