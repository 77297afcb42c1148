"""The public facade of simulation."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from whyrl.core import heartbeat
from whyrl.core.branch import Branch, BranchResult, BranchRunner
from whyrl.core.episode import Episode, Episodes, Window
from whyrl.core.errors import ReplayError, require_count
from whyrl.envs import env_metadata
from whyrl.envs.factory import EnvFactory, EnvSource
from whyrl.policies.agent import Agent
from whyrl.runners import policy_queries
from whyrl.runners.assumptions import build_origin, list_assumptions
from whyrl.runners.base import RunnerConfig
from whyrl.runners.cache import CachedRunner, RolloutCache
from whyrl.runners.counter import CountingRunner
from whyrl.runners.recording import Recorder
from whyrl.runners.registry import create_runner
from whyrl.runners.rendering import Renderer, RenderJob, VideoClip, select_frame_steps
from whyrl.runners.replay import ReplayJob, create_log_replay_jobs
from whyrl.runners.serial import SerialRunner

DEFAULT_HANG_TIMEOUT = 60  # seconds
_MIN_SNAPSHOT_SECONDS = 0.012  # a shorter prefix is replayed faster than the process forks


class Simulator(BranchRunner):
    """An agent in an environment, ready to record and to branch.

    Use it in a `with` block, which stops its workers.

    Args:
        agent: The agent, such as one from `whyrl.load_agent`.
        env: A Gymnasium id, a `module:name` reference, a function that makes an environment, or an instance.
        env_args: Keyword arguments for the environment.
        reset_options: The `options` of every reset.
        max_steps: The limit on an episode's length. Default: the environment's own, or 10,000.
        workers: The number of worker processes. Default: one per core, once there is enough work.
        ray: The address of a running Ray cluster to simulate on.
        hang_timeout: Seconds without progress after which a simulation has hung. 0: no limit.
        journal: A disk cache of finished runs, from which an interrupted command resumes.

    Attributes:
        agent: The agent, bound to the environment's spaces.
        has_agent: False if the agent only repeats logged actions.
        environment: The factory of the environment.
        observation: The shape and feature names of an observation.
        action: The shape and names of an action.
        origin: The agent, environment and settings, as stored with recorded episodes.
    """

    def __init__(
        self,
        agent: Agent,
        env: EnvSource | EnvFactory,
        *,
        env_args: Mapping[str, Any] | None = None,
        reset_options: Mapping[str, Any] | None = None,
        max_steps: int | None = None,
        workers: int | None = None,
        ray: str | None = None,
        hang_timeout: int = DEFAULT_HANG_TIMEOUT,
        journal: RolloutCache | None = None,
    ) -> None:
        if max_steps is not None:
            require_count("max_steps", max_steps)
        if workers is not None:
            require_count("workers", workers)
        require_count("hang_timeout", hang_timeout, minimum=0)
        heartbeat.fields[heartbeat.TIMEOUT_SECONDS] = min(hang_timeout, 2**32)
        env_args = env_args or {}
        reset_options = reset_options or {}
        self._keywords: dict[str, Any] = {
            "env_args": env_args,
            "reset_options": reset_options,
            "max_steps": max_steps,
            "workers": workers,
            "ray": ray,
            "hang_timeout": hang_timeout,
            "journal": journal,
        }
        if not isinstance(env, EnvFactory):
            default_args = agent.env_setup.get_default_env_args()
            env = EnvFactory.resolve(env, env_args, max_steps, reset_options, default_args)

        self._serial_runner = SerialRunner(agent, env, max_steps)
        config = RunnerConfig(workers, ray, hang_timeout, _MIN_SNAPSHOT_SECONDS)
        self._job_runner = create_runner(self._serial_runner, config)
        runner = CachedRunner(self._job_runner, journal, self._serial_runner) if journal else self._job_runner
        self._counter = CountingRunner(runner)
        self._recorder = Recorder(self._serial_runner, runner, self._job_runner)
        self._renderer = Renderer(self._serial_runner)

        self.environment = env
        self.agent = self._serial_runner.agent
        self.observation = self._serial_runner.observation
        self.action = self._serial_runner.action
        self.capabilities = runner.capabilities
        self.has_agent = self.capabilities.closed_loop
        self.origin = build_origin(self._serial_runner, agent.description, env_args, reset_options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._job_runner.close()
        self._renderer.close()
        if not self.environment.is_instance:
            self._serial_runner.env.close()

    @property
    def branches(self) -> int:
        """The number of branches and replays so far. A caller adds any that it runs by other means."""
        return self._counter.branches

    @branches.setter
    def branches(self, count: int) -> None:
        self._counter.branches = count

    @property
    def steps(self) -> int:
        """The total length of those runs. A caller adds any steps that it takes by other means."""
        return self._counter.steps

    @steps.setter
    def steps(self, count: int) -> None:
        self._counter.steps = count

    @property
    def notes(self) -> list[str]:
        """Sentences for the user about the runs so far, including why any frames are missing."""
        return [*self._recorder.notes, *self._job_runner.notes, *self._renderer.notes]

    def assumptions(self) -> list[str]:
        """Return a sentence for each assumption about the agent and the environment."""
        return list_assumptions(self._serial_runner, self.origin)

    def record(self, seeds: int | Iterable[int]) -> Episodes:
        """Return one episode for each reset seed in `seeds`, in order."""
        episodes = tuple(self._recorder.record(seeds))
        failure = self.get_default_failure(episodes)
        return Episodes(episodes, self.observation, self.action, failure, self.origin)

    def get_default_failure(self, episodes: Sequence[Episode]) -> str | None:
        """Return the failure rule that the environment or the info of `episodes` implies, if any."""
        return env_metadata.get_default_failure(self._serial_runner.env, episodes)

    def replay(self, episodes: Sequence[Episode]) -> None:
        """Raise ReplayError, naming the step, unless each of `episodes` runs again exactly as recorded."""
        for episode, difference in zip(episodes, self.check_replays(episodes), strict=True):
            if difference:
                raise ReplayError(difference, episode.digest)

    def check_replays(self, episodes: Sequence[Episode]) -> list[str | None]:
        """Rerun `episodes`. Return, for each, where it differs from its recording, or None."""
        self._counter.count_replays(episodes)
        return self._job_runner.run_jobs([ReplayJob(episode) for episode in episodes], "Checking replays")

    def replay_logged(self, logged: Episodes) -> list[Episode | str]:
        """Return each episode of another program's log as it runs here, or else where it differs."""
        self._counter.count_replays(logged)
        return self._job_runner.run_jobs(create_log_replay_jobs(logged), "Checking replays")

    def run_branches(self, branches: Sequence[Branch], label: str = "Branching") -> list[BranchResult]:
        return self._counter.run_branches(branches, label)

    def predict_actions(
        self, states: np.ndarray, masks: np.ndarray | None = None, at: tuple[Episode, int] | None = None
    ) -> np.ndarray:
        """Return the agent's action in each state, of shape (n, ...).

        Args:
            states: Flattened observations, of shape (n, features).
            masks: The legal actions, of shape (n, mask entries).
            at: An episode and a step, which give the agent its memory. By default it has none.
        """
        return policy_queries.predict_actions(self._job_runner, states, masks, at)

    def action_values(self, states: np.ndarray, episode: Episode | None = None) -> np.ndarray | None:
        """Return the agent's score for each action, of shape (n, actions), or None if it has no scores.

        Args:
            states: Flattened observations, of shape (n, features).
            episode: The episode whose states these are, which supplies their Text entries.
        """
        return policy_queries.compute_action_values(self._serial_runner, states, episode)

    def render_episode(
        self, episode: Episode, steps: Sequence[int], branch: Branch | None = None
    ) -> dict[int, bytes]:
        """Return a WebP image by step, or no images if the environment cannot render.

        Args:
            episode: The episode to render.
            steps: Increasing step indices.
            branch: The branch that produced `episode`, if any.
        """
        return self._renderer.render_frames(RenderJob(episode, steps, branch))

    def render_clip(
        self, title: str, episode: Episode, focus: Window | None = None, branch: Branch | None = None
    ) -> VideoClip:
        """Return a clip of `episode` under `title`, with more frames around `focus`. See `render_episode`."""
        steps = select_frame_steps(episode.length, focus)
        return VideoClip(title, episode, self.render_episode(episode, steps, branch))

    def defer_rendering(self) -> None:
        """Make `render_episode` return empty dictionaries, which `render_deferred` fills."""
        self._renderer.defer_rendering()

    def render_deferred(self) -> bool:
        """Render what was requested since `defer_rendering`. Return whether that gave any frame."""
        return self._renderer.render_deferred()

    @contextmanager
    def open_live_runners(self, runner_count: int) -> Iterator[list[SerialRunner]]:
        """Yield up to `runner_count` runners in this process, for a method that steps them itself."""
        create_serial_runner = self._serial_runner.create_factory()
        extra_count = runner_count - 1 if self._serial_runner.can_rebuild else 0
        extra_runners = [create_serial_runner() for _ in range(extra_count)]
        try:
            yield [self._serial_runner, *extra_runners]
        finally:
            for runner in extra_runners:
                runner.env.close()

    def create_for_agent(self, agent: Agent) -> Simulator:
        """Return a new simulator of `agent`, with the same environment, wrappers and settings."""
        return Simulator(agent, self._serial_runner.environment, **self._keywords)
