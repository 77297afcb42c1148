"""Renders the result of `distill`."""

from typing import Any

from whyrl.evaluation.agreement import MAX_SHORTFALL, CopyVerdict
from whyrl.reporting.bones import (
    build_bone_table,
    build_gallery,
    build_risk_map,
    build_tree,
    format_bet_action,
    serialize_bones,
)
from whyrl.reporting.document import Document, Section, Table, to_json_value
from whyrl.reporting.sentences import (
    describe_risk,
    describe_seeds,
    format_count,
    format_interval,
    format_number,
)
from whyrl.reporting.storage import RESULTS_FORMAT
from whyrl.reporting.tables import build_agreement_chart, get_agreement_label
from whyrl.results.distillation import Distillation, Moment

_MAX_LISTED_BONES = 256
_MAX_PRINTED_BONES = 8
_MAX_PRINTED_STEPS = 3
_MAX_PERTURBED_FEATURES = 3
#: By `Perturbation.confirmed`.
_CONFIRMATION_PHRASES = {
    True: "confirmed on the agent",
    False: "in BET, but not in the agent",
    None: "in BET; unverified",
}


def serialize_result(result: Distillation) -> dict[str, Any]:
    """Return the JSON fields of `result`."""
    return RESULTS_FORMAT.build_header(
        command="distill",
        headline=_format_headline(result),
        verdict=result.verdict.value,
        method=result.standings[0].method,
        agreement=result.standings[0].agreement.value,
        agreement_on="action_bins" if result.is_binned else "actions",
        size=result.bet.size_,
        verified=result.verified,
        returns=to_json_value(result.returns),
        failure=result.pairing.rule.expression if result.pairing else None,
        failure_rates=result.failure_rates,
        surrogates=to_json_value(result.standings),
        test_episodes=[episode.id for episode in result.test],
        extra_labels=result.extra_labels,
        action_bins=to_json_value(result.bet.codebook_),
        random_state=result.random_state,
        origin=dict(result.training.origin),
        assumptions=[*result.assumptions, *_list_definitions(result)],
        notes=list(result.notes),
        bones=serialize_bones(result),
        error_prone=[_serialize_error_prone_step(result, moment) for moment in result.moments],
    )


def build_document(result: Distillation) -> Document:
    """Return the report of `result`."""
    return Document(
        title=_format_headline(result),
        basis=_describe_basis(result),
        verified=result.verified,
        sections=_build_sections(result),
        notes=result.notes,
        meanings=_list_definitions(result),
        assumptions=[*result.assumptions, *describe_seeds(result.test, result.random_state, "Test seeds")],
    )


def _build_sections(result: Distillation) -> list[Section]:
    located_bones = result.rank_bones()[:_MAX_LISTED_BONES]
    bones = [bone for bone, _, _ in located_bones]
    bone_table = build_bone_table(result, located_bones)
    return [
        Section(
            "Behaviour",
            exhibits=[build_gallery(result, bone_table)],
            caption="The bones that cover most decisions, each shown by a real moment.",
            printed=0,
        ),
        _build_agreement_section(result),
        Section(
            "The backbone",
            table=bone_table,
            exhibits=[build_tree(result, bones)],
            caption=(
                "Width is the share of decisions; click to zoom. A range holds 80% of a bone's decisions."
            ),
            printed=_MAX_PRINTED_BONES,
        ),
        Section(
            "Most error-prone steps",
            [_describe_error_prone_step(result, moment) for moment in result.moments],
            exhibits=[build_risk_map(result, bones)],
            caption="On the map, each dot is a step of an unseen episode, and each cross is a bone.",
            printed=_MAX_PRINTED_STEPS,
        ),
    ]


def _build_agreement_section(result: Distillation) -> Section:
    rows = [
        [score.method, format_interval(score.agreement, ".2%"), f"{score.size:,} {score.unit}"]
        for score in result.standings
    ]
    table = Table(("surrogate", get_agreement_label(result.is_binned), "size"), rows)
    agreements = {score.method: score.agreement for score in result.standings}
    baselines = list(agreements)[1:]
    exhibits = [build_agreement_chart(agreements, result.is_binned, baselines)] if baselines else []
    return Section("Beside the other surrogates", table=table, exhibits=exhibits)


