"""Convert callers' arrays to the dtype and layout that kernels take, without a copy where possible."""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import tvm_ffi

from .errors import Error, cause
from .strings import as_objects, encoded

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# As in TensorFlow, strings are objects of `bytes`.
STRING = np.dtype(object)
_HALVES = ("float16", "bfloat16")
_HOST_DEVICES = (tvm_ffi.DLDeviceType.kDLCPU, tvm_ffi.DLDeviceType.kDLCUDAHost)


def numpy_dtype(name: Any) -> np.dtype:
    return STRING if str(name) == "string" else np.dtype(name)


def dtype_name(dtype: np.dtype) -> str:
    return "string" if dtype == STRING else dtype.name


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def is_whole(dtype: np.dtype) -> bool:
    return dtype.kind in "biu"


def is_on_device(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in _HOST_DEVICES


def to_numpy(value: Any, what: str) -> np.ndarray:
    """Return any host array as a NumPy array over the same memory."""
    if is_on_device(value):
        raise Error(f"{what} is on a GPU, but this computation runs on the CPU")
    try:
        if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
            return np.asarray(value)
        try:
            return np.from_dlpack(value)
        except (RuntimeError, BufferError):
            return np.asarray(_Bfloat16Memory(value)).view(BFLOAT16)
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        raise Error(f"{what} is not an array that can be read: {cause(error)}") from error


class _Bfloat16Memory:
    """A uint16 view of bfloat16 memory, which NumPy's DLPack import rejects."""

    def __init__(self, value: Any) -> None:
        self.tensor = tvm_ffi.from_dlpack(value)
        if str(self.tensor.dtype) != "bfloat16":
            raise TypeError(f"its dtype is {self.tensor.dtype}")
        self.__array_interface__ = {
            "version": 3,
            "typestr": np.dtype(np.uint16).str,
            "shape": tuple(self.tensor.shape),
            "strides": tuple(2 * stride for stride in self.tensor.strides),
            "data": (self.tensor.data_ptr(), False),
        }


def conform(value: Any, dtype: np.dtype, what: str) -> np.ndarray:
    """Return a contiguous array of `dtype`. Floats cast to other floats, and integers to any type that holds them."""
    if dtype == STRING:
        return np.fromiter(encoded(array := as_objects(value), what), object, array.size).reshape(array.shape)
    array = to_numpy(value, what)
    with np.errstate(over="ignore"):
        if array.dtype != dtype and not _may_cast(array, dtype, literal=not hasattr(value, "dtype")):
            why = ", which cannot be cast safely" if is_whole(array.dtype) else ""
            raise Error(f"{what} must have dtype {dtype.name}, but has {array.dtype.name}{why}")
        return np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED"])


def _may_cast(array: np.ndarray, dtype: np.dtype, *, literal: bool) -> bool:
    if is_float(dtype) and (is_float(array.dtype) or (literal and is_whole(array.dtype))):
        return True
    if literal and array.size == 0:
        return True
    # uint16 also carries the raw bits of half precision, so a numeric cast would mislead.
    if not is_whole(array.dtype) or dtype.kind == "b" or (array.dtype == np.uint16 and dtype.name in _HALVES):
        return False
    return np.can_cast(array.dtype, dtype) or np.array_equal(array.astype(dtype), array)


def as_argument(array: np.ndarray) -> Any:
    """Wrap a contiguous array for TVM's calling convention."""
    if array.dtype.type is ml_dtypes.bfloat16:
        array = array.view(np.uint16)
    if array.size == 0:
        # NumPy gives an empty array strides that TVM takes for a strided view.
        strides = [array.itemsize * math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
        return np.ndarray(array.shape, array.dtype, bytearray(array.itemsize), strides=strides)
    # Only versioned DLPack can describe read-only memory.
    return array if array.flags.writeable else tvm_ffi.from_dlpack(array.__dlpack__(max_version=(1, 0)))


def trial_shape(shape: Sequence[int | None], length: int = 128) -> tuple[int, ...]:
    """Pick a shape for a run without data. A dynamic batch is 1; other dynamic dimensions divide by common strides."""
    return tuple(size if size is not None else length if axis else 1 for axis, size in enumerate(shape))
