"""Environments that crash, hang or hold credentials. The agent always takes action 0."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
from cause_envs import CourseEnv, MissedBrakeEnv


def select_zero(observation):
    return 0


class FaultEnv(CourseEnv):
    """`fault` happens at step 3 of seed 5."""

    def __init__(self, fault):
        self.fault = fault

    def apply(self, action):
        if (self.np_random_seed, self.step_index) != (5, 3):
            return
        match self.fault:
            case "exit":
                sys.exit(0)
            case "hard_exit":
                os._exit(0)
            case "segfault":
                os.kill(os.getpid(), signal.SIGSEGV)
            case "hang":
                ctypes.PyDLL(None).sleep(1000)  # in C, holding the interpreter lock


class SlowStepEnv(CourseEnv):
    """An episode takes about 3 seconds."""

    def apply(self, action):
        time.sleep(0.08)


class CredentialEnv(MissedBrakeEnv):
    """Repeats its credentials in its info, or with `raises` in an exception."""

    def __init__(self, api_key, url, raises=False):
        self.status = f"connected to {url} with {api_key}"
        self.raises = raises

    def step(self, action):
        if self.raises:
            raise ConnectionError(self.status)
        *transition, info = super().step(action)
        return *transition, info | {"status": self.status}


class RenderingEnv(MissedBrakeEnv):
    """Creates the file `saved_first` if it renders after results exist. The method `abort_in` crashes."""

    def __init__(self, render_mode=None, abort_in=None):
        self.render_mode = render_mode
        self.abort_in = abort_in
        if render_mode and abort_in == "__init__":
            os.abort()

    def render(self):
        if Path("out/results.json").exists():
            Path("saved_first").touch()
        if self.abort_in == "render":
            os.abort()
        return np.full((8, 8, 3), self.step_index, np.uint8)


class WaitingEnv(CourseEnv):
    """Its first step waits until `process_count` processes have started a step."""

    def __init__(self, process_count):
        self.process_count = process_count

    def apply(self, action):
        Path(f"started-{os.getpid()}").touch()
        while len(list(Path().glob("started-*"))) < self.process_count:
            time.sleep(0.05)
