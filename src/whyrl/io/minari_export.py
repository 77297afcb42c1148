"""Exports episodes as a Minari data set, through Minari's own storage classes."""

import shutil
import uuid
from pathlib import Path

import numpy as np
from gymnasium import spaces

from whyrl.core.episode import Episode, Episodes
from whyrl.core.errors import InputError, describe_exception, needs_extra
from whyrl.core.spaces import SpaceSpec


def write_minari(episodes: Episodes, directory: Path) -> None:
    """Export `episodes` to a new `directory`. Under MINARI_DATASETS_PATH, Minari loads it by name."""
    with needs_extra("minari", "Writing a Minari data set"):
        import minari
        from minari.data_collector import EpisodeBuffer
        from minari.dataset.minari_storage import MinariStorage
    require_empty_directory(directory)
    temporary = directory.with_name(f".whyrl-{uuid.uuid4().hex}")
    observation_space = _create_space(episodes.observation, episodes[0].observations.dtype)
    action_space = _create_space(episodes.action, episodes[0].actions.dtype)
    try:
        (temporary / "data").mkdir(parents=True)
        data_path = (temporary / "data").absolute()
        storage = MinariStorage.new(data_path, observation_space, action_space, jpeg_encoding=False)
        for index, episode in enumerate(episodes):
            is_last = np.arange(episode.length) == episode.length - 1
            buffer = EpisodeBuffer(
                id=index,
                seed=episode.seed,
                observations=episode.observations,
                actions=episode.actions,
                rewards=episode.rewards,
                terminations=is_last & episode.terminated,
                truncations=is_last & episode.truncated,
                infos=_create_step_infos(episode),
            )
            storage.update_episodes([buffer])
        storage.update_metadata({"dataset_id": directory.name, "minari_version": minari.__version__})
        temporary.replace(directory)
    except OSError as error:
        raise InputError(
            f"Cannot write {directory} ({describe_exception(error)}). "
            "Free some space, or choose another path."
        ) from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def require_empty_directory(directory: Path) -> None:
    """Raise InputError unless `directory` is absent or empty."""
    if directory.exists() and not (directory.is_dir() and not any(directory.iterdir())):
        raise InputError(f"{directory} already exists, so it was left alone. Choose a new directory.")


def _create_step_infos(episode: Episode) -> dict[str, np.ndarray]:
    """Return T + 1 values for each key. Only the last is known, so the others are False or NaN."""
    infos = {}
    for key, value in episode.info.items():
        if not isinstance(value, str):
            infos[key] = np.full(episode.length + 1, False if isinstance(value, bool | np.bool_) else np.nan)
            infos[key][-1] = value
    return infos


def _create_space(spec: SpaceSpec, dtype: np.dtype) -> spaces.Space:
    if spec.is_choice:
        return spaces.Discrete(spec.choices, start=int(spec.low[0]))
    low, high = (bound.reshape(spec.shape).astype(dtype) for bound in (spec.low, spec.high))
    return spaces.Box(low, high, dtype=dtype.type)
