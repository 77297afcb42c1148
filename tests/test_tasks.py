"""The bundled security tasks, checked against closed forms and published values, and safe driving."""

import importlib.util

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from mining_theory import MiningModel
from scipy import stats

import whyrl
from whyrl.core.branch import Branch
from whyrl.core.episode import Window
from whyrl.core.failure import FailureRule
from whyrl.core.intervention import FixedActions
from whyrl.tasks import TASKS, graph_mutation
from whyrl.tasks.selfish_mining import ADOPT, MATCH, OVERRIDE, RELEVANT, WAIT, SelfishMining

SECURITY_TASKS = ["selfish-mining", "lateral-chain", "lateral-random", "graph-mutation"]
HAS_METADRIVE = importlib.util.find_spec("metadrive") is not None


class RandomAgent(whyrl.Agent):
    def act(self, observation, memory=None, mask=None, rng=None):
        return rng.choice(np.flatnonzero(mask)), None


def create_identity_branch(episode, window):
    """Return a branch that forces the recorded actions inside `window`."""
    return Branch(episode, window, FixedActions(episode.actions[window.start :]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("task", SECURITY_TASKS)
def test_env_passes_the_gymnasium_checker_and_renders_its_state(task):
    env = gym.make(TASKS[task].env, render_mode="rgb_array").unwrapped
    check_env(env)
    agent = whyrl.load_agent(task, env)
    observation, _ = env.reset(seed=0)
    first_frame = env.render()
    env.step(agent.act(observation, mask=env.action_masks())[0])
    assert not np.array_equal(env.render(), first_frame)
    assert len(env.feature_names) == observation.size
    assert len(set(env.action_names)) == env.action_space.n


@pytest.mark.parametrize("task", SECURITY_TASKS)
def test_agent_beats_a_random_policy_and_sometimes_fails(task):
    seeds = range(100)
    trained = whyrl.record(task, TASKS[task].env, seeds, workers=1)
    baseline = whyrl.record(RandomAgent(), TASKS[task].env, seeds[:40], workers=1)
    standard_error = np.hypot(stats.sem(trained.returns), stats.sem(baseline.returns))
    assert trained.returns.mean() > baseline.returns.mean() + 4 * standard_error
    rule = FailureRule(trained.failure, trained.observation)
    assert 0 < np.mean([rule(episode.ending) for episode in trained]) < 0.5


@pytest.mark.parametrize("task", SECURITY_TASKS)
def test_branch_with_the_recorded_actions_has_no_effect(task):
    with whyrl.Simulator(whyrl.load_agent(task), TASKS[task].env, workers=1) as simulator:
        branches = [
            create_identity_branch(episode, Window(episode.length // 2, episode.length))
            for episode in simulator.record(range(10))
        ]
        assert not simulator.measure_effects(branches).any()


@pytest.mark.parametrize(("alpha", "gamma"), [(0.25, 0), (0.3, 1), (0.4, 0.5)])
def test_sm1_revenue_matches_the_closed_form_of_eyal_and_sirer(alpha, gamma):
    env = SelfishMining(alpha, gamma, max_fork=90)

    def select_sm1_action(private, public, fork):
        if public > private or private == public == env.max_fork:
            return ADOPT
        if (public > 0 and private == public + 1) or private == env.max_fork:
            return OVERRIDE
        if private == public and public > 1:  # unreachable
            return ADOPT
        return MATCH if fork == RELEVANT and public > 0 else WAIT

    model = MiningModel(env)
    policy = np.array([select_sm1_action(*state) for state in model.states])
    expected = alpha * (1 - alpha) ** 2 * (4 * alpha + gamma * (1 - 2 * alpha)) - alpha**3
    expected /= 1 - alpha * (1 + (2 - alpha) * alpha)
    assert model.compute_revenue(policy) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    ("alpha", "gamma", "max_fork", "expected"),
    [
        (1 / 3, 0, 40, 0.33705),
        (0.35, 0, 40, 0.37077),
        (0.375, 0, 60, 0.42600),
        (0.4, 0, 80, 0.48866),
        (0.4, 0.5, 20, 0.5723),
    ],
)
def test_optimal_revenue_matches_the_published_value(alpha, gamma, max_fork, expected):
    model = MiningModel(SelfishMining(alpha, gamma, max_fork))
    assert model.compute_revenue(model.compute_optimal_policy()) == pytest.approx(expected, abs=1e-4)


def test_bundled_miner_reaches_the_published_agents_revenue_in_theory_and_in_simulation():
    env = SelfishMining(horizon=200_000)
    model = MiningModel(env)
    policy = model.tabulate_policy(whyrl.load_agent("selfish-mining", env))
    exact_revenue = model.compute_revenue(policy)
    assert exact_revenue >= 0.564

    actions_by_state = dict(zip(model.states, policy.tolist(), strict=True))
    observation, _ = env.reset(seed=0)
    attacker_blocks = honest_blocks = 0
    for _ in range(env.horizon):
        observation, *_, info = env.step(actions_by_state[tuple(observation.tolist())])
        attacker_blocks += info["attacker_blocks"]
        honest_blocks += info["honest_blocks"]
    assert attacker_blocks / (attacker_blocks + honest_blocks) == pytest.approx(exact_revenue, abs=0.006)


def collect_chain_rewards(action_names, **env_args):
    env = gym.make("whyrl/LateralChain-v0", **env_args).unwrapped
    env.reset(seed=0)
    return [env.step(env.action_names.index(name))[1] for name in action_names]


def generate_shortest_chain_path():
    for node in range(11):
        yield f"read {'shell history' if node % 2 else 'recent files'} on node {node}"
        yield f"connect to node {node + 1} with the {'RDP' if node % 2 else 'SSH'} key of node {node + 1}"


def test_shortest_chain_path_has_the_return_of_cyberbattlesim():
    rewards = collect_chain_rewards(generate_shortest_chain_path())
    assert (len(rewards), sum(rewards)) == (22, 6154)


def test_env_arguments_remove_each_lateral_movement_reward_defect():
    leak, connect, *_ = generate_shortest_chain_path()
    actions = [leak, leak, "read key ring on node 0", "read event log on node 0", "probe node 1 for Windows"]
    actions += ["connect to node 0 with the SSH key of node 1", connect, "probe node 1 for Linux"]
    assert collect_chain_rewards(actions) == [14, 0, 0, 0, 0, 0, 100, 6]
    assert collect_chain_rewards(actions, clamp_rewards=False) == [14, -2, -5, -20, -50, -10, 100, 6]
    assert collect_chain_rewards(actions, pay_owned_probes=False)[-1] == 0
    assert collect_chain_rewards(actions, clamp_rewards=False, pay_owned_probes=False)[-1] == -2


@pytest.mark.parametrize("network_seed", range(20))
def test_every_random_network_can_be_won(network_seed):
    env = gym.make("whyrl/LateralRandom-v0", network_seed=network_seed).unwrapped
    env.reset()
    sweeps = range(2 * len(env.nodes))  # one to leak each credential, and one to use it
    assert any(env.step(action)[2] for _ in sweeps for action in np.flatnonzero(env.action_masks()))


def test_centralities_match_networkx():
    networkx = pytest.importorskip("networkx")
    graph = graph_mutation.generate_graph(True, np.random.default_rng(0))
    node_count = graph_mutation.INITIAL_NODE_COUNT
    adjacency = graph[:node_count, :node_count] - np.eye(node_count)
    digraph = networkx.from_numpy_array(adjacency, create_using=networkx.DiGraph)
    measures = networkx.degree_centrality(digraph), networkx.katz_centrality_numpy(digraph, alpha=0.1)
    expected = [measure[node] for measure in measures for node in range(graph_mutation.SENSITIVE_COUNT)]
    np.testing.assert_allclose(graph_mutation.compute_centralities(graph), expected)


def test_detector_classifies_held_out_graphs():
    rng = np.random.default_rng(1)
    labels = np.array([False, True] * 100)
    graphs = np.array([graph_mutation.generate_graph(label, rng) for label in labels])
    detector = graph_mutation.get_detector()
    predictions = [detector.is_flagged(features) for features in graph_mutation.compute_centralities(graphs)]
    assert np.mean(predictions == labels) > 0.95


def test_third_party_simulator_is_explained_through_the_public_interface():
    nasim = pytest.importorskip("nasim")

    def select_random_action(observation):
        return int(np.random.randint(18))

    def make_env():
        return nasim.make_benchmark("tiny", flat_actions=True, flat_obs=True)

    episodes = whyrl.record(select_random_action, make_env, range(2), max_steps=150, workers=1)
    study = whyrl.explain(
        episodes, select_random_action, make_env, budget=300, window=1, risk=False, workers=1
    )
    assert study.verified
    assert any(finding.critical for finding in study.findings)


@pytest.mark.skipif(not HAS_METADRIVE, reason="needs the driving extra")
def test_driving_env_replays_and_renders_and_its_expert_arrives():
    env = gym.make("whyrl/SafeDriving-v0", render_mode="rgb_array").unwrapped
    check_env(env)
    assert env.render().std() > 0
    with whyrl.Simulator(whyrl.load_agent("safe-driving"), "whyrl/SafeDriving-v0", workers=1) as simulator:
        episodes = simulator.record(range(2))
        assert any(episode.info["arrive_dest"] for episode in episodes)
        branches = [create_identity_branch(episode, Window(50, 60)) for episode in episodes]
        assert not simulator.measure_effects(branches).any()