def _format_headline(result: Distillation) -> str:
    if result.returns is None:
        return f"The copy was not run, so whether it works is unknown. {_describe_agreement(result)}"
    outcome = (
        f"returns {format_number(result.returns.surrogate.value)} "
        f"where the agent returns {format_number(result.returns.agent.value)}"
    )
    rates = result.failure_rates
    if rates and any(rates.values()):
        outcome += f", and {rates['surrogate']:.1%} of its episodes fail against {rates['agent']:.1%}"
    if result.verdict is CopyVerdict.NO_CONFIRMED_LOSS:
        return f"The copy {outcome}."
    verdict = "fails" if result.verdict is CopyVerdict.FAILS else "is worse than the agent"
    return f"The copy {verdict}: it {outcome}."


def _describe_agreement(result: Distillation) -> str:
    choice = "takes the agent's action"
    if (bins := result.bet.codebook_) is not None:
        choice = f"picks the agent's action bin, of {len(bins)},"
    return (
        f"With {format_count(result.bet.size_, 'bone')}, BET {choice} at "
        f"{result.standings[0].agreement.value:.1%} of the steps "
        f"of {format_count(len(result.test), 'unseen episode')}."
    )


def _describe_basis(result: Distillation) -> str:
    if result.returns is None:
        return "Unverified: it was learned from logs. Add --agent and --env to run it as the policy."
    text = (
        f"On {result.returns.episodes} new seeds the difference in return is "
        f"{format_interval(result.returns.difference)}."
    )
    if result.failure_rates is None:
        text += " With no failure rule, its failures are unknown."
    return f"{text} {_describe_agreement(result)}"


def _list_definitions(result: Distillation) -> list[str]:
    training_data = format_count(sum(episode.length for episode in result.training), "recorded step")
    if result.extra_labels:
        training_data += f" and {result.extra_labels:,} more states that the agent labelled"
    lines = [f"Every surrogate learned from {training_data}. Brackets hold 95% intervals."]
    if (bins := result.bet.codebook_) is not None:
        lines.append(f"Actions were grouped into {len(bins)} bins by k-means. Agreement means the same bin.")
    if result.verdict is CopyVerdict.FAILS:
        lines.append(
            f"A copy fails if it loses {MAX_SHORTFALL:.0%} of the return, or if its failure rate is "
            f"{100 * MAX_SHORTFALL:.0f} points higher. Its bones describe recorded steps, "
            "but it cannot replace the agent."
        )
    return [*lines, describe_risk(result.bet.noise_description)]


def _serialize_error_prone_step(result: Distillation, moment: Moment) -> dict[str, Any]:
    return {
        "episode": to_json_value(moment.episode.id),
        "step": to_json_value(moment.step),
        "risk": moment.risk,
        "confused_with": to_json_value(moment.confused_with),
        "perturbation": to_json_value(moment.perturbation),
        "summary": _describe_error_prone_step(result, moment),
    }


def _describe_error_prone_step(result: Distillation, moment: Moment) -> str:
    action_spec = result.training.action
    action = action_spec.format_action(moment.episode.actions[moment.step])
    text = f'In {moment.episode.name}, step {moment.step}, "{action}" has risk {moment.risk:.2f}.'
    perturbation = moment.perturbation
    if perturbation is None:
        return f"{text} No change of state was found that flips it."
    changes = result.rank_perturbed_features(moment)
    features = ", ".join(
        f"{result.training.observation.get_entry_name(index)} {change:+.2g}"
        for index, change in changes[:_MAX_PERTURBED_FEATURES]
    )
    if len(changes) > _MAX_PERTURBED_FEATURES:
        features = f"mostly {features}"
    return (
        f"{text} A change of {perturbation.size:.2g} standard deviations ({features}) "
        f'turns it into "{format_bet_action(perturbation.after, action_spec)}" '
        f"({_CONFIRMATION_PHRASES[perturbation.confirmed]})."
    )
