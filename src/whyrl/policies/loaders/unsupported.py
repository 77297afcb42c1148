"""Names the cause when a file given as an agent is of a kind that whyrl does not run."""

import zipfile
from pathlib import Path

from whyrl.core.errors import InputError
from whyrl.policies.loaders.file_loader import read_header
from whyrl.policies.loaders.torch_files import OWN_CODE

_EXPORT = "Export it to ONNX, or load it in your own code and pass a function as module:name."


def reject_unsupported_file(path: Path) -> None:
    """Raise InputError if `path` is of a known kind that holds no agent that whyrl can run."""
    if problem := _describe_problem(path, read_header(path, 256)):
        raise InputError(f"{path} {problem}")


def make_unknown_file_error(path: Path) -> InputError:
    """Return the error for a file that no loader recognizes."""
    header = read_header(path, 2)
    if header[:1] == b"\x80" and header[1:] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return InputError(
            f"{path} is a Python pickle, which can contain code that whyrl never runs. Save a state_dict "
            f"with torch.save, or a Q-table with numpy.save. Otherwise: {OWN_CODE}"
        )
    if header == b"PK":
        return InputError(f"{path} is an archive of a kind that whyrl does not read. {OWN_CODE}")
    return InputError(f"{path} is damaged, or is not a kind of file that whyrl reads. {OWN_CODE}")


def _describe_problem(path: Path, header: bytes) -> str | None:
    if not header:
        return "is empty. Save it again."
    if header.startswith(b"version https://git-lfs."):
        return "is a Git LFS pointer, and not the file itself. Run `git lfs pull` in its repository."
    if header.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "is a web page, and not the file that the page shows. Download the raw file."
    if header[4:8] == b"TFL3" or path.name == "saved_model.pb" or path.suffix == ".index":
        return f"is a TensorFlow model, which whyrl does not run. {_EXPORT}"
    # A msgpack map with a short string key, and Flax's name for a parameter collection.
    if len(header) > 2 and header[0] >> 4 in (8, 9) and b"\xa6params" in header[:64]:
        return f"holds Flax parameters in msgpack, as CleanRL's JAX scripts save them. {_EXPORT}"
    if header.startswith(b"PK") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            entries = set(archive.namelist())
        if "model.weights.h5" in entries:
            return f"is a Keras model, which whyrl does not run. {_EXPORT}"
        if "xl/workbook.xml" in entries:
            return "is an Excel workbook. If it is a log of steps, export it as CSV."
        if "data" in entries and "policy.pth" not in entries:
            return (
                "is a Stable-Baselines archive without PyTorch weights, as SBX and Stable-Baselines 2 save "
                "them. Load it with that library, and pass a function that calls predict as module:name."
            )
    return None
