"""Searches for override rules that improve an agent (AIRS section 7.2), by branching recorded episodes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from whyrl.core.branch import Branch
from whyrl.core.episode import Episode, Episodes, Window
from whyrl.core.evidence import Estimate
from whyrl.core.intervention import Override, create_open_window
from whyrl.core.progress import show_progress
from whyrl.evaluation.pairing import PenalizedReturn
from whyrl.explainers.effect import Effect
from whyrl.policies.patched import PatchedAgent, Rule, apply_rules
from whyrl.repairs.planning import plan_rules
from whyrl.repairs.proposals import is_tabular, propose_rules
from whyrl.runners.simulator import Simulator
from whyrl.stats.halving import HalvingRound, run_successive_halving
from whyrl.stats.intervals import bootstrap_mean
from whyrl.stats.significance import compute_paired_p_value

_ITERATION_COUNT = 8  # over which the step budget is divided
_MAX_STALLED_ITERATIONS = 2  # consecutive ones that keep no rule
_HALVING_ROUND_COUNT = 4
_FINALIST_COUNT = 4
_SIGNIFICANCE_LEVEL = 0.01
# Fractions of one iteration's steps.
_RECORDING_FRACTION = 0.08
_EXPLANATION_FRACTION = 0.15
_HALVING_FRACTION = 0.5
_MIN_RECORDED_EPISODES = 10
_EXPLANATION_BRANCHES = 8  # per episode
_MAX_EXPLAINED_TABULAR_EPISODES = 200
_PLAN_RULE_COUNTS = (1, 3, 8, 24)
_MIN_PLAN_GAIN = 0.25  # in standard deviations of the return


@dataclass(frozen=True, eq=False)
class RuleIntervention:
    """The intervention that applies `rules` to the agent's actions."""

    rules: Sequence[Rule]

    def create_override(self, space: spaces.Space, seed: int, window: Window) -> Override:
        return lambda step, action, mask, state: apply_rules(self.rules, space, state, mask, action)


class Trial(NamedTuple):
    """The test of a rule on unseen seeds, on top of the rules that were kept before it.

    Attributes:
        rule: The rule.
        gain: The change in penalized return per episode. The rules of one plan share their gain.
        kept: Whether the gain was significant.
    """

    rule: Rule
    gain: Estimate
    kept: bool


