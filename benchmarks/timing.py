"""Timers that the benchmarks share."""

import os
import subprocess
import sys
import time
from typing import NamedTuple


class ProcessMeasurement(NamedTuple):
    stdout: bytes
    seconds: float
    peak_mebibytes: float  # the resident memory of the largest process


def time_call(function, *arguments, **keywords):
    """Return the result of a call, and its wall-clock seconds."""
    start_time = time.perf_counter()
    result = function(*arguments, **keywords)
    return result, time.perf_counter() - start_time


def measure_python_process(*arguments):
    """Run this interpreter with `arguments`, which must succeed."""
    start_time = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return ProcessMeasurement(stdout, time.perf_counter() - start_time, usage.ru_maxrss / 1024)
