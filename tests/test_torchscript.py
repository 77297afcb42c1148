"""TorchScript and torch.export files act as torch runs them, or are refused."""

import copy
import zipfile
from functools import partial

import numpy as np
import pytest
import torch
from exported_models import (
    IMAGE,
    VECTOR,
    PolicyWrapper,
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
from torch import Tensor, nn
from torch.nn import functional

import whyrl
from whyrl.core.branch import Branch
from whyrl.core.episode import Window
from whyrl.policies.network import NetworkAgent

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore::UserWarning",
    "ignore::torch.jit.TracerWarning",
)
PROGRAMS = ["export", "export-2.13"]
CORE_PROGRAMS = ["core", "core-2.13"]  # decomposed into the core ATen operations
FORMATS = ["script", "trace", *PROGRAMS]
OBSERVATIONS = sample_observations(VECTOR)


def export_module(module, kind, inputs, path):
    """Write `module` with the installed torch. Only "export" and "core" are available after torch 2.13."""
    if kind in ("export", "core"):
        program = torch.export.export(module, inputs)
        torch.export.save(program.run_decompositions() if kind == "core" else program, path)
    elif kind == "trace":
        torch.jit.trace(module, inputs, check_trace=False, strict=False).save(path)
    elif kind == "optimize":
        torch.jit.optimize_for_inference(torch.jit.freeze(torch.jit.trace(module, inputs))).save(path)
    else:
        scripted = torch.jit.script(module)
        (torch.jit.freeze(scripted) if kind == "freeze" else scripted).save(path)


@pytest.fixture
def save(tmp_path, monkeypatch, request):
    """A function that returns a module's file. The installed torch writes "export" and "core", and every
    other kind is a stored file from torch 2.13."""
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)  # torch.export needs this

    def save_module(module, kind="script", inputs=None):
        if inputs is None:
            module = copy.deepcopy(module)  # tracing would change the state of the caller's module
            inputs = (torch.zeros(1, 6),)
        path = tmp_path / ("policy.pt2" if kind.startswith(("export", "core")) else "policy.pt")
        export_file = partial(export_module, module, kind.removesuffix("-2.13"), inputs)
        if kind in ("export", "core"):
            export_file(path)
            return path
        return write_stored_export(request, path, export_file)

    return save_module


