"""Torch's tensor layout, a flat storage with an offset, a shape and strides, read with NumPy."""

from collections.abc import Sequence

import numpy as np

#: By the name of the storage's class in a pickle.
STORAGE_DTYPES = {
    "BoolStorage": np.dtype("?"),
    "ByteStorage": np.dtype("u1"),
    "CharStorage": np.dtype("i1"),
    "ShortStorage": np.dtype("i2"),
    "IntStorage": np.dtype("i4"),
    "LongStorage": np.dtype("i8"),
    "HalfStorage": np.dtype("f2"),
    "FloatStorage": np.dtype("f4"),
    "DoubleStorage": np.dtype("f8"),
}


def create_storage_view(
    storage: bytes, dtype: np.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> np.ndarray:
    """Return a read-only view of `storage`. NumPy raises an exception if it would exceed the buffer.

    Args:
        storage: The raw bytes.
        dtype: The type of the elements.
        offset: The index of the first element.
        shape: The tensor's shape.
        strides: The step along each axis, in elements.
    """
    byte_strides = [dtype.itemsize * stride for stride in strides]
    return np.ndarray(shape, dtype, storage, dtype.itemsize * offset, byte_strides)


def decode_bfloat16(bits: np.ndarray) -> np.ndarray:
    """Return the float32 values of the uint16 array `bits`. A bfloat16 is the upper half of a float32."""
    return np.asarray(bits.astype(np.uint32) << np.uint32(16)).view(np.float32)
