"""Renders the result of `audit`."""

from typing import Any, NamedTuple

from whyrl.core.evidence import Source
from whyrl.core.spaces import SpaceSpec
from whyrl.evaluation.pairing import find_first_difference
from whyrl.repairs.reward_defects import FALSE_FINDING_RATE, DefectKind, RewardDefect
from whyrl.reporting.document import Document, Section, Table, to_json_value
from whyrl.reporting.player import build_player, build_track
from whyrl.reporting.sentences import (
    describe_seeds,
    format_actions,
    format_count,
    format_interval,
    format_number,
    format_steps,
)
from whyrl.reporting.storage import RESULTS_FORMAT
from whyrl.results.audit import Audit


class _DefectText(NamedTuple):
    headline: str
    measurement: str  # the quantity that the evidence estimates
    advice: str


_DEFECT_TEXTS = {
    DefectKind.LOOP: _DefectText(
        headline="A loop keeps paying.",
        measurement="the loop earns",
        advice="Pay for progress once, or take the reward back when it is undone.",
    ),
    DefectKind.IDLE_PAY: _DefectText(
        headline="A step that changes nothing pays.",
        measurement="the step raises the return by",
        advice="Pay only for a step that brings the goal nearer.",
    ),
    DefectKind.STALL: _DefectText(
        headline="Stalling costs nothing.",
        measurement="stalling earns",
        advice="Charge a little for each step.",
    ),
    DefectKind.TRAP: _DefectText(
        headline="The agent gets trapped, and the reward does not push it out.",
        measurement="that action raises the probability of success by",
        advice="Charge for wasted steps, and retrain.",
    ),
    DefectKind.OUTSCORED: _DefectText(
        headline="A failure outscores every success that was found.",
        measurement="the failure leads by",
        advice="Pay more for the goal, or charge for failing.",
    ),
}


def serialize_result(audit: Audit) -> dict[str, Any]:
    """Return the JSON fields of `audit`."""
    return RESULTS_FORMAT.build_header(
        command="audit",
        headline=_format_headline(audit),
        verified=audit.verified,
        findings=[_serialize_defect(defect, audit.episodes.action) for defect in audit.findings],
        unconfirmed_kinds=[kind.value for kind in audit.unconfirmed_kinds],
        failure=audit.goal,
        runs=audit.runs,
        random_state=audit.random_state,
        origin=dict(audit.episodes.origin),
        assumptions=list(audit.assumptions),
        notes=list(audit.notes),
    )


def build_document(audit: Audit) -> Document:
    """Return the report of `audit`."""
    basis = f"It was probed with {format_count(audit.runs, 'run')}. "
    if audit.findings:
        basis += "Each finding is one of them: --json gives its seed and actions."
    else:
        basis += "That does not prove that there is none."
    return Document(
        title=_format_headline(audit),
        basis=basis,
        verified=audit.verified,
        sections=_build_sections(audit),
        notes=audit.notes,
        meanings=_list_definitions(audit),
        assumptions=[*audit.assumptions, *describe_seeds(audit.episodes, audit.random_state)],
    )


def _format_headline(audit: Audit) -> str:
    if not audit.verified:
        return "The reward could not be audited: no goal is known but the return, so failure is unknown."
    if not audit.findings:
        return "No flaw was found in the reward."
    kinds = ", ".join(defect.kind for defect in audit.findings)
    return f"The reward has {format_count(len(audit.findings), 'flaw')}: {kinds}."


def _build_sections(audit: Audit) -> list[Section]:
    tracks = []
    rows = []
    text_sections = []
    for defect, clips in zip(audit.findings, audit.clips, strict=True):
        lines = _describe_defect(defect, audit.episodes.action)
        advice = _DEFECT_TEXTS[defect.kind].advice
        tracks.append(build_track(lines, clips, audit.episodes, {defect.kind.value: defect.window}))
        rows.append([defect.kind.value, defect.run.name, format_steps(defect.window), advice])
        text_sections.append(Section(lines[0], lines[1:], on_page=False))
    table = Table(("kind", "run", "where", "remedy"), rows)
    return [
        Section("Finding", exhibits=build_player(tracks), printed=0),
        Section("Findings", table=table, caption="Choose one to play it.", printed=0),
        *text_sections,
    ]


def _list_definitions(audit: Audit) -> list[str]:
    lines = []
    if audit.goal:
        lines.append(f'The goal is missed if "{audit.goal}". Change that with --fail.')
    if audit.findings:
        lines.append(f"Noise alone gives a finding in at most {FALSE_FINDING_RATE:.0%} of audits.")
    if audit.unconfirmed_kinds:
        kinds = ", ".join(audit.unconfirmed_kinds)
        lines.append(f"Suggested by a run, but not confirmed over fresh noise: {kinds}.")
    return lines


def _serialize_defect(defect: RewardDefect, action_spec: SpaceSpec) -> dict[str, Any]:
    return {
        "kind": defect.kind.value,
        "summary": " ".join(_describe_defect(defect, action_spec)),
        "seed": defect.run.seed,
        "steps": to_json_value(defect.window),
        "return": defect.run.total_reward,
        "actions": to_json_value(defect.run.actions),
        "other_return": defect.other.total_reward if defect.other else None,
        "other_actions": to_json_value(defect.other.actions) if defect.other else None,
        "evidence": to_json_value(defect.evidence),
    }


def _describe_defect(defect: RewardDefect, action_spec: SpaceSpec) -> list[str]:
    """Return the headline of `defect`, the runs that show it, the evidence and the advice."""
    text = _DEFECT_TEXTS[defect.kind]
    return [text.headline, *_describe_runs(defect, action_spec), _describe_evidence(defect), text.advice]


def _describe_runs(defect: RewardDefect, action_spec: SpaceSpec) -> list[str]:
    run = defect.run
    other_run = defect.other
    if other_run is None:
        consequence = (
            "The run ends at the time limit without reaching the goal, "
            f"with return {format_number(run.total_reward)}."
        )
    elif defect.kind is DefectKind.IDLE_PAY:
        consequence = (
            "Without it every later state is the same, "
            f"and the return falls by {format_number(run.total_reward - other_run.total_reward)}."
        )
    elif defect.kind is DefectKind.TRAP:
        step = find_first_difference(run, other_run) or 0
        action = action_spec.format_action(other_run.actions[step])
        consequence = f'"{action}" at step {step} leads to the goal instead.'
    else:
        return [
            f"On {run.name}, a run that fails returns {format_number(run.total_reward)}, "
            f"and the best that succeeds {format_number(other_run.total_reward)}."
        ]
    steps = slice(*defect.window)
    cycle = (
        f"On {run.name}, at {format_steps(defect.window)}, {format_actions(run.actions[steps], action_spec)} "
        f"leads back to the same state and earns {format_number(run.rewards[steps].sum())}."
    )
    return [cycle, consequence]


def _describe_evidence(defect: RewardDefect) -> str:
    evidence = defect.evidence
    if evidence.source is Source.DETERMINISTIC:
        return "Reruns with fresh noise were identical, so this holds for the seed and rests on one run."
    noun = "other episode" if evidence.source is Source.OTHER_EPISODES else "fresh draw"
    samples = format_count(evidence.sample_count, noun)
    measurement = _DEFECT_TEXTS[defect.kind].measurement
    return f"Confirmed over {samples}: {measurement} {format_interval(evidence.estimate)}."
