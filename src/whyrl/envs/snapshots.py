"""A snapshot is a fork of the whole process, which copies even a simulator written in C."""

import multiprocessing
import os
import random
import signal
import stat
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from whyrl.core import heartbeat
from whyrl.core.errors import InputError, describe_exception

AVAILABLE = sys.platform == "linux"  # on macOS, system libraries abort in a forked process


class ForkError(Exception):
    """The function that ran in a fork raised, crashed or timed out. The message says which."""


def run_in_fork[Result](function: Callable[[], Result], timeout_seconds: float) -> Result:
    """Call `function` in a fork of this process, and return its pickled result.

    Raises:
        ForkError: If it raised, the fork exited, or `timeout_seconds` passed.
    """
    random_state = random.getstate()
    offsets = _get_read_offsets()
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with warnings.catch_warnings(action="ignore"):  # Python warns of deadlocks, which the timeout handles
        child_pid = os.fork()
    if child_pid == 0:
        try:
            random.setstate(random_state)  # Python reseeds it in every forked child
            heartbeat.allocate_fields()
            receiver.close()
            sender.send(function())
        except InputError as error:
            sender.send(ForkError(str(error)))
        except Exception as error:
            sender.send(ForkError(f"A forked process raised {describe_exception(error)}."))
        finally:
            os._exit(0)  # without flushing the parent's buffers or running its exit handlers
    sender.close()
    try:
        if not receiver.poll(timeout_seconds):
            raise ForkError(f"A forked process gave no result in {timeout_seconds:.0f} s.")
        result = receiver.recv()
    except (EOFError, OSError) as error:
        raise ForkError("A forked process crashed.") from error
    finally:
        receiver.close()
        os.kill(child_pid, signal.SIGKILL)
        os.waitpid(child_pid, 0)
        for descriptor, offset in offsets.items():
            with suppress(OSError):  # another thread has closed the file
                os.lseek(descriptor, offset, os.SEEK_SET)
    if isinstance(result, ForkError):
        raise result
    return result


def _get_read_offsets() -> dict[int, int]:
    """Return the offset of each regular file that is open only for reading. A fork shares, and moves, it."""
    import fcntl  # absent on Windows

    offsets = {}
    for path in list(Path("/proc/self/fd").iterdir()):
        descriptor = int(path.name)
        with suppress(OSError):  # the listing's own descriptor is closed by now
            is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if is_read_only and stat.S_ISREG(os.fstat(descriptor).st_mode):
                offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return offsets
