"""BET's fit time and peak memory as the data grows, and its batch prediction time against KNN's.

    python benchmarks/bet_speed.py ZOO

The states are the DQN lander's, which need the most bones.
"""

import sys
import tracemalloc

import teachers
from sklearn.neighbors import KNeighborsClassifier
from tabulate import tabulate
from timing import time_call

import whyrl
from whyrl.surrogates.teacher import collect_decisions

SEEDS = range(1500)
STATE_COUNTS = (10_000, 100_000, 1_000_000)
QUERY_COUNT = 50_000


def measure_fit(states, actions, queries):
    """Return one row of the table."""
    bet, fit_seconds = time_call(whyrl.BET().fit, states, actions)
    knn = KNeighborsClassifier().fit(bet.space_.standardize(states), actions)
    _, bet_seconds = time_call(bet.predict, queries)
    _, knn_seconds = time_call(knn.predict, bet.space_.standardize(queries))
    tracemalloc.start()
    whyrl.BET(steps=100).fit(states, actions)  # tracing is slow, and memory does not depend on `steps`
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return [
        f"{len(states):,}",
        bet.size_,
        f"{fit_seconds:.1f} s",
        f"{peak_bytes / 2**20:.0f} MiB",
        f"{1e6 * bet_seconds / len(queries):.1f} µs",
        f"{1e6 * knn_seconds / len(queries):.1f} µs ({knn_seconds / bet_seconds:.0f}x)",
    ]


def main(zoo_directory):
    with teachers.open_simulator(zoo_directory, "DQN lander") as simulator:
        states, actions, _ = collect_decisions(simulator.record(SEEDS))
    rows = [measure_fit(states[:count], actions[:count], states[-QUERY_COUNT:]) for count in STATE_COUNTS]
    print(tabulate(rows, ["states", "bones", "fit", "peak NumPy memory", "predict", "KNN predict"], "github"))


if __name__ == "__main__":
    main(sys.argv[1])
