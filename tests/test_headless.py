"""MuJoCo on a machine with no display."""

import ctypes.util
import io

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

import whyrl

pytest.importorskip("mujoco")
HAS_HEADLESS_BACKEND = any(map(ctypes.util.find_library, ("EGL", "OSMesa")))


def select_push(observation):
    return np.array([0.0, 0.5, 0.5], np.float32)


@pytest.mark.parametrize(
    "command", [("explain", "--budget", 20, "--no-risk"), ("repair", "--method", "patch", "--steps", 1000)]
)
def test_a_command_finishes_with_frames_where_a_backend_exists(run, tmp_path, monkeypatch, command):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)
    options = ("--env", "Hopper-v5", "--max-steps", 12, "--fail", "truncated", "--seeds", 0, "--workers", 1)
    run(*command, "test_headless:select_push", *options, "-o", "out")
    result = whyrl.load_result(tmp_path / "out")
    if command[0] == "repair":
        assert (tmp_path / "out/agent").is_file()
        return
    (player,) = result.to_document().sections[0].exhibits
    assert bool(player["tracks"][0]["takes"][0]["frames"]) == HAS_HEADLESS_BACKEND


class DisplacedRobot(gym.Wrapper):
    """Starts 20 m from the origin, which the observation does not show."""

    def reset(self, **options):
        result = self.env.reset(**options)
        self.unwrapped.data.qpos[0] += 20
        return result


def make_displaced_hopper(render_mode=None):
    return DisplacedRobot(gym.make("Hopper-v5", render_mode=render_mode))


@pytest.mark.skipif(not HAS_HEADLESS_BACKEND, reason="needs EGL or OSMesa")
def test_the_camera_follows_the_robot():
    with whyrl.Simulator(whyrl.load_agent(select_push), make_displaced_hopper, max_steps=2) as simulator:
        frames = simulator.render_episode(simulator.record(0)[0], [1])
    pixels = np.asarray(Image.open(io.BytesIO(frames[1])), int)
    assert (pixels[..., 0] > pixels[..., 1] + 20).sum() > 100  # only the robot is reddish
