"""The effect explainer: find the window in which random actions change the return most, with few branches.

A window's *effect* is the absolute change in return when its actions are replaced by random ones.

1. Branch a stratified random sample of windows in every episode.
2. Fit the effect model on those branches. Its predictions are the prior mean of each episode's posterior.
3. In rounds, branch the windows with the highest upper confidence bound (UCB), and update the posteriors.
4. In episodes where no branch has had an effect, bisect for a single decisive step.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from whyrl.core.branch import Branch, BranchRunner
from whyrl.core.episode import Episodes
from whyrl.core.errors import require_count
from whyrl.core.intervention import RandomActions
from whyrl.core.progress import show_progress
from whyrl.core.seeding import Stream
from whyrl.explainers import effect_model
from whyrl.explainers.base import Explainer, Explanation, get_window_width
from whyrl.explainers.effect_bisection import search_decisive_steps
from whyrl.explainers.effect_posterior import WindowPosterior, estimate_variances

MIN_BRANCHES = 2  # per episode
_MIN_DEFAULT_BUDGET = 600  # branches
_TARGET_STEP_COUNT = 280_000  # a few seconds of simulation
_INITIAL_SAMPLE_FRACTION = 0.3  # of the budget
_ROUND_COUNT = 16
_UNIFORM_ROUND_COUNT = 2  # these rounds branch every episode, and later ones the most uncertain half
_MODEL_FIT_ROUNDS = (0, 7)
_MAX_SPARSE_FRACTION = 1 / 3  # of the branched windows, for nonzero effects to count as sparse

#: An episode's posterior, and an index into its `starts`.
_WindowSelection = tuple[WindowPosterior, int]


def count_branches_per_episode(episodes: Episodes) -> int:
    """Return the default branches per episode: 14, or up to 40 if `episodes` are few and short."""
    step_count = sum(episode.length for episode in episodes)
    return int(np.clip(_TARGET_STEP_COUNT // step_count, 14, 40))


@dataclass
class Effect(Explainer):
    """The default explainer, which branches the simulator.

    It samples random windows, fits a model of their effect on the return, and then branches the windows
    that could still be the best. A critical window is always one in which a branch changed the return.

    Args:
        window: The steps in a window. Default: 5% of each episode.
        budget: The maximum number of branches over all episodes, at least 2 per episode. Default: 14 to 40
            per episode, and at least 600.
        random_state: The seed of the window sample, the random actions and the effect model.
        use_effect_model: Whether to learn a prior across episodes. It is unnecessary if `budget` covers
            every window.
    """

    verifies = True
    accepts_budget = True

    window: int | None = None
    budget: int | None = None
    random_state: int = 0
    use_effect_model: bool = True

    def explain(self, episodes: Episodes, simulator: BranchRunner | None = None) -> list[Explanation]:
        """Return an explanation of each of `episodes`, by branching them in `simulator`."""
        budget = self.budget
        if budget is None:
            budget = max(count_branches_per_episode(episodes) * len(episodes), _MIN_DEFAULT_BUDGET)
        require_count("budget", budget, MIN_BRANCHES * len(episodes))
        return _EffectSearch(self, episodes, self._require_simulator(simulator), budget).run()


class _EffectSearch:
    """The state of one call of `Effect.explain`."""

    def __init__(self, settings: Effect, episodes: Episodes, runner: BranchRunner, budget: int) -> None:
        self.settings = settings
        self.episodes = episodes
        self.runner = runner
        self.budget = budget
        self.remaining_count = budget
        self.rng = np.random.default_rng((settings.random_state, Stream.SEARCH))
        self.posteriors = _create_posteriors(episodes, settings.window)

    def run(self) -> list[Explanation]:
        with show_progress("Finding critical steps", self.budget, "branches") as bar:
            self._branch_initial_sample()
            mean_effect = float(np.mean([np.mean(posterior.effects) for posterior in self.posteriors]))
            for round_index in range(_ROUND_COUNT):
                bar.update(self.budget - self.remaining_count - bar.n)
                if round_index == _UNIFORM_ROUND_COUNT:
                    self.remaining_count -= search_decisive_steps(
                        self.posteriors, self.runner, self.remaining_count, self.settings.random_state
                    )
                if round_index in _MODEL_FIT_ROUNDS:
                    self._fit_priors(mean_effect)
                self._update_posteriors()
                self._branch_windows(self._select_windows(round_index))
            self._update_posteriors()
        return [_build_explanation(posterior) for posterior in self.posteriors]

    def _branch_initial_sample(self) -> None:
        """Split each episode's windows into equal strata, and branch one random window from each."""
        sample_size = max(1, round(_INITIAL_SAMPLE_FRACTION * self.budget / len(self.posteriors)))
        selections = []
        for posterior in self.posteriors:
            window_count = len(posterior.starts)
            for stratum in np.array_split(np.arange(window_count), min(sample_size, window_count)):
                selections.append((posterior, int(self.rng.choice(stratum))))
        self._branch_windows(selections)

    def _fit_priors(self, mean_effect: float) -> None:
        for posterior, prior_mean in zip(self.posteriors, self._predict_prior_means(), strict=True):
            posterior.set_prior(prior_mean, mean_effect)
        self.variances = estimate_variances(self.posteriors)

    def _predict_prior_means(self) -> list[np.ndarray]:
        posteriors = self.posteriors
        if (
            self.settings.use_effect_model
            and len(posteriors) >= effect_model.MIN_EPISODES
            and not all(posterior.is_finished for posterior in posteriors)
        ):
            return effect_model.predict_effects(self.episodes, posteriors, self.rng)
        # The search favours large effects, which biases their mean more than their median.
        return [np.full(len(posterior.starts), np.median(posterior.effects)) for posterior in posteriors]

    def _update_posteriors(self) -> None:
        for posterior in self.posteriors:
            posterior.update(*self.variances)

    def _select_windows(self, round_index: int) -> list[_WindowSelection]:
        """Return the windows with the highest UCB, round-robin over the most uncertain episodes."""
        active = [posterior for posterior in self.posteriors if not posterior.is_finished]
        active.sort(key=WindowPosterior.compute_ucb_gap, reverse=True)
        branch_count = math.ceil(self.remaining_count / (_ROUND_COUNT - round_index))
        if round_index < _UNIFORM_ROUND_COUNT:
            branch_count = min(self.remaining_count, max(branch_count, len(active)))
        elif len(active) >= effect_model.MIN_EPISODES:
            active = active[: math.ceil(len(active) / 2)]
        queues = [zip(itertools.repeat(posterior), posterior.rank_windows()) for posterior in active]
        interleaved = itertools.chain.from_iterable(itertools.zip_longest(*queues))
        return list(itertools.islice(filter(None, interleaved), branch_count))

    def _branch_windows(self, selections: Sequence[_WindowSelection]) -> None:
        branches = []
        for posterior, index in selections:
            draw = int(posterior.draw_counts[index])
            intervention = RandomActions(self.settings.random_state, Stream.SEARCH, draw)
            branches.append(Branch(posterior.episode, posterior.get_window(index), intervention))
            posterior.draw_counts[index] += 1
        effects = self.runner.measure_effects(branches)
        self.remaining_count -= len(branches)
        for (posterior, index), effect in zip(selections, effects, strict=True):
            posterior.add_effect(index, effect)


