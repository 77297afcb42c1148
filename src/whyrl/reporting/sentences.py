"""Formats numbers, steps, states, actions and settings as text, for every kind of result."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from whyrl.core.episode import Episode, Episodes, Window
from whyrl.core.evidence import Estimate
from whyrl.core.spaces import SpaceSpec

_MAX_FEATURES = 8
_MAX_ACTION_LABELS = 6
_MAX_ACTION_ENTRIES = 4
_MAX_SEED_RANGES = 50
_ROUNDING_ERROR = 1e-12


def format_number(value: float) -> str:
    """Return `value` with one decimal if its magnitude is from 100 to 1e9, or else with three digits."""
    if abs(value) < _ROUNDING_ERROR:
        return "0"
    return f"{value:.1f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def format_interval(estimate: Estimate | None, format_spec: str | None = None) -> str:
    """Return `estimate` as "value (low to high)", in `format_spec` or else as `format_number` does."""
    if estimate is None:
        return "undefined"
    if format_spec:
        return format(estimate, format_spec)
    return "{} ({} to {})".format(*map(format_number, estimate))


def format_count(count: int, noun: str) -> str:
    """Return `count` and the singular `noun`, made plural if needed: "1 run", "1,200 branches"."""
    if count != 1:
        noun += "es" if noun.endswith("ch") else "s"
    return f"{count:,} {noun}"


def format_steps(window: Window) -> str:
    """Return the half-open `window` as "step 3" or, with the last step included, as "steps 3-7"."""
    start, stop = window
    return f"step {start}" if stop - start == 1 else f"steps {start}-{stop - 1}"


def capitalize_first_letter(text: str) -> str:
    """Return `text` with its first letter in upper case. Unlike `str.capitalize`, it keeps the others."""
    return text[0].upper() + text[1:]


def format_actions(
    actions: np.ndarray, spec: SpaceSpec, member: int | None = None, entries: Sequence[int] | None = None
) -> str:
    """Return a sequence of actions: in order if they change rarely, or else as counts or a mean.

    Args:
        actions: Shape (steps, *action_shape).
        spec: The action space.
        member: For a team, the index of the member whose actions these are. None for the whole team's.
        entries: The entries of a continuous action to show, the most relevant first. Default: the largest.
    """
    if spec.members:
        parts = []
        for index, (name, member_spec) in enumerate(spec.members.items()):
            if member in (None, index):
                member_actions = spec.select_member(actions, index) if member is None else actions
                parts.append(f"{format_actions(member_actions, member_spec, entries=entries)} by {name}")
        return " and ".join(parts)
    if spec.discrete.any():
        return _format_discrete_actions(actions, spec)
    return _format_continuous_actions(actions.reshape(len(actions), -1), spec, entries)


def format_state(episode: Episode, step: int, spec: SpaceSpec) -> str:
    """Return the features of `episode` at `step` by name, or only the shape of an image.

    Of many features in the observation space `spec`, those that changed most since the last step are shown.
    """
    if spec.is_image or (len(spec.shape) > 1 and not spec.names):
        return f"an observation of shape {spec.shape}"
    states = episode.states.astype(float)
    changes = np.abs(states[step] - states[max(0, step - 1)]) / (states.std(axis=0) + _ROUNDING_ERROR)
    indices = np.sort(np.argsort(-changes, kind="stable")[:_MAX_FEATURES])
    text = ", ".join(
        f"{spec.get_entry_name(index)} {format_number(states[step, index])}" for index in indices
    )
    if spec.size > _MAX_FEATURES:
        text += f" and {spec.size - _MAX_FEATURES} more"
    return text


def describe_risk(noise: str) -> str:
    """Return the definition of BET's risk, where `noise` describes the perturbation."""
    return f"Risk is BET's estimate of the chance that {noise} flips a decision."


def describe_failure_rule(expression: str | None) -> str:
    """Return the definition of failure, given the rule's `expression` or None."""
    if expression is None:
        return 'Failure is unknown, as there is no rule for it. Give one, such as --fail "return < 0".'
    return f'An episode has failed if "{expression}". Change that with --fail.'


def describe_episodes(episodes: Episodes, failed: Sequence[bool], expression: str | None) -> str:
    """Return a sentence with the count of `episodes`, their mean return and the count of failures.

    Args:
        failed: For each episode, whether it failed.
        expression: That of the failure rule, or None if there is no rule.
    """
    failures = f"{sum(failed):,} failed" if expression else "failures unknown"
    mean_return = format_number(episodes.returns.mean())
    return f"{format_count(len(episodes), 'episode')}, mean return {mean_return}, {failures}."


def describe_seeds(
    episodes: Sequence[Episode], random_state: int | None = None, label: str = "Seeds"
) -> list[str]:
    """Return the lines that make a result reproducible.

    Args:
        episodes: Their reset seeds, if they have any, are listed as `--seeds` takes them.
        random_state: The seed of the analysis, if it has one.
        label: The name of the reset seeds.
    """
    seeds = [episode.seed for episode in episodes if episode.seed is not None]
    ranges = []
    # Within a range of consecutive seeds, a seed minus its index is constant.
    for _, pairs in groupby(enumerate(seeds), lambda pair: pair[1] - pair[0]):
        first, *others = (seed for _, seed in pairs)
        ranges.append(f"{first}-{others[-1]}" if others else str(first))
    lines = []
    if ranges:
        suffix = " and more" if len(ranges) > _MAX_SEED_RANGES else ""
        lines.append(f"{label}: {','.join(ranges[:_MAX_SEED_RANGES])}{suffix}.")
    if random_state is not None:
        lines.append(f"Random state: {random_state}.")
    return lines


def _format_discrete_actions(actions: np.ndarray, spec: SpaceSpec) -> str:
    repeats = [(label, len(list(group))) for label, group in groupby(map(spec.format_action, actions))]
    if len(repeats) == 1:
        return f'"{repeats[0][0]}"'
    if len(repeats) <= _MAX_ACTION_LABELS and spec.discrete.all():
        return ", ".join(f'"{label}" x{count}' if count > 1 else f'"{label}"' for label, count in repeats)
    if not spec.is_choice:
        return f'"{spec.format_action(actions.mean(axis=0))}" on average'
    values, counts = np.unique(actions, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    text = ", ".join(
        f'"{spec.format_action(values[index])}" x{counts[index]}' for index in order[:_MAX_ACTION_LABELS]
    )
    if len(order) > _MAX_ACTION_LABELS:
        text += " and others"
    return f"{text} in mixed order"


def _format_continuous_actions(actions: np.ndarray, spec: SpaceSpec, entries: Sequence[int] | None) -> str:
    """`actions` has shape (steps, spec.size)."""
    means = actions.mean(axis=0)
    if entries is None:
        entries = np.argsort(-np.abs(means), kind="stable").tolist()
    shown_entries = sorted(entries[:_MAX_ACTION_ENTRIES])
    values = ", ".join(
        f"{spec.get_entry_name(entry, 'action')} {format_number(means[entry])}" for entry in shown_entries
    )
    text = f'"{values}"'
    if len(entries) > len(shown_entries):
        text += f" and {len(entries) - len(shown_entries)} more"
    if np.ptp(actions[:, shown_entries], axis=0).any():
        text += " on average"
    return text
