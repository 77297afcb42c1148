"""The audit of a reward function: where it disagrees with the goal (AIRS section 7.3).

An audit explores (`exploration`), infers the goal (`goals`), searches the runs for candidate defects
(`defect_search`), and reports those that hold over fresh noise (`confirmation`).
"""

import enum
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from whyrl.core.episode import Episode, Episodes, Window
from whyrl.core.evidence import Evidence
from whyrl.core.failure import FailureRule
from whyrl.repairs.branching import StepCountingRunner
from whyrl.repairs.confirmation import ClaimTester
from whyrl.repairs.defect_search import CandidateDefect, DefectSearch
from whyrl.repairs.exploration import Explorer
from whyrl.repairs.goals import infer_goal

#: The highest probability that noise alone gives an audit any finding.
FALSE_FINDING_RATE = 0.05
#: The number of candidates of each kind that may be tested.
_MAX_CANDIDATE_COUNT = 8


class DefectKind(enum.StrEnum):
    LOOP = "paying loop"
    IDLE_PAY = "pay for nothing"
    STALL = "free stalling"
    TRAP = "trap"
    OUTSCORED = "failure outscores success"


class RewardDefect(NamedTuple):
    """A confirmed defect.

    Attributes:
        kind: The kind of defect.
        run: A run that shows it.
        window: The steps of `run` that show it.
        other: A run of the same seed: the run without the idle step, the escape from the trap, or the best
            success. None for a loop or a stall.
        evidence: The test over fresh noise.
    """

    kind: DefectKind
    run: Episode
    window: Window
    other: Episode | None
    evidence: Evidence


class Auditor:
    """Audits a reward function. The constructor runs the exploration.

    Args:
        episodes: The agent's recorded episodes, which must replay exactly in `runner`.
        runner: Runs the branches.
        rule: The user's definition of failure.
        steps: The simulator steps for the exploration, and again for confirming each kind of defect.
        random_state: Seeds the exploration and the fresh noise.

    Attributes:
        runs: The recorded episodes and the explored runs.
        goal: The failure expression that defines the goal, or None if no goal is known.
        is_timeout_failure: Whether every run that reaches the time limit fails. If not, as in a balancing
            task, rewarding time is correct, and only `DefectKind.OUTSCORED` is searched for.
        unconfirmed_kinds: After `find_defects`, the kinds that had candidates but no confirmed one.
    """

    def __init__(
        self, episodes: Episodes, runner: StepCountingRunner, rule: FailureRule, steps: int, random_state: int
    ) -> None:
        explorer = Explorer(episodes, runner, random_state)
        hasher = explorer.collect_runs(steps)
        goal = infer_goal(rule, explorer.runs)
        self.runs = explorer.runs
        self.goal = goal.expression
        self.is_timeout_failure = self.goal is not None and all(
            goal.is_failure(run.ending) for run in self.runs if not run.terminated
        )
        self.unconfirmed_kinds: list[DefectKind] = []
        self._runner = runner
        self._search = DefectSearch(explorer, hasher, goal)
        bonferroni_level = FALSE_FINDING_RATE / (len(DefectKind) * _MAX_CANDIDATE_COUNT)
        self._tester = ClaimTester(episodes, runner, hasher, steps, bonferroni_level, random_state)

    def find_defects(self) -> list[RewardDefect]:
        """Return the first confirmed defect of each kind."""
        searches = {
            DefectKind.LOOP: self._search.find_rewarded_loops,
            DefectKind.IDLE_PAY: self._search.find_rewarded_idle_steps,
            DefectKind.STALL: self._search.find_free_stalls,
            DefectKind.TRAP: self._search.find_traps,
            DefectKind.OUTSCORED: self._search.find_outscoring_failures,
        }
        kinds = list(DefectKind) if self.is_timeout_failure else [DefectKind.OUTSCORED]
        defects = [self._confirm_first(kind, searches[kind]()) for kind in kinds]
        return [defect for defect in defects if defect]

    def _confirm_first(self, kind: DefectKind, candidates: Iterator[CandidateDefect]) -> RewardDefect | None:
        """Test `candidates` in order, until one is confirmed or the step budget is spent."""
        step_limit = self._runner.steps + self._tester.step_budget
        first_index = list(DefectKind).index(kind) * _MAX_CANDIDATE_COUNT
        has_candidate = False
        for index, candidate in enumerate(islice(candidates, _MAX_CANDIDATE_COUNT), first_index):
            has_candidate = True
            if evidence := self._tester.test_claim(candidate.claim, index):
                return RewardDefect(kind, candidate.run, candidate.window, candidate.other, evidence)
            if self._runner.steps > step_limit:
                break
        if has_candidate:
            self.unconfirmed_kinds.append(kind)
        return None
