import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import make_moons
from sklearn.metrics import roc_auc_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import whyrl
from whyrl import BET
from whyrl.surrogates.backbone import DISTANCES, ClusteredNode
from whyrl.surrogates.baselines import BOCMER, CART, GBDT, ID3, KNN

STORED = Path(__file__).parent / "stored"
NORMAL = np.array([3.0, -4.0, 0.0]) / 5


def sample_plane_decisions(count, seed=0):
    """Action 1 lies on one side of a plane through the origin, so every distance is known."""
    states = np.random.default_rng(seed).normal(size=(count, 3))
    return states, (states @ NORMAL > 0).astype(int)


class PlaneOracle:
    def label(self, states, masks=None):
        return (states[:, :3] @ NORMAL > 0).astype(int)


@pytest.fixture(scope="module")
def plane_bet():
    return BET(max_bones=16, noise=0.1).fit(*sample_plane_decisions(20_000), oracle=PlaneOracle())


@parametrize_with_checks([BET(steps=60), BET(refine=False)])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_equations_6_and_9_on_literal_values():
    bones = np.array([[0.0], [10.0], [3.0], [4.0]])
    membership = np.eye(2)[[0, 0, 1, 1]]
    node = ClusteredNode(bones, membership, distance="euclidean", routing="mean", sigma=2.0)
    state = np.array([[0.0]])
    sums = np.array([1 + np.exp(-100 / 8), np.exp(-9 / 8) + np.exp(-16 / 8)])
    np.testing.assert_allclose(node.compute_posterior(state, None)[0], np.exp(sums) / np.exp(sums).sum())
    assert node.route(state, None) == 1  # mean distances 5 and 3.5, although the kernels favour action 0
    node.routing = "kernel"
    assert node.route(state, None) == 0


def test_bones_are_cluster_means_and_the_cost_is_equation_8():
    states = np.array([[0.0], [2.0], [10.0], [16.0]])
    actions = [0, 0, 1, 1]
    bet = BET(refine=False, bones_per_action=1, max_depth=1).fit(states, actions)
    scale = states.std()
    np.testing.assert_allclose(bet.root_.bones[:, 0] * scale + 7, [1, 13])
    assert bet.cost_ == pytest.approx(np.log(2 / scale) + np.log(6 / scale))


@pytest.mark.parametrize("distance", DISTANCES)
def test_deeper_backbones_agree_more(distance):
    states, actions = make_moons(1000, noise=0.1, random_state=0)
    shallow, deep = (
        BET(refine=False, distance=distance, max_depth=depth).fit(states, actions) for depth in (1, 8)
    )
    # An angle alone cannot tell the moons apart.
    assert distance == "cosine" or deep.score(states, actions) > shallow.score(states, actions)
    for state in states[:30]:
        path = deep.decision_path(state)
        assert path[-1].action == deep.predict([state])[0]
        assert [deep.bones_[step.bone].action for step in path] == [step.action for step in path]
        np.testing.assert_allclose(path[-1].posterior, deep.predict_proba([state])[0])


def test_refining_beats_every_baseline_on_an_oblique_boundary(plane_bet):
    test = sample_plane_decisions(5000, seed=1)
    baselines = [
        baseline_class().fit(*sample_plane_decisions(20_000))
        for baseline_class in (ID3, CART, KNN, GBDT, BOCMER)
    ]
    assert min(baseline.score(*test) for baseline in baselines) > 0.95
    assert 1 - plane_bet.score(*test) < min(1 - baseline.score(*test) for baseline in baselines) / 2


def test_each_bone_is_a_recorded_step(plane_bet):
    states, actions = sample_plane_decisions(20_000)
    assert sum(bone.share for bone in plane_bet.bones_) == pytest.approx(1)
    for bone, position in zip(plane_bet.bones_, plane_bet.root_.bones, strict=True):
        assert np.array_equal(bone.state, states[bone.row])
        assert bone.action == actions[bone.row]
        np.testing.assert_allclose(plane_bet.space_.standardize(bone.state), position, atol=1e-5)


