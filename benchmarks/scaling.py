"""How whyrl scales with workers, snapshots, episodes and log size, and on Ray.

    python benchmarks/scaling.py ZOO [NAME ...]

NAME is one of workers, snapshots, exhaustive, opening, long_log and ray. `opening` reads the report that
`exhaustive` saves.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import landers
import numpy as np
from timing import measure_python_process, time_call

import whyrl
from whyrl.core.branch import Branch
from whyrl.core.episode import Window
from whyrl.core.intervention import RandomActions
from whyrl.core.seeding import Stream

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

LANDER = "PPO lander, wind"
REPORT_DIRECTORY = landers.CACHE_DIRECTORY / "500 episodes"
ROUND_TRIP_COUNT = 200
#: Writes a Parquet log of a damped system under random forces: 8 features, in episodes of 500 steps. It is a
#: separate process, so that its memory is not counted. Arguments: the number of steps and the path.
WRITE_LOG_SCRIPT = """
import sys, numpy as np, pandas as pd, scipy.signal
rng = np.random.default_rng(0)
episode_count = int(sys.argv[1]) // 500
actions = rng.integers(3, size=(episode_count, 500))
forces = np.roll(actions - 1, 1, axis=1) + rng.normal(0, 0.2, actions.shape)
states = {f"obs_{i}": scipy.signal.lfilter([1], [1, -0.6 - 0.05 * i], forces).ravel() for i in range(8)}
columns = {"episode": np.arange(episode_count).repeat(500), "action": actions.ravel()}
columns["reward"] = -abs(states["obs_7"])
pd.DataFrame(states | columns).to_parquet(sys.argv[2])
"""


def time_branches(simulator, seeds, branches_per_episode):
    """Return the seconds to run branches at evenly spaced windows, each 5% of its episode."""
    branches = []
    for episode in simulator.record(seeds):
        for start in np.linspace(0, 0.95 * episode.length - 1, branches_per_episode).astype(int).tolist():
            window = Window(start, start + episode.length // 20)
            branches.append(Branch(episode, window, RandomActions(0, Stream.SEARCH)))
    simulator.run_branches(branches[:4])  # warm-up
    _, seconds = time_call(simulator.run_branches, branches)
    return seconds


def measure_workers(zoo_directory):
    seconds = {}
    for worker_count in (1, 2):
        with landers.open_simulator(zoo_directory, LANDER, workers=worker_count) as simulator:
            seconds[worker_count] = time_branches(simulator, range(20), 40)
    speedup = seconds[1] / seconds[2]
    print(f"800 branches: {seconds[1]:.1f} s on one worker, {seconds[2]:.1f} s on two ({speedup:.2f}x)")


def measure_snapshots(zoo_directory):
    def time_driving_branches():
        with whyrl.Simulator(
            whyrl.load_agent("safe-driving"), "whyrl/SafeDriving-v0", workers=1
        ) as simulator:
            return time_branches(simulator, range(2), 14)

    with patch("whyrl.runners.simulator._MIN_SNAPSHOT_SECONDS", np.inf):
        replay_seconds = time_driving_branches()
    snapshot_seconds = time_driving_branches()
    print(
        f"28 driving branches: {replay_seconds:.1f} s by replay, "
        f"{snapshot_seconds:.1f} s from snapshots ({replay_seconds / snapshot_seconds:.2f}x)"
    )


def measure_large_study(zoo_directory):
    """Time `explain` on 500 episodes against exhaustive search, and the monitor that is built from it."""
    with landers.open_simulator(zoo_directory, LANDER) as simulator:
        episodes = simulator.record(range(500))
        study, seconds = time_call(whyrl.explain, episodes, simulator)
        # Exhaustive search is extrapolated from 3 episodes. Its cost is quadratic in an episode's length.
        _, sample_seconds = time_call(whyrl.Exhaustive().explain, episodes[:3], simulator)
        costs = np.array([episode.length for episode in episodes]) ** 2
        exhaustive_seconds = sample_seconds * costs.sum() / costs[:3].sum()
        report_bytes = study.save(REPORT_DIRECTORY).stat().st_size
    print(
        f"500 episodes: {seconds:.0f} s; exhaustive search {exhaustive_seconds:.0f} s "
        f"({exhaustive_seconds / seconds:.0f}x); report {report_bytes / 1e6:.1f} MB"
    )
    env = gym.make("LunarLander-v3", enable_wind=True)
    bare_seconds = time_step(env, episodes[:20])
    monitored_seconds = time_step(whyrl.Monitor(env, study), episodes[:20])
    print(f"The monitor adds {(monitored_seconds - bare_seconds) * 1e6:.0f} µs a step")


def time_step(env, episodes):
    """Return the seconds per step of replaying `episodes` in `env`, at the best of three runs."""

    def replay_episodes():
        for episode in episodes:
            env.reset(seed=episode.seed)
            for action in episode.actions.tolist():
                env.step(action)

    seconds = min(time_call(replay_episodes)[1] for _ in range(3))
    return seconds / sum(episode.length for episode in episodes)


def measure_report_load(zoo_directory):
    """Open the report that `measure_large_study` saved, in headless Chromium."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        page = browser.new_page()
        page.goto((REPORT_DIRECTORY / "report.html").absolute().as_uri())
        text_ms, charts_ms = page.evaluate(
            "[performance.getEntriesByType('paint')[0].startTime, performance.now()]"
        )
    print(
        f"The report shows its text after {text_ms / 1e3:.1f} s, and its charts after {charts_ms / 1e3:.1f} s"
    )


def measure_long_log(zoo_directory):
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/log.parquet"
        for step_count in (10**6, 10**7):
            subprocess.run([sys.executable, "-c", WRITE_LOG_SCRIPT, str(step_count), path], check=True)
            process = measure_python_process("-m", "whyrl", "explain", path, "-o", directory)
            print(
                f"{step_count:,} steps: {process.seconds:.0f} s, {process.peak_mebibytes:.0f} MiB", flush=True
            )


def measure_ray(zoo_directory):
    """Start the tests' local cluster, and run `measure_inside_cluster` in it."""
    import cluster

    print(cluster.run(str(Path(__file__).absolute()), zoo_directory, "inside_ray"), end="")


def measure_inside_cluster(zoo_directory):
    import cluster

    for name, options in (("two local workers", {"workers": 2}), ("Ray", {"ray": cluster.ADDRESS})):
        with landers.open_simulator(zoo_directory, LANDER, **options) as simulator:
            _, start_seconds = time_call(simulator.record, range(8))
            branch_seconds = time_branches(simulator, range(20), 40)
            round_trips = [
                time_call(simulator.predict_actions, np.zeros((1, 8)))[1] for _ in range(ROUND_TRIP_COUNT)
            ]
        print(f"{name}: {start_seconds:.1f} s to start, {branch_seconds:.1f} s for 800 branches")
        print(f"  {np.mean(round_trips) * 1000:.1f} ms for an empty task's round trip")


BENCHMARKS = {
    "workers": measure_workers,
    "snapshots": measure_snapshots,
    "exhaustive": measure_large_study,
    "opening": measure_report_load,
    "long_log": measure_long_log,
    "ray": measure_ray,
}

if __name__ == "__main__":
    if sys.argv[2:] == ["inside_ray"]:
        measure_inside_cluster(sys.argv[1])
    else:
        for name in sys.argv[2:] or BENCHMARKS:
            BENCHMARKS[name](sys.argv[1])
