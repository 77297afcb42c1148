"""Classifies a failure from the failure probability and the counterfactual search."""

import enum
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from whyrl.analysis.candidate_selection import CandidateSelector
from whyrl.analysis.candidates import create_control
from whyrl.analysis.counterfactual import CounterfactualSearch, Fix
from whyrl.analysis.failure_probability import FailureCurve, Onset, ProbabilityPoint
from whyrl.analysis.objective import FailureObjective, ReturnObjective
from whyrl.analysis.point_of_no_return import PointOfNoReturn, find_point_of_no_return
from whyrl.analysis.references import MIN_REFERENCE_COUNT, evaluate_initial_state
from whyrl.analysis.reruns import Reruns, list_draws
from whyrl.analysis.widespread_fixes import find_widespread_fixes
from whyrl.core.branch import Branch
from whyrl.core.budget import BudgetedRunner, BudgetExhaustedError
from whyrl.core.episode import Episode, Window
from whyrl.core.evidence import Evidence, Status
from whyrl.core.failure import FailureRule
from whyrl.core.seeding import Stream
from whyrl.core.spaces import SpaceSpec

#: Above this probability, failure is the agent's usual outcome and not chance.
HIGH_PROBABILITY = 0.6
# Fractions of an episode's budget. The rest goes to the search for widespread fixes.
_SEARCH_FRACTION = 0.68
_POINT_OF_NO_RETURN_FRACTION = 0.16
_MIN_DIVIDED_BUDGET = 600  # branches. A smaller budget goes wholly to the search
_MIN_CONTROL_PROBABILITY = 0.08  # for ranking: a sample with no failure does not make the probability zero
_MAX_EVENT_WIDTH = 3
_MIN_SUSTAINED_STEPS = 8
_SUSTAINED_FRACTION = 0.4


class Cause(enum.StrEnum):
    """The classes of failure."""

    MISTAKE = "mistake"  # a confirmed fix in one part of the episode, or from the onset on
    SYSTEMATIC = "systematic"  # failure is likely from the start, and fixes help in many parts
    CHANCE = "chance"  # no fix, and from comparable states the agent often succeeds
    INITIAL_STATE = "initial_state"  # no fix, and the first observation predicts failure on other seeds
    UNDETERMINED = "undetermined"


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """What the experiments on one episode showed. The default is an episode that was not tested.

    Attributes:
        cause: None if the episode did not fail.
        status: Whether `cause` was confirmed by experiment.
        window: The steps in which the cause lies, if it is localized.
        evidence: The measurement that decided `cause`.
        probability: The failure probability at the sampled steps.
        start: The failure probability from the first step.
        onset: The window in which the failure probability rose.
        fix: The confirmed fix, or else the best candidate that was tested.
        part_fixes: For a systematic failure, the confirmed fixes in separate parts, or the one sustained fix.
        point_of_no_return: The last step from which a fix was confirmed.
        example: A branch that did better, with the confirmed fix or else with other noise, for display.
        is_random_event: The onset is a few steps in which the environment or agent drew random numbers.
        candidate_count: The number of interventions that were screened.
        jitter: The standard deviation of the noise that reruns added to each action entry, if any.
        is_budget_limited: The budget ran out before the experiments could decide.
    """

    cause: Cause | None = None
    status: Status = Status.UNTESTED
    window: Window | None = None
    evidence: Evidence | None = None
    probability: Sequence[ProbabilityPoint] = ()
    start: Evidence | None = None
    onset: Onset | None = None
    fix: Fix | None = None
    part_fixes: Sequence[Fix] = ()
    point_of_no_return: PointOfNoReturn | None = None
    example: Branch | None = None
    is_random_event: bool = False
    candidate_count: int = 0
    jitter: tuple[float, ...] | None = None
    is_budget_limited: bool = False

    @property
    def confirmed_fix(self) -> Fix | None:
        """`fix` if it is confirmed, and otherwise None."""
        return self.fix if self.fix and self.fix.is_confirmed else None


