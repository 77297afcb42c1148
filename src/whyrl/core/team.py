"""The array layout of a multi-agent team, and its conversion to single-member rows.

A team's observation concatenates, for each member, a presence flag and that member's observation. The flag
is 1 while the member is active. The team's action and mask concatenate those of the members.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from whyrl.core.episode import Episode, Episodes
from whyrl.core.errors import InputError
from whyrl.core.masks import create_slices
from whyrl.core.spaces import SpaceSpec


def build_team_specs(members: Mapping[str, tuple[SpaceSpec, SpaceSpec]]) -> tuple[SpaceSpec, SpaceSpec]:
    """Return the team's observation spec and action spec.

    Args:
        members: Each member's observation spec and action spec, by name.
    """
    observation_specs = {name: observation for name, (observation, _) in members.items()}
    action_specs = {name: action for name, (_, action) in members.items()}
    observation_parts = []
    for name, spec in observation_specs.items():
        observation_parts.append(_create_flag_spec([f"{name}_present"]))
        observation_parts.append(_add_name_prefix(name, spec, "obs"))
    action_parts = [_add_name_prefix(name, spec, "action") for name, spec in action_specs.items()]
    return (
        replace(_concatenate_specs(observation_parts), members=observation_specs),
        replace(_concatenate_specs(action_parts), members=action_specs),
    )


class MemberView:
    """Converts a team's steps to one row for each active member, so that one model can fit all members.

    A row is the member's observation, padded with zeros to the widest. A one-hot member id follows it,
    unless the members share one policy and one observation shape.

    Args:
        observation: The team's observation spec.
        action: The team's action spec.
        shared: Whether all members use one policy.

    Attributes:
        names: The members' names, in order.
        observation: The spec of a row.
        action: The spec of one member's action: that of the member with the most values.
    """

    def __init__(self, observation: SpaceSpec, action: SpaceSpec, shared: bool) -> None:
        assert observation.members and action.members
        observation_specs = list(observation.members.values())
        action_specs = list(action.members.values())
        if len({(spec.shape, *spec.low, spec.is_choice) for spec in action_specs}) > 1:
            described = "; ".join(
                f"{name} has shape {spec.shape} and lower bounds {spec.low.tolist()}"
                for name, spec in action.members.items()
            )
            raise InputError(
                f"One BET cannot copy members whose actions are of different kinds: {described}."
            )
        self.names = list(observation.members)
        self.action = max(action_specs, key=lambda spec: spec.high[0])
        self._team_observation_size = observation.size
        self._observation_slices = observation.get_member_slices(flag=1)
        self._action_slices = action.get_member_slices()
        self._mask_slices = create_slices([spec.choices if spec.is_choice else 0 for spec in action_specs])
        self._padded_size = max(spec.size for spec in observation_specs)
        self._has_member_ids = not shared or len({spec.shape for spec in observation_specs}) > 1
        row_parts = [_merge_specs(observation_specs, self._padded_size)]
        if self._has_member_ids:
            row_parts.append(_create_flag_spec([f"is_{name}" for name in self.names]))
        self.observation = _concatenate_specs(row_parts)

    def encode_rows(self, index: int, states: np.ndarray) -> np.ndarray:
        """Return one member's observations as rows, of shape (n, observation.size).

        Args:
            index: The member's index.
            states: Its flattened observations, of shape (n, the member's features).
        """
        rows = np.zeros((len(states), self.observation.size))
        rows[:, : states.shape[1]] = states
        if self._has_member_ids:
            rows[:, self._padded_size + index] = 1
        return rows

    def iterate_active_steps(self, episode: Episode) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index of each member that was active in `episode`, and the indices of those steps."""
        for index, entries in enumerate(self._observation_slices):
            active_steps = np.flatnonzero(episode.states[:, entries.start - 1])
            if len(active_steps):
                yield index, active_steps

    def split_episodes(self, team: Episodes) -> Episodes:
        """Return an episode of rows for each active member of each episode in `team`."""
        items = tuple(
            self._extract_member_episode(episode, index, active_steps)
            for episode in team
            for index, active_steps in self.iterate_active_steps(episode)
        )
        return Episodes(items, self.observation, self.action, None, team.origin)

    def build_team_inputs(
        self, rows: np.ndarray, masks: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return team observations and masks in which only each row's member is active.

        Args:
            rows: Shape (n, observation.size).
            masks: The members' masks, of shape (n, action.choices), or None.

        Returns:
            Observations of shape (n, team features), and masks of shape (n, team mask entries) or None.
        """
        member_indices = self._get_member_indices(rows)
        team_states = np.zeros((len(rows), self._team_observation_size))
        for index, entries in enumerate(self._observation_slices):
            is_member = member_indices == index
            team_states[is_member, entries.start - 1] = 1
            team_states[is_member, entries] = rows[is_member, : entries.stop - entries.start]
        if masks is None:
            return team_states, None
        team_masks = np.ones((len(rows), self._mask_slices[-1].stop), bool)
        for index, entries in enumerate(self._mask_slices):
            is_member = member_indices == index
            team_masks[is_member, entries] = masks[is_member, : entries.stop - entries.start]
        return team_states, team_masks

    def select_member_actions(self, rows: np.ndarray, team_actions: np.ndarray) -> np.ndarray:
        """Return the action of each row's member, of shape (n, *action.shape).

        Args:
            rows: Shape (n, observation.size).
            team_actions: The team's action for each row, of shape (n, team action entries).
        """
        by_member = team_actions.reshape(len(rows), len(self.names), *self.action.shape)
        return by_member[np.arange(len(rows)), self._get_member_indices(rows)]

    def _get_member_indices(self, rows: np.ndarray) -> np.ndarray:
        if not self._has_member_ids:  # the members are interchangeable
            return np.zeros(len(rows), int)
        return rows[:, self._padded_size :].argmax(axis=1)

    def _extract_member_episode(self, episode: Episode, index: int, steps: np.ndarray) -> Episode:
        masks = None
        if episode.masks is not None:
            member_masks = episode.masks[steps, self._mask_slices[index]]
            masks = np.pad(member_masks, ((0, 0), (0, self.action.choices - member_masks.shape[1])))
        observations = episode.observations[[*steps, steps[-1] + 1], self._observation_slices[index]]
        return replace(
            episode,
            observations=self.encode_rows(index, observations),
            actions=episode.actions[steps, self._action_slices[index]].reshape(-1, *self.action.shape),
            rewards=episode.rewards[steps],
            masks=masks,
            member=self.names[index],
        )


def create_member_view(episodes: Episodes) -> MemberView | None:
    """Return the view for a team's `episodes`, or None if they are a single agent's."""
    if not episodes.action.members:
        return None
    return MemberView(episodes.observation, episodes.action, bool(episodes.origin.get("shared_policy")))


def _create_flag_spec(names: list[str]) -> SpaceSpec:
    count = len(names)
    return SpaceSpec((count,), np.zeros(count), np.ones(count), np.ones(count, bool), tuple(names))


def _add_name_prefix(member: str, spec: SpaceSpec, default_name: str) -> SpaceSpec:
    """Return `spec` with `member` before each entry's name. Unnamed entries use `default_name`."""
    if spec.names:
        names = list(spec.names)
    elif spec.shape:
        names = [f"{default_name}_{entry}" for entry in range(spec.size)]
    else:
        names = [default_name]
    return replace(spec, names=tuple(f"{member}_{name}" for name in names))


def _concatenate_specs(specs: list[SpaceSpec]) -> SpaceSpec:
    return SpaceSpec(
        shape=(sum(spec.size for spec in specs),),
        low=np.concatenate([spec.low for spec in specs]),
        high=np.concatenate([spec.high for spec in specs]),
        discrete=np.concatenate([spec.discrete for spec in specs]),
        names=tuple(spec.get_entry_name(entry) for spec in specs for entry in range(spec.size)),
    )


def _merge_specs(specs: list[SpaceSpec], size: int) -> SpaceSpec:
    """Return a spec of `size` entries whose bounds contain all of `specs`, and their names if they agree."""

    def pad_entries(values: np.ndarray, fill_value: int) -> np.ndarray:
        return np.pad(values, (0, size - len(values)), constant_values=fill_value)

    return SpaceSpec(
        shape=(size,),
        low=np.min([pad_entries(spec.low, 0) for spec in specs], axis=0),
        high=np.max([pad_entries(spec.high, 0) for spec in specs], axis=0),
        discrete=np.all([pad_entries(spec.discrete, True) for spec in specs], axis=0),
        names=specs[0].names if len({spec.names for spec in specs}) == 1 else None,
    )
