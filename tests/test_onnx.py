"""ONNX files act as their source policies, or are refused."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from exported_models import (
    IMAGE,
    VECTOR,
    RandomEnv,
    assert_acts_like_sb3,
    assert_same_actions,
    create_rsl_rl_model,
    create_sb3_export,
    load_agent,
    randomize_weights,
    run_agent,
    run_module,
    sample_observations,
)
from gymnasium import spaces
from stored_exports import write_stored_export
from torch import nn

import whyrl
from whyrl.core.branch import Branch
from whyrl.core.episode import Window

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore::UserWarning",
    "ignore::torch.jit.TracerWarning",
)
OBSERVATIONS = sample_observations(VECTOR)
BOTH_VERSIONS = pytest.mark.parametrize("is_stored", [False, True], ids=["installed", "2.13"])
UNIT_ACTIONS = spaces.Box(-1, 1, (3,))


class Function(nn.Module):
    """A function of two seeded dense layers, from 6 to `size` values, and of the model's inputs."""

    def __init__(self, function, size=3):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(6, size), nn.Linear(6, size), function
        randomize_weights(self)

    def forward(self, *inputs):
        return self.function(self, *inputs)


@pytest.fixture
def export(tmp_path, request):
    """A function that returns a module's ONNX file: from the installed torch, or a stored one from 2.13."""

    def export_module(module, inputs=None, output_names=None, is_stored=False, **options):
        inputs = inputs or {"obs": torch.zeros(1, 6)}
        if isinstance(inputs, dict):
            options["input_names"] = list(inputs)
            inputs = tuple(inputs.values())
        options = {"dynamo": False, "output_names": output_names} | options
        path = tmp_path / "policy.onnx"
        export_file = partial(torch.onnx.export, module, inputs, **options)
        if is_stored:
            return write_stored_export(request, path, export_file)
        export_file(path)
        return path

    return export_module


@BOTH_VERSIONS
@pytest.mark.parametrize(
    "name",
    [
        *("ppo-box", "ppo-sde", "ppo-discrete", "ppo-dict", "ppo-image", "a2c-multi-discrete"),
        *("a2c-multi-binary", "dqn", "sac", "tqc", "td3"),
    ],
)
def test_stable_baselines3_exports(export, name, is_stored):
    model, env, module, inputs, keys = create_sb3_export(name)
    assert_acts_like_sb3(
        export(module, inputs, input_names=keys or ["input"], is_stored=is_stored), model, env
    )


@pytest.mark.parametrize("name", ["ppo-box", "td3"])
def test_stable_baselines3_exports_by_dynamo(export, monkeypatch, name):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)  # torch.export needs this
    pytest.importorskip("onnxscript")
    model, env, module, inputs, _ = create_sb3_export(name)
    assert_acts_like_sb3(export(module, inputs, dynamo=True, verbose=False), model, env)


def test_a_sac_actor_without_its_tanh_is_refused(export):
    model, env, module, inputs, _ = create_sb3_export("sac")
    wrapper = Function(lambda self, x: self.actor.mu(self.actor.latent_pi(x)))
    wrapper.actor = module.policy
    path = export(wrapper, inputs)
    with pytest.raises(whyrl.InputError, match="lacks the actor's tanh"):
        whyrl.load_agent(path, env)
    assert_acts_like_sb3(path, model, env, action_scale="tanh")


@BOTH_VERSIONS
@pytest.mark.parametrize("rnn_type", [None, "lstm", "gru"])
def test_rsl_rl_exports(export, rnn_type, is_stored):
    pytest.importorskip("rsl_rl")
    model, compute_actions = create_rsl_rl_model(rnn_type)
    module = model.as_onnx().eval()
    path = export(
        module, module.get_dummy_inputs(), module.output_names, is_stored, input_names=module.input_names
    )
    assert_same_actions(run_agent(load_agent(path), OBSERVATIONS), compute_actions(OBSERVATIONS))


@pytest.mark.parametrize("limit", [torch.tanh, lambda x: x.clamp(-1, 1), lambda x: x.tanh()[:, :3]])
def test_a_bounded_output_needs_its_scale_only_for_other_bounds(export, limit):
    module, torque = Function(lambda self, x: limit(self.first(x))), spaces.Box(-2, 2, (3,))
    path, expected = export(module), run_module(module, OBSERVATIONS)
    with pytest.raises(whyrl.InputError, match="`action_scale"):
        load_agent(path, actions=torque)
    assert_same_actions(run_agent(load_agent(path, actions=UNIT_ACTIONS), OBSERVATIONS), expected)
    agent = load_agent(path, actions=torque, action_scale="rescale")
    assert_same_actions(run_agent(agent, OBSERVATIONS), 2 * expected)
    path = export(Function(lambda self, x: 2 * limit(self.first(x))))
    assert_same_actions(run_agent(load_agent(path, actions=torque), OBSERVATIONS), 2 * expected)