@dataclass(frozen=True)
class DiagnosisContext:
    """What the episodes of one study share.

    Attributes:
        action: The action space.
        rule: The definition of failure.
        get_references: Returns episodes of the same agent on other seeds than the given episode's.
        level: The significance level of each episode's fix, corrected for the number of episodes.
        random_state: Seeds the noise of the reruns.
    """

    action: SpaceSpec
    rule: FailureRule
    get_references: Callable[[Episode], Sequence[Episode]]
    level: float
    random_state: int


def diagnose_failure(episode: Episode, runner: BudgetedRunner, context: DiagnosisContext) -> Diagnosis:
    """Measure when failure became likely and what would have prevented it, and classify its cause.

    Args:
        episode: A failed episode that replays.
        runner: Runs the branches, within this episode's budget.
        context: The settings of the study.
    """
    final_budget = runner.remaining.scale(_POINT_OF_NO_RETURN_FRACTION)
    is_divided = runner.remaining.branches >= _MIN_DIVIDED_BUDGET
    search_runner = runner.allocate(_SEARCH_FRACTION if is_divided else 1)
    reruns = Reruns(episode, search_runner, FailureObjective(context.rule), context.random_state)
    curve = FailureCurve(reruns)
    try:
        reruns.enable_jitter(context.action)
        curve.measure_grid()
        onset = curve.locate_onset()
        is_likely_from_start = curve.is_start_above(HIGH_PROBABILITY)
        is_random_event = onset is not None and _is_random_event(reruns, onset.window)
    except BudgetExhaustedError:
        return Diagnosis(Cause.UNDETERMINED, probability=curve.list_points(), is_budget_limited=True)
    start_estimate = curve.estimate_step(0)
    start = Evidence(
        start_estimate, start_estimate, curve.count_samples(0), None, Status.CONFIRMED, reruns.source
    )
    diagnosis = Diagnosis(
        Cause.UNDETERMINED,
        Status.NOT_CONFIRMED,
        probability=curve.list_points(),
        start=start,
        onset=onset,
        example=reruns.find_better_branch(create_control(onset.window.start if onset else 0)),
        is_random_event=is_random_event,
        jitter=reruns.jitter,
    )

    steps, probabilities = curve.fit_monotonic()
    search = _create_search(reruns, context, steps, np.maximum(probabilities, _MIN_CONTROL_PROBABILITY))
    fix = search.find_fix(onset and onset.window)
    diagnosis = replace(diagnosis, fix=fix, candidate_count=len(search.selector.screened))
    if fix and fix.is_confirmed:
        reruns.runner = BudgetedRunner(runner, runner.remaining.spend(final_budget.branches))
        diagnosis = replace(diagnosis, example=_find_fix_example(reruns, fix))
        part_fixes = _find_part_fixes(search.selector, fix) if is_likely_from_start else []
        reruns.runner = runner
        last_fix = part_fixes[-1] if part_fixes else fix
        point_of_no_return = find_point_of_no_return(search.selector, last_fix.candidate)
        diagnosis = replace(diagnosis, point_of_no_return=point_of_no_return)
        if not part_fixes:
            return _confirm_cause(diagnosis, Cause.MISTAKE, fix.evidence, fix.candidate.window)
        if not runner.capabilities.closed_loop:  # any actions that cannot react fail under fresh noise
            return diagnosis
        return _confirm_cause(replace(diagnosis, part_fixes=part_fixes), Cause.SYSTEMATIC, fix.evidence, None)
    is_hindsight_untested = fix is not None and fix.evidence.is_confirmed and fix.transfer is None
    if not search.is_conclusive or is_hindsight_untested:
        return replace(
            diagnosis, is_budget_limited=runner.capabilities.closed_loop or not search.is_conclusive
        )
    if not is_likely_from_start:
        return _confirm_cause(diagnosis, Cause.CHANCE, start, onset and onset.window)
    return _classify_by_references(diagnosis, episode, context)


