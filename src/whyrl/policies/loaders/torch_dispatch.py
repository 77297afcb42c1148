"""Resolves an ATen operator's name and overload to the allow-listed operations. Any other is refused."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from whyrl.core.errors import InputError
from whyrl.policies.loaders.exported_graph import WRAPPER_HINT
from whyrl.policies.loaders.torch_operations import OPERATIONS, get_dtype, require_size
from whyrl.policies.loaders.torch_tracer import DTYPE_NUMBERS, Tensor, Tracer

_MAX_LIST_LENGTH = 10_000
_MAX_MESSAGE_LENGTH = 400
_FLOAT32 = 6
_IGNORED_KEYWORDS = {
    "layout",
    "device",
    "pin_memory",
    "memory_format",
    "requires_grad",
    "non_blocking",
    "generator",
}
_ALIASES = {
    **dict.fromkeys(("view", "_unsafe_view"), "reshape"),
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), "matmul"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **dict.fromkeys(("conv1d", "conv2d", "_convolution_mode"), "conv"),
    **dict.fromkeys(("_to_copy", "lift_fresh_copy"), "to_copy"),
    **dict.fromkeys(("detach", "detach_", "alias", "cpu", "data", "lift_fresh"), "identity"),
    **dict.fromkeys(("dropout_", "feature_dropout", "alpha_dropout"), "dropout"),
    **dict.fromkeys(("split_with_sizes", "unsafe_split"), "split"),
    **dict.fromkeys(("ScalarImplicit", "item"), "Float"),
    **dict.fromkeys(("NumToTensor", "scalar_tensor", "as_tensor"), "tensor"),
    "_convolution": "convolution",
    "unsafe_chunk": "chunk",
    "sym_size": "size",
    "clip": "clamp",
    "numpy_T": "t",
    "true_divide": "div",
    "norm": "linalg_vector_norm",
    "fill": "copy",
    "IntImplicit": "Int",
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
}


def _create_arithmetic(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Restrict `function` to the operands and results of 64-bit arithmetic, which bounds its cost."""

    def compute(left: Any, right: Any) -> Any:
        if function is operator.add and isinstance(left, list) and len(left + right) <= _MAX_LIST_LENGTH:
            return left + right
        if not all(isinstance(value, float) or abs(operator.index(value)) < 2**63 for value in (left, right)):
            raise OverflowError("an integer exceeds 64 bits")
        return function(left, right)

    return compute


def _format_message(template: str, *values: Any) -> str:
    # str.format would follow attribute lookups in the file's template.
    for value in values:
        template = template.replace("{}", str(value), 1)[:_MAX_MESSAGE_LENGTH]
    return template


#: Operators on Python values, which TorchScript also spells `torch.NAME`.
_SCALAR_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _create_arithmetic(getattr(operator, name)) for name in ("add", "sub", "mul", "floordiv")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg")},
    **{name: getattr(math, name) for name in ("sqrt", "log", "exp", "floor", "ceil", "pow")},
    "div": _create_arithmetic(operator.truediv),
    "remainder": _create_arithmetic(operator.mod),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "min": min,
    "max": max,
    "abs": abs,
    "Int": int,
    "Float": float,
    "Bool": bool,
    "is_scripting": lambda: True,
    "is_grad_enabled": lambda: False,
    "warn": lambda *args, **kwargs: None,
    "device": lambda *args: "cpu",
    "__range_length": lambda start, stop, step: len(range(start, stop, step)),
    "__derive_index": lambda index, start, step: range(start, 2**63 if step > 0 else -(2**63), step)[index],
}
#: Operators on containers and optional values, whose items may be tensors.
_CONTAINER_OPERATORS: dict[str, Callable[..., Any]] = {
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__not__": operator.not_,
    "__contains__": operator.contains,
    "len": len,
    "list": list,
    "keys": lambda mapping: list(mapping.keys()),
    "values": lambda mapping: list(mapping.values()),
    "items": lambda mapping: list(mapping.items()),
    "slice": lambda items, start=None, end=None, step=1: items[start:end:step],
    "format": _format_message,
}


