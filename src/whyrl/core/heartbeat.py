"""What the simulation loop is doing, in memory that a supervising parent process can read."""

import mmap
from enum import IntEnum


class Phase(IntEnum):
    IDLE = 0
    SIMULATING = 1
    FINISHED = 2  # the command has returned, and EXIT_STATUS is set


#: Indices into `fields`. STEP is -1 during a reset. CALL_COUNT tells two rollouts of one seed apart.
PHASE, SEED, STEP, CALL_COUNT, TIMEOUT_SECONDS, EXIT_STATUS = range(6)
SEED_OFFSET = 2**63  # the fields are signed, and a seed can take all 64 bits
_SIZE_BYTES = 6 * 8

#: Writing one field costs tens of nanoseconds, so the loop can do it at every step.
fields = memoryview(bytearray(_SIZE_BYTES)).cast("q")


def allocate_fields() -> None:
    """Replace `fields` with memory that is shared with future forks, and no longer with the parent."""
    global fields
    fields = memoryview(mmap.mmap(-1, _SIZE_BYTES)).cast("q")


def mark_start(seed: int, step: int) -> None:
    """Record that the rollout of `seed` is running from `step`, which is -1 for its reset."""
    fields[SEED] = seed - SEED_OFFSET
    fields[STEP] = step
    fields[CALL_COUNT] += 1
    fields[PHASE] = Phase.SIMULATING


def mark_stop() -> None:
    """Record that no rollout is running, which suspends the hang timeout."""
    fields[PHASE] = Phase.IDLE
