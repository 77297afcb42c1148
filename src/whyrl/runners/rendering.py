"""Renders the frames of an episode, by repeating its actions in a second environment.

Rendering has its own process: a renderer that aborts, as MuJoCo's does with no display, must not end the run.
"""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np

from whyrl.core.branch import Branch
from whyrl.core.episode import Episode, Window
from whyrl.core.errors import InputError, ReplayError, describe_exception
from whyrl.core.optional import get_loaded_module
from whyrl.envs import snapshots
from whyrl.envs.factory import EnvFactory
from whyrl.envs.reseeding import preserve_globals
from whyrl.policies.open_loop import OpenLoopAgent
from whyrl.runners.pool import wait_for_chunk
from whyrl.runners.process_pool import ProcessPool
from whyrl.runners.rollout import RolloutSpec, build_rollout_spec
from whyrl.runners.serial import SerialRunner

RENDERED_EPISODE_COUNT = 3  # episodes in a report
_UNIFORM_FRAME_COUNT = 60
_FOCUS_FRAME_COUNT = 50
_STEPS_BEFORE_FOCUS = 5
_STEPS_AFTER_FOCUS = 15
_MAX_FRAME_SIZE = (400, 320)
_FREE_CAMERA_ID = -1
_OBSERVATION_TOLERANCE = 1e-4
_TIMEOUT_SECONDS = 180.0
_PROBE_TIMEOUT_SECONDS = 5.0
_RENDER_MODE = "rgb_array"

Frames = dict[int, bytes]  # WebP images by step


class VideoClip(NamedTuple):
    """An episode to be shown in a report.

    Attributes:
        title: Its caption.
        episode: The steps.
        frames: WebP images by step. Empty if the environment cannot render.
    """

    title: str
    episode: Episode
    frames: Frames


def select_frame_steps(length: int, focus: Window | None) -> list[int]:
    """Return the steps to render of an episode of `length` steps: evenly spaced, and more around `focus`."""
    steps = np.linspace(0, length, _UNIFORM_FRAME_COUNT)
    if focus:
        first = max(0, focus.start - _STEPS_BEFORE_FOCUS)
        last = min(length, focus.stop + _STEPS_AFTER_FOCUS)
        steps = np.append(steps, [min(length, focus.start), *np.linspace(first, last, _FOCUS_FRAME_COUNT)])
    return np.unique(steps.astype(int)).tolist()


@dataclass(frozen=True)
class RenderJob:
    """Renders some steps of an episode.

    Attributes:
        episode: The episode whose actions are repeated.
        steps: Increasing step indices.
        branch: The branch that produced `episode`, if any. Its noise is applied again.
    """

    episode: Episode
    steps: Sequence[int]
    branch: Branch | None

    @property
    def description(self) -> str:
        return self.episode.name

    def run(self, runner: SerialRunner) -> Frames:
        """Raises ReplayError if the episode diverges from its recording, and InputError if `render` fails."""
        spec = build_rollout_spec(self.branch, runner.env.action_space) if self.branch else RolloutSpec()
        spec = spec._replace(prefix_actions=runner.decode_actions(self.episode.actions))
        frames = {}
        with redirect_stdout(io.StringIO()):
            rollout = runner.create_rollout(self.episode.seed or 0)
            _select_tracking_camera(runner.env)
            for step in self.steps:
                observations = rollout.advance(spec, step).observations
                if step >= len(observations) or not np.allclose(
                    observations[step], self.episode.observations[step], atol=_OBSERVATION_TOLERANCE
                ):
                    raise ReplayError("With rendering on, an episode diverged from its recording.")
                frames[step] = _render_frame(runner)
        return frames


