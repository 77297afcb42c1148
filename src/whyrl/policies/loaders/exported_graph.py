"""The dataflow graph of an exported model, in the terms that ONNX and torch files share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

type Feed = dict[str, np.ndarray]

WRAPPER_HINT = (
    "Load the model in your own code, wrap it in a function (or a whyrl.Agent, if it has memory), "
    "and pass that as module:name."
)


class Port(NamedTuple):
    """The declared type of an input. A dynamic dimension is None."""

    shape: tuple[int | None, ...]
    dtype: np.dtype

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if size is None else str(size) for size in self.shape)}]"

    def create_array(self, fill_value: int) -> np.ndarray:
        """Return an array of this type, with size 1 in each dynamic dimension."""
        return np.full([1 if size is None else size for size in self.shape], fill_value, self.dtype)


class Node(NamedTuple):
    """An operation, by lower-case name, and the tensors whose values it reads.

    Both formats use these names: `reshape` (which only copies, casts or reshapes its first input), `concat`,
    `dense`, `unit_clip` (to [-1, 1]), `tanh`, `sigmoid`, `softmax`, `argmax` and `sum`.
    """

    operation: str
    inputs: tuple[str, ...]


class Noise(NamedTuple):
    """An input that replaces a sampling operation, so that the agent's seeded stream supplies its values."""

    distribution: Literal["normal", "uniform", "gumbel"]
    shape: tuple[int, ...]
    dtype: np.dtype

    def sample(self, rng: np.random.Generator | None) -> np.ndarray:
        """Draw from the standard distribution. Without `rng`, return the values that select the mode."""
        if rng is None:
            return np.full(self.shape, 0.5 if self.distribution == "uniform" else 0, self.dtype)
        return np.asarray(getattr(rng, self.distribution)(size=self.shape), self.dtype)


class State(NamedTuple):
    """A tensor that persists between steps: its value at reset, and the tensor that holds its next value."""

    initial: np.ndarray
    update: str


@dataclass(eq=False, repr=False, kw_only=True)
class Graph(ABC):
    """A model specialised to fixed input shapes."""

    outputs: dict[str, str]  # from an output's name to its tensor
    nodes: dict[str, Node]  # by the tensor that each one produces
    identifiers: str  # the names of the model's classes, modules and weights
    noise: dict[str, Noise] = field(default_factory=dict)
    states: dict[str, State] = field(default_factory=dict)
    assumptions: tuple[str, ...] = ()

    @abstractmethod
    def compile_function(self, tensors: Sequence[str]) -> Callable[[Feed], list[np.ndarray]]:
        """Return a pure function from all inputs, noise and states to the values of `tensors`."""

    def find_dependencies(self, tensors: Iterable[str]) -> set[str]:
        """Return `tensors` and every tensor that their values depend on."""
        dependencies = set()
        pending = list(tensors)
        while pending:
            if (tensor := pending.pop()) not in dependencies:
                dependencies.add(tensor)
                pending += self.nodes[tensor].inputs if tensor in self.nodes else ()
        return dependencies

    def find_source(self, tensor: str, skipped: tuple[str, ...] = ("reshape",)) -> tuple[str, Node]:
        """Return the nearest tensor at or before `tensor` that no `skipped` operation made, and its node."""
        while (node := self.nodes.get(tensor, Node("input", ()))).operation in skipped and node.inputs:
            tensor = node.inputs[0]
        return tensor, node
