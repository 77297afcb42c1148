"""Rewrites the archive of stored_exports.py. It needs the dev extra with torch 2.13.

    python tests/record_exports.py

The tests run on the files as torch writes them, and the archive is written only if they all pass.
"""

import io
import re
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import stored_exports
import torch

TEST_FILES = ("test_onnx.py", "test_torchscript.py")


def remove_source_paths(content):
    """Return an exported file without the absolute paths of its source code, which are debug information."""
    if not content.startswith(b"PK"):
        return content
    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(output, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if name.endswith(".json"):
                data = re.sub(rb'(File \\+")[^"]*/', rb"\1", data)
            if not name.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(name), data)
    return output.getvalue()


def write_archive(files):
    stored_exports.ARCHIVE_PATH.parent.mkdir(exist_ok=True)
    with tarfile.open(stored_exports.ARCHIVE_PATH, "w:xz") as archive:
        for name, content in sorted(files.items()):
            data = remove_source_paths(content)
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))


def main():
    if not torch.__version__.startswith(f"{stored_exports.TORCH_VERSION}."):
        sys.exit(f"This script needs torch {stored_exports.TORCH_VERSION}, not {torch.__version__}.")
    stored_exports.recorded_files = {}
    if exit_code := pytest.main(
        ["-q", "--tb=short", *(str(Path(__file__).parent / name) for name in TEST_FILES)]
    ):
        sys.exit(exit_code)
    write_archive(stored_exports.recorded_files)


if __name__ == "__main__":
    main()
