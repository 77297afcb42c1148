"""Runs a command in a child process, so that a simulator's crash, exit or hang is reported with its seed."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable
from types import FrameType

from whyrl.core import heartbeat
from whyrl.core.heartbeat import Phase

_POLL_SECONDS = 0.25
_PR_SET_PDEATHSIG = 1
_REPEATED_INTERRUPT_SECONDS = 0.5


def run_supervised(command: Callable[[], object]) -> None:
    """Call `command`, which ends by raising SystemExit. Only Linux has the supervising process."""
    if sys.platform != "linux":
        command()
        return
    heartbeat.allocate_fields()
    if child_pid := os.fork():
        sys.exit(_watch_child(child_pid))
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _install_interrupt_handler()
    status = 1  # as Python gives after a traceback, or after an exit with a message
    try:
        command()
    except SystemExit as system_exit:
        if isinstance(system_exit.code, int):
            status = system_exit.code
        elif system_exit.code is None:
            status = 0
        raise
    finally:
        heartbeat.fields[heartbeat.EXIT_STATUS] = status
        heartbeat.fields[heartbeat.PHASE] = Phase.FINISHED


def _install_interrupt_handler() -> None:
    """Ignore a repeated Ctrl-C. It arrives twice: from the terminal, and forwarded by the supervisor."""
    last_time = -_REPEATED_INTERRUPT_SECONDS

    def raise_interrupt(signal_number: int, frame: FrameType | None) -> None:
        nonlocal last_time
        if time.monotonic() - last_time >= _REPEATED_INTERRUPT_SECONDS:
            last_time = time.monotonic()
            raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, raise_interrupt)


def _watch_child(pid: int) -> int:
    """Wait for the child, and return the exit status of the command."""
    signal.signal(signal.SIGINT, lambda signal_number, frame: os.kill(pid, signal_number))
    hang_seconds = _wait_for_exit_or_hang(pid)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hang_seconds:
        os.kill(pid, signal.SIGKILL)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    fields = heartbeat.fields
    if fields[heartbeat.PHASE] == Phase.FINISHED:
        return fields[heartbeat.EXIT_STATUS]  # a native library can still crash as Python shuts down
    print(f"\nError: {_describe_failure(exit_code, hang_seconds)}", file=sys.stderr)
    return 2


def _describe_failure(exit_code: int, hang_seconds: int) -> str:
    """Return how the child ended, and the seed and step of its last heartbeat."""
    fields = heartbeat.fields
    advice = "Fix it, or leave that seed out."
    if hang_seconds:
        event = f"hung for {hang_seconds} s"
        advice = "If one step can take that long, raise --hang-timeout."
    elif exit_code == -signal.SIGKILL:
        event = "was killed"
        advice = "Memory may have run out."
    elif exit_code < 0:
        event = f"crashed ({signal.strsignal(-exit_code)})"
    else:
        event = f"ended the process with status {exit_code}"
    if fields[heartbeat.PHASE] == Phase.SIMULATING:
        seed = fields[heartbeat.SEED] + heartbeat.SEED_OFFSET
        step = fields[heartbeat.STEP]
        location = f"at step {step} of seed {seed}" if step >= 0 else f"on reset with seed {seed}"
        return f"The environment or agent {event} {location}. {advice}"
    return f"The environment, the agent or a library {event} outside an episode, such as in loading."


def _wait_for_exit_or_hang(pid: int) -> int:
    """Return 0 once the process has exited, or its timeout in seconds once it has hung."""
    previous = None
    stalled_poll_count = 0  # counts polls and not clock time, which continues while the process is suspended
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        signal.sigtimedwait([signal.SIGCHLD], _POLL_SECONDS)
        current = heartbeat.fields.tolist()
        is_stalled = current == previous and current[heartbeat.PHASE] == Phase.SIMULATING
        stalled_poll_count = stalled_poll_count + 1 if is_stalled else 0
        if 0 < current[heartbeat.TIMEOUT_SECONDS] <= stalled_poll_count * _POLL_SECONDS:
            return current[heartbeat.TIMEOUT_SECONDS]
        previous = current
    return 0
