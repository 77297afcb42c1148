"""Finds the Python object that the user names as `module:name` or `path/file.py:name`."""

import functools
import importlib
import re
import sys
from pathlib import Path
from typing import Any

from whyrl.core.errors import InputError, describe_exception


def is_reference(text: str) -> bool:
    """Return whether `text` has the form `module:name` or `file.py:name`."""
    return re.fullmatch(r"([\w.]+|.+\.py):[A-Za-z_][\w.]*", text) is not None


def import_module(name: str) -> Any:
    """Import `name`: a module in the working directory or on `sys.path`, or the path of a `.py` file."""
    directory = Path.cwd()
    if name.endswith(".py"):
        if not Path(name).is_file():
            raise InputError(f"{name} does not exist. Check the path.")
        directory = Path(name).resolve().parent
        name = Path(name).stem
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))  # not removed: workers and the module's own imports need it
    try:
        return importlib.import_module(name)
    except InputError:
        raise
    except ModuleNotFoundError as error:
        raise InputError(
            f"Cannot import {name}: there is no module named {error.name}. Run whyrl from the directory "
            "that contains it, or install it with pip."
        ) from error
    except (Exception, SystemExit) as error:
        raise InputError(f"Importing {name} raised {describe_exception(error)}. Fix the module.") from error


def import_reference(reference: str) -> Any:
    """Return the object that `reference` names as `module:name` or `file.py:name`."""
    module_name, _, name = reference.rpartition(":")
    module = import_module(module_name)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError as error:
        raise InputError(
            f"{module_name} has no attribute {name!r}. Check the name after the colon."
        ) from error
