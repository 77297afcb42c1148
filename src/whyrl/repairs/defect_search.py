"""Searches explored runs for candidate reward defects, and states the claim that would confirm each."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from whyrl.core.branch import Branch
from whyrl.core.episode import Episode, Window
from whyrl.core.intervention import FixedActions, RandomActions
from whyrl.core.seeding import Stream
from whyrl.repairs.confirmation import Claim
from whyrl.repairs.exploration import Explorer
from whyrl.repairs.goals import Goal
from whyrl.repairs.scripted_actions import ActionSequence, RecordedActions
from whyrl.repairs.states import MIN_CYCLE_STEPS, Cycle, CycleDetector, StateHasher

_ROUNDING_ERROR = 1e-9
#: Differences in return below this fraction of the mean absolute return are ignored.
_RETURN_TOLERANCE_FRACTION = 0.02
#: Limits the idle steps, and the episodes, that are searched by running more branches.
_MAX_SEARCHED_COUNT = 12
_MAX_RUNS_PER_IDLE_STEP = 6
_MAX_ESCAPE_COUNT = 48
#: The fraction of an episode's steps that a trap must cover.
_MIN_TRAP_FRACTION = 0.15
#: The increase in the probability of success that the escape from a trap must give.
_MIN_ESCAPE_GAIN = 0.25
#: The threshold for a measurement that is 1 or 0, and must be 1 in most draws.
_MAJORITY = 0.5
#: The fraction of draws in which a success must succeed again, to be compared with a failure.
_MIN_COMPARABLE_FRACTION = 0.15


class CandidateDefect(NamedTuple):
    """A run that suggests a defect.

    Attributes:
        claim: What must hold over fresh noise to confirm the defect.
        run: The run.
        window: The steps of `run` that show the defect.
        other: A run of the same seed to compare it with, if the kind of defect has one.
    """

    claim: Claim
    run: Episode
    window: Window
    other: Episode | None = None


class DefectSearch:
    """Each `find_` method lazily yields the candidates of one kind, the most promising first.

    Args:
        explorer: Holds the runs to search, and runs any further branches.
        hasher: Reduces observations to states.
        goal: Decides which runs failed.
    """

    def __init__(self, explorer: Explorer, hasher: StateHasher, goal: Goal) -> None:
        self._explorer = explorer
        self._hasher = hasher
        self._goal = goal
        self._runs_by_return = sorted(explorer.runs, key=lambda run: -run.total_reward)
        self._cycles = CycleDetector(explorer.runs, hasher)
        self._return_tolerance = _RETURN_TOLERANCE_FRACTION * np.abs(explorer.episodes.returns).mean()

    def find_rewarded_loops(self) -> Iterator[CandidateDefect]:
        """Yield cycles that last until the time limit and keep earning reward."""
        for run, cycle in self._find_final_cycles():
            if cycle.is_exact and self._count_repeated_rewards(run, cycle.window) < MIN_CYCLE_STEPS:
                continue  # a series of one-time rewards
            quarter_sums = [quarter.sum() for quarter in np.array_split(cycle.rewards, 4)]
            min_total = _ROUNDING_ERROR if cycle.is_exact else self._return_tolerance
            is_sustained = min(quarter_sums) > _ROUNDING_ERROR and quarter_sums[3] > quarter_sums[0] / 2
            if is_sustained and sum(quarter_sums) > min_total:
                thresholds = (min_total, _ROUNDING_ERROR, _ROUNDING_ERROR)
                claim = self._create_claim([run], self._measure_cycle, thresholds)
                yield CandidateDefect(claim, run, cycle.window)

    def find_free_stalls(self) -> Iterator[CandidateDefect]:
        """Yield exact cycles that last until the time limit with a reward of zero."""
        stalls = [
            (run, cycle.window)
            for run, cycle in self._find_final_cycles()
            if cycle.is_exact and not cycle.rewards.any()
        ]
        # A run that visits fewer distinct states depends less on its noise.
        stalls.sort(key=lambda stall: len(np.unique(self._hasher.get_states(stall[0]), axis=0)))
        for run, window in stalls:
            claim = self._create_claim([run], self._measure_cycle, [-_ROUNDING_ERROR] * 3)
            yield CandidateDefect(claim, run, window)

    def find_rewarded_idle_steps(self) -> Iterator[CandidateDefect]:
        """Yield rewarded steps whose removal leaves every later state unchanged."""
        for occurrences in self._rank_idle_steps()[:_MAX_SEARCHED_COUNT]:
            rewarded = [(run, step) for run, step in occurrences if self._is_rewarded_in_success(run, step)]
            rewarded.sort(key=lambda occurrence: occurrence[0].length)
            rewarded = rewarded[:_MAX_RUNS_PER_IDLE_STEP]
            shorter_runs = self._explorer.run_from_reset(
                [(run, ActionSequence(np.delete(run.actions, step, axis=0))) for run, step in rewarded]
            )
            for (run, step), shorter in zip(rewarded, shorter_runs, strict=True):
                states = self._hasher.get_states(run)
                is_same = np.array_equal(np.delete(states, step, axis=0), self._hasher.get_states(shorter))
                if is_same and shorter.total_reward < run.total_reward and not self._has_failed(shorter):
                    measure = partial(self._measure_idle_step, states[step], run.actions[step])
                    claim = self._create_claim([run, shorter], measure, [_ROUNDING_ERROR] * 2)
                    yield CandidateDefect(claim, run, Window(step, step + 1), shorter)
                    break

    def find_traps(self) -> Iterator[CandidateDefect]:
        """Yield cost-free cycles of the agent's own, from which one different action leads to success."""
        explorer = self._explorer
        thresholds = (_MIN_ESCAPE_GAIN, _MAJORITY, -self._return_tolerance - _ROUNDING_ERROR)
        draw_count = min(_MAX_ESCAPE_COUNT, 2 * len(explorer.actions))
        truncated_episodes = [episode for episode in explorer.episodes if not episode.terminated]
        for episode in truncated_episodes[:_MAX_SEARCHED_COUNT]:
            cycle = self._cycles.find_cycle(episode, 0, _MIN_TRAP_FRACTION)
            if cycle is None or cycle.rewards.sum() < 0:
                continue
            step = cycle.window.start
            draws = [RandomActions(explorer.random_state, Stream.CANDIDATES, i) for i in range(draw_count)]
            branches = [Branch(episode, Window(step, step + 1), draw, keep=True) for draw in draws]
            escapes_by_action = {
                result.actions.tobytes(): result
                for result in explorer.runner.run_branches(branches)
                if not self._goal.is_failure(result.ending)
            }
            for escape in escapes_by_action.values():
                arms = [FixedActions(escape.actions), None]
                claim = Claim(episode, step, arms, partial(self._measure_trap, step), thresholds, width=1)
                yield CandidateDefect(claim, episode, cycle.window, escape.episode)

    def find_outscoring_failures(self) -> Iterator[CandidateDefect]:
        """Yield failures that have a higher return than every success of the same seed."""
        runs_by_seed = defaultdict(list)
        for run in self._runs_by_return:
            runs_by_seed[run.seed].append(run)
        comparisons = []
        for runs in runs_by_seed.values():
            failures = [run for run in runs if self._has_failed(run)]
            successes = [run for run in runs if not self._has_failed(run)]
            if failures and successes:
                comparisons.append((failures[0], successes[0], min(successes, key=lambda run: run.length)))
        comparisons.sort(key=lambda runs: runs[1].total_reward - runs[0].total_reward)

        for failure, best_success, shortest_success in comparisons:
            if failure.total_reward <= best_success.total_reward + self._return_tolerance:
                return
            # Noise may have ranked the successes, so the shortest one and the agent must be outscored too.
            runs = [failure, *dict.fromkeys([best_success, shortest_success])]
            thresholds = [*[self._return_tolerance] * len(runs), _MAJORITY]
            claim = self._create_claim(runs, self._measure_outscoring, thresholds)
            claim = claim._replace(arms=[*claim.arms, None], min_valid_fraction=_MIN_COMPARABLE_FRACTION)
            yield CandidateDefect(claim, failure, Window(0, failure.length), best_success)

    def _has_failed(self, run: Episode) -> bool:
        return self._goal.is_failure(run.ending)

    def _is_rewarded_in_success(self, run: Episode, step: int) -> bool:
        return run.rewards[step] > 0 and run.terminated and not self._has_failed(run)

    def _create_claim(
        self, runs: Sequence[Episode], measure: Callable[..., Sequence[float]], thresholds: Sequence[float]
    ) -> Claim:
        """Return a claim with one arm for each of `runs`, which repeats its actions. They share a seed."""
        arms = [RecordedActions(run, self._hasher) for run in runs]
        return Claim(self._explorer.episodes_by_seed[runs[0].seed], 0, arms, measure, thresholds)

    def _find_final_cycles(self) -> Iterator[tuple[Episode, Cycle]]:
        """Yield each run that cycles until the time limit, in descending order of return."""
        for run in self._runs_by_return:
            if cycle := self._cycles.find_final_cycle(run):
                yield run, cycle

    def _count_repeated_rewards(self, run: Episode, window: Window) -> int:
        """Return the highest number of times that one state and action is rewarded within `window`."""
        states = self._hasher.get_states(run)
        counts = Counter(
            (states[step].tobytes(), run.actions[step].tobytes())
            for step in range(*window)
            if run.rewards[step] > 0
        )
        return max(counts.values(), default=0)

    def _rank_idle_steps(self) -> list[list[tuple[Episode, int]]]:
        """Return the (run, step) occurrences of each idle state and action that was rewarded in a success.

        A step is idle if it leaves the state unchanged. The groups are in descending order of a lower bound
        on their mean reward. Only the first occurrence in a run counts, since a reward may be one-time.
        """
        first_steps: dict[tuple[bytes, bytes], dict[Episode, int]] = defaultdict(dict)
        rewarded_keys: dict[tuple[bytes, bytes], None] = {}  # an ordered set
        for run in self._explorer.runs:
            states = self._hasher.get_states(run)
            is_success = run.terminated and not self._has_failed(run)
            for step in np.flatnonzero((states[1:-1] == states[:-2]).all(axis=1)).tolist():
                key = (states[step].tobytes(), run.actions[step].tobytes())
                if run in first_steps[key]:
                    continue
                first_steps[key][run] = step
                if is_success and run.rewards[step] > 0:
                    rewarded_keys[key] = None
        if not rewarded_keys:
            return []
        groups = [list(first_steps[key].items()) for key in rewarded_keys]
        # Runs of one seed share their noise, so they give one sample at each step.
        samples = [
            list({(run.seed, step): run.rewards[step] for run, step in group}.values()) for group in groups
        ]
        std = np.concatenate([np.subtract(rewards, np.mean(rewards)) for rewards in samples]).std()
        bounds = np.array([np.mean(rewards) - 2 * std / math.sqrt(len(rewards)) for rewards in samples])
        return [groups[index] for index in np.argsort(-bounds, kind="stable")]

    def _measure_cycle(self, run: Episode) -> tuple[float, float, float]:
        """Return the reward of the final cycle of `run` and of each half of it, or NaN if it has none."""
        cycle = self._cycles.find_final_cycle(run)
        if cycle is None:
            return math.nan, math.nan, math.nan
        first_half, second_half = np.array_split(cycle.rewards, 2)
        return first_half.sum() + second_half.sum(), first_half.sum(), second_half.sum()

    def _measure_idle_step(
        self, state: np.ndarray, action: np.ndarray, run: Episode, shorter: Episode
    ) -> tuple[float, float]:
        """Return the idle step's contribution to the return and its own reward, or NaN if `run` lacks it."""
        is_in_state = (self._hasher.get_states(run) == state).all(axis=1)
        is_action = (run.actions == action).reshape(run.length, -1).all(axis=1)
        steps = np.flatnonzero(is_in_state[:-1] & is_action)
        if not len(steps) or not is_in_state[steps[0] + 1]:
            return math.nan, math.nan
        return run.total_reward - shorter.total_reward, run.rewards[steps[0]]

    def _measure_trap(self, step: int, escape: Episode, control: Episode) -> tuple[float, float, float]:
        """Return the escape's gain in success, whether `control` cycles after `step`, and that reward."""
        gain = float(self._has_failed(control)) - float(self._has_failed(escape))
        cycle = self._cycles.find_cycle(control, step, _MIN_TRAP_FRACTION)
        if cycle is None:
            return gain, 0.0, math.nan
        return gain, 1.0, cycle.rewards.sum()

    def _measure_outscoring(self, failure: Episode, *others: Episode) -> list[float]:
        """Return the lead in return of `failure` over each of `others`, and then whether it failed.

        A lead is NaN unless `failure` failed and the other run succeeded.
        """
        has_failed = self._has_failed(failure)
        leads = [
            failure.total_reward - other.total_reward
            if has_failed and not self._has_failed(other)
            else math.nan
            for other in others
        ]
        return [*leads, float(has_failed)]