def _create_posteriors(episodes: Episodes, window: int | None) -> list[WindowPosterior]:
    action = episodes.action
    posteriors = []
    for episode in episodes:
        width = get_window_width(episode.length, window)
        # A single unmasked discrete step has finitely many alternative actions.
        is_enumerable = action.is_choice and width == 1 and episode.masks is None
        distinct_draw_count = max(1, action.high[0] - action.low[0]) if is_enumerable else math.inf
        posteriors.append(WindowPosterior(episode, width, distinct_draw_count))
    return posteriors


def _build_explanation(posterior: WindowPosterior) -> Explanation:
    """Select the best window among those in which a branch changed the return."""
    all_starts = np.arange(posterior.starts[-1] + 1)
    has_effect = posterior.has_effect
    if not has_effect.any():
        return Explanation.from_windows(np.zeros(len(all_starts)), posterior.width)

    def explain_from(means: np.ndarray) -> Explanation:
        best_start = int(posterior.starts[np.where(has_effect, means, -np.inf).argmax()])
        effects = np.interp(all_starts, posterior.starts, means)
        return Explanation.from_windows(effects, posterior.width, best_start)

    explanation = explain_from(posterior.mean)
    counts = np.bincount(posterior.indices, minlength=len(posterior.starts))
    is_sparse = has_effect.sum() <= _MAX_SPARSE_FRACTION * np.count_nonzero(counts)
    if explanation.stands_out or not is_sparse:
        return explanation
    # A few measured effects are stronger evidence than a prior that ranks other windows higher.
    effect_sums = np.bincount(posterior.indices, posterior.effects, len(counts))
    return explain_from(effect_sums / np.maximum(counts, 1))
