"""Run the exhaustive searches that `fidelity.py` needs, and cache each one's result.

    python benchmarks/ceiling.py ZOO [EPISODES]

Exhaustive search gives the upper bound on fidelity.
"""

import json
import sys

import landers

import whyrl
from whyrl.core.episode import Window
from whyrl.io.files import write_atomically


def search_exhaustively(name, episodes, simulator):
    """Return the window that exhaustive search selects in each episode, and the total number of branches."""
    windows = []
    total_branch_count = 0
    for episode in episodes:
        path = landers.CACHE_DIRECTORY / f"{name} ceiling {episode.seed}.json"
        if not path.exists():
            initial_count = simulator.branches
            (explanation,) = whyrl.Exhaustive().explain(episodes.with_items([episode]), simulator)
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(
                    json.dumps([*explanation.window, simulator.branches - initial_count])
                )
        start, stop, branch_count = json.loads(path.read_text())
        windows.append(Window(start, stop))
        total_branch_count += branch_count
    return windows, total_branch_count


if __name__ == "__main__":
    episode_count = int(sys.argv[2]) if sys.argv[2:] else landers.SCORED_EPISODE_COUNT
    for seed in range(episode_count):
        for name in landers.LANDERS:
            with landers.open_simulator(sys.argv[1], name, workers=1) as simulator:
                search_exhaustively(name, simulator.record(seed), simulator)
