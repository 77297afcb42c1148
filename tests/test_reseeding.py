"""Reseeding must reach a generator wherever an environment stores it."""

import dataclasses
import random
from collections import deque
from types import SimpleNamespace
from typing import NamedTuple

import cause_envs as envs
import numpy as np
import pytest

import whyrl
from whyrl.core.branch import Branch
from whyrl.core.budget import Budget, BudgetedRunner, BudgetExhaustedError
from whyrl.core.episode import Window


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenState:
    key: object


class TupleState(NamedTuple):
    rng: object


def create_torch_generator(seed):
    import torch

    return torch.Generator().manual_seed(seed)


def draw_torch(generator):
    import torch

    return torch.rand(1, generator=generator).item()


def create_jax_key(seed, is_typed):
    jax = pytest.importorskip("jax")
    return jax.random.key(seed) if is_typed else jax.random.PRNGKey(seed)


def draw_jax(key):
    import jax

    return float(jax.random.uniform(key))


# How to store a generator for a seed, and how to draw from what was stored.
HOLDERS = {
    "attributes": (
        lambda seed: SimpleNamespace(inner=SimpleNamespace(rng=np.random.default_rng(seed))),
        lambda holder: holder.inner.rng.random(),
    ),
    "containers": (
        lambda seed: {"parts": [deque([(1, random.Random(seed))])]},
        lambda holder: holder["parts"][0][0][1].random(),
    ),
    "long list": (
        lambda seed: [FrozenState(np.random.RandomState(seed + index)) for index in range(50)],
        lambda holder: holder[31].key.rand(),
    ),
    "torch": (create_torch_generator, draw_torch),
    "typed JAX key": (
        lambda seed: FrozenState(create_jax_key(seed, True)),
        lambda holder: draw_jax(holder.key),
    ),
    "untyped JAX key": (
        lambda seed: TupleState(create_jax_key(seed, False)),
        lambda holder: draw_jax(holder.rng),
    ),
}


def draw_signals(env_class, draws):
    with whyrl.Simulator(whyrl.load_agent(envs.select_coast), env_class, workers=1) as simulator:
        (episode,) = simulator.record(0)
        branches = [Branch(episode, Window(3, 3), None, draw) for draw in draws]
        signals = [result.ending.observation[1] for result in simulator.run_branches(branches)]
    return episode.observations[-1, 1], signals


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_nested_generator_is_reseeded_repeatably(holder):
    create, draw = HOLDERS[holder]

    class NestedEnv(envs.GustEnv):
        def start(self):
            self.holder = create(self.np_random_seed)

        def draw_uniform(self):
            return draw(self.holder)

    recorded, (first, again, other, replayed) = draw_signals(NestedEnv, [(1,), (1,), (2,), None])
    assert first == again
    assert replayed == recorded
    assert len({recorded, first, other}) == 3


def test_the_hook_reaches_a_generator_inside_a_closure():
    class ClosureEnv(envs.GustEnv):
        def start(self):
            self.create_source(self.np_random_seed)

        def create_source(self, seed):
            rng = np.random.default_rng(seed)
            self.draw_uniform = lambda: rng.random()

    class HookedEnv(ClosureEnv):
        reseed_noise = ClosureEnv.create_source

    for env_class, distinct_count in ((ClosureEnv, 1), (HookedEnv, 3)):
        recorded, signals = draw_signals(env_class, [(1,), (2,)])
        assert len({recorded, *signals}) == distinct_count


def test_a_pair_of_integers_that_is_not_named_as_a_key_is_left_alone():
    class GridEnv(envs.GustEnv):
        def start(self):
            self.position = np.array([1, 0], np.uint32)

        def draw_uniform(self):
            return self.position[0]

    assert draw_signals(GridEnv, [(1,)]) == (1, [1])


def test_a_budget_is_charged_to_every_runner_above_it():
    with whyrl.Simulator(whyrl.load_agent(envs.select_coast), envs.CourseEnv, workers=1) as simulator:
        branch = Branch(simulator.record(0)[0], Window(0, 0))
        parent = BudgetedRunner(simulator, Budget(branches=10, steps=1000))
        child = parent.allocate(0.5)
        child.run_branches([branch] * 4)
        assert child.remaining == Budget(1, 500 - 4 * envs.LENGTH)
        assert parent.remaining == Budget(6, 1000 - 4 * envs.LENGTH)
        for runner in (child, BudgetedRunner(parent, Budget(deadline=0))):
            with pytest.raises(BudgetExhaustedError):
                runner.run_branches([branch] * 2)
        assert simulator.branches == 4
