"""Fidelity of the default explainer on the public landers, compared with the controls.

    python benchmarks/fidelity.py ZOO [NAME ...]

Seeds 0-499 are explained with default settings. Only the first 50 are scored, because exhaustive search
takes thousands of branches for each.
"""

import sys

import landers
from ceiling import search_exhaustively
from timing import time_call

import whyrl
from whyrl.evaluation.fidelity import CEILING
from whyrl.reporting.tables import build_fidelity_table

SEEDS = range(500)
DRAW_COUNT = 48


def measure_fidelity(zoo_directory, name):
    with landers.open_simulator(zoo_directory, name) as simulator:
        episodes = simulator.record(SEEDS)
        study, seconds = time_call(whyrl.explain, episodes, simulator, risk=False)
        scored_episodes = episodes[: landers.SCORED_EPISODE_COUNT]
        exhaustive_windows, exhaustive_branch_count = search_exhaustively(name, scored_episodes, simulator)
        windows = {
            "effect": [finding.explanation.critical for finding in study.findings[: len(scored_episodes)]],
            CEILING: exhaustive_windows,
        }
        rows = whyrl.fidelity(scored_episodes, windows, simulator, draws=DRAW_COUNT)
    print(f"\n{name}: {study.branches / len(episodes):.2f} branches an episode in {seconds:.0f} s;", end=" ")
    print(f"exhaustive search {exhaustive_branch_count / len(scored_episodes):.0f}")
    print(build_fidelity_table(rows).to_text(), flush=True)


if __name__ == "__main__":
    for name in sys.argv[2:] or landers.LANDERS:
        measure_fidelity(sys.argv[1], name)
