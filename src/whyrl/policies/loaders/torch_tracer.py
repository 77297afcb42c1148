"""Records a torch model's operations on example inputs, as a list of pure NumPy steps.

Writes, including those through views, become new values. A stored tensor that is written is a state.
"""

import inspect
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from whyrl.core.errors import InputError
from whyrl.policies.loaders.exported_graph import WRAPPER_HINT, Feed, Graph, Node, Noise, State
from whyrl.policies.loaders.torch_operations import (
    DTYPES,
    ELEMENTWISE,
    FLOATING,
    OPERATIONS,
    require_product_count,
    require_size,
)

MAX_STEP_COUNT = 200_000  # operations and interpreted expressions in one call
MAX_TOTAL_BYTES = 2**31
TIMEOUT_SECONDS = 20
DTYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}
#: Parameters that take tensors. Any other determines shapes, so it must be the same at every step.
_TENSOR_PARAMETERS = {
    *("x", "other", "exponent", "min", "max", "condition", "weight", "bias", "running_mean", "running_var"),
    *("tensors", "index", "indices", "positions", "values", "value", "mask", "src"),
    *("input_gates", "hidden_gates", "cell", "hidden"),
}
_GRAPH_OPERATIONS = {
    **dict.fromkeys(("flatten", "squeeze", "unsqueeze", "expand", "cast", "clone"), "reshape"),
    **dict.fromkeys(("linear", "matmul"), "dense"),
    "log_softmax": "softmax",
    "cat": "concat",
}


class Step(NamedTuple):
    operation: str
    arguments: tuple[str, ...]  # the names of values


@dataclass(eq=False)
class Tensor:
    """A mutable tensor of the model. `name` identifies its current value."""

    name: str
    example: np.ndarray
    base: Tensor | None = None  # the owner of its memory, if it is a view
    base_name: str = ""  # the value of `base` that `name` was computed from
    view: Callable[[np.ndarray], np.ndarray] = np.asarray  # from the base's array to this one

    @property
    def shape(self) -> tuple[int, ...]:
        return self.example.shape

    def find_positions(self) -> np.ndarray:
        """Return the flat index in `base` of each element of this view."""
        assert self.base is not None
        return self.view(np.arange(self.base.example.size).reshape(self.base.shape)).copy()


@dataclass(eq=False, repr=False, kw_only=True)
class TorchGraph(Graph):
    steps: dict[str, Step]
    constants: dict[str, Any]

    def compile_function(self, tensors: Sequence[str]) -> Callable[[Feed], list[np.ndarray]]:
        required = set(tensors)
        for name, step in reversed(self.steps.items()):
            if name in required:
                required.update(step.arguments)
        constants = {name: value for name, value in self.constants.items() if name in required}
        program = [
            (name, OPERATIONS[step.operation], step.arguments)
            for name, step in self.steps.items()
            if name in required
        ]

        def run_program(feed: Feed) -> list[np.ndarray]:
            values = constants | feed
            get_value = values.__getitem__
            for name, function, arguments in program:
                values[name] = function(*map(get_value, arguments))
            return [values[name] for name in tensors]

        return run_program