def test_traits_name_the_feature_that_decides():
    states = np.random.default_rng(0).normal(size=(3000, 4))
    bet = BET(max_bones=2).fit(states, states[:, 2] > 0)
    for bone in bet.bones_:
        feature, low, high = bone.traits[0]
        assert feature == 2
        assert (low > 0) == (high > 0) == bone.action


def test_risk_is_the_true_probability_of_a_flip(plane_bet):
    states, actions = sample_plane_decisions(5000, seed=1)
    expected_risk = stats.norm.sf(np.abs(states @ NORMAL) / 0.1)
    risk, rivals, _ = plane_bet.confusion(states, taken=actions)
    assert np.abs(risk - expected_risk)[expected_risk > 0.01].mean() < 0.06
    flipped = np.random.default_rng(2).random(5000) < expected_risk
    assert roc_auc_score(flipped, risk) > roc_auc_score(flipped, expected_risk) - 0.005
    assert np.array_equal(rivals, 1 - actions)
    np.testing.assert_allclose(plane_bet.risk(states[:7]), risk[:7])


def test_the_perturbation_is_as_small_as_geometry_allows(plane_bet):
    states, actions = sample_plane_decisions(200, seed=1)
    is_near = (np.abs(states @ NORMAL) > 0.05) & (np.abs(states).max(axis=1) < 2)
    states, actions = states[is_near], actions[is_near]
    changes = plane_bet.perturb(states, oracle=PlaneOracle())
    assert all(change.confirmed for change in changes)
    assert [(change.before, change.after) for change in changes] == list(
        zip(actions, 1 - actions, strict=True)
    )
    np.testing.assert_allclose([change.size for change in changes], np.abs(states @ NORMAL), rtol=0.06)
    unconfirmed = plane_bet.perturb(states)
    assert {change.confirmed for change in unconfirmed} == {None}
    assert np.mean(PlaneOracle().label(np.array([change.state for change in unconfirmed])) != actions) > 0.98


@pytest.mark.parametrize("refine", [True, False])
@pytest.mark.parametrize("continuous", [True, False])
def test_perturbations_keep_bounds_and_one_hot_groups(refine, continuous):
    rng = np.random.default_rng(0)
    level = rng.random(1500) if continuous else rng.integers(5, size=1500) / 4
    states = np.column_stack([level, np.eye(3)[rng.integers(3, size=1500)], np.full(1500, 0.5)])
    actions = (level > 0.9) | (states[:, 1] == 1)
    bet = BET(refine, max_bones=16, steps=150).fit(states, actions, space=gym.spaces.Box(0, 1, (5,)))
    perturbed = np.array([change.state for change in bet.perturb(states[:100])])
    assert ((perturbed >= 0) & (perturbed <= 1)).all()
    assert {tuple(row) for row in perturbed[:, 1:]} <= {tuple(row) for row in states[:, 1:]}
    assert continuous or set(perturbed[:, 0]) <= set(level)
    assert (bet.predict(perturbed) != bet.predict(states[:100])).all()


@pytest.mark.parametrize(
    "surrogate", [BET(max_bones=16, steps=100), BET(refine=False), CART(), KNN(), GBDT(), BOCMER()], ids=repr
)
def test_masks_are_respected(surrogate):
    rng = np.random.default_rng(0)
    states = rng.normal(size=(2000, 3))
    masks = rng.random((2000, 4)) < 0.7
    masks[:, 0] = True
    actions = np.where(masks[:, :3], states, -np.inf).argmax(axis=1)
    surrogate.fit(states, actions, masks)
    assert masks[np.arange(2000), surrogate.predict(states, masks)].all()
    assert not surrogate.predict_proba(states, masks)[~masks[:, :3]].any()
    # Action 3 was never recorded, but here it is the only legal one.
    assert surrogate.predict(states[:1], [[False, False, False, True]]) == 3


def test_continuous_actions_fall_into_bins():
    states = np.random.default_rng(0).uniform(-1, 1, (3000, 2))
    actions = states[:, ::-1] * 2
    bet = BET(action_bins=16, max_bones=32).fit(states, actions)
    assert {tuple(row) for row in bet.codebook_} <= {tuple(row) for row in actions}
    assert np.abs(bet.predict(states) - actions).mean() < 0.3  # a 4 x 4 grid gives 0.25
    assert bet.score(states, actions) > 0.93
    with pytest.raises(whyrl.InputError, match="`action_bins`"):
        BET().fit(states, actions[:, 0])