def _classify_by_references(diagnosis: Diagnosis, episode: Episode, context: DiagnosisContext) -> Diagnosis:
    """Classify a failure that is likely from the start and has no fix, by the outcomes of other seeds."""
    references = context.get_references(episode)
    if len(references) < MIN_REFERENCE_COUNT:
        return diagnosis
    evidence = evaluate_initial_state(episode, references, context.rule)
    if evidence.is_confirmed:
        return _confirm_cause(diagnosis, Cause.INITIAL_STATE, evidence, None)
    if evidence.estimate.value > HIGH_PROBABILITY:
        return replace(diagnosis, evidence=evidence)
    evidence = evidence._replace(status=Status.CONFIRMED)
    return _confirm_cause(diagnosis, Cause.CHANCE, evidence, diagnosis.onset and diagnosis.onset.window)


def improve_return(
    episode: Episode, runner: BudgetedRunner, context: DiagnosisContext, focus: Window | None
) -> Diagnosis:
    """Search for actions that raise the return, where there is no failure rule.

    Args:
        episode: An episode that replays.
        runner: Runs the branches, within this episode's budget.
        context: The settings of the study.
        focus: The window around which the search starts.
    """
    reruns = Reruns(episode, runner, ReturnObjective(), context.random_state)
    steps = np.unique(np.linspace(0, episode.length, 5, endpoint=False).astype(int))
    with suppress(BudgetExhaustedError):
        reruns.enable_jitter(context.action)
        draws = list_draws(Stream.SELECTION, max(2, reruns.count_affordable(0.03, 24)))
        losses = reruns.sample_losses([create_control(step) for step in steps.tolist()], draws).mean(axis=1)
        search = _create_search(
            reruns, context, np.append(steps, episode.length), np.append(losses, -episode.total_reward)
        )
        fix = search.find_fix(focus)
        example = _find_fix_example(reruns, fix) if fix and fix.is_confirmed else None
        return Diagnosis(
            fix=fix, example=example, candidate_count=len(search.selector.screened), jitter=reruns.jitter
        )
    return Diagnosis()


def _is_random_event(reruns: Reruns, onset: Window) -> bool:
    """Return whether `onset` is narrow, and reruns from it vary without jitter too."""
    if onset.stop - onset.start > _MAX_EVENT_WIDTH:
        return False
    if reruns.jitter is None:
        return True
    plain_reruns = Reruns(reruns.episode, reruns.runner, reruns.objective, reruns.random_state)
    (endings,) = plain_reruns.run([create_control(onset.start)], list_draws(Stream.JITTER, 4))
    return plain_reruns.has_varied_results([reruns.episode.ending, *endings])


def _find_fix_example(reruns: Reruns, fix: Fix) -> Branch | None:
    with suppress(BudgetExhaustedError):  # under the recorded noise, two runs differ by the fix alone
        reruns.run([fix.candidate], [None])
    return reruns.find_better_branch(fix.candidate)


def _create_search(
    reruns: Reruns, context: DiagnosisContext, steps: np.ndarray, control_losses: np.ndarray
) -> CounterfactualSearch:
    selector = CandidateSelector(
        reruns, context.action, lambda step: float(np.interp(step, steps, control_losses))
    )
    return CounterfactualSearch(selector, partial(context.get_references, reruns.episode), context.level)


def _find_part_fixes(selector: CandidateSelector, fix: Fix) -> list[Fix]:
    """Return the fixes that make a failure systematic: `fix` alone if it is sustained, or widespread ones."""
    min_width = max(_MIN_SUSTAINED_STEPS, _SUSTAINED_FRACTION * selector.reruns.episode.length)
    return [fix] if fix.candidate.width >= min_width else find_widespread_fixes(selector, fix)


def _confirm_cause(
    diagnosis: Diagnosis, cause: Cause, evidence: Evidence, window: Window | None
) -> Diagnosis:
    return replace(diagnosis, cause=cause, status=Status.CONFIRMED, evidence=evidence, window=window)
