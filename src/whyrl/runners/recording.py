"""Records episodes, and detects environment state that leaks through `reset`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from whyrl.core.episode import Episode
from whyrl.core.errors import MAX_EPISODES, InputError, require_count
from whyrl.runners.base import JobRunner
from whyrl.runners.rollout import RolloutSpec
from whyrl.runners.serial import DEFAULT_MAX_STEPS, SerialRunner

MAX_SEED = 2**64 - 1
_INITIAL_LEAK_CHECKS = 3  # extra reruns in a simulator's first batch
_EPISODES_PER_LEAK_CHECK = 50
_VARIETY_SEED_COUNT = 8
_LEAK_CHECK_LABEL = "Checking resets"
_ISOLATION_NOTE = "State survives the environment's reset, so each run used a new instance."
_STEP_LIMIT_NOTE = (
    f"Episodes that had not ended were stopped at the limit of {DEFAULT_MAX_STEPS} steps. "
    "Set another with --max-steps."
)


@dataclass(frozen=True)
class RecordJob:
    """Records one episode.

    Attributes:
        seed: The reset seed.
        episode_id: The `id` of the episode.
        force_isolation: Whether to use a new instance of the environment.
    """

    seed: int
    episode_id: int = 0
    force_isolation: bool = False

    @property
    def description(self) -> str:
        return f"seed {self.seed}"

    def run(self, runner: SerialRunner) -> Episode:
        rollout = runner.create_rollout(self.seed, force_isolation=self.force_isolation)
        rollout.id = self.episode_id
        return rollout.advance(RolloutSpec()).to_episode()


class Recorder:
    """Records episodes that depend on their seed alone, and not on what ran before them.

    Args:
        serial_runner: The runner that the other two wrap.
        runner: Runs the recordings.
        uncached_runner: Runs the leak checks, which must reach the environment.

    Attributes:
        notes: Sentences for the user about the recordings so far.
    """

    def __init__(self, serial_runner: SerialRunner, runner: JobRunner, uncached_runner: JobRunner) -> None:
        self.notes: list[str] = []
        self._serial_runner = serial_runner
        self._runner = runner
        self._uncached_runner = uncached_runner
        self._recorded_count = 0

    def record(self, seeds: int | Iterable[int]) -> list[Episode]:
        """Return one episode for each reset seed, in order."""
        jobs = [RecordJob(seed, index) for index, seed in enumerate(_validate_seeds(seeds))]
        episodes = self._runner.run_jobs(jobs, "Recording")
        changed_seed = self._find_changed_seed(episodes)
        if changed_seed is not None and self._is_fixed_by_isolation(changed_seed):
            self._serial_runner.enable_isolation()
            self._uncached_runner.close()  # new workers copy the new mode
            self.notes.append(_ISOLATION_NOTE)
            episodes = self._runner.run_jobs(jobs, "Recording")
        self._recorded_count += len(episodes)
        if _STEP_LIMIT_NOTE not in self.notes and any(map(self._has_reached_default_limit, episodes)):
            self.notes.append(_STEP_LIMIT_NOTE)
        return episodes

    def _has_reached_default_limit(self, episode: Episode) -> bool:
        if self._serial_runner.has_time_limit or episode.terminated:
            return False
        return episode.length == DEFAULT_MAX_STEPS

    def _find_changed_seed(self, episodes: Sequence[Episode]) -> int | None:
        """Record a sample of `episodes` again, and return the first seed whose episode differs."""
        runner = self._serial_runner
        if runner.has_detected_leak or runner.has_known_leak or not runner.can_rebuild:
            return None
        if self._recorded_count + len(episodes) == 1:  # nothing ran before the only episode
            return None
        check_count = len(episodes) // _EPISODES_PER_LEAK_CHECK
        if self._recorded_count <= 1:
            check_count += _INITIAL_LEAK_CHECKS
        indices = np.unique(np.linspace(0, len(episodes) - 1, check_count).astype(int))
        sample = [episodes[index] for index in indices]
        jobs = [RecordJob(episode.seed or 0) for episode in sample]
        reruns = self._uncached_runner.run_jobs(jobs, _LEAK_CHECK_LABEL)
        for episode, rerun in zip(sample, reruns, strict=True):
            if episode.digest != rerun.digest:
                return episode.seed
        return None

    def _is_fixed_by_isolation(self, seed: int) -> bool:
        """Return whether new instances repeat the episode of `seed`, and still differ between seeds.

        In an environment that ignores its seed, new instances would all give the same episode.
        """
        digest = self._record_isolated(seed).digest
        if self._record_isolated(seed).digest != digest:
            return False
        other_seeds = (other for other in range(_VARIETY_SEED_COUNT) if other != seed)
        # A digest includes the seed, so compare under the same one.
        return any(replace(self._record_isolated(other), seed=seed).digest != digest for other in other_seeds)

    def _record_isolated(self, seed: int) -> Episode:
        return self._uncached_runner.run_jobs([RecordJob(seed, force_isolation=True)], _LEAK_CHECK_LABEL)[0]


def _validate_seeds(seeds: int | Iterable[int]) -> list[int]:
    seed_list = list(islice(seeds, MAX_EPISODES + 1)) if isinstance(seeds, Iterable) else [seeds]
    if not 1 <= len(seed_list) <= MAX_EPISODES:
        actual = "more" if seed_list else "none"
        raise InputError(f"`seeds` must hold between 1 and {MAX_EPISODES:,} seeds, and it holds {actual}.")
    for seed in seed_list:
        require_count("A seed in `seeds`", seed, minimum=0)
        if seed > MAX_SEED:
            raise InputError(f"A seed in `seeds` must be below 2**64, not {seed}.")
    return [int(seed) for seed in seed_list]
