"""Files that torch 2.13 exported from the tests' seeded modules. Later versions cannot write TorchScript.

Each file is stored under the name of the test that uses it. After adding, renaming or changing such a test,
run tests/record_exports.py with torch 2.13.
"""

import re
import tarfile
from functools import cache
from pathlib import Path

import pytest

TORCH_VERSION = "2.13"
ARCHIVE_PATH = Path(__file__).parent / f"exports/torch-{TORCH_VERSION}.tar.xz"
_FILE_COUNT = pytest.StashKey[int]()

#: While record_exports.py runs, the content of each file that has been exported, by its name in the archive.
recorded_files = None


def write_stored_export(request, path, export_file):
    """Write the next stored file of the running test to `path`, and return `path`.

    Args:
        request: The test's `request` fixture.
        path: The destination.
        export_file: Exports the model to a path with torch 2.13. It is called only while recording.
    """
    index = request.node.stash.get(_FILE_COUNT, 0)
    request.node.stash[_FILE_COUNT] = index + 1
    test_name = re.sub(r"[^\w.]+", "-", request.node.name).strip("-")
    name = f"{request.path.stem}/{test_name}-{index}{path.suffix}"
    if recorded_files is not None:
        export_file(path)
        recorded_files[name] = path.read_bytes()
    elif name in _read_archive():
        path.write_bytes(_read_archive()[name])
    else:
        pytest.fail(f"{ARCHIVE_PATH.name} has no {name}. Run record_exports.py with torch {TORCH_VERSION}.")
    return path


@cache
def _read_archive():
    with tarfile.open(ARCHIVE_PATH) as archive:
        return {entry.name: archive.extractfile(entry).read() for entry in archive}
