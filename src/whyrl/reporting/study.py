"""Renders the result of `explain`. One finding is rendered by the `finding_*` modules."""

from typing import Any

from whyrl.analysis.cause import Cause
from whyrl.analysis.failure_groups import FailureGroup
from whyrl.analysis.finding import Finding
from whyrl.core.evidence import Status
from whyrl.reporting.document import Document, Section, Table, to_json_value
from whyrl.reporting.finding_json import serialize_finding
from whyrl.reporting.finding_text import describe_finding, format_finding_headline
from whyrl.reporting.finding_track import build_finding_track
from whyrl.reporting.player import FRAMES_CAPTION, build_player, format_frames_cell
from whyrl.reporting.sentences import (
    describe_episodes,
    describe_failure_rule,
    describe_seeds,
    format_count,
    format_steps,
)
from whyrl.reporting.storage import RESULTS_FORMAT
from whyrl.reporting.tables import (
    EPISODE_HEADER,
    RRD_DEFINITION,
    build_fidelity_table,
    build_rrd_exhibits,
    format_episode_cells,
)
from whyrl.results.finding_details import classify_cause, get_failure_window
from whyrl.results.study import Study

_MAX_PRINTED_FINDINGS = 5
_MAX_PRINTED_EPISODES = 20
_MAX_GROUP_EXAMPLES = 3
_OPEN_LOOP_NOTE = (
    "Open-loop: no agent was given, so reruns go on with the logged actions and cannot react. "
    "The results describe those actions, not the agent. Add --agent to test the agent."
)


def format_headline(study: Study) -> str:
    """Return a sentence on the worst episode of `study`, after an overview if it has several."""
    worst_finding = study.sorted_findings[0]
    worst_headline = format_finding_headline(study, worst_finding)
    if len(study.findings) == 1:
        return worst_headline if study.failure else f"{worst_headline} Whether it failed is unknown."
    failed = [finding.failed for finding in study.findings]
    overview = describe_episodes(study.episodes, failed, study.failure)
    if study.failure and not worst_finding.failed:
        return overview
    return f"{overview} {worst_headline}"


def serialize_result(study: Study) -> dict[str, Any]:
    """Return the JSON fields of `study`."""
    claims = {
        kind: {status.value: count for status, count in counts.items()}
        for kind, counts in study.count_claims().items()
    }
    return RESULTS_FORMAT.build_header(
        command="explain",
        headline=format_headline(study),
        method=study.method,
        verified=study.verified,
        open_loop=study.is_open_loop,
        claims=claims,
        branches=study.branches,
        simulator_steps=study.simulator_steps,
        failure=study.failure,
        random_state=study.random_state,
        origin=dict(study.episodes.origin),
        assumptions=list(study.assumptions),
        notes=_list_notes(study),
        fit=study.fit,
        failure_model=to_json_value(study.failure_model.evidence) if study.failure_model else None,
        fidelity=to_json_value(study.fidelity),
        groups=[_serialize_group(study, number, group) for number, group in enumerate(study.groups, 1)],
        episodes=[serialize_finding(study, finding) for finding in study.findings],
    )


def build_document(study: Study) -> Document:
    """Return the report of `study`."""
    definitions = [describe_failure_rule(study.failure)]
    if study.risk_description:
        definitions.append(study.risk_description)
    return Document(
        title=format_headline(study),
        basis=_describe_basis(study),
        verified=study.verified,
        sections=_build_sections(study),
        notes=_list_notes(study),
        meanings=definitions,
        assumptions=[*study.assumptions, *describe_seeds(study.episodes, study.random_state)],
    )


def _build_sections(study: Study) -> list[Section]:
    has_several_episodes = len(study.findings) > 1
    table = _build_episode_table(study)
    group_lines = [_describe_group(study, number, group) for number, group in enumerate(study.groups, 1)]
    tracks = (build_finding_track(study, finding) for finding in study.sorted_findings)
    page_sections = [
        Section("Episode", exhibits=build_player(tracks), printed=0),
        Section(
            "Episodes, worst first",
            group_lines,
            table if has_several_episodes else None,
            caption=FRAMES_CAPTION,
            printed=0,
            line_groups=[str(number) for number in range(1, len(study.groups) + 1)],
        ),
    ]
    text_sections = []
    for finding in _select_printed_findings(study):
        headline, *lines = describe_finding(study, finding)
        text_sections.append(Section(headline if has_several_episodes else "Evidence", lines, on_page=False))
    text_sections += [
        Section("Failure groups", group_lines, on_page=False),
        Section(
            "Episodes, worst first",
            table=table.drop_column("frames"),
            printed=_MAX_PRINTED_EPISODES if has_several_episodes else 0,
            on_page=False,
        ),
    ]
    return [*page_sections, *text_sections, _build_fidelity_section(study)]


def _select_printed_findings(study: Study) -> list[Finding]:
    """Return the worst failures, or the worst episode if none failed, or the worst episodes with no rule."""
    findings = study.sorted_findings[:_MAX_PRINTED_FINDINGS]
    if not study.failure:
        return findings
    return [finding for finding in findings if finding.failed] or findings[:1]


