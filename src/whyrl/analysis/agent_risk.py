"""Risk measured on the agent itself, by querying it on noisy copies of each visited state.

The noise model is that of BET's risk (`surrogates.state_space`). The agent's answers take the place of BET's
posterior, so the result needs neither a fitted model nor a calibration.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import ndtri

from whyrl.analysis.hazards import RiskProfile
from whyrl.core.episode import Episode, Episodes
from whyrl.core.errors import InputError
from whyrl.core.limits import MAX_FEATURE_COUNT
from whyrl.core.spaces import SpaceSpec
from whyrl.surrogates.state_space import NOISE_FRACTION, StateSpace

#: A continuous action flips if an entry moves by more than this fraction of its recorded range.
FLIP_FRACTION = 0.1
#: The limit on calls to the agent, for states on their own and for states within their episode's history.
MAX_QUERY_COUNT = 400_000
MAX_HISTORY_QUERY_COUNT = 200_000
_GAUSSIAN_COPY_COUNT = 16
_NEIGHBOR_COUNT = 4
_MIN_FLIP_DISTANCE = 1e-6
_MAX_SAMPLED_STEPS = 50_000  # from which the scale of each feature and action entry is estimated
_MAX_BATCH_ENTRIES = 2**21  # of the noisy copies that are in memory at once


class PolicyOracle(Protocol):
    """The signature of `Simulator.predict_actions`."""

    def __call__(
        self, states: np.ndarray, masks: np.ndarray | None, at: tuple[Episode, int] | None, /
    ) -> np.ndarray: ...


class MeasuredRisk(NamedTuple):
    """The result of `measure_risk`.

    Attributes:
        profiles: The risk of each episode that was measured.
        unreproduced_count: The episodes left out because the agent did not repeat their recorded actions.
        over_limit_count: The episodes left out because they did not fit in the limit on queries.
        description: The sentence that defines the measured quantity.
    """

    profiles: dict[Episode, RiskProfile]
    unreproduced_count: int
    over_limit_count: int
    description: str


def measure_risk(
    episodes: Episodes, predict_actions: PolicyOracle, *, is_reactive: bool, random_state: int
) -> MeasuredRisk:
    """Measure, at each step, the probability that observation noise flips the agent's action.

    An episode is measured only if the agent repeats its recorded actions on the clean states. Otherwise a
    different answer on a noisy copy would not be due to the noise. If the states alone do not reproduce the
    actions, each query carries the episode's history, which restores the agent's memory and random stream.

    Args:
        episodes: The episodes, in the order in which they get the limited queries.
        predict_actions: Returns the agent's action in each flattened state.
        is_reactive: Whether the agent is known to have no memory, so that a history costs no queries.
        random_state: Seeds the noise.

    Raises:
        InputError: If observations have more than `MAX_FEATURE_COUNT` features, or the agent raises.
    """
    if episodes.observation.size > MAX_FEATURE_COUNT:
        raise InputError(
            f"Observations have {episodes.observation.size:,} features, and risk is measured for at most "
            f"{MAX_FEATURE_COUNT:,}."
        )
    estimator = _RiskEstimator(episodes, predict_actions, random_state)
    queries_per_step = 1 + estimator.copy_count

    def count_history_queries(length: int) -> int:
        prefix_count = 0 if is_reactive else length * (length - 1) // 2
        return length * queries_per_step + prefix_count

    selected = _select_within_limit(episodes, lambda length: length * queries_per_step, MAX_QUERY_COUNT)
    if all(map(estimator.is_reproduced_by_states, selected)):
        profiles = {episode: estimator.measure_from_states(episode) for episode in selected}
    else:
        selected = _select_within_limit(episodes, count_history_queries, MAX_HISTORY_QUERY_COUNT)
        results = {episode: estimator.measure_with_history(episode) for episode in selected}
        profiles = {episode: profile for episode, profile in results.items() if profile is not None}
    return MeasuredRisk(
        profiles,
        unreproduced_count=len(selected) - len(profiles),
        over_limit_count=len(episodes) - len(selected),
        description=estimator.describe_risk(),
    )


def summarize_flips(actions: np.ndarray, tolerance: np.ndarray) -> RiskProfile:
    """Return the risk, rival action and severity of each step, from the agent's answers.

    Severity weights each flip by `1 + log(p_max / p_new)`, as BET's does. Here `p` is the frequency of an
    action among that step's answers.

    Args:
        actions: Shape (steps, 1 + copies, entries): the action on the clean state, then on each noisy copy.
        tolerance: Shape (entries,). Two actions are the same if no entry differs by more.
    """
    step_count, answer_count, _ = actions.shape
    is_same = np.ones((step_count, answer_count, answer_count), bool)
    for entries, entry_tolerance in zip(np.moveaxis(actions, 2, 0), tolerance, strict=True):
        is_same &= np.abs(entries[:, :, None] - entries[:, None, :]) <= entry_tolerance
    is_flipped = ~is_same[:, 0]
    frequencies = is_same.sum(axis=2)
    surprise = 1 + np.log(frequencies.max(axis=1, keepdims=True) / frequencies)
    # With no flip, the maximum is at index 0, which holds the agent's own action.
    rival_indices = np.where(is_flipped, frequencies, 0).argmax(axis=1)
    copy_count = answer_count - 1
    return RiskProfile(
        risk=is_flipped.sum(axis=1) / copy_count,
        rivals=actions[np.arange(step_count), rival_indices],
        severity=np.where(is_flipped, surprise, 0).sum(axis=1) / copy_count,
    )


class _Member:
    """The noise model of one decision maker: the agent, or one member of a team.

    Args:
        sample: The episodes from which scales are estimated.
        observation: The member's own observation.
        features: Its columns in a flattened state.
        entries: Its columns in a flattened action.
    """

    def __init__(self, sample: Episodes, observation: SpaceSpec, features: slice, entries: slice) -> None:
        self.features = features
        self.entries = entries
        # In a team's state, the flag before a member's features says whether it is in play.
        self._flag_index = features.start - 1 if sample.action.members else None
        states = np.concatenate([episode.states for episode in sample], dtype=np.float64)
        actions = np.concatenate([_flatten_actions(episode) for episode in sample])
        if (is_present := self.is_present(states)).any():
            states = states[is_present]
            actions = actions[is_present]
        self._space = StateSpace.create(states[:, features], observation)
        self.is_tabular = bool(self._space.discrete.all())
        self.copy_count = _GAUSSIAN_COPY_COUNT
        if self.is_tabular:
            self.copy_count = max(1, min(_NEIGHBOR_COUNT, len(self._space.combinations) - 1))
        distance = np.maximum(FLIP_FRACTION * np.ptp(actions[:, entries], axis=0), _MIN_FLIP_DISTANCE)
        self.tolerance = np.where(sample.action.discrete[entries], 0, distance)

    def is_present(self, states: np.ndarray) -> np.ndarray:
        """Return whether the member acts in each of the flattened `states`."""
        return np.ones(len(states), bool) if self._flag_index is None else states[:, self._flag_index] != 0

    def create_noisy_copies(self, states: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return noisy copies of the member's features, with shape (states, count, features)."""
        own_features = states[:, self.features]
        if self.is_tabular and len(self._space.combinations) > 1:
            neighbors = self._space.find_neighbors(own_features, _NEIGHBOR_COUNT)
            return neighbors[:, np.arange(count) % neighbors.shape[1]]
        # A Latin hypercube: unbiased, and within 1 / count of the exact risk of a threshold on one feature.
        shape = (len(states), count, own_features.shape[1])
        strata = rng.permuted(np.broadcast_to(np.arange(count)[:, None], shape), axis=1)
        draws = ndtri((strata + rng.uniform(1e-9, 1 - 1e-9, shape)) / count)
        return self._space.move_states(own_features[:, None], NOISE_FRACTION * draws)


