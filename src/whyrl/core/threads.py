"""Limits torch to one thread.

whyrl's models are too small to gain from more, and the thread count changes floating-point summation order.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from whyrl.core.optional import get_loaded_module


@contextmanager
def limit_torch_threads() -> Iterator[None]:
    """Use one torch thread in a block or a decorated function. Does nothing unless torch is imported."""
    torch = get_loaded_module("torch")
    if torch is None:
        yield
        return
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
