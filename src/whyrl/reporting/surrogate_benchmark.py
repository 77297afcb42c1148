"""Renders the result of `bench --surrogates`."""

from typing import Any

from whyrl.reporting.charts import create_bar_chart
from whyrl.reporting.document import Document, Exhibit, Section, Table, to_json_value
from whyrl.reporting.sentences import describe_failure_rule, describe_seeds, format_interval, format_number
from whyrl.reporting.storage import RESULTS_FORMAT
from whyrl.reporting.tables import build_agreement_chart, get_agreement_label
from whyrl.results.surrogate_benchmark import SurrogateBenchmarkResult


def serialize_result(result: SurrogateBenchmarkResult) -> dict[str, Any]:
    """Return the JSON fields of `result`."""
    return RESULTS_FORMAT.build_header(
        command="bench",
        surrogates=to_json_value(result.entries),
        agreement_on="action_bins" if result.is_binned else "actions",
        played=result.played,
        failure=result.failure,
        random_state=result.random_state,
        origin=dict(result.episodes.origin),
        assumptions=list(result.assumptions),
        notes=list(result.notes),
    )


def build_document(result: SurrogateBenchmarkResult) -> Document:
    """Return the report of `result`."""
    return Document(
        title=_format_headline(result),
        basis=f"All learned from the same data, and each played the same {result.played} new seeds.",
        verified=True,
        sections=[Section("Surrogates", table=_build_table(result), exhibits=_build_charts(result))],
        notes=result.notes,
        meanings=[
            "A win is an episode that has not failed. Brackets hold 95% intervals.",
            describe_failure_rule(result.failure),
        ],
        assumptions=[*result.assumptions, *describe_seeds(result.episodes, result.random_state)],
    )


def _format_headline(result: SurrogateBenchmarkResult) -> str:
    best = result.best_entry
    assert best.agreement is not None
    return (
        f"{best.method} has the highest {get_agreement_label(result.is_binned)}, "
        f"{best.agreement.value:.2%} of unseen steps. It returns {format_number(best.mean_return.value)} "
        f"where the teacher returns {format_number(result.teacher_entry.mean_return.value)}."
    )


def _build_table(result: SurrogateBenchmarkResult) -> Table:
    rows = [
        [
            entry.method,
            format_interval(entry.mean_return),
            format_interval(entry.win_rate, ".1%") if entry.win_rate else "unknown",
            format_interval(entry.agreement, ".2%") if entry.agreement else "",
            entry.size or "",
        ]
        for entry in result.entries
    ]
    return Table(("policy", "return", "wins", get_agreement_label(result.is_binned), "size"), rows)


def _build_charts(result: SurrogateBenchmarkResult) -> list[Exhibit]:
    agreements = {entry.method: entry.agreement for entry in result.entries if entry.agreement}
    returns = {entry.method: entry.mean_return for entry in result.entries}
    baselines = [method for method in returns if method != "BET"]
    teacher_return = result.teacher_entry.mean_return.value
    return [
        build_agreement_chart(agreements, result.is_binned, baselines),
        create_bar_chart("mean return (the line is the teacher's)", returns, baselines, teacher_return),
    ]