@dataclass
class PatchSearch:
    """Iteratively proposes rules, selects among them, and keeps those that help on unseen seeds.

    Attributes:
        simulator: The agent to patch, in its environment.
        objective: The quantity to maximize.
        mean_length: The mean number of steps in an episode.
        seeds: Reset seeds that have not been used.
        random_state: Seeds the search.
    """

    simulator: Simulator
    objective: PenalizedReturn
    mean_length: float
    seeds: Iterator[int]
    random_state: int

    def run(self, steps: int) -> tuple[PatchedAgent, list[Trial], int]:
        """Search until the budget is spent, or two iterations in a row keep no rule.

        Args:
            steps: The budget, in simulator steps.

        Returns:
            The patched agent, the test of every finalist, and the number of simulator steps spent.
        """
        rules: list[Rule] = []
        trials: list[Trial] = []
        spent_steps = 0
        stalled_count = 0
        rng = np.random.default_rng(self.random_state)
        iteration_steps = steps // _ITERATION_COUNT
        with show_progress("Searching for rules", steps, "steps") as bar:
            while stalled_count < _MAX_STALLED_ITERATIONS and spent_steps <= steps - iteration_steps // 2:
                with self.simulator.create_for_agent(self._create_agent(rules)) as simulator:
                    training = self._record_episodes(simulator, _RECORDING_FRACTION * iteration_steps)
                    held_out = self._record_episodes(simulator, _RECORDING_FRACTION * iteration_steps)
                    new_trials = []
                    if spent_steps == 0 and is_tabular(training):
                        new_trials = self._test_plan(simulator, training, held_out)
                    if not new_trials:
                        proposals = self._propose_rules(simulator, training, iteration_steps, rng)
                        finalists = self._select_finalists(
                            simulator, proposals, training, iteration_steps, rng
                        )
                        new_trials = self._test_finalists(simulator, finalists, held_out)
                    spent_steps += simulator.steps + sum(episode.length for episode in (*training, *held_out))
                trials += new_trials
                kept_rules = [trial.rule for trial in reversed(new_trials) if trial.kept]
                rules = [*kept_rules, *rules]
                stalled_count = 0 if kept_rules else stalled_count + 1
                bar.update(min(spent_steps, steps) - bar.n)
        return self._create_agent(rules), trials, spent_steps

    def _create_agent(self, rules: list[Rule]) -> PatchedAgent:
        return PatchedAgent(self.simulator.agent, rules, self.simulator.observation, self.simulator.action)

    def _record_episodes(self, simulator: Simulator, steps: float) -> Episodes:
        episode_count = max(_MIN_RECORDED_EPISODES, round(steps / self.mean_length))
        return simulator.record(islice(self.seeds, episode_count))

    def _test_plan(self, simulator: Simulator, training: Episodes, held_out: Episodes) -> list[Trial]:
        """Return the shortest prefix of the planned rules that has a large and significant gain, if any."""
        rules = plan_rules(training, simulator, self.random_state) if training.action.is_choice else []
        rule_counts = sorted({min(count, len(rules)) for count in _PLAN_RULE_COUNTS} - {0})
        gains_by_count = [
            self._measure_gains(simulator, [(rules[:count], episode) for episode in held_out])
            for count in rule_counts
        ]
        for count, gains in zip(rule_counts, gains_by_count, strict=True):
            best_gain = np.mean(gains_by_count, axis=1).max()
            min_gain = max(0.9 * best_gain, _MIN_PLAN_GAIN * self.objective.penalty)
            if gains.mean() >= min_gain and compute_paired_p_value(gains) < _SIGNIFICANCE_LEVEL:
                gain = bootstrap_mean(gains)
                return [Trial(rule, gain, kept=True) for rule in reversed(rules[:count])]
        return []

    def _propose_rules(
        self, simulator: Simulator, training: Episodes, steps: int, rng: np.random.Generator
    ) -> list[Rule]:
        """Return rules for the critical steps of some of `training`."""
        order = np.argsort(self.objective.create(training), kind="stable")
        better_half = training.with_items(training[index] for index in order[len(order) // 2 :])
        count = max(2, int(_EXPLANATION_FRACTION * steps / self.mean_length / _EXPLANATION_BRANCHES))
        # With tabular states, a wrong action also occurs in good episodes. Otherwise, explain the worst.
        if is_tabular(training):
            explained = training[: min(count, _MAX_EXPLAINED_TABULAR_EPISODES)]
            window = 1
        else:
            explained = training.with_items(training[index] for index in order[: min(count, len(order) // 2)])
            window = None
        explainer = Effect(window, _EXPLANATION_BRANCHES * len(explained), int(rng.integers(2**31)))
        return propose_rules(explained, explainer.explain(explained, simulator), better_half, rng)

    def _select_finalists(
        self,
        simulator: Simulator,
        rules: list[Rule],
        training: Episodes,
        steps: int,
        rng: np.random.Generator,
    ) -> list[Rule]:
        """Return the rules with the highest positive total gain over `training`, by successive halving."""
        strata = self._stratify_episodes(rules, training, rng)
        # These have shape (rules, strata).
        stratum_sizes = np.array([[len(stratum) for stratum in pair] for pair in strata]).reshape(-1, 2)
        gain_sums = np.zeros(stratum_sizes.shape)
        sample_counts = np.zeros(stratum_sizes.shape, int)

        def run_round(rule_indices: Sequence[int], round_index: int) -> HalvingRound[int]:
            round_branches = _HALVING_FRACTION * steps / self.mean_length / _HALVING_ROUND_COUNT
            branches_per_rule = max(1, int(round_branches / len(rule_indices)))
            cells = []
            jobs = []
            for rule_index in rule_indices:
                count = math.ceil(branches_per_rule / max(1, np.count_nonzero(stratum_sizes[rule_index])))
                for stratum_index, stratum in enumerate(strata[rule_index]):
                    start = sample_counts[rule_index, stratum_index]
                    for episode_index in stratum[start : start + count]:
                        cells.append((rule_index, stratum_index))
                        jobs.append(([rules[rule_index]], training[episode_index]))
            for cell, gain in zip(cells, self._measure_gains(simulator, jobs), strict=True):
                gain_sums[cell] += gain
                sample_counts[cell] += 1
            total_gains = (gain_sums / sample_counts.clip(1) * stratum_sizes).sum(axis=1)
            return HalvingRound(
                scores=[(total_gains[index], index) for index in rule_indices],
                survivor_count=max(_FINALIST_COUNT, len(rule_indices) // 3),
                is_final=round_index == _HALVING_ROUND_COUNT - 1,
            )

        survivors = run_successive_halving(range(len(rules)), run_round)
        return [rules[index] for total_gain, index in survivors[:_FINALIST_COUNT] if total_gain > 0]

    def _stratify_episodes(
        self, rules: list[Rule], episodes: Episodes, rng: np.random.Generator
    ) -> list[list[np.ndarray]]:
        """Return, for each rule, the shuffled indices of the failures and of the successes that it affects.

        Failures are a stratum of their own because they are few, and dominate the gain.
        """
        is_failed = np.array([self.objective.rule(episode.ending) for episode in episodes])
        states = np.concatenate([episode.states for episode in episodes])
        starts = np.cumsum([0, *(episode.length for episode in episodes)])[:-1]
        strata = []
        for rule in rules:
            is_affected = np.logical_or.reduceat(rule.region.contains(states), starts)
            failures = rng.permutation(np.flatnonzero(is_affected & is_failed))
            successes = rng.permutation(np.flatnonzero(is_affected & ~is_failed))
            strata.append([failures, successes])
        return strata

    def _test_finalists(self, simulator: Simulator, finalists: list[Rule], held_out: Episodes) -> list[Trial]:
        """Test each finalist on top of those that passed before it."""
        kept_rules: list[Rule] = []
        kept_gains = np.zeros(len(held_out))
        trials = []
        for rule in finalists:
            gains = self._measure_gains(simulator, [([rule, *kept_rules], episode) for episode in held_out])
            added_gains = gains - kept_gains
            nonzero_gains = added_gains[added_gains != 0]
            is_kept = len(nonzero_gains) > 0 and compute_paired_p_value(nonzero_gains) < _SIGNIFICANCE_LEVEL
            if is_kept:
                kept_rules = [rule, *kept_rules]
                kept_gains = gains
            trials.append(Trial(rule, bootstrap_mean(added_gains), is_kept))
        return trials

    def _measure_gains(self, simulator: Simulator, jobs: list[tuple[list[Rule], Episode]]) -> np.ndarray:
        """Return the change in the objective for each (rules, episode). If no rule applies, none is run."""
        branches = {}
        for index, (rules, episode) in enumerate(jobs):
            is_affected = np.any([rule.region.contains(episode.states) for rule in rules], axis=0)
            if is_affected.any():
                window = create_open_window(int(is_affected.argmax()))
                branches[index] = Branch(episode, window, RuleIntervention(rules))
        gains = np.zeros(len(jobs))
        results = simulator.run_branches(list(branches.values()))
        for (index, branch), result in zip(branches.items(), results, strict=True):
            gains[index] = self.objective(result.ending) - self.objective(branch.episode.ending)
        return gains
