"""`repair` with default settings on the public landers, and on three miners.

    python benchmarks/repairs.py ZOO [NAME ...]

Mining episodes have 200 steps. Revenue is exact, from the stationary distribution of the policy.
"""

import sys
import time
from pathlib import Path

import landers

import whyrl
from whyrl.tasks.selfish_mining import ADOPT, OVERRIDE, SelfishMining
from whyrl.workflows.repair import DEFAULT_SEEDS

sys.path[:0] = [str(Path(__file__).parents[1] / directory) for directory in ("tests", "training")]
from mining_theory import MiningModel
from security_tasks import train_mining_checkpoints

MINING_OPTIONS = {"env": "whyrl/SelfishMining-v0", "env_args": {"horizon": 200}}


class TabularAgent(whyrl.Agent):
    reactive = True

    def __init__(self, actions_by_state):
        self.actions_by_state = actions_by_state

    def act(self, observation, memory=None, mask=None, rng=None):
        return self.actions_by_state[tuple(observation.tolist())], None


def select_honest_action(state):
    return OVERRIDE if state[0] > state[1] else ADOPT


def repair_lander(zoo_directory, name, method=None):
    start_time = time.perf_counter()
    with landers.open_simulator(zoo_directory, name) as simulator:
        result = whyrl.repair(simulator.record(DEFAULT_SEEDS), simulator, method=method)
    document = result.to_document()
    print(f"{name}, {time.perf_counter() - start_time:.0f} s. {document.title} {document.basis}")
    print(*result.rules, sep="\n", flush=True)


def repair_miners():
    env = SelfishMining(horizon=1000)
    model = MiningModel(env)

    def compute_revenue(agent):
        return model.compute_revenue(model.tabulate_policy(whyrl.load_agent(agent, **MINING_OPTIONS)))

    *_, undertrained_agent = train_mining_checkpoints(env, steps=3000)
    optimal_actions = dict(zip(model.states, model.compute_optimal_policy().tolist(), strict=True))
    agents = {
        "after 3,000 steps of training": undertrained_agent,
        "honest": select_honest_action,
        "optimal": TabularAgent(optimal_actions),
    }
    for name, agent in agents.items():
        episodes = whyrl.record(agent, seeds=DEFAULT_SEEDS, **MINING_OPTIONS)
        result = whyrl.repair(episodes, agent, **MINING_OPTIONS)
        revenues = f"{compute_revenue(agent):.4f} to {compute_revenue(result.agent):.4f}"
        print(f"Miner, {name}: revenue {revenues}. {result.to_document().title}")
        print(*result.rules, sep="\n", flush=True)


if __name__ == "__main__":
    for name in sys.argv[2:] or ("DQN lander", "PPO lander, wind", "patch", "miners"):
        if name == "miners":
            repair_miners()
        elif name == "patch":
            repair_lander(sys.argv[1], "DQN lander", method="patch")
        else:
            repair_lander(sys.argv[1], name)
