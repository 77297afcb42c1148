"""Labels for a surrogate: the recorded decisions, and the real agent's actions in other states."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np

from whyrl.core.episode import Episodes
from whyrl.core.errors import InputError
from whyrl.core.team import MemberView, create_member_view
from whyrl.surrogates.policy import SurrogateAgent
from whyrl.surrogates.state_space import StateSpace
from whyrl.surrogates.surrogate import Decisions, Surrogate

if TYPE_CHECKING:
    from whyrl.runners.simulator import Simulator

_LOG_NOISE_RANGE = (np.log(0.02), np.log(0.3))  # around recorded states, in standard deviations
_MAX_CORRECTION_ROWS = 200_000
_CONSISTENCY_ROW_COUNT = 300


def collect_decisions(episodes: Episodes) -> Decisions:
    """Return every step of `episodes`. A Discrete action becomes its offset from the start of the space."""
    states = np.concatenate([episode.states for episode in episodes], dtype=np.float64)
    actions = np.concatenate([episode.actions for episode in episodes])
    if not episodes.action.is_choice:
        return Decisions(states, actions)
    masks = None
    if episodes[0].masks is not None:
        masks = np.concatenate([np.asarray(episode.masks) for episode in episodes])
    return Decisions(states, actions - int(episodes.action.low[0]), masks)


def split_by_member(episodes: Episodes) -> Episodes:
    """Return one episode per member for a team's `episodes`, and a single agent's unchanged."""
    view = create_member_view(episodes)
    return episodes if view is None else view.split_episodes(episodes)


def drop_ignored_masks(episodes: Episodes) -> Episodes:
    """Remove the masks if the agent ever took a masked action. Some masks, such as Taxi's, are advisory."""
    if episodes[0].masks is None:
        return episodes
    _, actions, masks = collect_decisions(split_by_member(episodes))
    if masks is None or masks[np.arange(len(actions)), actions].all():
        return episodes
    return episodes.with_items(replace(episode, masks=None) for episode in episodes)


class Teacher:
    """The real agent as an oracle for BET. Its action must depend on the current state alone.

    In every method, `states` has shape (rows, features), and `masks` has shape (rows, actions) or is None.
    For a team, a row is one member's step.

    Args:
        simulator: The agent and its environment.
    """

    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator
        self.observation = simulator.observation
        self.action = simulator.action
        self.view: MemberView | None = None
        if simulator.action.members:
            self.view = MemberView(self.observation, self.action, bool(simulator.origin["shared_policy"]))
            self.observation = self.view.observation
            self.action = self.view.action

    @classmethod
    def create_if_consistent(cls, simulator: Simulator, recorded: Decisions) -> Self | None:
        """Return a teacher if the agent repeats its `recorded` actions in shuffled order, and otherwise None.

        An agent with memory or randomness fails this test, and so does one that raises outside an episode.
        """
        teacher = cls(simulator)
        rows = np.random.default_rng(0).permutation(len(recorded.actions))[:_CONSISTENCY_ROW_COUNT]
        states, actions, masks = recorded.take(rows)
        try:
            labels = teacher.label(states, masks)
        except InputError:
            return None
        return teacher if np.array_equal(labels, actions) else None

    def label(self, states: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
        """Return the agent's action in each of `states`, encoded as in `collect_decisions`."""
        if self.view is None:
            actions = self.simulator.predict_actions(states, masks)
        else:
            joint_actions = self.simulator.predict_actions(*self.view.build_team_inputs(states, masks))
            actions = self.view.select_member_actions(states, joint_actions)
        return actions - int(self.action.low[0]) if self.action.is_choice else actions

    def get_value_gaps(self, states: np.ndarray) -> np.ndarray | None:
        """Return the best minus the worst action value in each state, or None if the agent has no values."""
        if self.view is not None:
            states, _ = self.view.build_team_inputs(states, None)
        values = self.simulator.action_values(states)
        return None if values is None else np.ptp(values, axis=1)

    def label_noisy_copies(
        self, recorded: Decisions, count: int, rng: np.random.Generator
    ) -> Decisions | None:
        """Label `count` noisy copies of `recorded` states. Return None if no feature is continuous."""
        space = StateSpace.create(recorded.states, self.observation)
        if space.discrete.all():
            return None
        states, _, masks = recorded.take(rng.integers(len(recorded.actions), size=count))
        directions = rng.normal(size=states.shape)
        noise_scales = np.exp(rng.uniform(*_LOG_NOISE_RANGE, (count, 1)))
        states = space.move_states(states, directions * noise_scales)
        return Decisions(states, self.label(states, masks), masks)

    def label_visited_states(self, student: Surrogate, seeds: Iterable[int]) -> Decisions:
        """Run `student` from the reset `seeds`, and label the states that it visits, as in DAgger."""
        episodes = split_by_member(record_surrogate(student, self.simulator, seeds))
        states, _, masks = collect_decisions(episodes).subsample(_MAX_CORRECTION_ROWS)
        return Decisions(states, self.label(states, masks), masks)


def record_surrogate(student: Surrogate, simulator: Simulator, seeds: Iterable[int]) -> Episodes:
    """Return an episode of `student` for each of `seeds`, in the environment of `simulator`."""
    with simulator.create_for_agent(SurrogateAgent(student)) as student_simulator:
        # The agent's `origin` determines how a team's steps are split into rows.
        return replace(student_simulator.record(seeds), origin=simulator.origin)
