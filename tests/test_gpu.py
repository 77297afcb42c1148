import copy

import numpy as np
import pytest
import torch
from sb3_contrib import RecurrentPPO
from sb3_helpers import assert_acts_as, randomize_weights
from stable_baselines3 import DQN, PPO
from test_airs import create_episodes

import whyrl

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
NEURAL_METHODS = ["airs", "attention", "linear", "rudder", "gradient", "integrated-gradients", "smoothgrad"]
ENV = "Acrobot-v1"


def compute_importance(explainer, episodes):
    return np.concatenate(explainer.score_steps(episodes))


@pytest.mark.parametrize("method", NEURAL_METHODS)
def test_the_same_weights_give_the_same_importance(method):
    on_cpu = whyrl.explainer(method, epochs=10).fit(create_episodes(200))
    test_episodes = create_episodes(20, seed=3)
    on_gpu = copy.deepcopy(on_cpu)
    on_gpu.model_.cuda()
    expected = compute_importance(on_cpu, test_episodes)
    np.testing.assert_allclose(
        compute_importance(on_gpu, test_episodes), expected, atol=0.01 * expected.max()
    )


@pytest.mark.parametrize("method", NEURAL_METHODS)
def test_a_fit_is_as_good_as_the_cpus_and_repeats(method):
    episodes = create_episodes(400)
    on_cpu, on_gpu, repeated = (
        whyrl.explainer(method, device=device).fit(episodes) for device in ("cpu", "cuda", "cuda")
    )
    assert next(on_gpu.model_.parameters()).is_cuda
    assert on_gpu.quality_.r2 == pytest.approx(on_cpu.quality_.r2, abs=0.05)
    assert np.array_equal(
        compute_importance(on_gpu, episodes[:20]), compute_importance(repeated, episodes[:20])
    )


@pytest.mark.parametrize(("fitted_on", "loaded_on"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_airs_moves_between_devices(tmp_path, fitted_on, loaded_on):
    fitted = whyrl.AIRS(device=fitted_on, epochs=10).fit(create_episodes(200))
    test_episodes = create_episodes(20, seed=3)
    fitted.save(tmp_path / "airs")
    loaded = whyrl.AIRS.load(tmp_path / "airs", loaded_on)
    np.testing.assert_allclose(loaded.predict(test_episodes), fitted.predict(test_episodes), atol=0.02)


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_an_agent_on_the_gpu_loads_live_and_from_its_archive(tmp_path, algorithm):
    model = algorithm("MlpPolicy", ENV, device="cuda", seed=0)
    randomize_weights(model).save(tmp_path / "model")
    for source in (model, tmp_path / "model.zip"):
        agent = whyrl.load_agent(source, ENV)
        assert_acts_as(agent, model, model.observation_space)


def test_agents_on_the_gpu_record_the_same_on_workers():
    torch.manual_seed(0)
    module = torch.nn.Linear(6, 3).cuda()
    for agent in (module, randomize_weights(RecurrentPPO("MlpLstmPolicy", ENV, device="cuda", seed=0))):
        serial, parallel = (
            whyrl.record(agent, ENV, range(4), max_steps=50, workers=count) for count in (1, 2)
        )
        assert all(np.array_equal(a.actions, b.actions) for a, b in zip(serial, parallel, strict=True))
    assert module.weight.is_cuda
