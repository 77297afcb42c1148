"""Renders the result of `compare`."""

from typing import Any

from whyrl.evaluation.pairing import FALSE_POSITIVE_RATE, Verdict
from whyrl.reporting.document import Document, Section
from whyrl.reporting.pairing import (
    build_episode_table,
    build_pairing_sections,
    describe_basis,
    describe_change,
    list_definitions,
    serialize_pairing,
)
from whyrl.reporting.sentences import describe_seeds
from whyrl.reporting.storage import RESULTS_FORMAT
from whyrl.results.comparison import Comparison

_MAX_PRINTED_EPISODES = 8
_HEADLINES = {
    Verdict.TOO_FEW_SEEDS: "Too few seeds to tell whether the new agent is better or worse",
    Verdict.REGRESSED: "The new agent has regressed",
    Verdict.WORSE_WITHIN_THRESHOLDS: "The new agent is worse, but not clearly past the thresholds",
    Verdict.BETTER: "The new agent is better",
    Verdict.IDENTICAL: "The new agent acts exactly as the old one on these seeds",
    Verdict.NOT_CONFIRMED: "The new agent is not clearly better or worse",
}


def serialize_result(comparison: Comparison) -> dict[str, Any]:
    """Return the JSON fields of `comparison`."""
    return RESULTS_FORMAT.build_header(
        command="compare",
        headline=_format_headline(comparison),
        verdict=comparison.verdict.value,
        false_positive_rate=FALSE_POSITIVE_RATE,
        regressed=comparison.regressed,
        max_drop=comparison.max_drop,
        max_failure_rise=comparison.max_failure_rise,
        assumptions=list(comparison.assumptions),
        notes=list(comparison.notes),
        **serialize_pairing(comparison.pairing),
    )


def build_document(comparison: Comparison) -> Document:
    """Return the report of `comparison`."""
    pairing = comparison.pairing
    printed_table = build_episode_table(pairing, {}, pairing.indices_by_change).drop_column("frames")
    sections = [
        *build_pairing_sections(pairing, comparison.clips, pairing.indices_by_change),
        Section(
            "Episodes that changed most", table=printed_table, printed=_MAX_PRINTED_EPISODES, on_page=False
        ),
    ]
    return Document(
        title=_format_headline(comparison),
        basis=describe_basis(pairing, "paired seed"),
        verified=comparison.verified,
        sections=sections,
        notes=comparison.notes,
        meanings=[_describe_thresholds(comparison), *list_definitions(pairing)],
        assumptions=[*comparison.assumptions, *describe_seeds(pairing.old)],
    )


def _format_headline(comparison: Comparison) -> str:
    return f"{_HEADLINES[comparison.verdict]}: {describe_change(comparison.pairing)}."


def _describe_thresholds(comparison: Comparison) -> str:
    thresholds = f"a drop in return of more than {comparison.max_drop:g}"
    if comparison.pairing.rule.expression:
        thresholds += f", or a rise in the failure rate of more than {comparison.max_failure_rise:.1%}"
    return (
        f"It has regressed if the whole interval shows {thresholds}. "
        f"An equal agent is reported so in at most {FALSE_POSITIVE_RATE:.0%} of comparisons."
    )