@pytest.mark.parametrize("activation", [torch.sigmoid, lambda logits: logits])
def test_multi_binary_probabilities_and_logits(export, activation):
    module = Function(lambda self, x: activation(self.first(x)))
    agent = load_agent(export(module), actions=spaces.MultiBinary(3))
    assert_same_actions(run_agent(agent, OBSERVATIONS), run_module(module.first, OBSERVATIONS) > 0)
    assert not agent.act(OBSERVATIONS[0], mask=np.array([True, False] * 3))[0].any()


@pytest.mark.parametrize(
    ("space", "names", "keys"),
    [
        (spaces.Dict(a=VECTOR, b=VECTOR), ["b", "a"], "ba"),
        (spaces.Dict(a=VECTOR, b=VECTOR, unused=VECTOR), ["obs_b", "obs_a"], "ba"),
        (spaces.Tuple([VECTOR, VECTOR]), ["x", "y"], [0, 1]),
    ],
)
def test_entries_are_mapped_by_key_or_position(export, space, names, keys):
    module = Function(lambda self, x, y: self.first(x) + self.second(y))
    agent = load_agent(export(module, {name: torch.zeros(1, 6) for name in names}), space)
    observations = sample_observations(space)
    expected = [module(*(torch.tensor(entries[key]) for key in keys)).detach() for entries in observations]
    assert_same_actions(run_agent(agent, observations), np.array(expected))
    assert ("No input receives observation['unused']." in agent.assumptions) == (len(space) == 3)


@pytest.mark.parametrize(
    ("space", "shapes", "message"),
    [
        (spaces.Dict(a=VECTOR, b=VECTOR), {"x": (1, 6), "y": (1, 6)}, "do not determine"),
        (spaces.Dict(x=VECTOR, y=spaces.Box(0, 1, (2,))), {"x": (1, 6), "y": (1, 6)}, "its input y is"),
        (spaces.Box(0, 1, (3,)), {"x": (1, 6), "y": (1, 6)}, "does not match"),
        (VECTOR, {"obs": (1, 6), "goal": (1, 6)}, "input goal"),
        (VECTOR, {"obs": (1, 4, 6), "history": (1, 4, 6)}, "does not match"),
    ],
)
def test_inputs_are_never_resized_or_invented(export, space, shapes, message):
    module = Function(lambda self, x, y: (self.first(x) + self.second(y), x + y))
    with pytest.raises(whyrl.InputError, match=message):
        load_agent(export(module, {name: torch.zeros(shape) for name, shape in shapes.items()}), space)


def test_a_feature_vector_is_no_batch_of_indices(export):
    path = export(Function(lambda self, x: self.first(x), 6), {"obs": torch.zeros(6)})
    with pytest.raises(whyrl.InputError, match="does not match"):
        load_agent(path, spaces.Discrete(4), spaces.Box(-1, 1, (1,)))


def test_a_text_entry_is_passed_over(export):
    module, space = Function(lambda self, x: self.first(x)), spaces.Dict(mission=spaces.Text(4), state=VECTOR)
    actions = run_agent(
        load_agent(export(module), space), [{"mission": "go", "state": x} for x in OBSERVATIONS]
    )
    assert_same_actions(actions, run_module(module, OBSERVATIONS))


def test_a_sequence_input_without_state_is_refused(export):
    module = Function(lambda self, x: self.first(x).mean(1))
    path = export(module, {"obs": torch.zeros(1, 4, 6)}, dynamic_axes={"obs": [0, 1]})
    with pytest.raises(whyrl.InputError, match="sequence of observations"):
        load_agent(path)


def test_states_are_paired_by_name(export):
    module = Function(lambda self, x, h, c: (0.5 * c + x, 0.9 * h - x, self.first(h) + self.second(c + x)))
    inputs = {name: torch.zeros(1, 6) for name in ("obs", "h_in", "c_in")}
    agent = load_agent(export(module, inputs, ["c_out", "h_out", "torque"]))
    hidden, cell, expected = torch.zeros(6), torch.zeros(6), []
    for observation in OBSERVATIONS:
        cell, hidden, action = module(torch.tensor(observation), hidden, cell)
        expected.append(action.detach().numpy())
    assert_same_actions(run_agent(agent, OBSERVATIONS), expected)


def test_several_plausible_outputs(export):
    module = Function(lambda self, x: (self.first(x), self.second(x)))
    expected = run_module(module.second, OBSERVATIONS)
    path = export(module, output_names=["alpha", "beta"])
    with pytest.raises(whyrl.InputError, match=r"alpha, beta\. Select one with `action_output"):
        load_agent(path)
    with pytest.raises(whyrl.InputError, match="must be one of alpha, beta"):
        load_agent(path, action_output="gamma")
    assert_same_actions(run_agent(load_agent(path, action_output="beta"), OBSERVATIONS), expected)
    for names in (["log_std", "mean"], ["extra", "actions"]):
        assert_same_actions(run_agent(load_agent(export(module, output_names=names)), OBSERVATIONS), expected)


