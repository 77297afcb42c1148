"""Candidate rules for a patch: the regions that decided poor episodes, each paired with other actions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from whyrl.core.episode import Episodes
from whyrl.core.region import Region
from whyrl.core.spaces import sample_actions
from whyrl.explainers.base import Explanation
from whyrl.policies.patched import Rule

#: A tabular rule names every feature, and is not readable with more than this many.
_MAX_TABULAR_FEATURE_COUNT = 6
_TABULAR_SAMPLE_SIZE = 50  # episodes
_MAX_STATE_COUNT = 24
_MAX_SEGMENT_COUNT = 12
_MAX_RULE_COUNT = 200
_MAX_GOOD_STATE_COUNT = 2000


def is_tabular(episodes: Episodes) -> bool:
    """Return whether each state is a few integers, so that the same states recur."""
    states = np.concatenate([episode.states for episode in episodes[:_TABULAR_SAMPLE_SIZE]])
    return states.shape[1] <= _MAX_TABULAR_FEATURE_COUNT and bool((states == states.round()).all())


def propose_rules(
    poor: Episodes, explanations: Sequence[Explanation], good: Episodes, rng: np.random.Generator
) -> list[Rule]:
    """Return candidate rules, each of which is legal in and would change some poor episode.

    Args:
        poor: The episodes to improve.
        explanations: One for each of `poor`.
        good: The episodes whose states a rule's region should exclude.
        rng: Samples the actions, and the rules if there are too many.
    """
    actions = sample_actions(poor.action, poor[0].actions, rng)
    if is_tabular(poor):
        regions = _find_important_states(poor, explanations)
    else:
        regions = list(_fit_regions(poor, explanations, good, rng))
    states = np.concatenate([episode.states for episode in poor])
    recorded_actions = np.concatenate([episode.actions for episode in poor])
    masks = None
    if poor.action.is_choice and poor[0].masks is not None:
        masks = np.concatenate([np.asarray(episode.masks) for episode in poor])

    rules = []
    for region in dict.fromkeys(regions):
        is_inside = region.contains(states)
        for action in actions:
            is_legal = masks is None or masks[is_inside, int(action - poor.action.low[0])].any()
            if region.terms and is_legal and (recorded_actions[is_inside] != action).any():
                rules.append(Rule(region, np.asarray(action)))
    return [rules[index] for index in np.sort(rng.permutation(len(rules))[:_MAX_RULE_COUNT])]


def _find_important_states(episodes: Episodes, explanations: Sequence[Explanation]) -> list[Region]:
    """Return the states with the highest importance summed over their visits, as in AIRS table 3."""
    totals: dict[tuple[float, ...], float] = defaultdict(float)
    for episode, explanation in zip(episodes, explanations, strict=True):
        for state, importance in zip(episode.states.tolist(), explanation.importance, strict=True):
            totals[tuple(state)] += importance
    ranked_states = sorted(totals, key=totals.__getitem__, reverse=True)
    return [Region.from_state(state) for state in ranked_states[:_MAX_STATE_COUNT]]


def _fit_regions(
    poor: Episodes, explanations: Sequence[Explanation], good: Episodes, rng: np.random.Generator
) -> Iterator[Region]:
    """Yield regions that separate the critical windows, and the last quarters, of `poor` from `good`."""
    good_states = np.concatenate([episode.states for episode in good])
    good_states = good_states[rng.permutation(len(good_states))[:_MAX_GOOD_STATE_COUNT]]
    critical_segments = [
        episode.states[slice(*explanation.window)]
        for episode, explanation in zip(poor, explanations, strict=True)
    ]
    final_segments = [episode.states[-max(1, episode.length // 4) :] for episode in poor]
    for segments in (critical_segments, final_segments):
        for states in (np.concatenate(segments), *segments[:_MAX_SEGMENT_COUNT]):
            region = Region.fit_separating(states, good_states)
            yield Region(region.terms[:1])
            yield region