def test_wide_states_are_projected():
    rng = np.random.default_rng(0)
    states = rng.normal(size=(12_000, 40))
    actions = np.abs(states[:, 7]) + states[:, 31] > 0.8
    assert BET(max_bones=16).fit(states[2000:], actions[2000:]).score(states[:2000], actions[:2000]) > 0.96


def create_degenerate_data(case):
    states, actions = sample_plane_decisions(600)
    if case == "one action":
        return states, np.full(600, 2)
    if case == "rare action":
        return np.vstack([states, [[9, 9, 9]] * 2]), np.r_[actions, 5, 5]
    if case == "constant and duplicated features":
        return np.column_stack([states, np.full(600, 0.1), states * 1e9]), actions
    if case == "repeated states":
        return np.tile(states[:5], (100, 1)), np.tile(actions[:5], 100)
    return states[:2], np.array([0, 1])


@pytest.mark.parametrize(
    "surrogate", [BET(max_bones=16, steps=150), BET(refine=False), CART(), KNN(), GBDT(), BOCMER()], ids=repr
)
@pytest.mark.parametrize(
    "case", ["one action", "rare action", "constant and duplicated features", "repeated states", "two rows"]
)
def test_degenerate_data_works(surrogate, case):
    states, actions = create_degenerate_data(case)
    surrogate.fit(states, actions)
    assert surrogate.score(states, actions) > 0.9
    risk = surrogate.risk(states)
    assert ((risk >= 0) & (risk <= 1)).all()
    if isinstance(surrogate, BET):
        assert surrogate.predict(states[-1:]) == actions[-1]
        assert (surrogate.perturb(states[:1])[0] is None) == (case == "one action")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0, np.nan], [1, 1]], [0, 1]), "NaN"),
        (([0, 1], [0, 1]), "2D array"),
        (([[0], [1]], [0, 1, 1]), "inconsistent numbers of samples"),
        (([[0], [1]], [0, 1], [[1], [1]]), "at least 2 columns"),
        (([[0], [1]], [0, 1], [[1, 1], [1, 0]]), "row 1 was illegal"),
        ((np.zeros((2, 2000)), [0, 1]), "at most 1,024"),
    ],
)
def test_bad_data_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        BET().fit(*arguments)


@pytest.mark.parametrize("settings", [{"steps": 50}, {"refine": False}, {"action_bins": 2, "steps": 50}])
def test_bet_saves_and_loads(tmp_path, settings):
    states, actions = sample_plane_decisions(500)
    bet = BET(**settings).fit(states, actions)
    bet.save(tmp_path / "agent")
    loaded = BET.load(tmp_path / "agent")
    assert loaded.get_params() == bet.get_params()
    assert np.array_equal(loaded.predict(states), bet.predict(states))
    np.testing.assert_allclose(loaded.risk(states), bet.risk(states))
    assert repr(loaded.bones_) == repr(bet.bones_)
    assert np.allclose(loaded.perturb(states[:1])[0].state, bet.perturb(states[:1])[0].state)


def test_a_stored_version_2_file_opens_with_its_env_setup():
    """Never rewrite the files in `stored`: they stand for what users have on disk."""
    path = STORED / "bet-refined-2.safetensors"
    expected = json.loads(path.with_suffix(".json").read_text())
    bet = BET.load(path)
    assert bet.predict(expected["states"]).tolist() == expected["actions"]
    np.testing.assert_allclose(bet.risk(expected["states"]), expected["risk"], rtol=1e-6)
    assert bet.env_setup.get_default_env_args() == {"sutton_barto_reward": True}
    (episode,) = whyrl.record(path, "CartPole-v1", 0, max_steps=20, workers=1)
    assert episode.actions.tolist() == bet.predict(episode.states).tolist()
    assert (episode.length, episode.total_reward) == (
        20,
        0,
    )  # with that argument, balancing earns 0 and not 1