class Tracer:
    """The record of one call of a model."""

    def __init__(self) -> None:
        self._steps: dict[str, Step] = {}
        self._examples: dict[str, Any] = {}
        self._variables: set[str] = set()  # values that depend on an input or on noise
        self._stored: dict[str, Tensor] = {}
        self._noise: dict[str, Noise] = {}
        self._assumed_constant: set[str] = set()
        self._step_count = self._total_bytes = 0
        self._deadline = time.monotonic() + TIMEOUT_SECONDS

    def count_step(self, byte_count: int = 0) -> None:
        """Charge one step and `byte_count` bytes, and raise InputError if a limit is exceeded."""
        self._step_count += 1
        self._total_bytes += byte_count
        is_late = time.monotonic() > self._deadline
        if self._step_count > MAX_STEP_COUNT or self._total_bytes > MAX_TOTAL_BYTES or is_late:
            raise InputError(
                f"One call of the model exceeds the limit of {MAX_STEP_COUNT:,} operations, "
                f"{MAX_TOTAL_BYTES // 2**30} GiB or {TIMEOUT_SECONDS} seconds. {WRAPPER_HINT}"
            )

    def add_input(self, name: str, example: np.ndarray) -> Tensor:
        self._examples[name] = example
        self._variables.add(name)
        return Tensor(name, example)

    def add_stored(self, name: str, array: np.ndarray) -> Tensor:
        """Return a parameter, buffer or constant of the file."""
        name = f"{name}#{len(self._examples)}" if name in self._examples else name
        self._examples[name] = array
        self._stored[name] = Tensor(name, array)
        return self._stored[name]

    def add_constant(self, array: np.ndarray) -> Tensor:
        """Return a tensor that each call creates anew."""
        self.count_step(array.nbytes)
        return Tensor(self._add_value(array), array)

    def add_noise(self, distribution: Any, shape: Sequence[int], dtype: np.dtype) -> Tensor:
        name = f"%noise{len(self._noise)}"
        self._noise[name] = Noise(distribution, tuple(require_size(shape)), dtype)
        example = self._noise[name].sample(None)
        self.count_step(example.nbytes)
        return self.add_input(name, example)

    def is_variable(self, tensor: Tensor) -> bool:
        return self._refresh_name(tensor) in self._variables

    def get_constant(self, value: Any) -> Any:
        """Return `value` with tensors as Python numbers. `finish` refuses those that vary between steps."""
        if isinstance(value, list | tuple):
            return [self.get_constant(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        if self.is_variable(value):
            raise _create_control_flow_error()
        self._assumed_constant.add(value.name)
        return value.example.item()

    def apply(self, operation: str, *args: Any, **kwargs: Any) -> Tensor:
        """Record the allow-listed `operation`, and return its result."""
        function = OPERATIONS[operation]
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = {
            key: value if key in _TENSOR_PARAMETERS else self.get_constant(value)
            for key, value in bound.arguments.items()
        }
        if operation in ELEMENTWISE or operation in FLOATING:
            self._promote_operands(arguments, operation in FLOATING)
        names = [self._get_name(value) for value in arguments.values()]
        examples = [self._examples[name] for name in names]
        _require_result_size(operation, examples)
        with np.errstate(all="ignore"):
            result = np.asarray(function(*examples))
        source = next(iter(arguments.values()))
        if result is examples[0] and operation in ("cast", "expand"):
            return source
        tensor = Tensor(self._add_step(operation, names, result), result)
        if isinstance(source, Tensor) and np.may_share_memory(result, examples[0]):
            source_view = source.view
            tensor.base = source.base or source
            tensor.base_name = tensor.base.name
            tensor.view = lambda array: function(source_view(array), *examples[1:])
        self.count_step(result.nbytes if tensor.base is None else 0)
        return tensor

    def write(self, target: Tensor, value: Any) -> Tensor:
        """Record `target.copy_(value)`."""
        if not isinstance(value, Tensor) or (value.shape, value.example.dtype) != (
            target.shape,
            target.example.dtype,
        ):
            value = self.apply("copy", target, value)
        if not value.example.flags.c_contiguous:  # a later reshape of `target` must still be a view
            value = self.apply("clone", value)
        if target.base is not None:
            positions = target.find_positions()
            if np.array_equal(positions.ravel(), np.arange(target.base.example.size)):
                value = self.apply("reshape", value, target.base.shape)
            else:
                value = self.apply("put", target.base, self.add_constant(positions), value)
        owner = target.base or target
        owner.name = self._refresh_name(value)
        owner.example = value.example
        return target

    def finish(self, outputs: Mapping[str, Tensor], identifiers: str) -> TorchGraph:
        """Return the graph of `outputs`, with everything that is the same at each step precomputed."""
        output_names = {label: self._refresh_name(tensor) for label, tensor in outputs.items()}
        states = {
            name: State(self._examples[name], tensor.name)
            for name, tensor in self._stored.items()
            if tensor.name != name
        }
        for name, state in states.items():
            others = (other for other in self._stored if other != name)
            if any(np.may_share_memory(state.initial, self._examples[other]) for other in others):
                raise InputError(
                    f"The model writes to {name}, which shares another tensor's memory. {WRAPPER_HINT}"
                )
        variables = self._variables | states.keys()
        for name, step in self._steps.items():
            if not variables.isdisjoint(step.arguments):
                variables.add(name)
        if not variables.isdisjoint(self._assumed_constant):
            raise _create_control_flow_error()
        steps = {name: step for name, step in self._steps.items() if name in variables}
        required = {argument for step in steps.values() for argument in step.arguments}
        required |= {*output_names.values(), *(state.update for state in states.values())}
        return TorchGraph(
            outputs=output_names,
            nodes={name: self._create_node(step, variables) for name, step in self._steps.items()},
            identifiers=" ".join((identifiers, *self._stored)),
            noise=self._noise,
            states=states,
            steps=steps,
            constants={name: self._examples[name] for name in required - variables},
        )

    def _create_node(self, step: Step, variables: set[str]) -> Node:
        operation = _GRAPH_OPERATIONS.get(step.operation, step.operation)
        arguments = step.arguments
        first = self._steps.get(arguments[0], Step("", ())) if arguments else Step("", ())
        if operation == "concat":
            arguments = first.arguments
            operation = "reshape" if len(arguments) == 1 else operation
        elif operation == "add" and first.operation == "matmul" and arguments[1] not in variables:
            operation = "dense"
        elif operation in ("clamp", "hardtanh") and variables.isdisjoint(arguments[1:]):
            lower, upper = (self._examples[name] for name in arguments[1:])
            operation = "unit_clip" if np.all(lower == -1) and np.all(upper == 1) else operation
        tensors = (
            name for name in arguments if name in self._steps or name in self._stored or name in variables
        )
        return Node(operation, tuple(tensors))

    def _add_value(self, value: Any) -> str:
        name = f"%{len(self._examples)}"
        self._examples[name] = value
        return name

    def _add_step(self, operation: str, arguments: Sequence[str], example: Any) -> str:
        name = self._add_value(example)
        self._steps[name] = Step(operation, tuple(arguments))
        if not self._variables.isdisjoint(arguments):
            self._variables.add(name)
        return name

    def _refresh_name(self, tensor: Tensor) -> str:
        """Return the name of the current value, which for a view changes when its base is written."""
        if tensor.base is not None and tensor.base_name != tensor.base.name:
            current = self.apply("take", tensor.base, self.add_constant(tensor.find_positions()))
            tensor.name = current.name
            tensor.example = current.example
            tensor.base_name = tensor.base.name
        return tensor.name

    def _get_name(self, value: Any) -> str:
        if isinstance(value, Tensor):
            return self._refresh_name(value)
        if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
            names = [self._get_name(item) for item in value]
            return self._add_step("pack", names, [self._examples[name] for name in names])
        return self._add_value(value)

    def _promote_operands(self, arguments: dict[str, Any], is_floating: bool) -> None:
        """Cast operands by torch's rules, under which scalars and integers never widen a float tensor."""
        operands = {
            key: value
            for key, value in arguments.items()
            if key in _TENSOR_PARAMETERS and key != "condition" and value is not None
        }
        ranked = []
        for value in operands.values():
            if isinstance(value, Tensor):
                dtype = value.example.dtype
                priority = 2 if value.shape else 1
            else:
                dtype = np.dtype({bool: "?", int: "i8", float: "f4"}[type(value)])
                priority = 0
            ranked.append(({"b": 0, "f": 2}.get(dtype.kind, 1), priority, dtype.itemsize, dtype))
        dtype = max(ranked, key=lambda entry: entry[:3])[3]
        if is_floating and dtype.kind != "f":
            dtype = np.dtype(np.float32)
        for key, value in operands.items():
            if isinstance(value, Tensor):
                arguments[key] = self.apply("cast", value, DTYPE_NUMBERS[dtype])
            elif dtype.kind == "f":
                with np.errstate(over="ignore"):
                    arguments[key] = np.asarray(value, dtype)


def _require_result_size(operation: str, arguments: Sequence[Any]) -> None:
    """Check the operations whose result can be far larger than their arguments, before they allocate it."""
    if operation in ELEMENTWISE or operation in FLOATING:
        require_size(np.broadcast_shapes(*map(np.shape, arguments)))
    elif operation in ("update_lstm", "update_gru"):
        gates, hidden_gates, state = (argument.shape for argument in arguments)
        if gates != hidden_gates or gates[:-1] != state[:-1]:
            raise ValueError(f"the input's batch shape is {gates[:-1]}, and the state's is {state[:-1]}")
    elif operation == "prelu":
        require_size([arguments[0].size, arguments[1].size])
    elif operation == "linear":
        x, weight, bias = arguments
        if weight.ndim != 2 or np.shape(bias) not in ((), (len(weight),)):
            raise ValueError(f"weight has shape {weight.shape}, and bias {np.shape(bias)}")
        require_product_count(math.prod(require_size([*x.shape[:-1], len(weight)])) * x.shape[-1])
    elif operation == "matmul":
        x, other = arguments
        shape = [*np.broadcast_shapes(x.shape[:-2], other.shape[:-2]), *x.shape[-2:-1], *other.shape[1:][-1:]]
        require_product_count(math.prod(require_size(shape)) * x.shape[-1])
    elif operation == "cat":
        require_size([sum(math.prod(array.shape) for array in arguments[0])])


def _create_control_flow_error() -> InputError:
    return InputError(
        "The model branches, loops or sets a shape by a value that changes from step to step. "
        f"Use torch.where instead. {WRAPPER_HINT}"
    )
