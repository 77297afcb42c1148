import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import whyrl
from whyrl.core.spaces import SpaceSpec
from whyrl.explainers.airs_network import AIRSNetwork, compute_stability_penalty
from whyrl.explainers.step_filter import compute_step_correlations, select_filtered_steps

TESTS = Path(__file__).parent
OBSERVATION_SPEC = SpaceSpec.create(
    spaces.Dict(flag=spaces.Discrete(3), signal=spaces.Box(-np.inf, np.inf, (2,)))
)


def create_episodes(count, seed=0, lengths=(14, 24)):
    """The return is three times the first signal at step 6, the only step with flag 2."""
    rng = np.random.default_rng(seed)
    items = []
    for index in range(count):
        steps = int(rng.integers(*lengths))
        observations = np.column_stack([rng.integers(2, size=steps + 1), rng.normal(size=(steps + 1, 2))])
        observations[6, 0] = 2
        rewards = np.r_[np.zeros(steps - 1), 3 * observations[6, 1]]
        items.append(whyrl.Episode(index, None, observations, np.zeros(steps, int), rewards, True, False))
    return whyrl.Episodes(tuple(items), OBSERVATION_SPEC, SpaceSpec.create(spaces.Discrete(2)))


@pytest.fixture(scope="module")
def airs():
    return whyrl.AIRS(window=1).fit(create_episodes(400))


def test_airs_learns_the_return_and_reads_importance_off_theta(airs):
    test_episodes = create_episodes(100, seed=1)
    assert airs.quality_.r2 > 0.9
    assert np.corrcoef(airs.predict(test_episodes), test_episodes.returns)[0, 1] > 0.95
    # Equation 4 fixes only the product of θ and g, so which kept step wins varies from fit to fit.
    states = torch.tensor(test_episodes[0].states[None]).float()
    (explanation,) = airs.explain(test_episodes[:1])
    theta = airs.model_.theta(airs.model_.compute_hidden_states(states)).abs().detach().numpy().ravel()
    kept = np.flatnonzero(explanation.importance)
    assert 6 in kept
    assert len(kept) == math.ceil(test_episodes[0].length / 2)
    np.testing.assert_allclose(explanation.importance[kept], theta[kept], atol=1e-5)
    assert explanation.window.start == kept[theta[kept].argmax()]


def test_padding_changes_nothing(airs):
    batch = create_episodes(8, seed=2, lengths=(8, 60))
    for index, explanation in enumerate(airs.explain(batch)):
        single = batch[index : index + 1]
        np.testing.assert_allclose(explanation.importance, airs.explain(single)[0].importance, atol=1e-4)
        assert airs.predict(batch)[index] == pytest.approx(airs.predict(single)[0], abs=1e-4)


def test_airs_saves_and_loads(airs, tmp_path):
    airs.save(tmp_path / "airs")
    loaded = whyrl.AIRS.load(tmp_path / "airs")
    test_episodes = create_episodes(5, seed=3)
    assert loaded.quality_ == airs.quality_
    for old, new in zip(airs.explain(test_episodes), loaded.explain(test_episodes), strict=True):
        assert np.array_equal(old.importance, new.importance)


def test_the_penalty_is_equation_6_computed_with_full_jacobians():
    torch.manual_seed(0)
    model = AIRSNetwork(OBSERVATION_SPEC, hidden_size=4, layer_count=1, head_sizes=(5,), stability=0)
    x = torch.randn(1, 3, 4, requires_grad=True)

    def compute_theta(x):
        return model.theta(x)[..., 0]

    def compute_g(x):
        return model.g(x)[..., 0]

    gradient = torch.autograd.functional.jacobian(lambda x: (compute_theta(x) * compute_g(x)).sum(), x)
    jacobian = torch.autograd.functional.jacobian(lambda x: compute_g(x)[0], x)
    expected = (gradient - torch.tensordot(compute_theta(x)[0], jacobian, 1)).norm()
    assert compute_stability_penalty(x, compute_theta(x), compute_g(x)).item() == pytest.approx(
        expected.item(), rel=1e-4
    )


def test_the_regulariser_lowers_the_penalty():
    episodes = create_episodes(100)
    penalties = []
    states = torch.tensor(episodes[0].states[None], dtype=torch.float32)
    for stability in (0, 10):
        model = whyrl.AIRS(stability=stability, epochs=10).fit(episodes).model_
        terms = model.compute_terms(states, torch.ones(states.shape[:2]))
        penalties.append(compute_stability_penalty(*terms).item())
    assert penalties[1] < penalties[0] / 2


def test_the_step_filter_keeps_the_correlated_steps():
    correlations = compute_step_correlations(create_episodes(2000))
    assert correlations[6] == pytest.approx(3**-0.5, abs=0.01)  # one of three entries has r = 1
    assert np.delete(correlations, 6).max() < 0.1
    start, stop = select_filtered_steps(correlations, 20, 0.25, 1)
    assert start <= 6 < stop == start + 5


def test_logs_that_predict_nothing_mark_no_step():
    episodes = create_episodes(30)
    unrewarded = episodes.with_items(
        replace(episode, rewards=np.zeros(episode.length)) for episode in episodes
    )
    study = whyrl.explain(unrewarded)
    assert not study.verified
    assert all(finding.critical is None for finding in study.findings)
    assert "same return" in study.notes[-1]


@pytest.mark.parametrize(
    ("settings", "count", "message"),
    [
        ({}, 9, "at least 10 episodes"),
        ({"keep": 0}, 20, "`keep` must be"),
        ({"stability": -1}, 20, "`stability` must be"),
        ({"device": "tpu9"}, 20, "not available"),
    ],
)
def test_bad_settings_are_named(settings, count, message):
    with pytest.raises(whyrl.InputError, match=message):
        whyrl.AIRS(**settings).fit(create_episodes(count))


def test_an_unfitted_explainer_is_an_error():
    with pytest.raises(whyrl.InputError, match="not fitted"):
        whyrl.AIRS().predict(create_episodes(2))


def test_a_misspelt_setting_is_named_with_the_closest_match():
    assert whyrl.explainer("airs", epochs=3).epochs == 3
    with pytest.raises(whyrl.InputError, match=r"no setting 'epoch'.*'epochs'"):
        whyrl.explainer("airs", epoch=3)


def test_without_torch_only_fitting_a_neural_model_is_an_error():
    script = """
import sys

class MissingLibraryFinder:
    def find_spec(self, name, path=None, target=None):
        if name in ("torch", "captum", "stable_baselines3"):
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, MissingLibraryFinder())
import numpy as np, pytest, toys, whyrl
from whyrl.explainers import METHODS

for method, registration in METHODS.items():
    if registration.extra is None:
        whyrl.explainer(method)
episodes = whyrl.record(toys.select_wait, toys.PlantedStepEnv, range(10), workers=1)
with pytest.raises(whyrl.InputError, match=r"\\[torch\\]"):
    whyrl.AIRS().fit(episodes)
with pytest.raises(whyrl.InputError, match=r"\\[sb3\\]"):
    whyrl.explainer("mask")
with pytest.raises(whyrl.InputError, match=r"\\[torch\\]"):
    whyrl.BET().fit(np.eye(2), [0, 1])
assert len(whyrl.record("stored/bet-refined-2.safetensors", "CartPole-v1", 0, workers=1)) == 1
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=TESTS, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
