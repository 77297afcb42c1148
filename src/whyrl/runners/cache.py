"""The journal: finished episodes and branches, kept on disk so that an interrupted command resumes.

A stored result is used only under the same identity (see `identity`), and only after a sample of the stored
results of its batch has been rerun with the same outcome.
"""

import hashlib
import logging
import pickle
import shutil
import time
import uuid
from collections.abc import Sequence
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any

from whyrl.core.branch import Branch
from whyrl.core.errors import InputError, describe_exception
from whyrl.io.files import Format
from whyrl.runners.array_store import Arrays, ArrayStore
from whyrl.runners.base import IndexedResults, Job, JobRunner
from whyrl.runners.identity import IdentityError, compute_identity
from whyrl.runners.serial import SerialRunner
from whyrl.runners.serialization import deserialize_result, is_same_result, serialize_result

FORMAT = Format("whyrl-journal", 2)
#: Results of the first seconds are not stored, so a short command writes nothing.
WRITE_DELAY_SECONDS = 2.0

_LOGGER = logging.getLogger(__name__)
_MIN_FLUSH_SECONDS = 0.25
_FLUSH_FRACTION = 0.01  # of the time so far: a kill loses at most this, and a long run writes few files
_MAX_BUFFER_BYTES = 2**25
_MAX_BUFFER_RESULTS = 5000
_MIN_JOB_SECONDS = 0.001  # a faster job is rerun as quickly as it is stored
_VERIFIED_COUNT = 3  # stored results that are rerun in a batch
_MAX_SMALL_BATCH_SIZE = 12  # in a batch with no more stored results than this, one is rerun