def test_a_value_output_never_acts(export):
    module = Function(lambda self, x: (self.first(x), self.second(x)[:, :1]))
    with pytest.raises(whyrl.InputError, match="does not match"):
        load_agent(export(module, output_names=["mean", "value"]), actions=spaces.Box(-1, 1, (1,)))


def test_masks_apply_to_the_scores_behind_an_argmax(export):
    module = Function(lambda self, x: self.first(x).argmax(1))
    agent = load_agent(export(module), actions=spaces.Discrete(3))
    for observation, scores in zip(OBSERVATIONS, run_module(module.first, OBSERVATIONS), strict=True):
        second, best = scores.argsort()[-2:]
        assert agent.act(observation, mask=np.arange(3) != best)[0] == second
    for actions, message in [(spaces.Discrete(4), r"among \[3\]"), (spaces.Discrete(3, start=-1), "from 0")]:
        with pytest.raises(whyrl.InputError, match=message):
            load_agent(export(module), actions=actions)


def test_an_illegal_action_without_scores_stops_the_run(export):
    agent = load_agent(export(Function(lambda self, x: (x[:, 0] > 0).long())), actions=spaces.Discrete(2))
    assert agent.act(np.ones(6), mask=np.array([False, True]))[0] == 1
    with pytest.raises(whyrl.InputError, match="mask forbids"):
        agent.act(np.ones(6), mask=np.array([True, False]))


def test_a_sampled_output_replays_and_keeps_its_distribution(export):
    module = Function(lambda self, x: self.first(x) + 0.5 * torch.randn_like(self.first(x)))
    path, rng = export(module), np.random.default_rng(0)
    with whyrl.Simulator(whyrl.load_agent(path), RandomEnv, workers=1) as simulator:
        episodes = simulator.record(range(2))
        assert not simulator.measure_effects([Branch(episode, Window(6, 6)) for episode in episodes]).any()
    agent = load_agent(path)
    actions = np.array([agent.act(OBSERVATIONS[0], rng=rng)[0] for _ in range(1000)])
    np.testing.assert_allclose(actions.mean(0), run_module(module.first, OBSERVATIONS)[0], atol=0.06)
    np.testing.assert_allclose(actions.std(0), 0.5, atol=0.05)
    assert any("samples its action" in line for line in agent.assumptions)


def test_a_categorical_sample_keeps_its_distribution(export):
    module = Function(lambda self, x: torch.multinomial(self.first(x / 3).softmax(1), 1))
    agent, rng = load_agent(export(module), actions=spaces.Discrete(3)), np.random.default_rng(0)
    frequencies = np.bincount([agent.act(OBSERVATIONS[0], rng=rng)[0] for _ in range(2000)]) / 2000
    expected = run_module(lambda x: module.first(x / 3).softmax(1), OBSERVATIONS)[0]
    np.testing.assert_allclose(frequencies, expected, atol=0.04)


def test_a_deterministic_output_is_preferred_to_its_sample(export):
    def compute_outputs(self, x):
        mean = self.first(x)
        return mean + torch.randn_like(mean), mean

    module = Function(compute_outputs)
    agent = load_agent(
        export(module, output_names=["continuous_actions", "deterministic_continuous_actions"])
    )
    assert agent.reactive
    assert_same_actions(run_agent(agent, OBSERVATIONS), run_module(module.first, OBSERVATIONS))


def test_unity_branches_masks_images_and_memory(export):
    def compute_outputs(self, image, rays, velocity, masks, memory):
        memory = 0.5 * memory + torch.cat([rays, velocity], 1)[:, None] + image[:, :1, :1, :6].squeeze(1)
        branches = (self.first(memory[:, 0]) * masks - 1e8 * (1 - masks)).split([2, 3], 1)
        sampled = torch.cat([torch.multinomial(logits.softmax(1), 1) for logits in branches], 1)
        greedy = torch.cat([logits.softmax(1).argmax(1, keepdim=True) for logits in branches], 1)
        return torch.tensor([3.0]), torch.tensor([6.0]), sampled, greedy, memory

    shapes = {
        "obs_0": (1, 3, 36, 40),
        "obs_1": (1, 4),
        "obs_2": (1, 2),
        "action_masks": (1, 5),
        "recurrent_in": (1, 1, 6),
    }
    outputs = [
        "version_number",
        "memory_size",
        "discrete_actions",
        "deterministic_discrete_actions",
        "recurrent_out",
    ]
    module, space = Function(compute_outputs, 5), spaces.Tuple([IMAGE, VECTOR])
    path = export(module, {name: torch.ones(shape) for name, shape in shapes.items()}, outputs)
    agent = load_agent(path, space, spaces.MultiDiscrete([2, 3]))
    memory, reference_memory, actions, expected = None, torch.zeros(1, 1, 6), [], []
    for step, (image, vector) in enumerate(sample_observations(space, 30)):
        mask = np.arange(5) != step % 5
        action, memory = agent.act((image, vector), memory, mask)
        inputs = [
            torch.tensor(array).float()[None]
            for array in (image.transpose(2, 0, 1) / 255, vector[:4], vector[4:], mask)
        ]
        *_, greedy, reference_memory = module(*inputs, reference_memory)
        actions.append(action)
        expected.append(greedy[0].numpy())
    assert_same_actions(actions, expected)
    with pytest.raises(whyrl.InputError, match=r"among \[2, 3\]"):
        load_agent(path, space, spaces.MultiDiscrete([3, 2]))


