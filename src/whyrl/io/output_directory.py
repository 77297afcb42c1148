"""The directory that a result is written to. A file that whyrl did not write is never replaced."""

import re
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import filelock

from whyrl.core.errors import InputError, describe_exception
from whyrl.io.files import AGENT_FILE, ARCHIVE_FILE, ARCHIVE_MARK

REPORT_FILE = "report.html"
RESULTS_FILE = "results.json"
TABLE_FILE = "results.csv"
_LOCK_FILE = ".lock"
_DEFAULT_PARENT = Path("whyrl-results")
_MAX_NAME_LENGTH = 80
#: The bytes that each file holds within its first `_HEADER_SIZE` bytes if whyrl wrote it.
_SIGNATURES = {
    REPORT_FILE: b'<meta name="generator" content="whyrl',
    RESULTS_FILE: b'"format": "whyrl-results"',
    TABLE_FILE: b"whyrl_row,",
    AGENT_FILE: b"whyrl-",
}
_HEADER_SIZE = 512
_ADVICE = "Choose another output directory."


@contextmanager
def claim_output_directory(
    directory: Path | None, source: str, extra_files: Collection[str]
) -> Iterator[Path]:
    """Yield an output directory, locked against other runs. Taking the lock shows that it is writable.

    Args:
        directory: The directory that the user chose. If None, the first directory under whyrl-results that
            is named after `source`, is not locked and holds no result. An interrupted run may have left
            it, and then resumes.
        source: The name or path of the agent, task or log.
        extra_files: The names of the files that will be written besides the report and the results.

    Raises:
        InputError: The directory is locked or not writable, or a file of the user's would be replaced.
    """
    if directory:
        require_writable(directory, extra_files)
        with _lock_directory(directory) as is_acquired:
            if not is_acquired:
                raise InputError(
                    f"Another run is writing to {directory}. Wait, or choose another output directory."
                )
            yield directory
        return
    stem = re.sub(r"\.\w+$", "", Path(source).name)
    name = re.sub(r"[^\w-]+", "-", stem)[:_MAX_NAME_LENGTH]
    for number in count(1):
        directory = _DEFAULT_PARENT / (name if number == 1 else f"{name}-{number}")
        if _has_result(directory):
            continue
        require_writable(directory, extra_files)
        with _lock_directory(directory) as is_acquired:
            if is_acquired and not _has_result(directory):  # another run may have finished since the check
                yield directory
                return


def require_writable(directory: Path, extra_files: Collection[str] = ()) -> None:
    """Raise InputError if `directory` is under a file, or if a result would replace a file of the user's.

    Args:
        directory: The output directory, which need not exist.
        extra_files: The names of the files that will be written besides the report and the results.
    """
    nearest_existing = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not nearest_existing.is_dir():
        raise InputError(f"{nearest_existing} is a file, and the output must be a directory. {_ADVICE}")
    for name in (REPORT_FILE, RESULTS_FILE, TABLE_FILE, *extra_files):
        path = directory / name
        if path.exists() and not _is_written_by_whyrl(path):
            raise InputError(f"{path} was not written by whyrl, so it was left alone. {_ADVICE}")


def _has_result(directory: Path) -> bool:
    return (directory / REPORT_FILE).exists() or (directory / RESULTS_FILE).exists()


@contextmanager
def _lock_directory(directory: Path) -> Iterator[bool]:
    """Yield whether the lock was acquired. Directories created for it are removed if they stay empty."""
    created_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    lock = filelock.FileLock(directory / _LOCK_FILE, blocking=False)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with suppress(filelock.Timeout):  # another run holds the lock
            lock.acquire()
    except OSError as error:
        raise InputError(f"Cannot write to {directory} ({describe_exception(error)}). {_ADVICE}") from error
    if not lock.is_locked:
        yield False
        return
    try:
        yield True
    finally:
        # Deleted before the release, so that it cannot be another run's lock. Windows refuses that.
        with suppress(OSError):
            (directory / _LOCK_FILE).unlink()
        lock.release()
        with suppress(OSError):  # rmdir refuses a directory that is not empty
            for path in created_directories:
                path.rmdir()


def _is_written_by_whyrl(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.name == ARCHIVE_FILE:
        return zipfile.is_zipfile(path) and zipfile.Path(path, ARCHIVE_MARK).exists()
    with path.open("rb") as file:
        return _SIGNATURES[path.name] in file.read(_HEADER_SIZE)
