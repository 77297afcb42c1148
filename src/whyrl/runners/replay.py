"""Jobs that run a recorded episode again and compare it with the recording."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from whyrl.core.episode import Episode, Episodes
from whyrl.core.errors import InputError, ReplayError
from whyrl.io.readers.jpeg import apply_log_encoding
from whyrl.runners.divergence import require_same_episode, require_same_prefix
from whyrl.runners.rollout import RolloutSpec
from whyrl.runners.serial import SerialRunner

_LOG_TOLERANCE = 2e-3  # relative. A log may round its numbers, and physics differs between processors
_ENCODING_KEYS = ("final_observations", "jpeg_images")


@dataclass(frozen=True)
class ReplayJob:
    """Runs the agent again from the reset seed of `episode`."""

    episode: Episode

    @property
    def description(self) -> str:
        return self.episode.name

    def run(self, runner: SerialRunner) -> str | None:
        """Return a description of the first difference, or None if the replay is exact."""

        def replay_episode() -> None:
            rerun = runner.restart_episode(self.episode).advance(RolloutSpec()).to_episode()
            require_same_episode(self.episode, rerun)

        try:
            runner.retry_on_divergence(replay_episode)
        except ReplayError as error:
            return str(error)
        return None


@dataclass(frozen=True)
class LogReplayJob:
    """Reruns an episode of another program's log, which need only match within a tolerance.

    Attributes:
        episode: The logged episode.
        encoding: Whether the log holds final observations, and which entries are JPEG images.
    """

    episode: Episode
    encoding: Mapping[str, Any]

    @property
    def description(self) -> str:
        return self.episode.name

    def run(self, runner: SerialRunner) -> Episode | str:
        """Return the episode as it runs here, or a description of why it does not match the log."""
        logged = self.episode

        def replay_episode() -> Episode:
            rollout = runner.restart_episode(logged).advance(RolloutSpec(), logged.length)
            rerun = replace(rollout.to_episode(), id=logged.id, cut=not rollout.ended)
            encoded = apply_log_encoding(rerun, self.encoding)
            has_final_observation = self.encoding.get("final_observations", True)
            require_same_prefix(logged, encoded, logged.length, _LOG_TOLERANCE, has_final_observation)
            return rerun

        try:
            return runner.retry_on_divergence(replay_episode)
        except InputError as error:
            return str(error)


def create_log_replay_jobs(logged: Episodes) -> list[LogReplayJob]:
    """Return a job for each episode of a log."""
    encoding = {key: value for key, value in logged.origin.items() if key in _ENCODING_KEYS}
    return [LogReplayJob(episode, encoding) for episode in logged]
