"""Explanations from 500 logged episodes alone, scored afterwards in the simulator.

    python benchmarks/logs.py ZOO [NAME ...]

Fidelity is that of each method's best window in the first 50 episodes, on 8 fresh draws.
"""

import sys
from typing import NamedTuple

import landers

import whyrl
from whyrl.evaluation.fidelity import WindowScorer
from whyrl.explainers.base import get_window_width
from whyrl.stats.intervals import bootstrap_ratio
from whyrl.tasks import TASKS

DRAW_COUNT = 8


class RunSize(NamedTuple):
    logged_count: int = 500
    scored_count: int = 50
    max_steps: int | None = None


REDUCED_SIZES = {"safe-driving": RunSize(30, 10, 150)}


def measure_fidelity(zoo_directory, name):
    size = REDUCED_SIZES.get(name, RunSize())
    if name in landers.LANDERS:
        simulator = landers.open_simulator(zoo_directory, name, workers=1)
    else:
        simulator = whyrl.Simulator(
            whyrl.load_agent(name), TASKS[name].env, max_steps=size.max_steps, workers=1
        )
    with simulator:
        episodes = simulator.record(range(size.logged_count))
        scored_episodes = episodes[: size.scored_count]
        window = simulator.origin["window"]
        widths = [get_window_width(episode.length, window) for episode in scored_episodes]
        scorer = WindowScorer(scored_episodes, simulator, DRAW_COUNT, 0)
        random_effects = scorer.measure_effects([None] * size.scored_count, widths)
        cells = []
        for method in ("logs", "airs"):
            explainer = whyrl.explainer(method, window=window).fit(episodes)
            windows = [explanation.window for explanation in explainer.explain(episodes)[: size.scored_count]]
            label = f"default ({explainer.choice_.method})" if method == "logs" else "AIRS"
            cells.append(
                f"{label} {bootstrap_ratio(scorer.measure_effects(windows, widths), random_effects):.2f}"
            )
    print(name, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    for name in sys.argv[2:] or (*landers.LANDERS, *TASKS):
        measure_fidelity(sys.argv[1], name)
