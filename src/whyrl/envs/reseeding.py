"""Seeds every random generator that an environment or an agent might draw from."""

import random
import re
import types
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from whyrl.core.optional import get_loaded_module

#: The method, taking a seed, through which an environment reseeds what whyrl cannot reach.
RESEED_HOOK = "reseed_noise"

_MAX_VISITED_OBJECTS = 20_000
_MIN_TABLE_LENGTH = 32
_SCALAR_TYPES = frozenset(
    {bool, int, float, complex, str, bytes, type(None), np.float32, np.float64, np.int64}
)
_OPAQUE_TYPES = (type, types.ModuleType, types.FunctionType, np.generic, EnvSpec)
# An untyped JAX key is an ordinary pair of uint32, so only its name tells it from data.
_KEY_NAME = re.compile(r"(key|rng)s?_?$", re.IGNORECASE)


def seed_globals(seed: int) -> None:
    """Seed the global generators, so that code which draws from them still replays."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := get_loaded_module("torch"):
        torch.default_generator.manual_seed(seed)


@contextmanager
def preserve_globals() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch after the block."""
    torch = get_loaded_module("torch")
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state() if torch else None
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)


def reseed_generators(
    env: gym.Env, agent_rng: np.random.Generator, agent_memory: Any, noise: tuple[int, ...]
) -> Any:
    """Reseed the global generators, `agent_rng`, and those reachable from `env` and `agent_memory`.

    Args:
        env: The environment. Its `reseed_noise` method, if any, is called too.
        agent_rng: The agent's generator for this episode.
        agent_memory: The agent's recurrent state.
        noise: The entropy from which every seed is derived.

    Returns:
        `agent_memory`, with any JAX keys in it replaced.
    """
    reseeder = _Reseeder(noise)
    roots = {"agent": agent_rng, "env": env, "memory": agent_memory}
    reseeder.walk(roots)
    seed_globals(reseeder.derive_seed("globals"))
    if env.has_wrapper_attr(RESEED_HOOK):
        env.get_wrapper_attr(RESEED_HOOK)(reseeder.derive_seed(RESEED_HOOK))
    return roots["memory"]


class _Reseeder:
    """A breadth-first traversal. A generator's seed depends on its attribute path, not on how many others
    exist, since a reused environment can hold generators that a new one lacks."""

    def __init__(self, noise: tuple[int, ...]) -> None:
        self._base_seed = int(np.random.SeedSequence(noise).generate_state(1)[0])
        self._queue: deque[tuple[Any, str]] = deque()
        self._visited: dict[int, Any] = {}  # holding each object keeps its id unique

    def derive_seed(self, path: str) -> int:
        return zlib.crc32(path.encode(), self._base_seed)

    def walk(self, root: dict[str, Any]) -> None:
        self._queue.append((root, ""))
        while self._queue and len(self._visited) < _MAX_VISITED_OBJECTS:
            parent, path = self._queue.popleft()
            is_container = isinstance(parent, dict | list | deque)
            for index, (key, child) in enumerate(_list_children(parent)):
                if type(child) in _SCALAR_TYPES:
                    continue
                replacement = self._visit(child, f"{path}.{key if isinstance(key, str) else index}")
                if replacement is child:
                    continue
                if is_container:
                    parent[key] = replacement
                else:
                    object.__setattr__(parent, key, replacement)  # also where a dataclass is frozen

    def _visit(self, value: Any, path: str) -> Any:
        """Reseed `value` or queue it. Return it, or its replacement if it is immutable."""
        if isinstance(value, tuple):
            return self._visit_tuple(value, path)
        if isinstance(value, np.ndarray):
            return self._replace_untyped_key(value, path)
        if (jax := get_loaded_module("jax")) and isinstance(value, jax.Array):
            if not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
                replacement = self._replace_untyped_key(value, path)
                return value if replacement is value else jax.numpy.asarray(replacement)
            bits = self._draw_key_bits(jax.random.key_data(value).shape, path)
            return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(value))
        if id(value) in self._visited or isinstance(value, _OPAQUE_TYPES):
            return value
        self._visited[id(value)] = value
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = type(value.bit_generator)(self.derive_seed(path)).state
        elif isinstance(value, np.random.RandomState | random.Random):
            value.seed(self.derive_seed(path))
        elif (torch := get_loaded_module("torch")) and isinstance(value, torch.Generator):
            value.manual_seed(self.derive_seed(path))
        else:
            self._queue.append((value, path))
        return value

    def _visit_tuple(self, value: tuple[Any, ...], path: str) -> tuple[Any, ...]:
        if _is_data_table(value):
            return value
        names = getattr(value, "_fields", range(len(value)))
        items = [
            item if type(item) in _SCALAR_TYPES else self._visit(item, f"{path}.{name}")
            for name, item in zip(names, value, strict=True)
        ]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return tuple.__new__(type(value), items)

    def _replace_untyped_key(self, array: Any, path: str) -> Any:
        if array.dtype == np.uint32 and array.shape[-1:] == (2,) and _KEY_NAME.search(path):
            return self._draw_key_bits(array.shape, path)
        return array

    def _draw_key_bits(self, shape: tuple[int, ...], path: str) -> np.ndarray:
        return np.random.default_rng(self.derive_seed(path)).integers(2**32, size=shape, dtype=np.uint32)


def _is_data_table(container: Any) -> bool:
    """Whether a long, unnamed container holds plain data, judging by its ends. Traversing a transition table
    would take longer than the episode."""
    if len(container) < _MIN_TABLE_LENGTH:
        return False
    if isinstance(container, dict) and isinstance(next(iter(container)), str):
        return False
    values = container.values() if isinstance(container, dict) else container
    return _is_plain_data(next(iter(values))) and _is_plain_data(next(reversed(values)))


def _is_plain_data(value: Any, max_depth: int = 4) -> bool:
    if isinstance(value, dict | list | tuple) and max_depth:
        items = value.values() if isinstance(value, dict) else value
        return all(_is_plain_data(item, max_depth - 1) for item in islice(items, _MIN_TABLE_LENGTH))
    if isinstance(value, np.ndarray):
        return bool(value.dtype != np.uint32)
    return value is not None and type(value) in _SCALAR_TYPES


def _list_children(parent: Any) -> list[tuple[Any, Any]]:
    """Return the (key, value) pairs of a container, or the attributes of an object. No property runs."""
    if isinstance(parent, dict | list | deque):
        if _is_data_table(parent):
            return []
        entries = parent.items() if isinstance(parent, dict) else enumerate(parent)
        return list(islice(entries, _MAX_VISITED_OBJECTS))
    state = object.__getstate__(parent)
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    return [*(attributes or {}).items(), *(slots or {}).items()]