class Renderer:
    """Renders episodes of the environment of `runner`. A failure gives no frames, and is not raised.

    Attributes:
        notes: The reason for each failure, if the environment declares the "rgb_array" render mode.
    """

    def __init__(self, runner: SerialRunner) -> None:
        self.notes: list[str] = []
        self._runner = runner
        self._pool: ProcessPool | None = None
        self._variable_sets = _list_headless_variables()
        self._deferred: list[tuple[RenderJob, Frames]] | None = None

    def render_frames(self, job: RenderJob) -> Frames:
        """Return the frames of `job`. After `defer_rendering`, they are empty until `render_deferred`."""
        if self._deferred is not None:
            frames: Frames = {}
            self._deferred.append((job, frames))
            return frames
        with preserve_globals():
            if self._pickled_factory is not None:
                return self._render_in_worker(job, self._pickled_factory)
            if self._runner.env.render_mode == _RENDER_MODE:
                return self._render_in_fork(job)
        return {}

    def defer_rendering(self) -> None:
        """Queue later jobs until `render_deferred`."""
        self._deferred = []

    def render_deferred(self) -> bool:
        """Run the queued jobs. Return whether that gave any frame."""
        deferred = self._deferred or []
        self._deferred = None
        for job, frames in deferred:
            frames.update(self.render_frames(job))
        return any(frames for _, frames in deferred)

    def close(self) -> None:
        if self._pool:
            self._pool.close()
            self._pool = None

    @cached_property
    def _pickled_factory(self) -> bytes | None:
        """The factory of a worker's runner, or None if no rendering copy of the environment can be made."""
        environment = self._runner.environment
        if environment.is_instance:
            return None
        is_rendering = self._runner.env.render_mode == _RENDER_MODE
        if not is_rendering:
            environment = environment.enable_rendering()
            if reason := _check_render_mode(environment):
                self._add_note(reason)
                return None
        try:
            return cloudpickle.dumps(
                partial(SerialRunner, OpenLoopAgent(), environment, self._runner.max_steps)
            )
        except Exception as error:  # pickling runs the user's own __reduce__ and __getstate__ methods
            if not is_rendering:
                self._add_note(f"The environment cannot be pickled ({self._describe_error(error)}).")
            return None

    def _render_in_worker(self, job: RenderJob, pickled_factory: bytes) -> Frames:
        """Try each remaining set of environment variables. A set that fails is not tried again."""
        while self._variable_sets:
            try:
                if self._pool is None:
                    self._pool = ProcessPool(pickled_factory, 1, self._variable_sets[0])
                return wait_for_chunk(self._pool.submit([job]), _TIMEOUT_SECONDS)[0].value
            except ReplayError as error:
                self._add_note(str(error))
                break
            except Exception as error:  # includes a worker that crashed, hung or could not unpickle
                self.close()
                del self._variable_sets[0]
                if isinstance(error, InputError):
                    reason = str(error)
                else:
                    reason = f"The rendering process failed ({self._describe_error(error)})."
                if not self._variable_sets:
                    self._add_note(reason)
        return {}

    def _render_in_fork(self, job: RenderJob) -> Frames:
        """Use the simulator's own environment: in a fork, or in this process where there are none."""
        try:
            if snapshots.AVAILABLE:
                return snapshots.run_in_fork(partial(job.run, self._runner), _TIMEOUT_SECONDS)
            return job.run(self._runner)
        except (snapshots.ForkError, InputError) as error:
            self._add_note(str(error))
            return {}

    def _describe_error(self, error: Exception) -> str:
        return describe_exception(error, self._runner.environment.secrets)

    def _add_note(self, reason: str) -> None:
        note = f"Frames could not be rendered. {reason}"
        declared_modes = self._runner.env.metadata.get("render_modes") or ()
        if _RENDER_MODE in declared_modes and note not in self.notes:
            self.notes.append(note)


def _select_tracking_camera(env: gym.Env) -> None:
    """Use a MuJoCo model's "track" camera in place of the free one, whose view a robot soon leaves."""
    renderer = getattr(env.unwrapped, "mujoco_renderer", None)
    if renderer is not None and renderer.camera_id == _FREE_CAMERA_ID:
        names = [renderer.model.camera(index).name for index in range(renderer.model.ncam)]
        if "track" in names:
            renderer.camera_id = names.index("track")


def _render_frame(runner: SerialRunner) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    try:
        image = Image.fromarray(np.asarray(runner.env.render(), np.uint8))
        image.thumbnail(_MAX_FRAME_SIZE, Image.Resampling.BOX)
        image.save(file, "webp", quality=55, method=1)
    except (Exception, SystemExit) as error:
        cause = describe_exception(error, runner.environment.secrets)
        raise InputError(f"The environment's render() gave no image ({cause}).") from error
    return file.getvalue()


def _check_render_mode(environment: EnvFactory) -> str | None:
    """Return why `environment` refuses to render arrays, or None. A fork answers faster than a worker."""

    def find_refusal() -> str | None:
        try:
            with warnings.catch_warnings(action="ignore"):
                render_mode = environment.make().render_mode
        except InputError as error:
            cause = describe_exception(error.__cause__ or error, environment.secrets)
            return f'Creating the environment with render_mode="{_RENDER_MODE}" raised {cause}.'
        if render_mode != _RENDER_MODE:
            return f'The environment ignores render_mode="{_RENDER_MODE}".'
        return None

    if not snapshots.AVAILABLE:
        return None
    try:
        return snapshots.run_in_fork(find_refusal, _PROBE_TIMEOUT_SECONDS)
    except snapshots.ForkError:
        return None  # a headless back end may still work, and the worker reports it if not


def _list_headless_variables() -> list[dict[str, str]]:
    """Return the sets of environment variables to try for the rendering process, in order."""
    defaults = {"SDL_AUDIODRIVER": "dummy"}  # pygame would otherwise open the sound card
    if sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        return [defaults]
    defaults["SDL_VIDEODRIVER"] = "offscreen"  # highway-env renders black frames under "dummy"
    if get_loaded_module("mujoco") is None or os.environ.get("MUJOCO_GL"):
        return [defaults]
    return [defaults | {"MUJOCO_GL": backend, "PYOPENGL_PLATFORM": backend} for backend in ("egl", "osmesa")]
