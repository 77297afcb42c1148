"""Compares explainers on the same episodes and draws, by fidelity, stability and cost (AIRS section 6)."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from whyrl.core.episode import Episodes, Window
from whyrl.core.evidence import Estimate
from whyrl.evaluation.checkpoints import Arrays, Checkpoints
from whyrl.evaluation.fidelity import WindowScorer
from whyrl.evaluation.stability import Stability, measure_stability
from whyrl.explainers import explainer as create_explainer
from whyrl.explainers import load_explainer_class
from whyrl.explainers.base import Explanation, get_window_width
from whyrl.explainers.step_filter import StepScorer
from whyrl.stats.intervals import bootstrap_ratio

FILTER_SHARES = (0.1, 1 / 3, 0.5, 2 / 3, 1.0)  # the values of `keep` in AIRS figure 7a
WINDOW_MULTIPLES = (1, 2, 4, 6)  # figure 7b
_TUNING_KEEP_VALUES = (1 / 3, 0.5, 1.0)


class StepCounter(Protocol):
    """What the benchmark needs of a runner beyond branching: the simulator steps that it has run."""

    steps: int


class ExplainerScore(NamedTuple):
    """The measurements of one method or control. Times and steps are means over its runs.

    Attributes:
        method: Its name.
        rrd: The mean effect of its windows, divided by that of random windows. None if that is zero.
        rrd_by_run: The RRD of each run. Empty for a control.
        share_of_ceiling: The mean effect divided by that of exhaustive search.
        stability: The similarity of its runs, or None if there is only one.
        fit_seconds: The duration of `fit`.
        explain_seconds: The duration of `explain`.
        simulator_steps: The steps that both took.
        by_filter: The first run's RRD at each of `FILTER_SHARES`.
        by_window: The first run's RRD at each of `WINDOW_MULTIPLES`.
        settings: The settings that the benchmark chose, or None for the defaults.
    """

    method: str
    rrd: Estimate | None
    rrd_by_run: Sequence[float] = ()
    share_of_ceiling: Estimate | None = None
    stability: Stability | None = None
    fit_seconds: float = 0
    explain_seconds: float = 0
    simulator_steps: float = 0
    by_filter: Sequence[float | None] = ()
    by_window: Sequence[float | None] = ()
    settings: Mapping[str, Any] | None = None


@dataclass
class ExplainerBenchmark:
    """Runs and scores explainers.

    Attributes:
        episodes: The episodes to explain.
        training_episodes: Other episodes, to fit on.
        scorer: Scores windows of `episodes`. Its simulator must be a `StepCounter`.
        checkpoints: Stores each finished run.
        window: The steps in a window, or None for 5% of each episode.
        ablations: Whether the first run also varies the step filter and the window.
        tuning_scorer: Scores a third set of episodes, on which settings are chosen. None disables tuning.
        widths: The window width of each episode.
        chance: The effect of a random window in each episode.
    """

    episodes: Episodes
    training_episodes: Episodes
    scorer: WindowScorer
    checkpoints: Checkpoints
    window: int | None
    ablations: bool
    tuning_scorer: WindowScorer | None = None

    def __post_init__(self) -> None:
        self.widths = [get_window_width(episode.length, self.window) for episode in self.episodes]
        self.random_effects = self.scorer.measure_effects([None] * len(self.episodes), self.widths)
        self._settings_by_method: dict[str, dict[str, Any]] = {}
        # The cost of the budgeted explainer, which methods that train in the simulator may match.
        self._reference_step_count = 0

    def run_method(self, method: str, seeds: Sequence[int]) -> list[Arrays]:
        """Tune `method`, and return the arrays of one run for each of `seeds`."""
        self._settings_by_method[method] = self._get_budget_settings(method) | self._tune_settings(method)
        runs = []
        for seed in seeds:
            has_ablations = self.ablations and seed == seeds[0]
            name = f"{seed}-ablated" if has_ablations else str(seed)
            runs.append(
                self._load_or_compute(method, name, partial(self._run_once, method, seed, has_ablations))
            )
        if load_explainer_class(method).accepts_budget:
            self._reference_step_count = int(runs[0]["costs"][-1])
        return runs

    def summarize_runs(self, method: str, runs: Sequence[Arrays], ceiling: np.ndarray) -> ExplainerScore:
        """Summarise the `runs` of `method`. `ceiling` holds the effects of exhaustive search."""
        effects = np.mean([run["effects"] for run in runs], axis=0)
        fit_seconds, explain_seconds, step_count = np.mean([run["costs"] for run in runs], axis=0).tolist()
        rrd_by_run = []
        if self.random_effects.any():
            rrd_by_run = [float(run["effects"].sum() / self.random_effects.sum()) for run in runs]
        return ExplainerScore(
            method,
            rrd=bootstrap_ratio(effects, self.random_effects),
            rrd_by_run=rrd_by_run,
            share_of_ceiling=bootstrap_ratio(effects, ceiling),
            stability=measure_stability([self._restore_explanations(run) for run in runs]),
            fit_seconds=fit_seconds,
            explain_seconds=explain_seconds,
            simulator_steps=step_count,
            by_filter=_read_ablation(runs[0], "by_filter"),
            by_window=_read_ablation(runs[0], "by_window"),
            settings=self._settings_by_method[method] or None,
        )

    def score_control(
        self, name: str, windows: Sequence[Window | None], ceiling: np.ndarray
    ) -> ExplainerScore:
        """Score the fixed `windows` of a control. `ceiling` holds the effects of exhaustive search."""
        effects = self.scorer.measure_effects(windows, self.widths)
        return ExplainerScore(
            name,
            rrd=bootstrap_ratio(effects, self.random_effects),
            share_of_ceiling=bootstrap_ratio(effects, ceiling),
        )

    def _get_budget_settings(self, method: str) -> dict[str, Any]:
        return load_explainer_class(method).match_step_budget(self._reference_step_count)

    def _load_or_compute(self, method: str, name: str, compute: Callable[[], Arrays]) -> Arrays:
        key_parts = [method, *map(str, self._get_budget_settings(method).values()), name]
        return self.checkpoints.load_or_compute("-".join(key_parts), compute)

    def _tune_settings(self, method: str) -> dict[str, Any]:
        """Return the best of a `StepScorer`'s candidate settings and values of `keep`."""
        explainer_class = load_explainer_class(method)
        if self.tuning_scorer is None or not issubclass(explainer_class, StepScorer):
            return {}
        candidates = explainer_class.tuning_candidates
        effects = []
        for index, settings in enumerate(candidates):
            run_trial = partial(self._run_trial, method, settings, self.tuning_scorer)
            effects.append(self._load_or_compute(method, f"trial{index}", run_trial)["effects"])
        candidate_index, keep_index = divmod(int(np.argmax(effects)), len(_TUNING_KEEP_VALUES))
        return {**candidates[candidate_index], "keep": _TUNING_KEEP_VALUES[keep_index]}

    def _run_trial(self, method: str, settings: Mapping[str, Any], scorer: WindowScorer) -> Arrays:
        budget_settings = self._get_budget_settings(method)
        explainer = create_explainer(method, random_state=scorer.random_state, **settings, **budget_settings)
        assert isinstance(explainer, StepScorer)
        explainer.fit(self.training_episodes, scorer.simulator)
        scores = explainer.score_steps(scorer.episodes, scorer.simulator)
        widths = [get_window_width(len(row), self.window) for row in scores]
        effects = [_sum_effects(explainer, scores, keep, widths, scorer) for keep in _TUNING_KEEP_VALUES]
        return {"effects": np.array(effects)}

    def _run_once(self, method: str, seed: int, has_ablations: bool) -> Arrays:
        settings = self._settings_by_method[method]
        explainer = create_explainer(method, window=self.window, random_state=seed, **settings)
        simulator = self.scorer.simulator
        counter = cast(StepCounter, simulator)
        initial_step_count = counter.steps
        start_time = time.perf_counter()
        explainer.fit(self.training_episodes, simulator)
        fitted_time = time.perf_counter()
        explanations = explainer.explain(self.episodes, simulator)
        costs = [
            fitted_time - start_time,
            time.perf_counter() - fitted_time,
            counter.steps - initial_step_count,
        ]

        windows = [explanation.window for explanation in explanations]
        arrays = {
            "costs": np.array(costs),
            "importance": np.concatenate([explanation.importance for explanation in explanations]),
            "starts": np.array([window.start for window in windows]),
            "effects": self.scorer.measure_effects(windows, self.widths),
        }
        if has_ablations and isinstance(explainer, StepScorer):
            arrays |= self._run_ablations(explainer)
        return arrays

    def _run_ablations(self, explainer: StepScorer) -> Arrays:
        scores = explainer.score_steps(self.episodes, self.scorer.simulator)

        def measure_rrd(keep: float, multiple: int) -> float:
            widths = [min(multiple * width, len(row)) for width, row in zip(self.widths, scores, strict=True)]
            random_effect = self.scorer.measure_effects([None] * len(widths), widths).sum()
            if not random_effect:
                return np.nan
            return _sum_effects(explainer, scores, keep, widths, self.scorer) / random_effect

        return {
            "by_filter": np.array([measure_rrd(keep, 1) for keep in FILTER_SHARES]),
            "by_window": np.array([measure_rrd(explainer.keep, multiple) for multiple in WINDOW_MULTIPLES]),
        }

    def _restore_explanations(self, run: Arrays) -> list[Explanation]:
        boundaries = np.cumsum([episode.length for episode in self.episodes])[:-1]
        importances = np.split(run["importance"], boundaries)
        return [
            Explanation(importance, Window(start, start + width), stands_out=True)
            for importance, start, width in zip(importances, run["starts"], self.widths, strict=True)
        ]


def _sum_effects(
    explainer: StepScorer,
    scores: Sequence[np.ndarray],
    keep: float,
    widths: Sequence[int],
    scorer: WindowScorer,
) -> float:
    """Return the total effect of the windows that `explainer` selects at this value of `keep`."""
    windows = [
        explainer.filter_scores(row, keep, width).window for row, width in zip(scores, widths, strict=True)
    ]
    return float(scorer.measure_effects(windows, widths).sum())


def _read_ablation(run: Arrays, key: str) -> list[float | None]:
    if key not in run:
        return []
    return [None if np.isnan(rrd) else rrd for rrd in run[key].tolist()]
