"""Successive halving (Karnin, Koren and Somekh, 2013): more samples go to ever fewer, better arms."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple


class HalvingRound[Arm](NamedTuple):
    """The result of sampling the surviving arms once more.

    Attributes:
        scores: (score, arm) pairs, where higher is better. Ties keep this order. An arm that is left out is
            eliminated.
        survivor_count: The number of best arms that go on.
        is_final: Whether the search stops after this round.
    """

    scores: Sequence[tuple[float, Arm]]
    survivor_count: int
    is_final: bool


def run_successive_halving[Arm](
    arms: Sequence[Arm], run_round: Callable[[Sequence[Arm], int], HalvingRound[Arm]]
) -> list[tuple[float, Arm]]:
    """Return the (score, arm) pairs that survive the final round, best first. Empty if none does.

    Args:
        arms: The alternatives to choose among.
        run_round: Takes the surviving arms, best first, and the round index. It samples and scores them.
    """
    survivors: list[tuple[float, Arm]] = []
    round_indices = itertools.count()
    while arms:
        result = run_round(arms, next(round_indices))
        survivors = sorted(result.scores, key=lambda pair: -pair[0])[: result.survivor_count]
        if result.is_final:
            break
        arms = [arm for _, arm in survivors]
    return survivors
