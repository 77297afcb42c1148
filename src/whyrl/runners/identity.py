"""A hash of everything that a simulator's results depend on, under which the journal stores them.

It is computed from the agent and the environment themselves, and covers:

- the agent, the environment's factory and the settings, by value;
- the data in the attributes of the new environment and of the bound agent;
- each user module that those refer to, transitively: its global variables by value, and the source files in
  its directory. A user module is one outside whyrl, the standard library and site-packages;
- each file that is named by a string or a path among those values, or by a literal in a user module;
- the versions of Python, whyrl and the installed packages.

Files are compared by size and modification time. A file is missed only if its name is computed and not
kept, and its content is not in those values either. Then only the journal's reruns can detect a change.
"""

import ast
import hashlib
import os
import site
import stat
import sys
import sysconfig
from functools import cache
from io import IOBase
from pathlib import Path, PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from whyrl.core.errors import describe_exception
from whyrl.core.optional import get_loaded_module
from whyrl.runners.serial import SerialRunner

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_MAX_PATH_LENGTH = 1024
#: The packages whose objects count as data in an environment's attributes.
_DATA_PACKAGES = frozenset({"builtins", "collections", "numpy", "pandas", "pathlib", "torch", "types"})


class IdentityError(Exception):
    """The agent or the environment holds a value that cannot be hashed, so its results cannot be cached."""


def compute_identity(runner: SerialRunner) -> bytes:
    """Return the hash for `runner`, which must not have run a rollout yet. Raises IdentityError."""
    hasher = _IdentityHasher()
    try:
        hasher.add_value(runner.create_factory())
        hasher.add_attributes(runner.agent)
        env = runner.env
        while isinstance(env, gym.Wrapper):
            hasher.add_attributes(env)
            env = env.env
        hasher.add_attributes(env)
        return hasher.finalize()
    except Exception as error:  # pickling runs the user's own __reduce__ and __getstate__ methods
        cause = describe_exception(error, runner.environment.secrets)
        raise IdentityError(f"the agent or environment cannot be pickled ({cause}).") from error