class Residual(nn.Module):
    """Its layers are declared in an order that chains, and are used in another way."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.register_buffer("mean", torch.linspace(-1, 1, 6))
        self.scale = 1.7

    def forward(self, x):
        hidden = torch.relu(self.first(((x - self.mean) / 0.5).clamp(-3, 3)))
        hidden = hidden + functional.leaky_relu(self.second(hidden), 0.2)
        with torch.no_grad():
            return self.scale * torch.tanh(self.head(hidden))


class WritesThroughViews(nn.Module):
    def forward(self, x):
        y = x.clone()
        tail = y[:, 3:]
        y[:, 4] *= 2
        y[:, :2] = tail[:, 1:] + 1
        y[y > 1.5] = 0.25
        tail.mul_(y[:, :3])
        return y[:, 1::2] - tail


class BufferedLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(6, 8, 2), nn.Sequential(nn.Linear(8, 8), nn.ELU(), nn.Linear(8, 3))
        self.register_buffer("hidden_state", torch.zeros(2, 1, 8))
        self.register_buffer("cell_state", torch.zeros(2, 1, 8))

    def forward(self, x):
        output, (hidden, cell) = self.rnn(x[None], (self.hidden_state, self.cell_state))
        self.hidden_state[:] = hidden
        self.cell_state.copy_(cell)
        return self.head(output[0])

    @torch.jit.export
    def reset_memory(self):
        self.hidden_state[:] = 0.0
        self.cell_state.zero_()


class AssignedGRU(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(6, 8), nn.Linear(16, 3)
        self.register_buffer("state", torch.full((1, 8), 0.5))

    def forward(self, x):
        previous = self.state
        self.state = self.cell(x, previous)
        return self.head(torch.cat([self.state, previous], 1))


class History(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(18, 3)
        self.register_buffer("frames", torch.zeros(3, 6))

    def forward(self, x):
        self.frames[:-1] = self.frames[1:].clone()
        self.frames[-1] = x.squeeze(0)
        return self.head(self.frames.view(1, -1))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def create_chain(*final_layers, outputs=3):
    return randomize_weights(
        nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, outputs), *final_layers)
    )


@pytest.mark.parametrize(
    ("module_class", "kind"),
    [
        *((Residual, kind) for kind in [*FORMATS, "freeze", *CORE_PROGRAMS]),
        *((WritesThroughViews, kind) for kind in FORMATS),
        *((BufferedLSTM, kind) for kind in ["script", *PROGRAMS, *CORE_PROGRAMS]),
        *((History, kind) for kind in [*FORMATS, *CORE_PROGRAMS]),
        *((AssignedGRU, kind) for kind in ["script", *PROGRAMS]),
    ],
)
def test_own_forward_is_evaluated(save, module_class, kind):
    module = randomize_weights(module_class())
    agent = load_agent(save(module, kind))
    expected = run_module(module, OBSERVATIONS)
    for _ in range(2):  # the second episode must not see the first one's state
        assert_same_actions(run_agent(agent, OBSERVATIONS), expected)
    assert agent.reactive == (module_class in (Residual, WritesThroughViews))
    assert any("is memory" in line for line in agent.assumptions) != agent.reactive


@pytest.mark.parametrize("kind", FORMATS)
def test_standard_layers(save, kind):
    activations = [nn.ELU(0.5), nn.GELU(), nn.GELU("tanh"), nn.SiLU(True), nn.Mish(), nn.SELU(), nn.CELU(2.0)]
    activations += [
        nn.Softplus(2.0),
        nn.PReLU(8),
        nn.LeakyReLU(0.3),
        nn.Hardtanh(-2.0, 2.0),
        nn.ReLU6(),
        nn.Sigmoid(),
    ]
    activations += [
        nn.RMSNorm(8),
        nn.LayerNorm(8),
        nn.BatchNorm1d(8),
        nn.Dropout(),
        nn.Identity(),
        nn.LogSoftmax(-1),
    ]
    for activation in activations:
        activation(torch.arange(40.0).sin().reshape(5, 8))  # updates the batch statistics
    layers = [layer for activation in activations for layer in (nn.Linear(8, 8), activation)]
    module = randomize_weights(nn.Sequential(nn.Linear(6, 8), *layers, nn.Linear(8, 3)))
    assert_same_actions(
        run_agent(load_agent(save(module, kind)), OBSERVATIONS), run_module(module, OBSERVATIONS)
    )


@pytest.mark.parametrize("kind", ["trace", *PROGRAMS])
def test_tensor_operations(save, kind):
    def compute_all(x):
        matrix, index = x.view(2, 3), torch.tensor([2, 0])
        results = [
            *(x.abs().sqrt(), x.exp(), (x * x + 1).log(), (x * x + 1).rsqrt(), x.sin(), x.cos(), x.atan()),
            *(1 - x, 2 / (x + 3), 2**x, x**2, -x, x.sign(), x.floor(), x.ceil(), x.round(), x % 0.7),
            *(x.long() / 2, x.long() * 0.5, torch.div(x, 0.3, rounding_mode="floor")),
            *(torch.add(x, x, alpha=2), x.clamp(min=0), torch.atan2(x, x - 1), x.narrow(1, 1, 2)),
            *(torch.where((x > 0) & ~(x >= 1), x, -1.0), x.masked_fill(x < 0, 7), torch.max(x, -x)),
            *(x.mean(), x.std(), x.var(1, unbiased=False), matrix.sum(0), matrix.amin(1), x.norm(dim=1)),
            *(*matrix.max(1), matrix.argmin(0), x.cumsum(1), x.softmax(1), x.logsumexp(1)),
            *(matrix.t(), matrix @ matrix.T, matrix[:, index], matrix.index_select(1, index), x[0, -4:-1]),
            *(matrix.gather(1, index[None]), x.roll(2, 1), x.flip(1), x.repeat(2, 2), x.expand(2, -1)),
            *(*x.chunk(4, 1)[::-1], *x.split([1, 5], 1)[::-1], torch.stack(matrix.unbind(1), 0)),
            x.unflatten(1, (3, 2)).permute(2, 0, 1),
            torch.addmm(x[:, :2], matrix, matrix.T, beta=2, alpha=3),
            *(functional.one_hot(x.argmax(), 6), functional.normalize(x), x + torch.arange(6), x.new_ones(2)),
        ]  # fmt: skip
        return torch.cat([result.flatten().float() for result in results])[None]

    expected = run_module(compute_all, OBSERVATIONS)
    agent = load_agent(
        save(Function(compute_all), kind), actions=spaces.Box(-np.inf, np.inf, expected.shape[1:])
    )
    assert_same_actions(run_agent(agent, OBSERVATIONS), expected)


@pytest.mark.parametrize("kind", FORMATS)
def test_convolutions_receive_channels_first(save, kind):
    convolutions = [nn.Conv2d(3, 4, (5, 3), 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    convolutions += [nn.Conv2d(4, 2, 3, padding="same", dilation=2, groups=2), nn.Flatten()]
    module = randomize_weights(nn.Sequential(*convolutions, nn.Linear(180, 3), nn.LayerNorm(3)))
    agent = load_agent(save(module, kind, (torch.zeros(1, 3, 36, 40),)), IMAGE)
    images = sample_observations(IMAGE, 3)
    expected = run_module(module, [image.transpose(2, 0, 1).astype(np.float32) for image in images])
    assert_same_actions(run_agent(agent, images), expected)
    assert "channels moved" in agent.assumptions[0]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "trace") for name in ("ppo-box", "ppo-sde", "ppo-discrete", "a2c-multi-discrete")),
        *((name, "trace") for name in ("a2c-multi-binary", "dqn", "sac", "td3")),
        *((name, kind) for name in ("ppo-box", "ppo-discrete", "dqn", "sac", "td3") for kind in PROGRAMS),
    ],
)
def test_stable_baselines3_exports(save, name, kind):
    model, env, module, inputs, _ = create_sb3_export(name)
    assert_acts_like_sb3(save(module, kind, inputs), model, env)


@pytest.mark.parametrize("kind", ["trace", *PROGRAMS])
@pytest.mark.parametrize("name", ["ppo-dict", "ppo-image", "tqc"])
def test_stable_baselines3_exports_that_take_a_dict(save, name, kind):
    model, env, module, inputs, keys = create_sb3_export(name)
    example = dict(reversed(list(zip(keys, inputs, strict=True))))
    assert_acts_like_sb3(save(PolicyWrapper(module.policy), kind, (example,)), model, env)


def test_a_frozen_sac_actor_needs_its_scale(save):
    model, env, module, inputs, _ = create_sb3_export("sac")
    path = save(module, "optimize", inputs)
    with pytest.raises(whyrl.InputError, match="`action_scale"):
        whyrl.load_agent(path, env)
    assert_acts_like_sb3(path, model, env, action_scale="rescale")


@pytest.mark.parametrize("rnn_type", [None, "lstm", "gru"])
def test_rsl_rl_exports(save, rnn_type):
    pytest.importorskip("rsl_rl")
    model, compute_actions = create_rsl_rl_model(rnn_type)
    assert_same_actions(
        run_agent(load_agent(save(model.as_jit())), OBSERVATIONS), compute_actions(OBSERVATIONS)
    )


@pytest.mark.parametrize("kind", FORMATS)
def test_a_final_tanh_is_never_rescaled_by_default(save, kind):
    module, torque = create_chain(nn.Tanh()), spaces.Box(-2, 2, (3,))
    path, expected = save(module, kind), run_module(module, OBSERVATIONS)
    with pytest.raises(whyrl.InputError, match="`action_scale"):
        load_agent(path, actions=torque)
    for actions, options, factor in [
        (spaces.Box(-1, 1, (3,)), {}, 1),
        (torque, {"action_scale": "clip"}, 1),
        (torque, {"action_scale": "rescale"}, 2),
        (torque, {"activation": "relu,tanh"}, 2),
    ]:
        agent = load_agent(path, actions=actions, **options)
        assert (type(agent) is NetworkAgent) == (options.get("action_scale") != "clip")
        assert_same_actions(run_agent(agent, OBSERVATIONS), factor * expected)


@pytest.mark.parametrize("kind", [*FORMATS, "freeze", *CORE_PROGRAMS])
def test_only_a_plain_chain_becomes_a_network(save, kind):
    assert type(load_agent(save(create_chain(), kind))) is NetworkAgent
    assert type(load_agent(save(create_chain(nn.LeakyReLU(0.2)), kind))) is not NetworkAgent


def test_a_chain_receives_a_tuple_flattened(save):
    space, module = spaces.Tuple([spaces.Discrete(4), spaces.Discrete(2)]), create_chain()
    observations = sample_observations(space)
    expected = run_module(module, [spaces.flatten(space, x).astype(np.float32) for x in observations])
    assert_same_actions(run_agent(load_agent(save(module), space), observations), expected)


def test_options_cannot_override_the_graph(save):
    path = save(create_chain())
    assert load_agent(path, activation="ReLU,none", layers="0,2").reactive
    for options in ({"activation": "tanh"}, {"activation": "relu,tanh"}, {"layers": "0"}):
        with pytest.raises(whyrl.InputError, match="contradicts the model's graph"):
            load_agent(path, **options)


def test_reset_method_clears_a_stored_state(save):
    module = randomize_weights(BufferedLSTM())
    expected = run_module(module, OBSERVATIONS)  # leaves the buffers nonzero
    assert_same_actions(run_agent(load_agent(save(module)), OBSERVATIONS), expected)


def test_a_recurrent_layer_without_state_is_stated(save):
    module = nn.GRU(6, 3)
    assert any(
        "keeps no state" in line for line in load_agent(save(module, "export"), action_output="0").assumptions
    )
    assert not any("keeps no state" in line for line in load_agent(save(AssignedGRU())).assumptions)


def test_a_branch_restores_the_buffers(save):
    agent = whyrl.load_agent(save(randomize_weights(BufferedLSTM())))
    with whyrl.Simulator(agent, RandomEnv, workers=1) as simulator:
        episodes = simulator.record(range(2))
        assert not simulator.measure_effects([Branch(episode, Window(6, 6)) for episode in episodes]).any()


def test_the_unitree_policy_acts_as_its_reference(save, samples):
    pytest.importorskip("mujoco")
    from safetensors.torch import load_file

    module = BufferedLSTM()
    module.rnn, module.head = nn.LSTM(47, 64), nn.Sequential(nn.Linear(64, 32), nn.ELU(), nn.Linear(32, 12))
    module.hidden_state, module.cell_state = torch.zeros(1, 1, 64), torch.zeros(1, 1, 64)
    weights = load_file(samples / "robot/g1_policy.safetensors")
    renamed = {name.replace("memory.", "rnn.").replace("actor.", "head."): weights[name] for name in weights}
    module.load_state_dict(renamed, strict=False)
    source = samples / "robot/humanoid.py"
    actual, expected = (
        whyrl.record(agent, f"{source}:HumanoidEnv", 0, max_steps=30, workers=1)[0].actions
        for agent in (save(module, "export", (torch.zeros(1, 47),)), f"{source}:policy")
    )
    assert_same_actions(actual, expected)


@pytest.mark.parametrize("final_layers", [(), (Function(lambda scores: scores.softmax(1).argmax(1)),)])
def test_masks_are_obeyed(save, final_layers):
    agent = load_agent(save(create_chain(*final_layers), "trace"), actions=spaces.Discrete(3))
    for observation, scores in zip(OBSERVATIONS, run_module(create_chain(), OBSERVATIONS), strict=True):
        second, best = scores.argsort()[-2:]
        assert agent.act(observation)[0] == best
        assert agent.act(observation, mask=np.arange(3) != best)[0] == second


def test_two_heads_need_a_choice(save):
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(6, 3), nn.Linear(6, 3)

        def forward(self, x):
            return self.first(x), self.second(x)

    module = randomize_weights(TwoHeads())
    with pytest.raises(whyrl.InputError, match=r"0, 1\. Select one with `action_output"):
        load_agent(save(module))
    agent = load_agent(save(module), action_output="1")
    assert_same_actions(run_agent(agent, OBSERVATIONS), run_module(module.second, OBSERVATIONS))


def test_a_module_without_a_batch_dimension(save):
    class Unbatched(nn.Module):
        def forward(self, x) -> int:
            return int(torch.stack([x[1], x[2] + x[3]]).argmax())

    agent = load_agent(save(Unbatched()), actions=spaces.Discrete(2))
    assert_same_actions(run_agent(agent, OBSERVATIONS), [int(x[2] + x[3] > x[1]) for x in OBSERVATIONS])
    with pytest.raises(whyrl.InputError, match="does not say which it expects"):
        load_agent(save(create_chain(nn.Softmax(0))), actions=spaces.Discrete(3))


def test_a_scripted_module_receives_entries_by_key(save):
    class Difference(nn.Module):
        def forward(self, observation: dict[str, Tensor]):
            return (observation["b"] - 2 * observation["a"])[..., :3]

    space = spaces.Dict(a=VECTOR, b=VECTOR)
    observations = sample_observations(space)
    expected = [(entries["b"] - 2 * entries["a"])[:3] for entries in observations]
    assert_same_actions(run_agent(load_agent(save(Difference()), space), observations), expected)


def test_sampling_uses_the_agents_stream(save):
    module = Function(lambda x: torch.distributions.Normal(x[:, :3], 0.5).rsample())
    agent, rng = load_agent(save(module, "trace")), np.random.default_rng(0)
    actions = np.array([agent.act(OBSERVATIONS[0], rng=rng)[0] for _ in range(1000)])
    np.testing.assert_allclose(actions.mean(0), OBSERVATIONS[0][:3], atol=0.06)
    np.testing.assert_allclose(actions.std(0), 0.5, atol=0.05)
    np.testing.assert_array_equal(agent.act(OBSERVATIONS[0], rng=np.random.default_rng(0))[0], actions[0])


class InputDependentBranch(nn.Module):
    def forward(self, x):
        return x[:, :3] if bool(x.sum() > 0) else x[:, 3:]


class StateDependentBranch(History):
    def forward(self, x):
        is_first = bool(self.frames.sum() == 0)
        self.frames[0] = x[0]
        return x[:, :3] if is_first else x[:, 3:]


class IntegerState(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self, x):
        self.count += 1
        return x[:, :3] * self.count


class OptionalState(nn.Module):
    def forward(self, x, hidden: Tensor | None = None):
        hidden = x if hidden is None else hidden + x
        return hidden[:, :3], hidden


class UnsupportedOperation(nn.Module):
    def forward(self, x):
        return torch.fft.fft(x).real[:, :3]


class OversizedTensor(nn.Module):
    def forward(self, x):
        return x[:, :3] + (torch.zeros(100_000, 1) + torch.zeros(100_000)).sum()


class InfiniteLoop(nn.Module):
    def forward(self, x):
        count = 0
        while count >= 0:
            count += 1
        return x[:, :3]


@pytest.mark.parametrize(
    ("module_class", "message"),
    [
        (InputDependentBranch, "changes from step to step"),
        (StateDependentBranch, "changes from step to step"),
        (IntegerState, "attribute count"),
        (OptionalState, r"takes \(x, hidden\)"),
        (UnsupportedOperation, "operation fft_fft"),
        (OversizedTensor, r"shape \[100000, 100000\]"),
        (InfiniteLoop, "exceeds the limit"),
    ],
)
def test_refusals_name_the_cause(save, module_class, message):
    with pytest.raises(whyrl.InputError, match=message):
        load_agent(save(module_class()))


def test_dropout_in_training_mode(save):
    module = create_chain(nn.Dropout()).train()
    with pytest.raises(whyrl.InputError, match=r"eval\(\)"):
        load_agent(save(module, "trace"))
    agent = load_agent(save(module, "script"))  # it keeps the mode as an attribute
    assert_same_actions(run_agent(agent, OBSERVATIONS), run_module(module.eval(), OBSERVATIONS))


@pytest.mark.parametrize("kind", FORMATS)
def test_another_environment_is_refused(save, kind):
    path = save(create_chain(), kind)
    for spaces_by_role in ({"observations": spaces.Box(-1, 1, (5,))}, {"actions": spaces.Discrete(4)}):
        with pytest.raises(whyrl.InputError, match="does not match the environment"):
            load_agent(path, **spaces_by_role)


def test_code_in_the_file_does_not_run(save, tmp_path, monkeypatch):
    class FileWriter(nn.Module):
        def __init__(self):
            super().__init__()
            self.path = "marker"

        def forward(self, x):
            torch.save(x, self.path)
            return x[:, :3]

    monkeypatch.chdir(tmp_path)
    path = save(FileWriter())
    with pytest.raises(whyrl.InputError, match="operation save"):
        load_agent(path)
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "edited.pt", "w") as edited:
        payload = f"cos\nmkdir\n(V{tmp_path / 'marker'}\ntR.".encode()
        for name in source.namelist():
            edited.writestr(name, payload if name.endswith("data.pkl") else source.read(name))
    with pytest.raises(whyrl.InputError, match=r"os\.mkdir"):
        load_agent(tmp_path / "edited.pt")
    assert not (tmp_path / "marker").exists()


def test_a_scripted_chain_records_the_modules_episode(save):
    module = create_chain()
    actual, expected = (whyrl.record(agent, RandomEnv, 0, workers=1)[0] for agent in (save(module), module))
    assert_same_actions(actual.actions, expected.actions)