@pytest.mark.parametrize(
    ("file_name", "size", "actions", "output", "extra_inputs"),
    [
        ("unity_3dball.onnx", 8, spaces.Box(-1, 1, (2,)), "deterministic_continuous_actions", {}),
        ("rllib_slimevolley.onnx", 12, spaces.Discrete(6), "output", {"state_ins": np.zeros(1, np.float32)}),
    ],
)
def test_the_public_files(samples, file_name, size, actions, output, extra_inputs):
    path, space = samples / "agents" / file_name, spaces.Box(-1, 1, (size,))
    session, observations = onnxruntime.InferenceSession(path), sample_observations(space)
    name = session.get_inputs()[0].name
    expected = np.array([session.run([output], {name: x[None]} | extra_inputs)[0][0] for x in observations])
    agent = load_agent(path, space, actions)
    assert_same_actions(run_agent(agent, observations), expected.argmax(1) if extra_inputs else expected)
    assert agent.reactive


def test_unity_hybrid_actions_are_refused(export):
    module = Function(
        lambda self, x: (torch.ones(1), torch.zeros(1), self.first(x), self.second(x).argmax(1))
    )
    path = export(
        module, output_names=["version_number", "memory_size", "continuous_actions", "discrete_actions"]
    )
    with pytest.raises(whyrl.InputError, match="both continuous and discrete"):
        load_agent(path)


def test_an_rllib_gaussian_needs_its_scale_for_other_bounds(export):
    module = Function(lambda self, x, state: (self.first(x), state + 0), 6)
    path = export(module, {"obs": torch.zeros(1, 6), "state_ins": torch.zeros(1)}, ["output", "state_outs"])
    expected = run_module(module.first, OBSERVATIONS)[:, :3].clip(-1, 1)
    assert_same_actions(run_agent(load_agent(path, actions=UNIT_ACTIONS), OBSERVATIONS), expected)
    with pytest.raises(whyrl.InputError, match="two values per action"):
        load_agent(path)
    assert_same_actions(run_agent(load_agent(path, action_scale="rescale"), OBSERVATIONS) / 100, expected)


def test_external_data_is_read_only_from_the_models_directory(export, tmp_path):
    module = Function(lambda self, x: self.first(x))
    path = tmp_path / "model" / "policy.onnx"
    path.parent.mkdir()
    onnx.save(
        onnx.load(export(module)), path, save_as_external_data=True, location="weights", size_threshold=0
    )
    assert_same_actions(run_agent(load_agent(path), OBSERVATIONS), run_module(module, OBSERVATIONS))
    (path.parent / "weights").rename(tmp_path / "weights")
    (path.parent / "link").symlink_to(tmp_path / "weights")
    with pytest.raises(whyrl.InputError, match="weights, which is missing"):
        load_agent(path)
    for location in ("../weights", str(tmp_path / "weights"), "link"):
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(whyrl.InputError, match="outside its directory"):
            load_agent(path)


def test_custom_operators_and_damaged_files_are_refused(export):
    path = export(Function(lambda self, x: self.first(x)))
    model = onnx.load(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(whyrl.InputError, match="truncated"):
        load_agent(path)
    model.graph.node[0].domain = "ai.onnx.contrib"
    onnx.save(model, path)
    with pytest.raises(whyrl.InputError, match=r"custom operator ai\.onnx\.contrib::Gemm"):
        load_agent(path)


def test_check_states_the_conversion(export, invoke):
    path = export(Function(lambda self, x: self.first(x).tanh()), output_names=["torque"])
    arguments = ["check", path, "--env", "exported_models:RandomEnv", "--seeds", "2", "--workers", "1"]
    assumptions = json.loads(invoke(*arguments, "--action-scale", "rescale", "--json").stdout)["assumptions"]
    assert "The output torque is the action, rescaled from [-1, 1] to the action bounds." in assumptions
