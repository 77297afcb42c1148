"""Renders the result of `repair`."""

from typing import Any

from whyrl.evaluation.pairing import FALSE_POSITIVE_RATE
from whyrl.repairs.patching import Trial
from whyrl.reporting.charts import create_line_chart
from whyrl.reporting.document import Document, Section, Table, to_json_value
from whyrl.reporting.pairing import (
    build_pairing_sections,
    describe_basis,
    describe_change,
    list_definitions,
    serialize_pairing,
)
from whyrl.reporting.sentences import describe_seeds, format_count, format_interval
from whyrl.reporting.storage import RESULTS_FORMAT
from whyrl.results.repair import RepairResult, sort_by_improvement


def serialize_result(result: RepairResult) -> dict[str, Any]:
    """Return the JSON fields of `result`."""
    return RESULTS_FORMAT.build_header(
        command="repair",
        headline=_format_headline(result),
        method=result.method,
        improved=result.improved,
        false_positive_rate=FALSE_POSITIVE_RATE,
        kept_files=[path.name for path in result.kept_files],
        verified=True,
        rules=result.rules,
        trials=[
            {"rule": _describe_rule(result, trial), "gain": to_json_value(trial.gain), "kept": trial.kept}
            for trial in result.trials
        ],
        curve=to_json_value(result.curve),
        simulator_steps=result.steps,
        random_state=result.random_state,
        assumptions=list(result.assumptions),
        notes=list(result.notes),
        **serialize_pairing(result.pairing),
    )


def build_document(result: RepairResult) -> Document:
    """Return the report of `result`."""
    pairing = result.pairing
    basis = describe_basis(pairing, "unseen seed")
    if not result.improved:
        basis = f"The best try is shown. {basis}"
    error_rate = (
        f"A repair that is no better is reported as a gain in at most {FALSE_POSITIVE_RATE:.0%} of runs"
    )
    if pairing.attempt_count > 1:
        error_rate += ", which the two methods share"
    return Document(
        title=_format_headline(result),
        basis=basis,
        verified=True,
        sections=[
            Section("Rules, of which the first that holds is followed", result.rules),
            *build_pairing_sections(pairing, result.clips, sort_by_improvement(pairing)),
            _build_trial_section(result),
            _build_training_section(result),
        ],
        notes=result.notes,
        meanings=[f"{error_rate}.", *list_definitions(pairing)],
        assumptions=[
            f"The repair took {result.steps:,} simulator steps.",
            *result.assumptions,
            *describe_seeds(pairing.old, result.random_state, "Unseen seeds"),
        ],
    )


def _format_headline(result: RepairResult) -> str:
    if result.improved:
        subject = "Retraining"
        if result.method != "retrain":
            subject = f"A patch of {format_count(len(result.rules), 'rule')}"
        return f"{subject} helped: {describe_change(result.pairing)}."
    if not result.kept_files:
        return "Nothing helped, so the agent is handed back unchanged."
    paths = " and ".join(map(str, result.kept_files))
    return f"Nothing helped, so no agent was written. Kept from an earlier run: {paths}."


def _describe_rule(result: RepairResult, trial: Trial) -> str:
    episodes = result.pairing.old
    return trial.rule.describe(episodes.observation, episodes.action)


def _build_trial_section(result: RepairResult) -> Section:
    rows = [
        [_describe_rule(result, trial), format_interval(trial.gain), "yes" if trial.kept else "no"]
        for trial in result.trials
    ]
    caption = (
        "Each on fresh seeds, on top of those kept before it. "
        "A failure costs one standard deviation of return."
    )
    return Section("Rules tried", table=Table(("rule", "gain", "kept"), rows), caption=caption, printed=0)


def _build_training_section(result: RepairResult) -> Section:
    exhibits = []
    if result.curve:
        step_counts, mean_returns = zip(*result.curve, strict=True)
        series = {"on the selection seeds": (step_counts, mean_returns)}
        exhibits.append(create_line_chart("simulator steps", "mean return", series))
    return Section("Training", exhibits=exhibits, printed=0)
