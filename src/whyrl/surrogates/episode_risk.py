"""Applies a fitted BET to whole episodes: the risk at each step, and the step that shows each bone."""

from collections.abc import Iterator

import numpy as np

from whyrl.core.episode import Episode, Episodes
from whyrl.core.team import create_member_view
from whyrl.surrogates.bet import BET
from whyrl.surrogates.bones import Bone
from whyrl.surrogates.risk import Confusion
from whyrl.surrogates.teacher import collect_decisions, drop_ignored_masks, split_by_member

_STEPS_PER_BATCH = 100_000


def compute_confusions(bet: BET, episodes: Episodes) -> Iterator[Confusion]:
    """Yield the confusion of each episode. A team's step has that of the member with the highest risk."""
    member_confusions = _iter_confusions(bet, split_by_member(drop_ignored_masks(episodes)))
    view = create_member_view(episodes)
    if view is None:
        yield from member_confusions
        return
    action_slices = episodes.action.get_member_slices()
    for episode in episodes:
        team = Confusion(np.zeros(episode.length), episode.actions.copy(), np.zeros(episode.length))
        for member_index, steps in view.iterate_active_steps(episode):
            member = next(member_confusions)
            is_higher = member.risk > team.risk[steps]
            updated_steps = steps[is_higher]
            team.risk[updated_steps] = member.risk[is_higher]
            team.severity[updated_steps] = member.severity[is_higher]
            # The rival joint action differs from the recorded one in this member's entries only.
            entries = action_slices[member_index]
            member_rivals = member.rivals[is_higher].reshape(len(updated_steps), entries.stop - entries.start)
            team.rivals[updated_steps] = episode.actions[updated_steps]
            team.rivals[updated_steps, entries] = member_rivals
        yield team


def locate_bones(bet: BET, training: Episodes) -> list[tuple[Bone, Episode, int]]:
    """Return each bone with its episode and step, where `bet` was fitted on the steps of `training`."""
    first_rows = np.cumsum([0, *(episode.length for episode in training)])
    episode_indices = np.searchsorted(first_rows, [bone.row for bone in bet.bones_], side="right") - 1
    return [
        (bone, training[index], int(bone.row - first_rows[index]))
        for bone, index in zip(bet.bones_, episode_indices, strict=True)
    ]


def _iter_confusions(bet: BET, episodes: Episodes) -> Iterator[Confusion]:
    batch_size = max(1, _STEPS_PER_BATCH * len(episodes) // sum(episode.length for episode in episodes))
    for start in range(0, len(episodes), batch_size):
        batch = episodes[start : start + batch_size]
        states, actions, masks = collect_decisions(batch)
        risk, rivals, severity = bet.confusion(states, masks, actions)
        if batch.action.is_choice:
            rivals = rivals + int(batch.action.low[0])
        first_row = 0
        for episode in batch:
            rows = slice(first_row, first_row + episode.length)
            yield Confusion(risk[rows], rivals[rows], severity[rows])
            first_row = rows.stop