class _RiskEstimator:
    """Queries the agent on noisy copies of states. A team's members are perturbed in the same query, since
    each acts on its own observation alone."""

    def __init__(self, episodes: Episodes, predict_actions: PolicyOracle, random_state: int) -> None:
        self._predict_actions = predict_actions
        self._action = episodes.action
        self._rng = np.random.default_rng(random_state)
        step_count = sum(episode.length for episode in episodes)
        self._members = _create_members(episodes[:: math.ceil(step_count / _MAX_SAMPLED_STEPS)])
        self._tolerance = np.concatenate([member.tolerance for member in self._members])
        self.copy_count = math.lcm(*(member.copy_count for member in self._members))

    def describe_risk(self) -> str:
        """Return the sentence that defines the measured quantity."""
        noises = dict.fromkeys(
            "a move to a neighbouring state"
            if member.is_tabular
            else f"{NOISE_FRACTION:.0%} observation noise"
            for member in self._members
        )
        description = (
            f"Risk is the chance that {' or '.join(noises)} flips a decision, measured on the agent itself."
        )
        if self._action.discrete.all():
            return description
        return (
            f"{description} A continuous action flips if an entry moves by more than {FLIP_FRACTION:.0%} of "
            "its recorded range."
        )

    def is_reproduced_by_states(self, episode: Episode) -> bool:
        """Return whether the agent repeats the actions of `episode` with no memory."""
        actions = self._query_agent(episode.states, episode.masks, None)
        return self._matches_recording(actions, _flatten_actions(episode))

    def measure_from_states(self, episode: Episode) -> RiskProfile:
        """Return the risk along an episode for which `is_reproduced_by_states` is true."""
        batches = []
        for steps, copies in self._iterate_noisy_copies(episode):
            masks = None if episode.masks is None else episode.masks[steps].repeat(self.copy_count, axis=0)
            actions = self._query_agent(np.concatenate(copies), masks, None)
            batches.append(actions.reshape(len(steps), self.copy_count, -1))
        recorded = _flatten_actions(episode)[:, None]
        return self._build_profile(episode, np.concatenate([recorded, np.concatenate(batches)], axis=1))

    def measure_with_history(self, episode: Episode) -> RiskProfile | None:
        """Return the risk along `episode`, or None if the agent does not repeat its recorded actions."""
        recorded = _flatten_actions(episode)
        answers = []
        for steps, copies in self._iterate_noisy_copies(episode):
            for step, step_copies in zip(steps.tolist(), copies, strict=True):
                # The clean state comes first and last, which exposes memory that queries cannot restore.
                states = np.vstack([episode.states[step], step_copies, episode.states[step]])
                masks = None if episode.masks is None else episode.masks[[step] * len(states)]
                actions = self._query_agent(states, masks, (episode, step))
                if not self._matches_recording(actions[[0, -1]], recorded[step]):
                    return None
                answers.append(actions[:-1])
        return self._build_profile(episode, np.array(answers))

    def _query_agent(
        self, states: np.ndarray, masks: np.ndarray | None, history: tuple[Episode, int] | None
    ) -> np.ndarray:
        return self._predict_actions(states, masks, history).reshape(len(states), -1).astype(float)

    def _matches_recording(self, actions: np.ndarray, recorded: np.ndarray) -> bool:
        return bool((np.abs(actions - recorded) <= self._tolerance).all())

    def _iterate_noisy_copies(self, episode: Episode) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield batches of step indices, with their states' copies in shape (steps, copies, features)."""
        batch_count = math.ceil(episode.states.size * self.copy_count / _MAX_BATCH_ENTRIES)
        for steps in np.array_split(np.arange(episode.length), batch_count):
            states = episode.states[steps].astype(float)
            copies = np.repeat(states[:, None], self.copy_count, axis=1)
            for member in self._members:
                if (is_present := member.is_present(states)).any():
                    copies[is_present, :, member.features] = member.create_noisy_copies(
                        states[is_present], self.copy_count, self._rng
                    )
            yield steps, copies

    def _build_profile(self, episode: Episode, answers: np.ndarray) -> RiskProfile:
        """Summarize `answers` (steps, 1 + copies, entries). A team's step takes its riskiest member's."""
        recorded = _flatten_actions(episode)
        risk = np.zeros(episode.length)
        severity = np.zeros(episode.length)
        rivals = recorded.copy()
        for member in self._members:
            profile = summarize_flips(answers[:, :, member.entries], member.tolerance)
            is_riskier = profile.risk > risk
            risk[is_riskier] = profile.risk[is_riskier]
            severity[is_riskier] = profile.severity[is_riskier]
            rivals[is_riskier] = recorded[is_riskier]
            rivals[is_riskier, member.entries] = profile.rivals[is_riskier]
        return RiskProfile(
            risk, rivals.astype(episode.actions.dtype).reshape(episode.actions.shape), severity
        )


def _create_members(sample: Episodes) -> list[_Member]:
    observation = sample.observation
    if not (observation.members and sample.action.members):
        return [_Member(sample, observation, slice(0, observation.size), slice(0, sample.action.size))]
    parts = zip(
        observation.members.values(),
        observation.get_member_slices(1),
        sample.action.get_member_slices(),
        strict=True,
    )
    return [_Member(sample, member, features, entries) for member, features, entries in parts]


def _flatten_actions(episode: Episode) -> np.ndarray:
    return episode.actions.reshape(episode.length, -1).astype(float)


def _select_within_limit(
    episodes: Sequence[Episode], count_queries: Callable[[int], int], query_limit: int
) -> list[Episode]:
    """Return the episodes that fit in `query_limit`, taken in order. `count_queries` takes a length."""
    selected = []
    for episode in episodes:
        if (query_count := count_queries(episode.length)) <= query_limit:
            selected.append(episode)
            query_limit -= query_count
    return selected
