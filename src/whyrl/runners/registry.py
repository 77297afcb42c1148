"""Selects the runner that executes a simulator's jobs."""

from collections.abc import Callable

from whyrl.runners.base import JobRunner, RunnerConfig
from whyrl.runners.process_pool import create_process_runner
from whyrl.runners.ray_pool import create_ray_runner
from whyrl.runners.serial import SerialRunner

#: Returns a runner that wraps the serial runner, or None if it does not apply to that runner or config.
RunnerFactory = Callable[[SerialRunner, RunnerConfig], JobRunner | None]

#: In order of priority. To add a runner, write its module and list its factory here.
RUNNER_FACTORIES: list[RunnerFactory] = [create_ray_runner, create_process_runner]


def create_runner(serial_runner: SerialRunner, config: RunnerConfig) -> JobRunner:
    """Return the runner of the first factory that applies. The last one always does."""
    runners = (factory(serial_runner, config) for factory in RUNNER_FACTORIES)
    return next(runner for runner in runners if runner is not None)
