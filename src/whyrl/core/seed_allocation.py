"""The reset seeds of the episodes that whyrl records for its own use.

Each purpose has its own range, so that what is fitted or selected on one range is tested on another.
"""

import itertools
from collections.abc import Iterable, Iterator

from whyrl.core.episode import Episode

FIRST_TRAINING_SEED = 1_000_000  # episodes that a learned explainer is fitted on
FIRST_EVALUATION_SEED = 2_000_000  # episodes that test a fix on other seeds, or a surrogate as the policy
FIRST_TUNING_SEED = 3_000_000  # episodes on which an explainer's settings are selected
FIRST_DAGGER_SEED = 4_000_000  # episodes of a preliminary surrogate, which the agent labels
FIRST_TEST_SEED = 5_000_000  # episodes that measure a repair
FIRST_RETEST_SEED = 5_500_000  # episodes that measure a second repair, after the first did not help
FIRST_SELECTION_SEED = 6_000_000  # episodes on which a retraining checkpoint is selected
FIRST_SEARCH_SEED = 10_000_000  # episodes of the search for a patch, which has no upper limit


def iterate_unused_seeds(episodes: Iterable[Episode], first_seed: int) -> Iterator[int]:
    """Return an endless iterator over the seeds from `first_seed` up that none of `episodes` has."""
    used_seeds = {episode.seed for episode in episodes}
    return (seed for seed in itertools.count(first_seed) if seed not in used_seeds)


def allocate_seeds(episodes: Iterable[Episode], first_seed: int, count: int) -> list[int]:
    """Return the `count` lowest seeds from `first_seed` up that none of `episodes` has."""
    return list(itertools.islice(iterate_unused_seeds(episodes, first_seed), count))
