"""One environment and one agent in one process, where every job finally runs."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym

from whyrl.core.branch import Branch, BranchResult, BranchRunner, Capabilities
from whyrl.core.episode import Episode
from whyrl.core.errors import ReplayError
from whyrl.envs.factory import EnvFactory
from whyrl.envs.known import get_env_family, get_known_env
from whyrl.envs.team import bind_agent
from whyrl.policies.agent import Agent
from whyrl.policies.open_loop import OpenLoopAgent
from whyrl.runners.divergence import require_same_episode, require_same_prefix
from whyrl.runners.observation_decoder import ObservationDecoder
from whyrl.runners.rollout import Rollout, RolloutContext, RolloutSpec, build_rollout_spec
from whyrl.runners.snapshot_brancher import SnapshotBrancher

DEFAULT_MAX_STEPS = 10_000  # for an environment with no time limit of its own


class _ReplayMode(NamedTuple):
    is_isolated: bool  # each rollout gets a new environment instance
    is_prefix_scripted: bool  # a prefix repeats the recorded actions without calling the agent


class SerialRunner(RolloutContext, BranchRunner):
    """Runs rollouts one at a time.

    Args:
        agent: The agent, not yet bound to the environment's spaces.
        environment: Creates the environment.
        max_steps: A limit on the length of an episode, in addition to the environment's own.
        has_detected_leak: Whether state survives `reset`, so that each rollout needs a new instance.

    Attributes:
        has_time_limit: Whether `max_steps` or the environment limits episodes, and not `DEFAULT_MAX_STEPS`.
        can_rebuild: Whether another instance of the environment can be created in this process.
        has_known_leak: Whether `KNOWN_ENVS` says that state survives `reset`.
    """

    def __init__(
        self, agent: Agent, environment: EnvFactory, max_steps: int | None, has_detected_leak: bool = False
    ) -> None:
        self._arguments = (agent, environment, max_steps)
        unwrapped_env = environment.make()
        env = agent.wrap_env(unwrapped_env)
        if env is not unwrapped_env:
            environment = replace(environment, wrappers=(*environment.wrappers, agent.wrap_env))
        limits = [limit for limit in (max_steps, _get_time_limit(env)) if limit]
        super().__init__(environment, env, bind_agent(agent, env), min(limits, default=DEFAULT_MAX_STEPS))
        is_closed_loop = not isinstance(agent, OpenLoopAgent)
        self.capabilities = Capabilities(exact_replay=True, reseeding=True, closed_loop=is_closed_loop)
        self.has_time_limit = bool(limits)
        self.can_rebuild = not (environment.is_instance or env.has_wrapper_attr("one_per_process"))
        self.has_known_leak = self.can_rebuild and get_known_env(get_env_family(env)).keeps_state_on_reset
        self.has_detected_leak = has_detected_leak
        self._mode = _ReplayMode(has_detected_leak or self.has_known_leak, self.agent.reactive)
        self._is_info_reproducible = True
        self._snapshot_brancher = SnapshotBrancher(self)
        self.decoder = ObservationDecoder(env.observation_space, self._replay_observations)

    def create_factory(self) -> Callable[[], SerialRunner]:
        """Return a function that creates an equivalent runner, here or in a worker."""
        return partial(SerialRunner, *self._arguments, self.has_detected_leak)

    def enable_isolation(self) -> None:
        """Use a new instance for each later rollout, in this runner and in its later copies."""
        self.has_detected_leak = True
        self._mode = self._mode._replace(is_isolated=True)

    def create_rollout(
        self, seed: int, max_steps: int | None = None, memory: Any = None, force_isolation: bool = False
    ) -> Rollout:
        """Reset the environment and return the rollout.

        Args:
            seed: The reset seed.
            max_steps: Replaces the runner's limit on the episode's length.
            memory: The agent's initial memory.
            force_isolation: Use a new instance, even if no state is known to survive `reset`.
        """
        if force_isolation or self._mode.is_isolated:
            self._rebuild_env()
        return Rollout(self, seed, max_steps, memory)

    def restart_episode(self, episode: Episode) -> Rollout:
        """Return a rollout at step 0 of `episode`. Raises ReplayError if that has no reset seed."""
        if episode.seed is None:
            raise ReplayError(f"There is no reset seed for {episode.name}, so it cannot be replayed.")
        memory = None
        if isinstance(self.agent, OpenLoopAgent):
            dtype = self.env.action_space.dtype  # a text log does not keep the actions' precision
            actions = episode.actions.astype(dtype) if dtype else episode.actions
            memory = (self.decode_actions(actions), 0)
        return self.create_rollout(episode.seed, episode.length if episode.cut else None, memory)

    def resume_episode(self, episode: Episode, step: int, rollout: Rollout | None = None) -> Rollout:
        """Return a rollout of `episode` just before `step`, continuing `rollout` if one is given."""
        prefix_actions = self.decode_actions(episode.actions[:step]) if self._mode.is_prefix_scripted else ()
        if rollout is None:
            rollout = self.restart_episode(episode)
        return rollout.advance(RolloutSpec(prefix_actions), step)

    def run_branches(self, branches: Sequence[Branch], label: str = "Branching") -> list[BranchResult]:
        return self.run_branch_group(branches, use_snapshots=False) if branches else []

    def run_branch_group(self, branches: Sequence[Branch], use_snapshots: bool) -> list[BranchResult]:
        """Run `branches`. Raises ReplayError unless the steps before each window match the recording.

        With `use_snapshots`, they must be of one episode and sorted by `window.start`.
        """

        def run_group() -> list[BranchResult]:
            results = self._snapshot_brancher.try_branches(branches) if use_snapshots else None
            if results is None:
                results = [self.run_branch(branch) for branch in branches]
                self.require_no_leak(branches[-1].episode)
            return results

        return self.retry_on_divergence(run_group)

    def run_branch(self, branch: Branch, rollout: Rollout | None = None) -> BranchResult:
        """Run one branch, from `rollout` if that is given and is already at `branch.window.start`."""
        window = branch.window
        if rollout is None:
            rollout = self.resume_episode(branch.episode, window.start)
        episode = rollout.advance(build_rollout_spec(branch, self.env.action_space)).to_episode()
        require_same_prefix(branch.episode, episode, window.start)
        window_actions = episode.actions[window.start : window.stop].copy()
        return BranchResult(episode.ending, window_actions, episode if branch.keep else None)

    def require_no_leak(self, episode: Episode) -> None:
        """Replay all of `episode`, and raise ReplayError if an earlier branch left state that changes it."""
        if self.has_known_leak:
            return
        rerun = self.resume_episode(episode, episode.length).to_episode()
        require_same_episode(episode, rerun)
        if rerun.info == episode.info or not (self._is_info_reproducible and self.can_rebuild):
            return
        self._rebuild_env()
        if self.resume_episode(episode, episode.length).to_episode().info == episode.info:
            raise ReplayError(
                f"The last info of {episode.name} depends on the episodes that ran before it.", episode.digest
            )
        self._is_info_reproducible = False  # it holds a timestamp, for example

    def retry_on_divergence[Result](self, replay: Callable[[], Result]) -> Result:
        """Call `replay`, in stricter modes for as long as it raises ReplayError. Keep the mode that succeeds.

        The first retry uses a new instance per rollout. The second also calls the agent during a prefix,
        since a recording does not show that the actions' dtype varied. The last mode's error is raised.
        """
        initial_mode = self._mode
        isolated_mode = initial_mode._replace(is_isolated=self.can_rebuild)
        strictest_mode = isolated_mode._replace(is_prefix_scripted=False)
        remaining_modes = list(dict.fromkeys([initial_mode, isolated_mode, strictest_mode]))
        while True:
            self._mode = remaining_modes.pop(0)
            try:
                return replay()
            except ReplayError:
                if not remaining_modes:
                    self._mode = initial_mode
                    raise

    def _replay_observations(self, episode: Episode | None) -> list[Any]:
        """Return the observations of `episode` as the environment gives them, or the first of seed 0."""
        if episode is None:
            return [copy.deepcopy(self.create_rollout(0).observation)]

        def replay_episode() -> list[Any]:
            rollout = self.restart_episode(episode)
            observations = [copy.deepcopy(rollout.observation)]
            for action in self.decode_actions(episode.actions):
                observations.append(copy.deepcopy(rollout.step(action).observation))
            require_same_prefix(episode, rollout.to_episode(), episode.length)
            return observations

        return self.retry_on_divergence(replay_episode)

    def _rebuild_env(self) -> None:
        previous_env = self.env
        self.env = self.environment.make()
        if previous_env.unwrapped is not self.env.unwrapped:  # a factory may return one shared instance
            previous_env.close()


def _get_time_limit(env: gym.Env) -> int | None:
    return env.get_wrapper_attr("_max_episode_steps") if env.has_wrapper_attr("_max_episode_steps") else None