def _build_fidelity_section(study: Study) -> Section:
    rrds = {score.method: score.rrd for score in study.fidelity}
    controls = [score.method for score in study.fidelity[1:]]
    return Section(
        "Fidelity",
        table=build_fidelity_table(study.fidelity),
        exhibits=build_rrd_exhibits(rrds, controls),
        caption=RRD_DEFINITION,
    )


def _describe_basis(study: Study) -> str:
    unverified_count = sum(not finding.verified for finding in study.findings)
    if unverified_count == len(study.findings):
        return f"Unverified, with no claim confirmed: {_describe_unverified_method(study)}"
    experiment = "open-loop experiment" if study.is_open_loop else "experiment"
    cost = format_count(study.branches, "simulator branch")
    basis = f"Confirmed by {experiment}: {_format_claim_counts(study)}, in {cost}."
    if unverified_count:
        basis += f" {unverified_count:,} of the episodes are unverified: {_describe_unverified_method(study)}"
    return basis


def _describe_unverified_method(study: Study) -> str:
    text = f"no experiment backs the importance, which is by the {study.logs_method} method."
    if study.fit and study.fit.get("r2"):
        text += (
            f" Its model of returns has R² {study.fit['r2']:.2f} on {study.fit['validation_episodes']} "
            "held-out episodes."
        )
    return text


def _format_claim_counts(study: Study) -> str:
    """Return a list such as "2 of 3 causes (1 untested), 4 of 4 critical windows"."""
    parts = []
    for kind, counts in study.count_claims().items():
        tested_count = counts[Status.CONFIRMED] + counts[Status.NOT_CONFIRMED]
        if not tested_count:
            continue
        noun = kind.replace("_", " ").removesuffix("s")
        part = f"{counts[Status.CONFIRMED]:,} of {format_count(tested_count, noun)}"
        if counts[Status.UNTESTED]:
            part += f" ({counts[Status.UNTESTED]:,} untested)"
        parts.append(part)
    return ", ".join(parts) or "nothing"


def _list_notes(study: Study) -> list[str]:
    notes = list(study.notes)
    if study.is_open_loop:
        notes.append(_OPEN_LOOP_NOTE)
    if findings := study.budget_limited_findings:
        advice = f"raise --budget above {max(study.budget or 0, study.branches):,}"
        if len(study.findings) > 1:
            advice = f"run one alone, as in --seeds {findings[0].episode.seed}, or {advice}"
        notes.append(f"The budget left {format_count(len(findings), 'failure')} without a cause: {advice}.")
    return notes


def _format_label(value: Cause | Status | None) -> str:
    return "" if value is None else value.replace("_", " ")


def _describe_group(study: Study, number: int, group: FailureGroup) -> str:
    rule = group.ending
    text = f"Group {number}: {format_count(len(group.episodes), 'failure')} {group.kind}"
    if rule.region.terms:
        text += (
            f", with {rule.region.describe(study.episodes.observation)} at the end (true of "
            f"{rule.group_fraction:.0%} of them, and {rule.other_fraction:.0%} of the rest)"
        )
    cause_counts = study.count_causes(group).most_common()
    causes = ", ".join(f"{_format_label(cause)} {count:,}" for cause, count in cause_counts)
    examples = ", ".join(episode.name for episode in group.episodes[:_MAX_GROUP_EXAMPLES])
    return f"{text}. Causes: {causes}. Worst: {examples}."


def _serialize_group(study: Study, number: int, group: FailureGroup) -> dict[str, Any]:
    observation_spec = study.episodes.observation
    critical_rule = study.fit_critical_rule(group)
    return {
        "count": len(group.episodes),
        "summary": _describe_group(study, number, group),
        "kind": group.kind,
        "causes": {_format_label(cause): count for cause, count in study.count_causes(group).items()},
        "terminated": group.episodes[0].terminated,
        "critical": critical_rule.region.describe(observation_spec) if critical_rule else None,
        "ending": group.ending.region.describe(observation_spec),
        "ids": [episode.id for episode in group.episodes],
        "seeds": [episode.seed for episode in group.episodes],
    }


def _build_episode_table(study: Study) -> Table:
    rows = []
    for finding in study.sorted_findings:
        window = get_failure_window(finding)
        rows.append(
            [
                *format_episode_cells(finding.episode, finding.failed if study.failure else None),
                _format_label(classify_cause(finding)),
                format_steps(window) if window else "",
                finding.ending.kind,
                str(study.group_numbers.get(finding.episode, "")),
                _format_critical_cell(finding),
                format_frames_cell(study.clips.get(finding.episode)),
            ]
        )
    header = (*EPISODE_HEADER, "cause", "when", "ending", "group", "most sensitive", "frames")
    table = Table(header, rows)
    for column in ("cause", "when", "group", "most sensitive"):
        if not any(row[header.index(column)] for row in rows):
            table = table.drop_column(column)
    return table


def _format_critical_cell(finding: Finding) -> str:
    if finding.critical is None:
        return ""
    parts = [format_steps(finding.critical)]
    if finding.member:
        parts.append(finding.member)
    if finding.critical_status is not Status.CONFIRMED:
        parts.append(_format_label(finding.critical_status))
    return ", ".join(parts)
