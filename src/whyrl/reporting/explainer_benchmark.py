"""Renders the result of `bench`, for explainers."""

from collections.abc import Mapping, Sequence
from typing import Any

from whyrl.evaluation.explainer_benchmark import FILTER_SHARES, WINDOW_MULTIPLES, ExplainerScore
from whyrl.reporting.charts import create_line_chart
from whyrl.reporting.document import Document, Section, Table, to_json_value
from whyrl.reporting.sentences import describe_seeds, format_count, format_interval
from whyrl.reporting.storage import RESULTS_FORMAT
from whyrl.reporting.tables import RRD_DEFINITION, build_rrd_exhibits
from whyrl.results.explainer_benchmark import ExplainerBenchmarkResult

_DEFINITIONS = (
    RRD_DEFINITION,
    "L1 is the distance between two runs' importances, per step; overlap is that of their windows.",
    "Brackets hold 95% intervals over episodes.",
)
_HEADER = ("method", "RRD", "worst run", "of ceiling", "L1", "overlap", "fit s", "explain s", "steps")


def serialize_result(result: ExplainerBenchmarkResult) -> dict[str, Any]:
    """Return the JSON fields of `result`."""
    return RESULTS_FORMAT.build_header(
        command="bench",
        **result.settings,
        seeds=[episode.seed for episode in result.episodes],
        origin=dict(result.episodes.origin),
        filter_shares=FILTER_SHARES,
        window_multiples=WINDOW_MULTIPLES,
        methods=to_json_value(result.records),
        assumptions=list(result.assumptions),
        notes=list(result.notes),
    )


def build_document(result: ExplainerBenchmarkResult) -> Document:
    """Return the report of `result`."""
    rrds = {record.method: record.rrd for record in result.records}
    table = Table(_HEADER, [_format_row(record) for record in result.records])
    ablated_records = [record for record in result.records if record.by_filter]
    rrds_by_filter = {record.method: record.by_filter for record in ablated_records}
    rrds_by_window = {record.method: record.by_window for record in ablated_records}
    return Document(
        title=_format_headline(result),
        basis=_describe_basis(result),
        verified=True,
        sections=[
            Section("Fidelity", exhibits=build_rrd_exhibits(rrds, result.control_methods), printed=0),
            Section("Fidelity, stability and efficiency", table=table),
            _build_ablation_section("share of steps kept", FILTER_SHARES, "{:.0%}", rrds_by_filter),
            _build_ablation_section("multiple of the window", WINDOW_MULTIPLES, "{}x", rrds_by_window),
        ],
        notes=result.notes,
        meanings=_DEFINITIONS,
        assumptions=[*result.assumptions, *describe_seeds(result.episodes, result.settings["random_state"])],
    )


def _format_headline(result: ExplainerBenchmarkResult) -> str:
    best = result.best_record
    if best is None:
        return "No method has an RRD: none ran, or random actions never moved the return."
    return f"The highest fidelity is {best.method}'s: RRD {format_interval(best.rrd, '.2f')}."


def _describe_basis(result: ExplainerBenchmarkResult) -> str:
    settings = result.settings
    return (
        f"Each method was fitted on {settings['fit_episodes']:,} other episodes "
        f"and scored on {len(result.episodes):,}, "
        f"with {format_count(settings['runs'], 'run')} and {format_count(settings['draws'], 'fresh draw')}."
    )


def _format_row(record: ExplainerScore) -> list[str]:
    cells = {"method": record.method, "RRD": format_interval(record.rrd, ".2f")}
    if len(record.rrd_by_run) > 1:
        cells["worst run"] = f"{min(record.rrd_by_run):.2f}"
    if record.share_of_ceiling:
        cells["of ceiling"] = f"{record.share_of_ceiling.value:.0%}"
    if record.stability:
        cells["L1"] = f"{record.stability.distance.value:.2f}"
        cells["overlap"] = f"{record.stability.overlap.value:.0%}"
    if record.explain_seconds > 0:
        cells["fit s"] = f"{record.fit_seconds:.2f}"
        cells["explain s"] = f"{record.explain_seconds:.2f}"
        cells["steps"] = f"{record.simulator_steps:,.0f}"
    return [cells.get(column, "") for column in _HEADER]


def _build_ablation_section(
    setting: str, values: Sequence[float], value_format: str, rrds: Mapping[str, Sequence[float | None]]
) -> Section:
    """Return a table and a chart of `rrds`, which holds each method's RRD at each of a setting's `values`."""
    rows = [
        [method, *("" if rrd is None else f"{rrd:.2f}" for rrd in method_rrds)]
        for method, method_rrds in rrds.items()
    ]
    table = Table(("method", *map(value_format.format, values)), rows)
    series = {method: (values, method_rrds) for method, method_rrds in rrds.items()}
    exhibits = [create_line_chart(setting, "RRD", series)] if series else []
    return Section(f"RRD by the {setting}", table=table, exhibits=exhibits)
