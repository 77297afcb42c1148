"""Renders two agents on the same seeds, for `compare` and `repair`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from whyrl.core.episode import Window
from whyrl.core.evidence import Estimate
from whyrl.evaluation.pairing import Pairing, find_first_difference
from whyrl.reporting.charts import create_scatter_chart
from whyrl.reporting.document import Section, Table, to_json_value
from whyrl.reporting.player import FRAMES_CAPTION, build_player, build_track, format_frames_cell
from whyrl.reporting.sentences import (
    describe_failure_rule,
    format_count,
    format_interval,
    format_number,
    format_state,
)
from whyrl.results.comparison import TITLES
from whyrl.results.pairing import (
    MIN_FAILURE_SEED_COUNT,
    MIN_RETURN_SEED_COUNT,
    OutcomeChange,
    classify_outcome_changes,
    compute_max_unobserved_rate,
    estimate_failure_rates,
    estimate_returns,
    has_too_few_seeds,
)
from whyrl.runners.rendering import VideoClip

#: The two video clips of each rendered seed, by episode index.
type PairedClips = Mapping[int, Sequence[VideoClip]]


def describe_change(pairing: Pairing) -> str:
    """Return a clause with the mean return and the failure rate of both agents in `pairing`."""
    old_return = format_number(pairing.old.returns.mean())
    new_return = format_number(pairing.new.returns.mean())
    text = f"mean return from {old_return} to {new_return}"
    if not pairing.rule.expression:
        return f"{text}, failures unknown"
    old_rate, new_rate = pairing.failed.mean(axis=1)
    return f"{text}, failures from {old_rate:.1%} to {new_rate:.1%}"


def describe_basis(pairing: Pairing, seed_noun: str) -> str:
    """Return the evidence in `pairing`, whose seeds are called `seed_noun`, such as "unseen seed"."""
    text = (
        f"Measured on {format_count(len(pairing.old), seed_noun)}: "
        f"the return changed by {_format_estimate(pairing.return_change)}."
    )
    if pairing.rule.expression:
        text += f" {len(pairing.fixed):,} were fixed and {len(pairing.broken):,} broken."
    if has_too_few_seeds(pairing):
        text += (
            f" Confirming a change takes at least {MIN_RETURN_SEED_COUNT} seeds for the return, "
            f"and {MIN_FAILURE_SEED_COUNT} for the failure rate."
        )
    return text


def list_definitions(pairing: Pairing) -> list[str]:
    """Return what the seeds of `pairing` can miss, and what counts as a failure."""
    lines = []
    if (rate := compute_max_unobserved_rate(pairing)) is not None:
        lines.append(
            f"{len(pairing.old):,} seeds can miss an outcome that occurs in up to {rate:.1%} of episodes, "
            "and the interval of the return does not allow for its size."
        )
    return [*lines, describe_failure_rule(pairing.rule.expression)]


def serialize_pairing(pairing: Pairing) -> dict[str, Any]:
    """Return the JSON fields of `pairing`. With no failure rule, those about failures are null."""
    has_rule = bool(pairing.rule.expression)
    fields: dict[str, Any] = {"failure": pairing.rule.expression}
    for name, episodes, failed in zip(
        ("old", "new"), (pairing.old, pairing.new), pairing.failed, strict=True
    ):
        fields[name] = {
            "mean_return": float(episodes.returns.mean()),
            "failure_rate": float(failed.mean()) if has_rule else None,
            "origin": dict(episodes.origin),
        }
    return fields | {
        "return_change": {
            name: value if math.isfinite(value) else None
            for name, value in pairing.return_change._asdict().items()
        },
        "failure_change": to_json_value(pairing.failure_change) if has_rule else None,
        "fixed": [pairing.old[index].seed for index in pairing.fixed],
        "broken": [pairing.old[index].seed for index in pairing.broken],
        "episodes": [_serialize_pair(pairing, index) for index in range(len(pairing.old))],
    }


def build_pairing_sections(pairing: Pairing, clips: PairedClips, order: Sequence[int]) -> list[Section]:
    """Return the summary, the player and the table of episodes.

    Args:
        pairing: The episodes of both agents.
        clips: The video clips of the seeds that were rendered.
        order: All episode indices, in the order in which to list them.
    """
    changes = classify_outcome_changes(pairing)
    tracks = (_build_pair_track(pairing, index, changes.get(index), clips.get(index)) for index in order)
    return [
        Section(
            "Old and new",
            table=_build_summary_table(pairing),
            exhibits=[_build_scatter_chart(pairing, order)],
        ),
        Section("Episode", exhibits=build_player(tracks), printed=0),
        Section(
            "Episodes", table=build_episode_table(pairing, clips, order), caption=FRAMES_CAPTION, printed=0
        ),
    ]


def build_episode_table(pairing: Pairing, clips: PairedClips, order: Sequence[int]) -> Table:
    """Return a table with a row for each seed. The arguments are those of `build_pairing_sections`."""
    changes = classify_outcome_changes(pairing)
    rows = [
        [
            pairing.old[index].name,
            format_number(pairing.old[index].total_reward),
            format_number(pairing.new[index].total_reward),
            str(changes.get(index, "")),
            _describe_first_difference(pairing, index),
            format_frames_cell(clips.get(index)),
        ]
        for index in order
    ]
    return Table(("episode", "old", "new", "outcome", "first different decision", "frames"), rows)


def _serialize_pair(pairing: Pairing, index: int) -> dict[str, Any]:
    old_episode = pairing.old[index]
    new_episode = pairing.new[index]
    old_failed, new_failed = pairing.failed[:, index].tolist() if pairing.rule.expression else (None, None)
    return {
        "seed": old_episode.seed,
        "old_return": old_episode.total_reward,
        "new_return": new_episode.total_reward,
        "old_failed": old_failed,
        "new_failed": new_failed,
        "first_difference": find_first_difference(old_episode, new_episode),
    }


def _format_estimate(estimate: Estimate) -> str:
    """Return `estimate` with its interval, or alone if too few seeds left the interval unbounded."""
    return format_interval(estimate) if math.isfinite(estimate.low) else format_number(estimate.value)


def _build_summary_table(pairing: Pairing) -> Table:
    return_cells = [_format_estimate(estimate) for estimate in estimate_returns(pairing)]
    rates = estimate_failure_rates(pairing)
    failure_cells = [format_interval(rate, ".1%") for rate in rates] if rates else ["unknown"] * 3
    rows = [["return", *return_cells], ["failures", *failure_cells]]
    return Table(("95% intervals", "old", "new", "change"), rows)


def _build_scatter_chart(pairing: Pairing, order: Sequence[int]) -> dict[str, Any]:
    changes = classify_outcome_changes(pairing)
    unchanged_label = "same outcome" if pairing.rule.expression else "outcome unknown"
    series = {}
    for change in (None, *OutcomeChange):
        indices = [index for index in order if changes.get(index) is change]
        old_returns = pairing.old.returns[indices].round(3).tolist()
        new_returns = pairing.new.returns[indices].round(3).tolist()
        series[change.value if change else unchanged_label] = (old_returns, new_returns)
    return create_scatter_chart("old agent's return", "new agent's return", series)


def _describe_first_difference(pairing: Pairing, index: int) -> str:
    step = find_first_difference(pairing.old[index], pairing.new[index])
    if step is None:
        return "none"
    old_action = pairing.old.action.format_action(pairing.old[index].actions[step])
    new_action = pairing.old.action.format_action(pairing.new[index].actions[step])
    return f'step {step}: "{old_action}", now "{new_action}"'


def _build_pair_track(
    pairing: Pairing, index: int, change: OutcomeChange | None, clips: Sequence[VideoClip] | None
) -> dict[str, Any]:
    old_episode = pairing.old[index]
    new_episode = pairing.new[index]
    subject = old_episode.name.capitalize()
    if change:
        subject += f" is {change}"
    lines = [
        f"{subject}: return from {format_number(old_episode.total_reward)} "
        f"to {format_number(new_episode.total_reward)}."
    ]
    bands = {}
    if (step := find_first_difference(old_episode, new_episode)) is not None:
        lines.append(f"The first different decision is at {_describe_first_difference(pairing, index)}.")
        lines.append(f"Both saw {format_state(old_episode, step, pairing.old.observation)}.")
        bands["first difference"] = Window(step, step + 1)
    if not clips:
        old_title, new_title = TITLES
        clips = [VideoClip(old_title, old_episode, {}), VideoClip(new_title, new_episode, {})]
    return build_track(lines, clips, pairing.old, bands)