class _IdentityHasher(cloudpickle.Pickler):
    """Pickles values into a hash, and collects the modules and paths that they refer to."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256(_describe_installation().encode())
        super().__init__(SimpleNamespace(write=self._digest.update))
        self._user_modules: list[ModuleType] = []
        self._local_classes: list[type] = []
        self._visited_classes: set[type] = set()
        self._module_names: set[str] = set()
        self._paths: set[str] = set()
        self._skips_library_objects = False

    def add_value(self, value: Any) -> None:
        self.clear_memo()  # an object that was abbreviated by `add_attributes` must be pickled again
        self.dump(value)

    def add_attributes(self, instance: Any) -> None:
        """Add the attributes of `instance`. Of a library object, such as a physics world, add the type."""
        self._skips_library_objects = True
        self.add_value((type(instance), vars(instance)))
        self._skips_library_objects = False

    def finalize(self) -> bytes:
        """Add the modules and files that were collected, and return the hash."""
        while self._user_modules or self._local_classes:
            if self._user_modules:
                self._add_user_module(self._user_modules.pop())
            else:
                local_class = self._local_classes.pop()
                self.add_value((local_class.__bases__, _get_variables(local_class)))
        file_versions = sorted(filter(None, map(_get_file_version, self._paths)))
        self._digest.update(repr(file_versions).encode())
        return self._digest.digest()

    def persistent_id(self, value: Any) -> Any:
        """Called for every object. Return what is pickled in place of `value`, or None to pickle it."""
        if isinstance(value, str | PurePath):
            self._paths.add(str(value))
            return None
        if isinstance(value, ModuleType):
            self._collect_module(value.__name__)
            return value.__name__
        if isinstance(value, type) and "<locals>" in value.__qualname__:  # its pickle holds a random id
            self._collect_module(value.__module__)
            if value not in self._visited_classes:
                self._visited_classes.add(value)
                self._local_classes.append(value)
            return value.__qualname__
        if isinstance(value, type | FunctionType):
            self._collect_module(value.__module__)
            return None
        if isinstance(value, set | frozenset) and all(isinstance(item, str) for item in value):
            return sorted(value)  # the order of strings in a set differs between processes
        torch = get_loaded_module("torch")
        if torch and isinstance(value, torch.Tensor):  # a tensor's own pickle holds a memory address
            return str(value.dtype), value.detach().cpu().double().numpy()
        if isinstance(value, IOBase) and hasattr(value, "name"):
            self._paths.add(str(value.name))
            return str(value.name)
        if self._skips_library_objects and not _is_data(value):
            return f"{type(value).__module__}.{type(value).__qualname__}"
        return None

    def _collect_module(self, name: str) -> None:
        if name in self._module_names:
            return
        self._module_names.add(name)
        module = get_loaded_module(name)
        if path := getattr(module, "__file__", None):
            self._paths.add(path)
        if _is_user_module(name):
            self._user_modules.append(module)

    def _add_user_module(self, module: ModuleType) -> None:
        variables = _get_variables(module)
        # Pickle refers to a module's classes and functions by name, so the values that they hold are added.
        definitions = [
            _get_definition_values(value)
            for value in variables.values()
            if isinstance(value, type | FunctionType) and value.__module__ == module.__name__
        ]
        self.add_value((variables, definitions))
        path = Path(str(module.__file__))
        self._paths.update(map(str, path.parent.glob("*.py")))  # a function may import these when called
        if path.suffix != ".py":
            return
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                self._paths.update((node.value, f"{path.parent}{os.sep}{node.value}"))


def _get_variables(namespace: ModuleType | type) -> dict[str, Any]:
    """Return the attributes of a module or class, without the interpreter's, such as __builtins__."""
    return {
        name: value
        for name, value in vars(namespace).items()
        if isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))
    }


def _get_definition_values(definition: type | FunctionType) -> Any:
    """Return the attributes of a class, or the defaults, closure and attributes of a function."""
    if isinstance(definition, type):
        return _get_variables(definition)
    return definition.__defaults__, definition.__kwdefaults__, definition.__closure__, vars(definition)


def _is_data(value: Any) -> bool:
    """Return whether `value`, in an attribute of an environment, is hashed by content."""
    if isinstance(value, np.random.Generator | np.random.RandomState):  # unseeded until the first reset
        return False
    module_name = type(value).__module__
    return module_name.partition(".")[0] in _DATA_PACKAGES or _is_user_module(module_name)


@cache
def _is_user_module(name: str) -> bool:
    path = getattr(get_loaded_module(name), "__file__", None)
    if path is None:
        return False
    library_directories = (str(_PACKAGE_DIRECTORY), sysconfig.get_path("stdlib"), *_list_site_directories())
    return not any(Path(path).is_relative_to(directory) for directory in library_directories)


def _list_site_directories() -> list[str]:
    return [*site.getsitepackages(), site.getusersitepackages()]


@cache
def _describe_installation() -> str:
    """Return Python's version, whyrl's source files, and the name and version of each installed package."""
    source_versions = sorted(filter(None, map(_get_file_version, map(str, _PACKAGE_DIRECTORY.rglob("*.py")))))
    distributions = sorted(
        path.name for directory in _list_site_directories() for path in Path(directory).glob("*.dist-info")
    )
    return repr((sys.version, source_versions, distributions))


def _get_file_version(path: str) -> tuple[str, int, int] | None:
    """Return the path, size and modification time, or None unless `path` names a regular file."""
    if len(path) > _MAX_PATH_LENGTH:
        return None
    try:
        status = os.stat(path)  # noqa: PTH116 (most strings are not paths, and creating a Path is slow)
    except OSError, ValueError:
        return None
    return (path, status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None
