"""Time and peak memory of every command, on the command line and in Python, for 20 and 200 episodes.

    python benchmarks/commands.py

The agent is a briefly trained PPO on CartPole, on which nothing was tuned. The baseline is a plain
`model.predict` loop for as many simulator steps as the command took; for logs it is AIRS. Each measurement
runs in a new process, which is this script with arguments.
"""

import json
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

from timing import measure_python_process, time_call

SCRIPT = Path(__file__).absolute()
ENV = "CartPole-v1"
AGENT = "model.zip"
MAX_STEPS = 100
EPISODE_COUNTS = (20, 200)
BASELINE_STEP_COUNT = 20_000
JOBS = ("record", "compare", "explain", "explain log", "distill", "audit", "repair", "bench")


def get_keywords(job, episode_count):
    """Return the job's own options, as Python keywords. Budgets are proportional to `episode_count`."""
    keywords_by_job = {
        "explain": {"budget": 15 * episode_count},
        "distill": {"baselines": False, "max_bones": 16},
        "audit": {"steps": 1000 * episode_count},
        "repair": {"method": "patch", "steps": 2000 * episode_count},
        "bench": {"method": "effect", "runs": 1, "fit_episodes": 10},
    }
    return keywords_by_job.get(job, {})


def build_arguments(job, episode_count):
    """Return the job's command line, after `whyrl`."""
    log_path = f"{episode_count}.parquet"
    if job == "explain log":
        return ["explain", log_path]
    arguments = [job, AGENT]
    if job == "compare":
        arguments.append(AGENT)
    elif job == "record":
        arguments += ["-o", log_path]
    arguments += ["--env", ENV, f"--max-steps={MAX_STEPS}", f"--seeds=0-{episode_count - 1}"]
    for name, value in get_keywords(job, episode_count).items():
        flag = name.replace("_", "-")
        arguments.append(f"--no-{flag}" if value is False else f"--{flag}={value}")
    return arguments


def run_job(job, episode_count):
    """Run the job through the Python interface."""
    import whyrl

    log_path = f"{episode_count}.parquet"
    keywords = get_keywords(job, episode_count)
    if job in ("explain log", "airs log"):
        whyrl.explain(whyrl.read_episodes(log_path), method="airs" if job == "airs log" else None)
        return
    if job == "compare":
        whyrl.compare(AGENT, AGENT, ENV, range(episode_count), max_steps=MAX_STEPS)
        return
    with whyrl.Simulator(whyrl.load_agent(AGENT), ENV, max_steps=MAX_STEPS) as simulator:
        episodes = simulator.record(range(episode_count))
        if job == "record":
            whyrl.write_episodes(episodes, log_path)
        elif job == "bench":
            whyrl.Bench([keywords.pop("method")], **keywords).run(episodes, simulator)
        else:
            getattr(whyrl, job)(episodes, simulator, **keywords)


def measure_job(job, episode_count):
    """Return the job's seconds, apart from importing the simulator, and the steps that it simulated."""
    from whyrl import Simulator

    record = Simulator.record
    simulators = set()
    recorded_lengths = []

    def record_and_count(simulator, seeds):
        episodes = record(simulator, seeds)
        simulators.add(simulator)
        recorded_lengths.extend(episode.length for episode in episodes)
        return episodes

    with patch.object(Simulator, "record", record_and_count):  # `Simulator.steps` omits recordings
        _, seconds = time_call(run_job, job, episode_count)
    return seconds, sum(recorded_lengths) + sum(simulator.steps for simulator in simulators)


def measure_baseline():
    """Train and save the agent, and return the seconds per step of a plain `model.predict` loop."""
    import gymnasium as gym
    from stable_baselines3 import PPO

    model = PPO("MlpPolicy", ENV, n_steps=512, seed=0, device="cpu").learn(512)
    model.save(AGENT)
    env = gym.make(ENV)
    start_time = time.perf_counter()
    observation, _ = env.reset()
    for _ in range(BASELINE_STEP_COUNT):
        action, _ = model.predict(observation, deterministic=True)
        observation, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            observation, _ = env.reset()
    return (time.perf_counter() - start_time) / BASELINE_STEP_COUNT


def measure_in_subprocess(*arguments):
    return json.loads(measure_python_process(SCRIPT, *arguments).stdout)


def print_table():
    step_seconds = measure_in_subprocess("loop")
    for arguments in (("-m", "whyrl", "--help"), ("-c", "import whyrl")):
        seconds = min(measure_python_process(*arguments).seconds for _ in range(5))
        print(*arguments[1:], f"{seconds:.2f} s")
    for job in JOBS:
        cells = []
        for episode_count in EPISODE_COUNTS:
            command = measure_python_process("-m", "whyrl", *build_arguments(job, episode_count))
            python_seconds, step_count = measure_in_subprocess(job, episode_count)
            if job == "explain log":
                baseline_seconds, _ = measure_in_subprocess("airs log", episode_count)
            else:
                baseline_seconds = step_count * step_seconds
            cells.append(f"{command.seconds:.1f}; {python_seconds:.1f}; {baseline_seconds:.1f}")
            cells.append(f"{command.peak_mebibytes:.0f}")
        print(f"| {job} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["loop"]:
        print(json.dumps(measure_baseline()))
    elif sys.argv[1:]:
        print(json.dumps(measure_job(sys.argv[1], int(sys.argv[2]))))
    else:
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            print_table()