class RolloutCache:
    """Results by key. They are buffered, and written in segments of one file each.

    If a file cannot be read or written, a warning is logged and the command continues without the cache.

    Args:
        path: The cache's directory, which `discard` deletes.

    Attributes:
        resumes: Whether an earlier command left results that may be used.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._store = ArrayStore(path, FORMAT, "a journal")
        self._read_segment = lru_cache(maxsize=4)(self._store.read)
        self._segment_by_key: dict[str, str] = {}
        self._buffered_trees: dict[str, Any] = {}
        self._buffered_arrays: Arrays = {}
        self._buffered_bytes = 0
        self._start_time = time.monotonic()
        self._flush_time = self._start_time
        self._is_writable = True
        if path.is_file():  # version 1 was a single file
            self.discard()
        self._load_index()

    def __contains__(self, key: str) -> bool:
        return key in self._segment_by_key

    @property
    def resumes(self) -> bool:
        return bool(self._segment_by_key)

    @property
    def accepts_results(self) -> bool:
        """Whether `add` would store a result now."""
        return self._is_writable and time.monotonic() >= self._start_time + WRITE_DELAY_SECONDS

    def load(self, key: str) -> Any:
        """Return the result that an earlier command stored under `key`."""
        header, arrays = self._read_segment(self._segment_by_key[key])
        return deserialize_result(header["results"][key], arrays)

    def sort_keys(self, keys: Sequence[str]) -> list[int]:
        """Return the indices of the stored `keys`, in an order in which each segment is read once."""
        indices = [index for index, key in enumerate(keys) if key in self]
        return sorted(indices, key=lambda index: self._segment_by_key[keys[index]])

    def add(self, key: str, result: Any) -> None:
        """Store an episode or a branch result under `key`, if `accepts_results`."""
        if not self.accepts_results:
            return
        array_count = len(self._buffered_arrays)
        self._buffered_trees[key] = serialize_result(result, self._buffered_arrays)
        for index in range(array_count, len(self._buffered_arrays)):
            self._buffered_bytes += self._buffered_arrays[str(index)].nbytes
        is_full = self._buffered_bytes > _MAX_BUFFER_BYTES or len(self._buffered_trees) > _MAX_BUFFER_RESULTS
        if is_full or time.monotonic() >= self._flush_time:
            self._flush_buffer()

    def close(self) -> None:
        """Write the buffered results."""
        self._flush_buffer()

    def discard(self) -> None:
        """Delete every result."""
        self._clear_buffer()
        self._segment_by_key = {}
        self._read_segment.cache_clear()
        try:
            if self.path.is_dir():
                shutil.rmtree(self.path)
            else:
                self.path.unlink(missing_ok=True)
        except OSError as error:
            self._is_writable = False
            _LOGGER.warning("Cannot delete the journal %s (%s).", self.path, describe_exception(error))

    def _load_index(self) -> None:
        try:
            for name in self._store.list_names():
                header, _ = self._store.read(name)
                self._segment_by_key |= dict.fromkeys(header["results"], name)
        except InputError:
            _LOGGER.warning("The journal %s is damaged, so its runs are repeated.", self.path)
            self.discard()

    def _flush_buffer(self) -> None:
        if not self._buffered_trees:
            return
        try:
            self._store.write(uuid.uuid4().hex, self._buffered_arrays, results=self._buffered_trees)
        except InputError as error:
            self._is_writable = False
            _LOGGER.warning("If this command is interrupted, it cannot resume from here. %s", error)
        self._clear_buffer()
        now = time.monotonic()
        self._flush_time = now + max(_MIN_FLUSH_SECONDS, _FLUSH_FRACTION * (now - self._start_time))

    def _clear_buffer(self) -> None:
        self._buffered_trees = {}
        self._buffered_arrays = {}
        self._buffered_bytes = 0


class CachedRunner(JobRunner):
    """Runs only the recordings and branches that the cache lacks.

    Args:
        runner: Runs the jobs.
        cache: Holds their results.
        serial_runner: The runner that `runner` wraps. It must not have run a rollout yet.
    """

    def __init__(self, runner: JobRunner, cache: RolloutCache, serial_runner: SerialRunner) -> None:
        self.capabilities = runner.capabilities
        self._runner = runner
        self._cache = cache
        self._serial_runner = serial_runner
        self._identity: bytes | None = None
        self._pending_warning: str | None = None
        try:
            self._identity = compute_identity(serial_runner)
        except IdentityError as error:
            self._pending_warning = f"If this command is interrupted, it cannot resume: {error}"

    def iterate_results(self, jobs: Sequence[Any], label: str) -> IndexedResults:
        if self._identity is None:
            if self._pending_warning and self._cache.accepts_results:
                _LOGGER.warning(self._pending_warning)
                self._pending_warning = None
            yield from self._runner.iterate_results(jobs, label)
            return
        keys = self._verify_cache(jobs, label) if self._cache.resumes else []
        stored_indices = self._cache.sort_keys(keys)
        for index in stored_indices:
            yield index, self._cache.load(keys[index])
        missing_indices = sorted(set(range(len(jobs))) - set(stored_indices))
        missing_jobs = [jobs[index] for index in missing_indices]
        with closing(self._runner.iterate_results(missing_jobs, label)) as results:
            for index, result in results:
                if self._runner.mean_job_seconds > _MIN_JOB_SECONDS and self._cache.accepts_results:
                    self._cache.add(self._compute_key(missing_jobs[index]), result)
                yield missing_indices[index], result

    def _verify_cache(self, jobs: Sequence[Any], label: str) -> list[str]:
        """Rerun a sample of the stored `jobs`, and discard the cache if one differs. Return every key."""
        keys = [self._compute_key(job) for job in jobs]
        stored_indices = [index for index, key in enumerate(keys) if key in self._cache]
        if len(stored_indices) <= _MAX_SMALL_BATCH_SIZE:
            sample = stored_indices[:1]
        else:
            sample = stored_indices[:: len(stored_indices) // _VERIFIED_COUNT + 1]
        reruns = self._runner.run_jobs([jobs[index] for index in sample], label)
        stored_results = [self._cache.load(keys[index]) for index in sample]
        if not all(map(is_same_result, reruns, stored_results, strict=True)):
            _LOGGER.warning("A run in the journal gave another result when repeated, so it is discarded.")
            self._cache.discard()
        return keys

    def _compute_key(self, job: Job | Branch) -> str:
        # A branch names its episode by content, so it is never found for a recording that has changed.
        job_fields = (job.episode.digest, *job[1:]) if isinstance(job, Branch) else job
        key_fields = (self._identity, self._serial_runner.has_detected_leak, job_fields)
        return hashlib.sha256(pickle.dumps(key_fields)).hexdigest()[:32]
