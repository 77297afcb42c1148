"""The episode record that every other layer reads. T is an episode's number of steps."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypedDict, overload

import numpy as np

from whyrl.core.spaces import SpaceSpec


class Window(NamedTuple):
    """The steps from `start` up to but not including `stop`."""

    start: int
    stop: int


class Ending(NamedTuple):
    """The outcome of an episode or of a branch. It is the only input of a failure rule.

    Attributes:
        total_reward: The undiscounted return.
        length: The number of steps.
        terminated: Whether the environment reached a terminal state.
        truncated: Whether a time limit ended the episode.
        final_reward: The reward of the last step.
        observation: The flattened final observation, of shape (features,).
        info: The scalars in the last step's info.
    """

    total_reward: float
    length: int
    terminated: bool
    truncated: bool
    final_reward: float
    observation: np.ndarray
    info: Mapping[str, Any]


class Origin(TypedDict, total=False):
    """How a set of episodes was produced. It is a dict, is stored as JSON, and may lack any key.

    A simulator sets the keys from `agent` to `shared_policy`, and a log reader sets the others. A log that
    was replayed in a simulator has both groups.

    Attributes:
        agent: The description of the agent.
        env: The name of the environment.
        env_args: The environment's keyword arguments, as text, with credentials redacted.
        reset_options: The options that were passed to `reset`, in the same form.
        max_steps: The step limit of an episode.
        window: The width of the critical window, in steps, if the environment declares one.
        env_family: The key of a known environment, which selects its default failure rule.
        shared_policy: For a team, whether all members use one policy.
        log: The name of the log's file or directory.
        reading: The assumptions under which the log was read. `whyrl check` prints them.
        notes: Warnings about the log. Every result prints them.
        final_observations: Whether the log has every episode's final observation. Where it does not, the
            previous observation is repeated.
        autoreset: "same-step" if the log has a reset observation after an episode's last step.
        jpeg_images: For each part of the observation that was stored as JPEG, `[start, shape]`: its first
            index in the flattened observation, and its shape.
    """

    agent: str
    env: str
    env_args: dict[str, str]
    reset_options: dict[str, str]
    max_steps: int
    window: int | None
    env_family: str
    shared_policy: bool
    log: str
    reading: list[str]
    notes: list[str]
    final_observations: bool
    autoreset: str
    jpeg_images: list[list[Any]]


@dataclass(frozen=True, eq=False)
class Episode:
    """One episode of T steps. Its arrays are read-only.

    At step t the agent observed `observations[t]`, took `actions[t]` and received `rewards[t]`.

    Attributes:
        id: The episode's identifier within its recording or log.
        seed: The seed that was passed to `reset`, or None if it is unknown.
        observations: Shape (T + 1, *observation shape). The last row is the final observation.
        actions: Shape (T, *action shape).
        rewards: Shape (T,).
        terminated: Whether the environment reached a terminal state.
        truncated: Whether a time limit ended the episode.
        info: The scalars in the last step's info.
        masks: Booleans of shape (T, mask entries), true where an action was legal. None without masks.
        member: The member's name, if this is one member's part of a team's episode.
        cut: Whether the log stops before the environment ended the episode. Branches then stop there too.
    """

    id: int | str
    seed: int | None
    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool
    truncated: bool
    info: Mapping[str, Any] = field(default_factory=dict)
    masks: np.ndarray | None = None
    member: str | None = None
    cut: bool = False

    def __post_init__(self) -> None:
        for array in (self.observations, self.actions, self.rewards, self.masks):
            if array is not None:
                array.flags.writeable = False

    def __repr__(self) -> str:
        return f"Episode({self.name}, {self.length} steps, return {self.total_reward:.6g})"

    @property
    def name(self) -> str:
        """The label in reports: "seed 3", or "episode 7" if there is no seed."""
        name = f"episode {self.id}" if self.seed is None else f"seed {self.seed}"
        return f"{name}, {self.member}" if self.member else name

    @property
    def length(self) -> int:
        """The number of steps, T."""
        return len(self.rewards)

    @cached_property
    def total_reward(self) -> float:
        """The undiscounted return."""
        return float(self.rewards.sum())

    @cached_property
    def digest(self) -> bytes:
        """The SHA-256 hash of `seed`, `cut`, and the observations, actions and rewards."""
        hasher = hashlib.sha256(repr((self.seed, self.cut)).encode())
        for array in (self.observations, self.actions, self.rewards):
            hasher.update(np.ascontiguousarray(array).data)
        return hasher.digest()

    @property
    def states(self) -> np.ndarray:
        """The flattened observation before each action, of shape (T, features)."""
        return self.observations[:-1].reshape(self.length, -1)

    @property
    def ending(self) -> Ending:
        """The outcome, as a failure rule receives it."""
        return Ending(
            total_reward=self.total_reward,
            length=self.length,
            terminated=self.terminated,
            truncated=self.truncated,
            final_reward=float(self.rewards[-1]),
            observation=self.observations[-1].flatten(),
            info=self.info,
        )


@dataclass(frozen=True, eq=False)
class Episodes(Sequence[Episode]):
    """An immutable sequence of one agent's episodes in one environment. A slice is an `Episodes` too.

    Attributes:
        items: The episodes.
        observation: The shape, bounds and entry names of one observation.
        action: The shape, bounds and entry names of one action.
        failure: The expression of the default failure rule, or None if there is none.
        origin: How the episodes were produced. `Origin` lists the keys.
    """

    items: tuple[Episode, ...]
    observation: SpaceSpec
    action: SpaceSpec
    failure: str | None = None
    origin: Origin = field(default_factory=Origin)

    def __repr__(self) -> str:
        return f"Episodes({len(self)} episodes, {sum(episode.length for episode in self)} steps)"

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Episode]:
        return iter(self.items)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Episode | Self:
        if isinstance(index, slice):
            return self.with_items(self.items[index])
        return self.items[index]

    def with_items(self, items: Iterable[Episode]) -> Self:
        """Return a copy that holds the episodes in `items`, with the same spaces and metadata."""
        return replace(self, items=tuple(items))

    @property
    def returns(self) -> np.ndarray:
        """Each episode's undiscounted return, of shape (episodes,)."""
        return np.array([episode.total_reward for episode in self])
