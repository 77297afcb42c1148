"""Training utilities that the world model and the explainers' return models share."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from whyrl.core.episode import Episodes

_MIN_EPISODE_COUNT = 10  # that the step limit leaves
_MIN_SPLIT_SIZE = 2  # episodes on each side


def split_episodes(
    episodes: Episodes, validation_fraction: float, max_step_count: int, rng: np.random.Generator
) -> tuple[Episodes, Episodes]:
    """Return random, disjoint training and validation episodes.

    Args:
        episodes: The episodes to split.
        validation_fraction: The fraction of the selected episodes that is held out.
        max_step_count: The limit on the steps of both parts together, unless fewer than 10 episodes fit.
        rng: Shuffles the episodes.
    """
    shuffled = [episodes[index] for index in rng.permutation(len(episodes))]
    cumulative_steps = np.cumsum([episode.length for episode in shuffled])
    selected = shuffled[: max(_MIN_EPISODE_COUNT, np.searchsorted(cumulative_steps, max_step_count))]
    validation_count = max(_MIN_SPLIT_SIZE, round(validation_fraction * len(selected)))
    validation_count = min(validation_count, len(selected) - _MIN_SPLIT_SIZE)
    return episodes.with_items(selected[validation_count:]), episodes.with_items(selected[:validation_count])


def compute_decay_factor(update: int, update_count: int) -> float:
    """Return the learning-rate factor: 1 for the first half of `update_count`, and then linearly to 0."""
    return min(1, 2 - 2 * update / update_count)


@contextmanager
def seed_torch(seed: int) -> Iterator[None]:
    """Seed torch's global CPU generator inside the block, and restore its state afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
