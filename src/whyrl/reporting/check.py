"""Renders the result of `check` and `record`, which has no report."""

from typing import Any

from whyrl.reporting.document import Table, format_bullets
from whyrl.reporting.sentences import describe_episodes, describe_failure_rule
from whyrl.reporting.tables import EPISODE_HEADER, format_episode_cells, serialize_episode
from whyrl.results.check import Check


def serialize_result(check: Check) -> dict[str, Any]:
    """Return the JSON fields of `check`."""
    episodes = []
    for index, episode in enumerate(check.episodes):
        fields = serialize_episode(episode, check.failed[index])
        fields["terminated"] = episode.terminated
        fields["replays"] = check.replays[index] if check.replays else None
        episodes.append(fields)
    return {
        "assumptions": _list_assumptions(check),
        "failure": check.failure,
        "replays": check.is_replayable,
        "notes": list(check.notes),
        "mean_return": float(check.episodes.returns.mean()),
        "episodes": episodes,
    }


def format_text(check: Check) -> str:
    """Return `check` for a terminal."""
    rows = [
        format_episode_cells(episode, failed if check.failure else None)
        for episode, failed in zip(check.episodes, check.failed, strict=True)
    ]
    summary = [describe_episodes(check.episodes, check.failed, check.failure)]
    if check.is_replayable:
        summary.append("Every episode replays, so explanations can be verified.")
    paragraphs = [
        "Assumptions:\n" + format_bullets(_list_assumptions(check)),
        Table(EPISODE_HEADER, rows).to_text(),
        "\n".join([*summary, *check.notes]),
    ]
    return "\n\n".join(paragraphs)


def _list_assumptions(check: Check) -> list[str]:
    return [*check.assumptions, describe_failure_rule(check.failure)]