def call_operator(tracer: Tracer, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Record the ATen operator `name`, and return its result. Raises InputError if it is not allow-listed."""
    try:
        return _dispatch_operator(tracer, _ALIASES.get(name, name), args, kwargs)
    except TypeError as error:  # an overload or a setting that is not implemented
        raise InputError(
            f"whyrl does not evaluate this use of the operation {name}: {error}. {WRAPPER_HINT}"
        ) from error


def _dispatch_operator(tracer: Tracer, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    kwargs = {
        key: value for key, value in kwargs.items() if key not in _IGNORED_KEYWORDS and value is not None
    }
    if name in _CONTAINER_OPERATORS and not (isinstance(args[0], Tensor) and name in ("len", "slice")):
        return _CONTAINER_OPERATORS[name](*args)
    if name in _SCALAR_OPERATORS and not any(isinstance(value, Tensor) for value in args):
        return _SCALAR_OPERATORS[name](*args, **kwargs)
    if name in _COMPOSITES:
        return _COMPOSITES[name](tracer, *args, **kwargs)
    if name in OPERATIONS:
        return tracer.apply(name, *args, **kwargs)
    pure_name = _ALIASES.get(name.removesuffix("_"), name.removesuffix("_"))
    changes_shape = pure_name in ("squeeze", "unsqueeze", "t", "transpose")
    if (pure_name in OPERATIONS or pure_name in _COMPOSITES) and not changes_shape:
        return tracer.write(args[0], _dispatch_operator(tracer, pure_name, args, kwargs))
    raise InputError(f"The model uses the operation {name}, which whyrl does not evaluate. {WRAPPER_HINT}")


def _get_dtype_number(tensor: Tensor) -> int:
    return DTYPE_NUMBERS[tensor.example.dtype]


def _convert_tensor(
    tracer: Tracer, x: Tensor, *args: Any, dtype: int | None = None, copy: bool = False
) -> Tensor:
    """Implement every overload of `to`: the first dtype or tensor among `args` sets the type."""
    flags = [value for value in args if isinstance(value, bool)]
    for value in reversed(args):
        if isinstance(value, Tensor):
            dtype = _get_dtype_number(value)
        elif type(value) is int:
            dtype = value if value in args[:2] else dtype
    result = x if dtype is None else tracer.apply("cast", x, dtype)
    return tracer.apply("clone", result) if copy or flags[1:][-1:] == [True] else result


def _convert_to_number(dtype: int, tracer: Tracer, x: Tensor) -> Any:
    # A number that depends on the observation stays a tensor, so `return int(scores.argmax())` works.
    scalar = tracer.apply("reshape", x if dtype == _FLOAT32 else tracer.apply("cast", x, dtype), [])
    return scalar if tracer.is_variable(scalar) else tracer.get_constant(scalar)


def _create_tensor(tracer: Tracer, data: Any, dtype: int | None = None) -> Tensor:
    if isinstance(data, Tensor):
        return _convert_tensor(tracer, data, dtype=dtype)
    array = np.array(tracer.get_constant(data), None if dtype is None else get_dtype(dtype))
    return tracer.add_constant(
        array.astype(np.float32) if dtype is None and array.dtype.kind == "f" else array
    )


def _create_full(tracer: Tracer, size: Any, fill_value: Any, dtype: int | None = None) -> Tensor:
    shape = require_size(tracer.get_constant(size))
    return tracer.apply("clone", tracer.apply("expand", _create_tensor(tracer, fill_value, dtype), shape))


def _create_like(tracer: Tracer, x: Tensor, size: Any, fill_value: Any, dtype: int | None = None) -> Tensor:
    return _create_full(tracer, size, fill_value, _get_dtype_number(x) if dtype is None else dtype)


def _create_range(tracer: Tracer, *args: Any, dtype: int | None = None) -> Tensor:
    bounds = tracer.get_constant(args)
    start, stop, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
    require_size([math.ceil((stop - start) / step)])
    if dtype is None:
        dtype = _FLOAT32 if any(isinstance(bound, float) for bound in bounds) else 4
    return tracer.add_constant(np.arange(start, stop, step).astype(get_dtype(dtype)))


def _sample_normal(tracer: Tracer, mean: Any, std: Any, shape: tuple[int, ...]) -> Tensor:
    noise = tracer.add_noise("normal", shape, get_dtype(_FLOAT32))
    return tracer.apply("add", tracer.apply("mul", noise, std), mean)


def _sample_categorical(tracer: Tracer, x: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    if num_samples != 1:
        raise TypeError(f"num_samples must be 1, not {num_samples}")
    noise = tracer.add_noise("gumbel", x.shape, x.example.dtype)
    logits = tracer.apply("log", tracer.apply("clamp_min", x, np.finfo(x.example.dtype).tiny.item()))
    return tracer.apply("argmax", tracer.apply("add", logits, noise), -1, True)


def _compute_cross_entropy(
    tracer: Tracer, x: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Tensor:
    """Implement the one use that a policy has for it: the log-probability of a Bernoulli action."""
    if weight is not None or pos_weight is not None or reduction != 0:
        raise TypeError("weight, pos_weight and reduction are not supported")
    return tracer.apply("sub", tracer.apply("softplus", x), tracer.apply("mul", x, target))


def _add_product(
    tracer: Tracer, bias: Tensor, x: Tensor, weight: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    product = tracer.apply("matmul", x, weight)
    return tracer.apply("add", product if alpha == 1 else tracer.apply("mul", product, alpha), bias, beta)


def _apply_dropout(tracer: Tracer, x: Tensor, p: float, train: bool) -> Tensor:
    if train and p:
        raise InputError("The model has dropout in training mode. Call eval() before exporting it.")
    return x


def _reduce_extreme(name: str, tracer: Tracer, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return tracer.apply(f"{name}imum", x, dim)
    values = tracer.apply(f"a{name}", x, dim, keepdim)
    return values if dim is None else (values, tracer.apply(f"arg{name}", x, dim, keepdim))


def _split_tensor(tracer: Tracer, x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    sizes = tracer.get_constant(sizes)
    if isinstance(sizes, int):
        return [
            tracer.apply("slice", x, dim, start, start + sizes) for start in range(0, x.shape[dim], sizes)
        ]
    if sum(sizes) != x.shape[dim]:
        raise ValueError(f"split sizes {sizes} do not add up to {x.shape[dim]}")
    stops = np.cumsum(sizes).tolist()
    return [tracer.apply("slice", x, dim, stop - size, stop) for size, stop in zip(sizes, stops, strict=True)]


def _select_tensor(tracer: Tracer, x: Tensor, dim: int, index: Any) -> Tensor:
    if isinstance(index, Tensor) and tracer.is_variable(index):
        return _select_indices(tracer, x, dim, index)
    return tracer.apply("select", x, dim, tracer.get_constant(index))


def _select_indices(tracer: Tracer, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return tracer.apply("index", x, [*[None] * range(len(x.shape))[dim], index])


def _concatenate_tensor(tracer: Tracer, tensors: list[Tensor], dim: int = 0) -> Tensor:
    floats = [_get_dtype_number(tensor) for tensor in tensors if tensor.example.dtype.kind == "f"]
    tensors = [_convert_tensor(tracer, tensor, dtype=max(floats, default=None)) for tensor in tensors]
    return tracer.apply("cat", tensors, dim)


def _broadcast_tensor(tracer: Tracer, tensors: list[Tensor]) -> list[Tensor]:
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    return [tracer.apply("expand", tensor, shape) for tensor in tensors]


def _scatter_view(name: str, tracer: Tracer, x: Tensor, src: Tensor, *args: Any) -> Tensor:
    result = tracer.apply("clone", x)
    tracer.write(tracer.apply(name, result, *args), src)
    return result


def _convolve_tensor(tracer: Tracer, *args: Any) -> Tensor:
    *settings, transposed, _, groups = args[:9]
    if transposed:
        raise TypeError("transposed convolution is not supported")
    return tracer.apply("conv", *settings, groups)


def _apply_cell(
    kind: str,
    tracer: Tracer,
    x: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Any = None,
    b_hh: Any = None,
) -> Any:
    gates = (
        tracer.apply("linear", x, w_ih, b_ih),
        tracer.apply("linear", hx[0] if kind == "lstm" else hx, w_hh, b_hh),
    )
    if kind == "lstm":
        stacked = tracer.apply("update_lstm", *gates, hx[1])
        return tracer.apply("select", stacked, 0, 0), tracer.apply("select", stacked, 0, 1)
    if kind == "gru":
        return tracer.apply("update_gru", *gates, hx)
    return tracer.apply(kind.removeprefix("rnn_"), tracer.apply("add", *gates))


def _apply_recurrent(
    kind: str, tracer: Tracer, x: Tensor, hx: Any, params: list[Tensor], *settings: Any
) -> Any:
    has_biases, num_layers, dropout, train, bidirectional, batch_first = settings
    count = 4 if has_biases else 2
    if bidirectional or len(params) != count * num_layers:
        raise TypeError("bidirectional and proj_size are not supported")
    _apply_dropout(tracer, x, dropout, train and num_layers > 1)
    time_axis = int(batch_first)
    sequence = _unbind_tensor(tracer, x, time_axis)
    final_states = []
    for layer in range(num_layers):
        state = [tracer.apply("select", part, 0, layer) for part in (hx if kind == "lstm" else [hx])]
        weights = params[count * layer : count * (layer + 1)]
        for index, item in enumerate(sequence):
            result = _apply_cell(kind, tracer, item, state if kind == "lstm" else state[0], *weights)
            state = list(result) if kind == "lstm" else [result]
            sequence[index] = state[0]
        final_states.append(state)
    states = (_stack_tensor(tracer, list(parts)) for parts in zip(*final_states, strict=True))
    return (_stack_tensor(tracer, sequence, time_axis), *states)


def _unbind_tensor(tracer: Tracer, x: Tensor, dim: int = 0) -> list[Tensor]:
    return [tracer.apply("select", x, dim, index) for index in range(x.shape[dim])]


def _stack_tensor(tracer: Tracer, tensors: list[Tensor], dim: int = 0) -> Tensor:
    return _concatenate_tensor(tracer, [tracer.apply("unsqueeze", tensor, dim) for tensor in tensors], dim)


#: Operators that are queries, or compositions of the allow-listed operations. Each takes the tracer first.
_COMPOSITES: dict[str, Callable[..., Any]] = {
    "identity": lambda t, x: x,
    "contiguous": lambda t, x: x if x.example.flags.c_contiguous else t.apply("clone", x),
    "is_cuda": lambda t, x: False,
    "size": lambda t, x, dim=None: list(x.shape) if dim is None else x.shape[dim],
    "len": lambda t, x: x.shape[0],
    "dim": lambda t, x: len(x.shape),
    "numel": lambda t, x: x.example.size,
    "dtype": lambda t, x: _get_dtype_number(x),
    "device": lambda t, x: "cpu",
    "layout": lambda t, x: 0,
    "is_floating_point": lambda t, x: x.example.dtype.kind == "f",
    "to": _convert_tensor,
    "to_copy": partial(_convert_tensor, copy=True),
    "type_as": _convert_tensor,
    "Int": partial(_convert_to_number, 4),
    "Float": partial(_convert_to_number, _FLOAT32),
    "Bool": partial(_convert_to_number, 11),
    "tensor": _create_tensor,
    "arange": _create_range,
    "full": _create_full,
    "full_like": lambda t, x, fill_value, dtype=None: _create_like(t, x, x.shape, fill_value, dtype),
    "zeros": partial(_create_full, fill_value=0.0),
    "empty": partial(_create_full, fill_value=0.0),
    "ones": partial(_create_full, fill_value=1.0),
    "zeros_like": lambda t, x, dtype=None: _create_like(t, x, x.shape, 0, dtype),
    "ones_like": lambda t, x, dtype=None: _create_like(t, x, x.shape, 1, dtype),
    "new_zeros": partial(_create_like, fill_value=0),
    "new_ones": partial(_create_like, fill_value=1),
    "zero": lambda t, x: _create_like(t, x, x.shape, 0),
    "randn": lambda t, size, dtype=None: _sample_normal(t, 0.0, 1.0, t.get_constant(size)),
    "randn_like": lambda t, x, dtype=None: _sample_normal(t, 0.0, 1.0, x.shape),
    "normal": lambda t, mean, std: _sample_normal(t, mean, std, mean.shape),
    "normal_": lambda t, x, mean=0.0, std=1.0: t.write(x, _sample_normal(t, mean, std, x.shape)),
    "rand_like": lambda t, x, dtype=None: t.add_noise("uniform", x.shape, x.example.dtype),
    "multinomial": _sample_categorical,
    "binary_cross_entropy_with_logits": _compute_cross_entropy,
    "dropout": _apply_dropout,
    "max": partial(_reduce_extreme, "max"),
    "min": partial(_reduce_extreme, "min"),
    "std": lambda t, *args, **kwargs: t.apply("sqrt", t.apply("var", *args, **kwargs)),
    "softmax": lambda t, x, dim, dtype=None: t.apply("softmax", _convert_tensor(t, x, dtype=dtype), dim),
    "log_softmax": lambda t, x, dim, dtype=None: t.apply(
        "log_softmax", _convert_tensor(t, x, dtype=dtype), dim
    ),
    "_softmax": lambda t, x, dim, half_to_float: t.apply("softmax", x, dim),
    "_log_softmax": lambda t, x, dim, half_to_float: t.apply("log_softmax", x, dim),
    "native_layer_norm": lambda t, *args: (t.apply("layer_norm", *args),),  # without its statistics
    "addmm": _add_product,
    "convolution": _convolve_tensor,
    "embedding": lambda t, weight, indices, *training_settings: t.apply("index", weight, [indices]),
    "select": _select_tensor,
    "index_select": _select_indices,
    "narrow": lambda t, x, dim, start, length: t.apply(
        "slice", t.apply("slice", x, dim, start), dim, 0, length
    ),
    "split": _split_tensor,
    "chunk": lambda t, x, chunks, dim=0: _split_tensor(t, x, -(-x.shape[dim] // chunks), dim),
    "unbind": _unbind_tensor,
    "cat": _concatenate_tensor,
    "stack": _stack_tensor,
    "broadcast_tensors": _broadcast_tensor,
    "expand_as": lambda t, x, other: t.apply("expand", x, other.shape),
    "view_as": lambda t, x, other: t.apply("reshape", x, other.shape),
    "slice_scatter": partial(_scatter_view, "slice"),
    "select_scatter": partial(_scatter_view, "select"),
    **{kind: partial(_apply_recurrent, kind) for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
    **{f"{kind}_cell": partial(_apply_cell, kind) for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
}
