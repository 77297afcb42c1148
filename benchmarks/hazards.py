"""Under observation noise, which 5% of steps are best to correct: by hazard, risk, importance or at random?

    python benchmarks/hazards.py ZOO [AGENT ...]

A corrected step acts on the clean observation. One correction changes all later states, so steps must be
scored online: importance is that of `explain`, regressed on the state. Each rule's threshold is calibrated
on separate episodes, and all rules are then evaluated on the same seeds and the same noise.
"""

import sys

import gymnasium as gym
import numpy as np
import teachers
from sklearn.ensemble import HistGradientBoostingRegressor
from tabulate import tabulate

import whyrl
from whyrl.integrations.monitor import ALERT_FRACTION
from whyrl.stats.intervals import bootstrap_mean
from whyrl.workflows.distill_dataset import DistillationDataset

TRAINING_SEEDS = range(300)
CALIBRATION_SEEDS = range(6000, 6150)
EVALUATION_SEEDS = range(7000, 8000)
CALIBRATION_ROUND_COUNT = 4
#: In standard deviations of each feature. Each level is enough to lower the agent's return.
NOISE_LEVELS = {"PPO lander": 0.8, "heuristic lander": 0.5, "PPO mountain car": 0.4, "DQN lander": 0.4}


def run_noisy_episodes(simulator, bet, seeds, score_states, threshold):
    """Return each episode's return and each step's score. A step that scores above `threshold` is corrected.

    The episodes advance in lockstep, so that `score_states` gets batches.
    """
    envs = [gym.make(simulator.origin["env"]) for _ in seeds]
    states = np.array([env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)], float)
    rng = np.random.default_rng(seeds[0])
    returns = np.zeros(len(seeds))
    active = np.arange(len(seeds))
    all_scores = []
    while len(active):
        # Draws are made for finished episodes too, so that every rule gets the same noise.
        noisy_states = bet.space_.add_noise(states[active], bet.noise * rng.normal(size=states.shape)[active])
        tie_breakers = 1e-9 * rng.random(len(seeds))[active]
        scores = score_states(states[active]) + tie_breakers
        all_scores.append(scores)
        observations = np.where(scores[:, None] > threshold, states[active], noisy_states).astype(np.float32)
        results = [
            envs[index].step(simulator.agent.act(observation)[0])
            for index, observation in zip(active, observations, strict=True)
        ]
        states[active], rewards, terminated, truncated, _ = zip(*results, strict=True)
        returns[active] += rewards
        active = active[~np.logical_or(terminated, truncated)]
    return returns, np.concatenate(all_scores)


def calibrate_threshold(simulator, bet, score_states):
    """Return the threshold that corrects ALERT_FRACTION of steps.

    Corrections change which states are visited, so it iterates, and pools the rounds that had corrections.
    """
    threshold = np.inf
    scores_by_round = []
    for _ in range(CALIBRATION_ROUND_COUNT):
        _, scores = run_noisy_episodes(simulator, bet, CALIBRATION_SEEDS, score_states, threshold)
        scores_by_round.append(scores)
        threshold = np.quantile(np.concatenate(scores_by_round[1:] or scores_by_round), 1 - ALERT_FRACTION)
    return threshold


def compare_rules(zoo_directory, name):
    with teachers.open_simulator(zoo_directory, name) as simulator:
        episodes = simulator.record(TRAINING_SEEDS)
        study = whyrl.explain(episodes, simulator, risk=False)
        dataset = DistillationDataset(episodes, None, simulator, 100_000, 0)
        bet = dataset.fit_surrogate(whyrl.BET(max_bones=64, noise=NOISE_LEVELS[name]))
        clean_returns = simulator.record(EVALUATION_SEEDS).returns
    importances = np.concatenate([finding.explanation.importance for finding in study.findings])
    importance_model = HistGradientBoostingRegressor(max_iter=50, learning_rate=0.2, random_state=0)
    importance_model.fit(dataset.recorded.states, importances)
    rng = np.random.default_rng(0)
    rules = {
        "hazard": lambda states: bet.confusion(states).severity * importance_model.predict(states),
        "risk": bet.risk,
        "importance": importance_model.predict,
        "random": lambda states: rng.random(len(states)),
    }

    noisy_returns, _ = run_noisy_episodes(simulator, bet, EVALUATION_SEEDS, rules["random"], np.inf)
    print(f"\n{name}: return {clean_returns.mean():.1f}, ", end="")
    print(f"and {noisy_returns.mean():.1f} under {bet.noise:.0%} noise")
    returns_by_rule = {}
    rows = []
    for rule, score_states in rules.items():
        threshold = calibrate_threshold(simulator, bet, score_states)
        returns, scores = run_noisy_episodes(simulator, bet, EVALUATION_SEEDS, score_states, threshold)
        returns_by_rule[rule] = returns
        gain = bootstrap_mean(returns - noisy_returns)
        hazard_lead = bootstrap_mean(returns_by_rule["hazard"] - returns)
        rows.append([rule, f"{np.mean(scores > threshold):.1%}", f"{gain:.1f}", f"{hazard_lead:.1f}"])
    print(
        tabulate(rows, ["corrected by", "steps", "return recovered", "hazard's lead"], "github"), flush=True
    )


if __name__ == "__main__":
    for name in sys.argv[2:] or teachers.TEACHERS:
        compare_rules(sys.argv[1], name)
