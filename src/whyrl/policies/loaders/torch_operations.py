"""The allow-list of tensor operations, in NumPy. Each is pure, with ATen's parameters and defaults."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from whyrl.core.errors import InputError
from whyrl.policies.activations import ACTIVATIONS

type Array = np.ndarray

MAX_TENSOR_SIZE = 2**26  # elements
MAX_PRODUCT_COUNT = 2**32  # multiplications in one layer
#: By c10::ScalarType number.
DTYPES = {
    number: np.dtype(code)
    for number, code in {
        0: "u1",
        1: "i1",
        2: "i2",
        3: "i4",
        4: "i8",
        5: "f2",
        6: "f4",
        7: "f8",
        11: "?",
    }.items()
}
_compute_sigmoid = ACTIVATIONS["Sigmoid"]


def require_size(shape: Sequence[int]) -> Sequence[int]:
    """Return `shape`, or raise InputError if a tensor of that shape is too large to allocate."""
    if math.prod(max(1, int(size)) for size in shape) > MAX_TENSOR_SIZE:
        raise InputError(
            f"The model creates a tensor of shape {list(shape)}, over {MAX_TENSOR_SIZE:,} elements."
        )
    return shape


def require_product_count(count: int) -> None:
    if count > MAX_PRODUCT_COUNT:
        raise InputError(f"A layer of the model takes {count:,} multiplications, over {MAX_PRODUCT_COUNT:,}.")


def get_dtype(number: int) -> np.dtype:
    if number not in DTYPES:
        raise InputError(f"The model uses torch dtype number {number}. Call float() on it before exporting.")
    return DTYPES[number]


def _get_axes(dim: Any) -> Any:
    return (tuple(dim) or None) if isinstance(dim, list | tuple) else dim


def _create_reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, dim=None, keepdim=False: function(x, _get_axes(dim), keepdims=keepdim)


def _create_unary(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x: function(x)


def _create_binary(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, other: function(x, other)  # a ufunc would take a third argument as its output


def _index_axis(x: Array, dim: int, index: Any) -> Array:
    return x[(*[slice(None)] * range(x.ndim)[dim], index, ...)]


def _flatten_array(x: Array, start_dim: int = 0, end_dim: int = -1) -> Array:
    return x.reshape(*x.shape[:start_dim], -1, *x.shape[end_dim:][1:])


def _squeeze_array(x: Array, dim: Any = None) -> Array:
    if dim is None or x.ndim == 0:
        return x.squeeze()
    return x.squeeze(tuple(axis for axis in ([dim] if isinstance(dim, int) else dim) if x.shape[axis] == 1))


def _expand_array(x: Array, size: Sequence[int], implicit: bool = False) -> Array:
    shape = [x.shape[axis - len(size)] if length == -1 else length for axis, length in enumerate(size)]
    return x if tuple(shape) == x.shape else np.broadcast_to(x, require_size(shape))


def _repeat_array(x: Array, repeats: Sequence[int]) -> Array:
    require_size([x.size, *repeats])
    return np.tile(x, repeats)


def _index_array(x: Array, indices: Sequence[Array | None]) -> Array:
    arrays = [index for index in indices if index is not None]
    if any(index.dtype.kind != "i" for index in arrays):
        raise ValueError("indices must be integers: a boolean mask makes the result's shape vary")
    sizes = [
        size for size, index in zip(x.shape, [*indices, *[None] * x.ndim], strict=False) if index is None
    ]
    require_size([*np.broadcast_shapes(*(index.shape for index in arrays)), *sizes])
    return x[tuple(slice(None) if index is None else index for index in indices)]


def _index_put(x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False) -> Array:
    if accumulate:
        raise TypeError("accumulate=True is not supported")
    if integers := [index.shape for index in indices if index is not None and index.dtype.kind == "i"]:
        require_size(np.broadcast_shapes(*integers))
    result = x.copy()
    result[tuple(slice(None) if index is None else index for index in indices)] = values
    return result


def _gather_array(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    coordinates = list(np.indices(index.shape, sparse=True))
    coordinates[dim] = index
    return x[tuple(coordinates)]


def _put_array(x: Array, positions: Array, values: Array) -> Array:
    result = x.copy()
    result.put(positions, values)
    return result


def _copy_array(x: Array, src: Any, non_blocking: bool = False) -> Array:
    result = np.empty(x.shape, x.dtype)
    result[...] = src
    return result


def _compute_one_hot(x: Array, num_classes: int) -> Array:
    require_size([x.size, num_classes])
    if x.dtype.kind != "i" or x.min() < 0 or x.max() >= num_classes:
        raise ValueError(f"one_hot needs integers from 0 to num_classes - 1 = {num_classes - 1}")
    return (x[..., None] == np.arange(num_classes)).astype(np.int64)


def _clamp_array(x: Array, min: Any = None, max: Any = None) -> Array:
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


def _divide_array(x: Array, other: Array, rounding_mode: str | None = None) -> Array:
    return (
        x / other
        if rounding_mode is None
        else {"floor": np.floor, "trunc": np.trunc}[rounding_mode](x / other)
    )


def _compute_logsumexp(x: Array, dim: Any, keepdim: bool = False) -> Array:
    return np.logaddexp.reduce(x, _get_axes(dim), keepdims=keepdim)


def _compute_softmax(x: Array, dim: int) -> Array:
    weights = np.exp(x - x.max(dim, keepdims=True))
    return weights / weights.sum(dim, keepdims=True)


def _compute_elu(x: Array, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Array:
    if alpha == scale == input_scale == 1:
        return ACTIVATIONS["ELU"](x)
    return scale * (np.maximum(x, 0) + alpha * np.expm1(input_scale * np.minimum(x, 0)))


def _compute_gelu(x: Array, approximate: str = "none") -> Array:
    if approximate == "none":
        return ACTIVATIONS["GELU"](x)
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _compute_variance(
    x: Array, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Array:
    if isinstance(dim, bool):  # the overload var(x, unbiased)
        dim, unbiased = None, dim
    return x.var(_get_axes(dim), ddof=int(unbiased) if correction is None else correction, keepdims=keepdim)


def _compute_norm(x: Array, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Array:
    if ord == math.inf:
        return np.abs(x).max(_get_axes(dim), keepdims=keepdim)
    if ord <= 0:
        raise TypeError(f"ord must be positive, not {ord}")
    return (np.abs(x) ** ord).sum(_get_axes(dim), keepdims=keepdim) ** (1 / ord)


def _compute_linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    return x.dot(weight.T) if bias is None else x.dot(weight.T) + bias


def _scale_and_shift(x: Array, weight: Array | None, bias: Array | None, shape: Sequence[int]) -> Array:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _get_normalized_axes(x: Array, normalized_shape: Sequence[int]) -> tuple[int, ...]:
    if x.shape[-len(normalized_shape) :] != tuple(normalized_shape):
        raise ValueError(f"normalized_shape is {normalized_shape}, and the input has shape {x.shape}")
    return tuple(range(-len(normalized_shape), 0))


def _compute_layer_norm(
    x: Array,
    normalized_shape: Sequence[int],
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Array:
    axes = _get_normalized_axes(x, normalized_shape)
    count = math.prod(normalized_shape)
    centered = x - x.sum(axes, keepdims=True) / count
    variance = (centered * centered).sum(axes, keepdims=True) / count
    return _scale_and_shift(centered / np.sqrt(variance + eps), weight, bias, normalized_shape)


def _compute_rms_norm(
    x: Array, normalized_shape: Sequence[int], weight: Array | None = None, eps: float | None = None
) -> Array:
    mean_square = (x * x).mean(_get_normalized_axes(x, normalized_shape), keepdims=True)
    normalized = x / np.sqrt(mean_square + (np.finfo(x.dtype).eps if eps is None else eps))
    return _scale_and_shift(normalized, weight, None, normalized_shape)


def _compute_batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array,
    running_var: Array,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> Array:
    if training:
        raise InputError("The model has batch_norm in training mode. Call eval() before exporting it.")
    shape = (x.shape[1], *[1] * (x.ndim - 2))
    normalized = (x - running_mean.reshape(shape)) / np.sqrt(running_var.reshape(shape) + eps)
    return _scale_and_shift(normalized, weight, bias, shape)


def _extract_windows(
    x: Array, kernel: Sequence[int], stride: Any, padding: Any, dilation: Any, fill_value: float = 0.0
) -> Array:
    """Return the sliding windows over the last axes of `x`, with shape (..., *positions, *kernel)."""
    rank = len(kernel)
    stride, padding, dilation = (
        np.broadcast_to(value, rank).tolist() for value in (stride, padding, dilation)
    )
    if any(padding):
        widths = [(0, 0)] * (x.ndim - rank) + [(width, width) for width in padding]
        require_size([size + 2 * width for size, (width, _) in zip(x.shape, widths, strict=True)])
        x = np.pad(x, widths, constant_values=fill_value)
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, tuple(range(-rank, 0)))
    windows = windows[(..., *(slice(None, None, step) for step in (*stride, *dilation)))]
    require_size(windows.shape)
    return windows


def _convolve_array(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Array:
    rank = weight.ndim - 2
    if x.ndim == rank + 1:
        return _convolve_array(x[None], weight, bias, stride, padding, dilation, groups)[0]
    if padding == "same" and all(size % 2 for size in weight.shape[2:]):
        padding = np.multiply(dilation, np.array(weight.shape[2:]) // 2)
    elif padding == "same":
        raise TypeError("padding='same' needs an odd kernel size")
    elif padding == "valid":
        padding = 0
    windows = _extract_windows(x, weight.shape[2:], stride, padding, dilation)
    require_size([len(x), len(weight), *windows.shape[2 : 2 + rank]])
    require_product_count(windows.size * len(weight))
    axes = [1, *range(-rank, 0)]
    pairs = zip(np.split(windows, groups, 1), np.split(weight, groups), strict=True)
    result = np.concatenate([np.tensordot(part, filters, (axes, axes)) for part, filters in pairs], -1)
    return np.moveaxis(result if bias is None else result + bias, -1, 1)


def _compute_max_pool(
    x: Array, kernel_size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Array:
    if ceil_mode:
        raise TypeError("ceil_mode=True is not supported")
    kernel = np.broadcast_to(kernel_size, 2).tolist()
    return _extract_windows(x, kernel, stride or kernel, padding, dilation, -np.inf).max((-2, -1))


def _update_lstm(input_gates: Array, hidden_gates: Array, cell: Array) -> Array:
    """Return the next hidden and cell states, stacked. torch orders the gates input, forget, cell, output."""
    gates = input_gates + hidden_gates
    size = cell.shape[-1]
    activated = _compute_sigmoid(gates)
    cell = activated[..., size : 2 * size] * cell + activated[..., :size] * np.tanh(
        gates[..., 2 * size : 3 * size]
    )
    return np.array((activated[..., 3 * size :] * np.tanh(cell), cell))


def _update_gru(input_gates: Array, hidden_gates: Array, hidden: Array) -> Array:
    """Return the next hidden state. torch orders the gates reset, update, new."""
    size = hidden.shape[-1]
    activated = _compute_sigmoid(input_gates[..., : 2 * size] + hidden_gates[..., : 2 * size])
    candidate = np.tanh(input_gates[..., 2 * size :] + activated[..., :size] * hidden_gates[..., 2 * size :])
    return candidate + activated[..., size:] * (hidden - candidate)


#: Operations whose tensor arguments are broadcast and converted to a common dtype.
ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "add": lambda x, other, alpha=1: x + other if alpha == 1 else x + alpha * other,
    "sub": lambda x, other, alpha=1: x - other if alpha == 1 else x - alpha * other,
    "rsub": lambda x, other, alpha=1: other - alpha * x,
    "pow": lambda x, exponent: x**exponent,
    "clamp": _clamp_array,
    "clamp_min": lambda x, min: np.maximum(x, min),
    "clamp_max": lambda x, max: np.minimum(x, max),
    "where": lambda condition, x, other: np.where(condition, x, other),
    "mul": _create_binary(np.multiply),
    "eq": _create_binary(np.equal),
    "ne": _create_binary(np.not_equal),
    "lt": _create_binary(np.less),
    "le": _create_binary(np.less_equal),
    "gt": _create_binary(np.greater),
    "ge": _create_binary(np.greater_equal),
    **{name: _create_binary(getattr(np, name)) for name in ("maximum", "minimum", "remainder", "fmod")},
    **{
        name: _create_binary(getattr(np, name))
        for name in ("floor_divide", "logical_and", "logical_or", "bitwise_and", "bitwise_or")
    },
}
#: Elementwise operations that convert integers to float32.
FLOATING: dict[str, Callable[..., Array]] = {
    "div": _divide_array,
    "atan2": _create_binary(np.arctan2),
    "atan": _create_unary(np.arctan),
    "atanh": _create_unary(np.arctanh),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": _compute_sigmoid,
    **{
        name: _create_unary(getattr(np, name))
        for name in ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tan", "tanh")
    },
}
OPERATIONS: dict[str, Callable[..., Array]] = {
    **ELEMENTWISE,
    **FLOATING,
    **{
        name: _create_unary(getattr(np, name))
        for name in ("abs", "sign", "floor", "ceil", "round", "square", "isnan", "isfinite", "logical_not")
    },
    "neg": _create_unary(np.negative),
    "bitwise_not": _create_unary(np.invert),
    "nan_to_num": lambda x, nan=None, posinf=None, neginf=None: np.nan_to_num(
        x, True, nan or 0, posinf, neginf
    ),
    # Activations
    **{name.lower(): _create_unary(ACTIVATIONS[name]) for name in ("ReLU", "SELU", "SiLU", "Mish")},
    "elu": _compute_elu,
    "celu": lambda x, alpha=1.0: _compute_elu(x, alpha, 1.0, 1 / alpha),
    "gelu": _compute_gelu,
    "leaky_relu": lambda x, negative_slope=0.01: np.where(x > 0, x, negative_slope * x),
    "prelu": lambda x, weight: np.where(x > 0, x, weight.reshape(-1, *[1] * (x.ndim - 2)) * x),
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: _clamp_array(x, min_val, max_val),
    "relu6": lambda x: _clamp_array(x, 0, 6),
    "hardswish": lambda x: x * _clamp_array(x + 3, 0, 6) / 6,
    "log_sigmoid": lambda x: -np.logaddexp(-x, 0),
    "softplus": lambda x, beta=1.0, threshold=20.0: np.where(
        beta * x > threshold, x, np.logaddexp(beta * x, 0) / beta
    ),
    "softmax": _compute_softmax,
    "log_softmax": lambda x, dim: x - _compute_logsumexp(x, dim, True),
    # Layers
    "linear": _compute_linear,
    "matmul": _create_binary(np.matmul),
    "layer_norm": _compute_layer_norm,
    "rms_norm": _compute_rms_norm,
    "batch_norm": _compute_batch_norm,
    "conv": _convolve_array,
    "max_pool2d": _compute_max_pool,
    "update_lstm": _update_lstm,
    "update_gru": _update_gru,
    # Reductions
    **{
        name: _create_reduction(getattr(np, name))
        for name in ("sum", "mean", "amax", "amin", "argmax", "argmin", "any", "all")
    },
    "var": _compute_variance,
    "logsumexp": _compute_logsumexp,
    "cumsum": lambda x, dim: x.cumsum(dim),
    "linalg_vector_norm": _compute_norm,
    # Shapes and indexing
    "reshape": lambda x, shape: x.reshape(shape),
    "flatten": _flatten_array,
    "unflatten": lambda x, dim, sizes: x.reshape(*x.shape[:dim], *sizes, *x.shape[dim:][1:]),
    "squeeze": _squeeze_array,
    "unsqueeze": lambda x, dim: x[(*[slice(None)] * range(x.ndim + 1)[dim], None, ...)],
    "t": lambda x: x.T,
    "transpose": lambda x, dim0, dim1: x.swapaxes(dim0, dim1),
    "permute": lambda x, dims: x.transpose(dims),
    "expand": _expand_array,
    "repeat": _repeat_array,
    "roll": lambda x, shifts, dims=(): np.roll(x, shifts, _get_axes(dims)),
    "flip": lambda x, dims: np.flip(x, dims).copy(),
    "select": lambda x, dim, index: _index_axis(x, dim, int(index)),
    "slice": lambda x, dim=0, start=None, end=None, step=1: _index_axis(x, dim, slice(start, end, step)),
    "cat": lambda tensors, dim=0: np.concatenate(tensors, dim),
    "index": _index_array,
    "index_put": _index_put,
    "gather": _gather_array,
    "one_hot": _compute_one_hot,
    "masked_fill": lambda x, mask, value: np.where(np.broadcast_to(mask, x.shape), x.dtype.type(value), x),
    "cast": lambda x, dtype: x.astype(get_dtype(dtype), copy=False),
    "clone": lambda x: x.copy(),
    "copy": _copy_array,
    # These two implement writes through views, and `pack` builds a list argument.
    "take": lambda x, positions: x.take(positions),
    "put": _put_array,
    "pack": lambda *items: list(items),
}
