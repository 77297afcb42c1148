"""Whether diagnosed causes are reproducible and stated fixes replicate, on public agents.

    python benchmarks/causes.py ZOO [AGENT ...]

The first failures from seed 200 up are explained with two values of `random_state`. Each confirmed fix
is then rerun against the agent on draws that whyrl never uses. benchmarks/cache keeps finished runs.
"""

import json
import sys
from itertools import batched
from pathlib import Path

import numpy as np
from landers import CACHE_DIRECTORY, LANDERS

import whyrl
from whyrl.analysis.cause import Diagnosis
from whyrl.core.branch import Branch
from whyrl.core.episode import Window
from whyrl.core.failure import FailureRule
from whyrl.stats.significance import compute_paired_p_value
from whyrl.workflows.explain_experiments import Experiments

AGENTS = LANDERS | {
    "SAC Hopper": ("sac/Hopper-v3_1/Hopper-v3.zip", "Hopper-v4", {}),
    "PPO BipedalWalker": ("ppo/BipedalWalker-v3_1/BipedalWalker-v3.zip", "BipedalWalker-v3", {}),
}
SEEDS = range(200, 1200)
CHECK_DRAW_COUNT = 40
#: The failures to explain. There are fewer for slow simulators, and for the agent that seldom fails.
FAILURE_COUNTS = dict(zip(AGENTS, (10, 10, 3, 4, 3), strict=True))
CHECK_STREAM = 1000  # not one of whyrl's own random streams


def check_fix(episode, diagnosis: Diagnosis, simulator, rule):
    """Rerun a fix. It holds if its gain is significant and, within sampling error, at least as stated."""
    candidate = diagnosis.fix.candidate
    evidence = diagnosis.fix.evidence
    start = candidate.window.start
    branches = [
        Branch(episode, window, intervention, (CHECK_STREAM, draw), jitter=diagnosis.jitter)
        for window, intervention in ((Window(start, start), None), (candidate.window, candidate.intervention))
        for draw in range(CHECK_DRAW_COUNT)
    ]
    failures = [float(rule(result.ending)) for result in simulator.run_branches(branches)]
    control_failures, treated_failures = np.reshape(failures, (2, -1))
    gains = control_failures - treated_failures
    stated_gain = evidence.control.value - evidence.estimate.value
    error = 1.96 * gains.std() * np.sqrt(1 / CHECK_DRAW_COUNT + 1 / evidence.sample_count)
    holds = compute_paired_p_value(gains) < 0.05 and gains.mean() >= stated_gain - error
    return {"stated_gain": stated_gain, "gain": gains.mean(), "holds": bool(holds)}


def record_failures(simulator, count):
    """Return the first `count` failures among SEEDS, and the rule."""
    failures = []
    for seeds in batched(SEEDS, 50, strict=True):
        episodes = simulator.record(seeds)
        rule = FailureRule(episodes.failure, episodes.observation)
        failures += [episode for episode in episodes if rule(episode.ending)]
        if len(failures) >= count:
            break
    return episodes.with_items(failures[:count]), rule


def diagnose_and_check(failures, simulator, rule, random_state):
    """Return a row for each failure: its seed, its cause and the check of any confirmed fix."""
    diagnoses = Experiments(failures, simulator, rule, None, random_state).diagnose_failures([])
    rows = []
    for episode in failures:
        diagnosis = diagnoses[episode]
        row = {"seed": episode.seed, "cause": diagnosis.cause}
        if diagnosis.confirmed_fix:
            row |= check_fix(episode, diagnosis, simulator, rule)
        rows.append(row)
    return rows


def measure_agent(zoo_directory, name):
    archive, env, env_args = AGENTS[name]
    agent = whyrl.load_agent(Path(zoo_directory) / archive)
    runs = []
    with whyrl.Simulator(agent, env, env_args=env_args) as simulator:
        failures, rule = record_failures(simulator, FAILURE_COUNTS[name])
        for random_state in (0, 1):
            path = CACHE_DIRECTORY / f"causes-{name}-{random_state}.json"
            if not path.exists():
                rows = diagnose_and_check(failures, simulator, rule, random_state)
                CACHE_DIRECTORY.mkdir(exist_ok=True)
                path.write_text(json.dumps(rows))
            runs.append(json.loads(path.read_text()))
    same_count = sum(first["cause"] == second["cause"] for first, second in zip(*runs, strict=True))
    fixes = [row for rows in runs for row in rows if "holds" in row]
    stated_gain = np.mean([fix["stated_gain"] for fix in fixes])
    measured_gain = np.mean([fix["gain"] for fix in fixes])
    held_count = sum(fix["holds"] for fix in fixes)
    print(
        f"| {name} | {same_count} of {len(failures)} | {held_count} of {len(fixes)} | "
        f"{stated_gain:.2f}; {measured_gain:.2f} |",
        flush=True,
    )


if __name__ == "__main__":
    for agent_name in sys.argv[2:] or AGENTS:
        measure_agent(sys.argv[1], agent_name)
