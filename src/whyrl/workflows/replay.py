"""Tests whether recorded episodes run the same way again, which every experiment on them requires."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from whyrl.core.episode import Episode, Episodes, Origin
from whyrl.core.errors import InputError, ReplayError
from whyrl.runners.simulator import Simulator


class ReplayResult(NamedTuple):
    """The result of running each episode again.

    Attributes:
        episodes: The episodes. Those from another program's log are replaced by their reruns.
        replays: Whether each episode replays, or None if that was not tested.
        notes: A note on the episodes that do not replay, or no note.
    """

    episodes: Episodes
    replays: list[bool] | None
    notes: list[str]


def replay_episodes(episodes: Episodes, simulator: Simulator | None) -> ReplayResult:
    """Run each episode again, if there is a simulator."""
    if simulator is None:
        return ReplayResult(episodes, None, [])
    if needs_approximate_replay(episodes, simulator):
        return _replay_log(episodes, simulator)
    differences = simulator.check_replays(episodes)
    notes = describe_divergence([difference for difference in differences if difference], episodes, simulator)
    return ReplayResult(episodes, [difference is None for difference in differences], notes)


def require_replay(episodes: Episodes, simulator: Simulator) -> Episodes:
    """Return the episodes as they rerun, or raise ReplayError if any of them does not replay."""
    result = replay_episodes(episodes, simulator)
    if result.notes:
        raise ReplayError(
            f"{result.notes[0]} This command needs episodes that replay: choose them with `seeds`."
        )
    return result.episodes


def needs_approximate_replay(episodes: Episodes, simulator: Simulator) -> bool:
    """Return whether reruns are compared within a tolerance: for another program's log, or with no agent."""
    return "log" in episodes.origin or not simulator.has_agent


def describe_divergence(differences: Sequence[str], episodes: Episodes, simulator: Simulator) -> list[str]:
    """Return a note on the episodes that have `differences`, with any setting that changed, or no note."""
    if not differences:
        return []
    recorded = dict(episodes.origin)
    changes = [
        f" They were recorded with {key} {recorded[key]}, and this run has {value}."
        for key, value in simulator.origin.items()
        if recorded.get(key, value) != value
    ]
    summary = f"{len(differences):,} of {len(episodes):,} episodes do not replay"
    return [f"{summary}, and stay unverified, from the logs alone. {differences[0]}{''.join(changes)}"]


def _replay_log(episodes: Episodes, simulator: Simulator) -> ReplayResult:
    """Rerun a log, and replace each episode that replays by its rerun, which has the exact values."""
    log_sizes = (episodes.observation.size, episodes.action.size)
    env_sizes = (simulator.observation.size, simulator.action.size)
    if log_sizes != env_sizes:
        raise InputError(
            f"The log's observations and actions have {log_sizes[0]} and {log_sizes[1]} entries, and the "
            f"environment's {env_sizes[0]} and {env_sizes[1]}. Set `env` to the environment that it came "
            "from, or select columns with `columns`."
        )
    reruns = simulator.replay_logged(episodes)  # for each episode, its rerun or the first difference
    replays = [isinstance(rerun, Episode) for rerun in reruns]
    notes = describe_divergence([rerun for rerun in reruns if isinstance(rerun, str)], episodes, simulator)
    if not any(replays):
        return ReplayResult(episodes, replays, notes)

    template = next(rerun for rerun in reruns if isinstance(rerun, Episode))
    items = []
    for logged, rerun in zip(episodes, reruns, strict=True):
        if isinstance(rerun, Episode):
            items.append(replace(rerun, info={**logged.info, **rerun.info}))
        else:
            items.append(_reshape_episode(logged, template))
    origin = cast(Origin, {**episodes.origin, **simulator.origin})
    if all(replays) and "final_observations" in origin:
        origin["final_observations"] = True
    failure = episodes.failure or simulator.get_default_failure(items)
    rerun_episodes = Episodes(tuple(items), simulator.observation, simulator.action, failure, origin)
    return ReplayResult(rerun_episodes, replays, notes)


def _reshape_episode(episode: Episode, template: Episode) -> Episode:
    """Return `episode` with the array shapes of `template`. Where that has masks, every action is legal."""
    observations = episode.observations.reshape(-1, *template.observations.shape[1:])
    actions = episode.actions.reshape(-1, *template.actions.shape[1:]).astype(template.actions.dtype)
    masks = None
    if template.masks is not None:
        masks = np.ones((episode.length, *template.masks.shape[1:]), template.masks.dtype)
    return replace(episode, observations=observations, actions=actions, masks=masks)
