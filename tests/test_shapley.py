"""Sampled Shapley values, against exact ones."""

import itertools
import math

import numpy as np
import pytest

from whyrl.analysis.shapley import estimate_shapley_values, sample_permutations

STATE = np.array([1.0, 2.0, -1.0, 0.5, 3.0])
BASELINES = np.random.default_rng(0).normal(size=(6, 5))
GROUPS = np.array([0, 1, 2, 2, 3])
GROUP_COUNT = 4


def evaluate_states(states):
    """A function with interactions, which ignores the last feature."""
    return states[:, 0] * states[:, 1] + np.maximum(states[:, 1], states[:, 2]) * states[:, 3]


def compute_exact_values():
    """Return the Shapley values by their definition, as a weighted sum over coalitions."""

    def evaluate_coalition(coalition):
        return evaluate_states(np.where(np.isin(GROUPS, coalition), STATE, BASELINES)).mean()

    values = np.zeros(GROUP_COUNT)
    for group, size in itertools.product(range(GROUP_COUNT), repeat=2):
        for coalition in itertools.combinations(set(range(GROUP_COUNT)) - {group}, size):
            gain = evaluate_coalition([*coalition, group]) - evaluate_coalition(coalition)
            values[group] += gain / (GROUP_COUNT * math.comb(GROUP_COUNT - 1, size))
    return values


@pytest.mark.parametrize("padding", [0, 1000])
def test_all_permutations_give_the_exact_values(padding):
    values = estimate_shapley_values(
        evaluate_states,
        np.pad(STATE, (0, padding)),
        np.pad(BASELINES, ((0, 0), (0, padding))),
        np.pad(GROUPS, (0, padding), mode="edge"),
        itertools.permutations(range(GROUP_COUNT)),
    )
    assert values == pytest.approx(compute_exact_values())


def test_sampled_values_converge_and_sum_to_the_difference_from_the_baselines():
    permutations = sample_permutations(GROUP_COUNT, 2000, random_state=0)
    values = estimate_shapley_values(evaluate_states, STATE, BASELINES, GROUPS, permutations)
    assert values == pytest.approx(compute_exact_values(), abs=0.05)
    assert values[-1] == 0
    assert values.sum() == pytest.approx(evaluate_states(STATE[None])[0] - evaluate_states(BASELINES).mean())


@pytest.mark.parametrize(("size", "seed"), [(1, 0), (8, 0), (49, 7), (5, 2**32 + 3)])
def test_permutations_equal_those_of_torch(size, seed):
    torch = pytest.importorskip("torch")
    generator = torch.Generator().manual_seed(seed)
    expected = [torch.randperm(size, generator=generator).tolist() for _ in range(3)]
    assert list(sample_permutations(size, 3, seed)) == expected
