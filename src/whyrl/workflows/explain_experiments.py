"""The experiments of `explain`, and how the budget is divided among them. Failures come first."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from whyrl.analysis.cause import Diagnosis, DiagnosisContext, diagnose_failure, improve_return
from whyrl.analysis.failure_groups import FailureGroup
from whyrl.analysis.finding import Finding, sort_worst_first
from whyrl.analysis.hazards import MAX_TESTED_FLIPS, MIN_RISK, measure_flips
from whyrl.analysis.references import MIN_REFERENCE_COUNT
from whyrl.analysis.sensitivity import (
    MEMBER_DRAW_COUNT,
    confirm_windows,
    count_confirmation_branches,
    measure_member_effects,
)
from whyrl.core.budget import Budget, BudgetedRunner
from whyrl.core.episode import Episode, Episodes
from whyrl.core.errors import InputError, ReplayError
from whyrl.core.evidence import Status
from whyrl.core.failure import FailureRule
from whyrl.core.progress import show_progress
from whyrl.core.seed_allocation import FIRST_EVALUATION_SEED, allocate_seeds
from whyrl.explainers.effect import MIN_BRANCHES, count_branches_per_episode
from whyrl.runners.simulator import Simulator
from whyrl.stats.significance import compute_significance_level

# Defaults, in force where no budget is given.
_MAX_DIAGNOSED_COUNT = 20
_MAX_SHORT_DIAGNOSED_COUNT = 100  # where the failures have at most _MAX_SHORT_TOTAL_STEPS steps in all
_MAX_SHORT_TOTAL_STEPS = 6000
_IMPROVED_COUNT = 3  # episodes searched for a higher return, where there is no failure rule
_DIAGNOSIS_STEPS = 365_000
_DIAGNOSIS_BRANCH_RANGE = (1300, 3500)
_MAX_DIAGNOSIS_STEPS = 3_000_000
_REFERENCE_STEPS = 40_000
_REFERENCE_COUNT_RANGE = (32, 256)
_SEARCH_STEPS = 150_000
_SEARCH_BRANCH_RANGE = (150, 600)
_HAZARD_BUDGET = Budget(branches=2000, steps=100_000)
_MIN_HAZARD_BRANCHES = 48  # for one episode

# The division of a given budget.
_MIN_BRANCHES_PER_DIAGNOSIS = 400
_SENSITIVITY_FRACTION = 0.25
_REFERENCE_FRACTION = 0.1
_HAZARD_FRACTION = 0.1


class Experiments:
    """Runs the experiments of `explain`, and divides one budget among them.

    Args:
        episodes: Episodes that replay in `simulator`.
        simulator: Runs the branches, and records reference episodes.
        rule: The definition of failure.
        budget: The limit on branches, including one replay check per episode. With None, each experiment
            gets its default.
        random_state: Seeds the experiments.
    """

    def __init__(
        self,
        episodes: Episodes,
        simulator: Simulator,
        rule: FailureRule,
        budget: int | None,
        random_state: int,
    ) -> None:
        self.episodes = episodes
        self._simulator = simulator
        self._rule = rule
        self._random_state = random_state
        self._has_budget = budget is not None
        self._diagnoses: dict[Episode, Diagnosis] = {}
        spare_count = math.inf if budget is None else budget - len(episodes)  # the replay checks are spent
        self._runner = BudgetedRunner(simulator, Budget(spare_count))
        self._mean_length = float(np.mean([episode.length for episode in episodes]))
        self._references: Sequence[Episode] | None = None
        self._reference_count = int(np.clip(_REFERENCE_STEPS / self._mean_length, *_REFERENCE_COUNT_RANGE))
        min_search_count = int(np.clip(_SEARCH_STEPS / self._mean_length, *_SEARCH_BRANCH_RANGE))
        self._default_search_count = max(
            count_branches_per_episode(episodes) * len(episodes), min_search_count
        )
        self._member_branch_count = 2 * MEMBER_DRAW_COUNT * len(episodes.action.members or ()) * len(episodes)
        self._confirmation_count = count_confirmation_branches(episodes)
        self._improvement_count = math.inf if rule.expression or budget is None else spare_count // 2

    def exclude_diverged(self, error: ReplayError) -> Experiments | None:
        """Return experiments that go on without what `error` names, or None if no episode is left. They keep
        the finished diagnoses, and have what remains of the budget."""
        episodes = self.episodes.with_items(item for item in self.episodes if item.digest != error.digest)
        references = self._references
        if len(episodes) == len(self.episodes):
            if not references or error.digest not in [reference.digest for reference in references]:
                return None
            differences = self._simulator.check_replays(references)
            references = [
                reference
                for reference, difference in zip(references, differences, strict=True)
                if difference is None and reference.digest != error.digest
            ]
        if not episodes:
            return None
        budget = None
        if self._has_budget:
            budget = len(episodes) + int(max(self._runner.remaining.branches, MIN_BRANCHES * len(episodes)))
        remaining = Experiments(episodes, self._simulator, self._rule, budget, self._random_state)
        remaining._references, remaining._diagnoses = references, self._diagnoses
        return remaining

    def diagnose_failures(self, groups: Sequence[FailureGroup]) -> dict[Episode, Diagnosis]:
        """Diagnose the failures from the lowest return up, taking `groups` in turn."""
        failures = [episode for episode in self.episodes if self._rule(episode.ending)]
        failures.sort(key=lambda episode: episode.total_reward)
        failures = _interleave_groups(failures, groups)
        is_short = sum(episode.length for episode in failures) <= _MAX_SHORT_TOTAL_STEPS
        if not self._has_budget and not (is_short and len(failures) <= _MAX_SHORT_DIAGNOSED_COUNT):
            failures = failures[: max(_MAX_DIAGNOSED_COUNT, len(groups))]
        remaining = self._runner.remaining.branches
        sensitivity_count = self._default_search_count + self._confirmation_count + self._member_branch_count
        reserved = max(
            MIN_BRANCHES * len(self.episodes), min(sensitivity_count, _SENSITIVITY_FRACTION * remaining)
        )
        failures = [episode for episode in failures if episode not in self._diagnoses]
        self._run_searches(failures, remaining - reserved, diagnose_failure)
        return self._diagnoses

    def allocate_search(self, reserves_hazards: bool) -> int:
        """Divide what the failures left among the remaining experiments. Return the explainer's branches.

        Args:
            reserves_hazards: Whether to keep some branches for `confirm_hazards`.
        """
        if not self._has_budget:
            return self._default_search_count
        available = self._runner.remaining.branches
        min_count = MIN_BRANCHES * len(self.episodes)
        if math.isfinite(self._improvement_count):
            self._improvement_count = min(self._improvement_count, available - min_count)
            available -= self._improvement_count
        if reserves_hazards:
            available -= min(_HAZARD_FRACTION * available, max(0, available - self._default_search_count))
        max_confirmation_count = max(
            0.1 * available, min(0.4 * available, available - 14 * len(self.episodes))
        )
        max_confirmation_count = max(max_confirmation_count, min(0.4 * available, 64))
        self._confirmation_count = int(
            min(self._confirmation_count, max_confirmation_count, available - min_count)
        )
        available -= self._confirmation_count
        self._member_branch_count = int(min(self._member_branch_count, available / 2, available - min_count))
        return int(available - self._member_branch_count)

    def confirm_sensitivity(self, findings: Sequence[Finding], search_count: int) -> list[Finding]:
        """Test each explainer's window, worst episodes first. `search_count` is what the explainer spent."""
        self._runner.remaining = self._runner.remaining.spend(search_count)
        results = [replace(finding, critical_status=Status.NOT_CONFIRMED) for finding in findings]
        indices = [index for index in sort_worst_first(findings) if findings[index].explanation.critical]
        windows = [(findings[index].episode, findings[index].explanation.window) for index in indices]
        tests = confirm_windows(windows, self._runner, self._confirmation_count, self._random_state)
        for index, (_, window), (evidence, is_critical) in zip(indices, windows, tests, strict=True):
            status = evidence.status if evidence else Status.UNTESTED
            critical = window if is_critical else None
            results[index] = replace(
                results[index], critical=critical, critical_status=status, sensitivity=evidence
            )
        return self._add_member_effects(results)

    def improve_returns(self, findings: Sequence[Finding]) -> list[Finding]:
        """With no failure rule, search the worst episodes for actions that raise the return."""
        worst = [findings[index] for index in sort_worst_first(findings)]
        worst = worst if self._has_budget else worst[:_IMPROVED_COUNT]
        windows = {finding.episode: finding.explanation.critical for finding in worst}
        self._run_searches(
            [episode for episode in windows if episode not in self._diagnoses],
            self._improvement_count,
            lambda episode, runner, context: improve_return(episode, runner, context, windows[episode]),
        )
        return [
            replace(finding, diagnosis=self._diagnoses.get(finding.episode, Diagnosis()))
            for finding in findings
        ]

    def confirm_hazards(self, findings: Sequence[Finding]) -> list[Finding]:
        """Test the flips of the worst episodes, while the budget lasts."""
        runner = BudgetedRunner(self._runner, _HAZARD_BUDGET)
        results = list(findings)
        level = compute_significance_level(MAX_TESTED_FLIPS * min(len(findings), _MAX_DIAGNOSED_COUNT))
        for index in sort_worst_first(findings):
            finding = findings[index]
            if not (finding.verified and (profile := finding.risk_profile)):
                continue
            affordable_count = runner.remaining.count_branches(finding.episode.length, _MIN_HAZARD_BRANCHES)
            if profile.risk.max() >= MIN_RISK and affordable_count < _MIN_HAZARD_BRANCHES:
                continue
            flips = measure_flips(
                finding.episode,
                profile,
                finding.explanation.importance,
                runner,
                action=self.episodes.action,
                rule=self._rule,
                level=level,
                random_state=self._random_state,
            )
            results[index] = replace(finding, flips=flips)
        return results

    def _run_searches(
        self,
        episodes: Sequence[Episode],
        branch_count: float,
        search: Callable[[Episode, BudgetedRunner, DiagnosisContext], Diagnosis],
    ) -> None:
        """Run `search` on as many `episodes` as `branch_count` covers. Unspent branches carry over."""
        if self._has_budget:
            affordable_count = max(MIN_REFERENCE_COUNT + 2, _REFERENCE_FRACTION * branch_count)
            self._reference_count = int(min(self._reference_count, affordable_count, branch_count / 2))
            branch_count -= self._reference_count
        runner = BudgetedRunner(self._runner, Budget(branch_count))
        planned_count = max(1, runner.remaining.count_branches(1, 10**9) // _MIN_BRANCHES_PER_DIAGNOSIS)
        episodes = episodes[:planned_count]
        level = compute_significance_level(len(episodes))
        context = DiagnosisContext(
            self.episodes.action, self._rule, self._get_references, level, self._random_state
        )
        with show_progress("Finding causes", len(episodes), "episodes") as bar:
            for index, episode in enumerate(episodes):
                if self._has_budget:
                    episode_runner = runner.allocate(1 / (len(episodes) - index))
                else:
                    default_count = np.clip(_DIAGNOSIS_STEPS // episode.length, *_DIAGNOSIS_BRANCH_RANGE)
                    episode_runner = BudgetedRunner(runner, Budget(int(default_count), _MAX_DIAGNOSIS_STEPS))
                self._diagnoses[episode] = search(episode, episode_runner, context)
                bar.update()

    def _get_references(self, episode: Episode) -> Sequence[Episode]:
        """Return episodes of new seeds, since the user's may be a biased sample. Without an agent, return
        the other logged episodes."""
        if not self._simulator.has_agent:
            return [other for other in self.episodes if other is not episode][: _REFERENCE_COUNT_RANGE[1]]
        if self._references is None:
            self._references = []
            if self._reference_count >= MIN_REFERENCE_COUNT:
                self._references = record_unused_seeds(
                    self.episodes, self._simulator, FIRST_EVALUATION_SEED, self._reference_count
                )
                self._runner.remaining = self._runner.remaining.spend(self._reference_count)
        return self._references

    def _add_member_effects(self, findings: list[Finding]) -> list[Finding]:
        members = list(self.episodes.action.members or ())
        windows = {
            index: (finding.episode, finding.critical)
            for index, finding in enumerate(findings)
            if finding.critical and members
        }
        effects = measure_member_effects(
            list(windows.values()), members, self._runner, self._member_branch_count, self._random_state
        )
        for index, member_effects in zip(windows, effects, strict=True):
            findings[index] = replace(findings[index], blame=member_effects)
        return findings


def require_budget(budget: int | None, episode_count: int) -> None:
    """Raise InputError if `budget`, in branches, is too small to explain `episode_count` episodes."""
    min_count = 1 + MIN_BRANCHES
    if budget is not None and budget < min_count * episode_count:
        raise InputError(
            f"`budget={budget}` is too small: each episode needs {min_count} branches, so these need "
            f"{min_count * episode_count:,}."
        )


def record_unused_seeds(episodes: Episodes, simulator: Simulator, first_seed: int, count: int) -> Episodes:
    """Record `count` episodes on seeds from `first_seed` up that `episodes` lacks, each as one branch."""
    recorded = simulator.record(allocate_seeds(episodes, first_seed, count))
    if recorded.observation.shape != episodes.observation.shape:
        raise InputError(
            f"These episodes have observations of shape {episodes.observation.shape}, and the environment "
            f"gives {recorded.observation.shape}. Pass the environment that they were recorded in."
        )
    simulator.branches += count
    simulator.steps += sum(episode.length for episode in recorded)
    return recorded


def _interleave_groups(failures: list[Episode], groups: Sequence[FailureGroup]) -> list[Episode]:
    """Reorder `failures` so that each group's first comes before any group's second."""
    if not groups:
        return failures
    included = set(failures)
    queues = [[episode for episode in group.episodes if episode in included] for group in groups]
    queues.sort(key=lambda queue: queue[0].total_reward if queue else math.inf)
    return [episode for row in itertools.zip_longest(*queues) for episode in row if episode]
