"""Find an array's library, address, device and stream, and allocate a result of the same kind.

No array library is imported here: an array can only come from one that is loaded already.
"""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from numbasht._checks import integer
from numbasht._memo import memoised

BFLOAT16 = np.dtype([("bfloat16", "u2")])  # NumPy has no such type, so this stands for it.
# These are the driver's handles for the two default streams. Any other stream's is an address.
_LEGACY_STREAM = 1
_PER_THREAD_STREAM = 2
_LOWEST_POINTER = 4096
_TENSOR_DTYPES = {np.dtype(code).name: np.dtype(code) for code in "?BHILQbhilqefdFD"} | {"bfloat16": BFLOAT16}


# An array's kind is its shape, its dtype, and its GPU or None.
Kind = tuple[tuple[int, ...], np.dtype[Any], int | None]


class View(NamedTuple):
    """A view says where an array lies. `strides` is in bytes, or is None for C order.

    PyTorch negates and conjugates lazily, so a tensor's memory may hold other values than the tensor.
    """

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...] | None
    writable: bool = True
    negated: bool = False
    conjugated: bool = False


class Library:
    """A library knows how to read one kind of device array, and how to make more.

    This base class serves any array with the CUDA array interface. Its results are Numba's device arrays.
    """

    def ordinal(self, array: Any) -> int:
        """Return the number of the GPU that holds the array."""
        from numbasht._devices.cuda import driver

        address = array.__cuda_array_interface__["data"][0]
        return driver.ordinal_of(address) if address else driver.current_ordinal()

    def view(self, array: Any) -> View:
        interface = array.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise TypeError("device arrays with a mask are not supported; fill the masked entries with 0")
        address, read_only = interface["data"]
        shape = tuple(interface["shape"])
        dtype = np.dtype(interface["typestr"])
        # Numba's interface calls a broadcast array contiguous.
        strides = array.strides if _is_numba(array) else interface.get("strides")
        return View(address or 0, shape, dtype, _unless_contiguous(shape, strides, dtype), not read_only)

    def address(self, array: Any) -> int:
        return self.view(array).address

    def plain(self, array: Any, writable: bool = False) -> tuple[int, Kind] | None:
        """Return the address and kind if it is quick to see that the array is aligned and in C order."""
        return None

    def stream(self, array: Any) -> int:
        return int(array.__cuda_array_interface__.get("stream") or 0)

    def empty(
        self, like: Any, shape: tuple[int, ...], dtype: np.dtype[Any], stream: int, owner: object = None
    ) -> Any:
        """Return a new array on `like`'s device, for `stream` to write. `owner` keeps that stream alive."""
        from numba import cuda

        with cuda.gpus[self.ordinal(like)]:
            if _is_numba(like) and stream == self.stream(like):
                numba_stream = like.stream
            elif numba_stream := stream and cuda.external_stream(stream):
                numba_stream.owner = owner  # The result's later copies go on this stream.
            try:
                return cuda.device_array(shape, dtype, stream=numba_stream)
            except Exception as error:
                if "OUT_OF_MEMORY" not in str(error):
                    raise
                nbytes = np.prod(shape) * dtype.itemsize
                free = cuda.current_context().get_memory_info().free
                raise MemoryError(f"the result needs {nbytes} bytes of GPU memory; {free} are free") from None


class _Internal(Library):
    """numbasht's internal arrays describe themselves, so their library only passes the questions on."""

    def ordinal(self, array: InternalArray) -> int:
        return array.ordinal

    def view(self, array: InternalArray) -> View:
        return array.locate()

    def stream(self, array: InternalArray) -> int:
        return array.stream

    def empty(
        self,
        like: InternalArray,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        stream: int = 0,
        owner: object = None,
    ) -> InternalArray:
        return like.new_empty(shape, dtype)


class InternalArray:
    """This is GPU memory that numbasht passes to itself as an array, and that no user ever sees."""

    library = _Internal()
    stream = 0

    def __init__(self, view: View, ordinal: int) -> None:
        self._view = view
        self.shape = view.shape
        self.ordinal = ordinal

    def locate(self) -> View:
        return self._view

    def new_empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> InternalArray:
        raise NotImplementedError("a call on borrowed memory must be given `out`")

    def note_written(self) -> None:
        """Take note that a call has just queued its writes to this array."""


class _NumPy(Library):
    """Only `library_of_type` gives this one. Elsewhere, a host array has no library."""

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def plain(self, array: Any, writable: bool = False) -> tuple[int, Kind] | None:
        flags = array.flags
        if flags.carray if writable else flags.c_contiguous and flags.aligned:
            return array.ctypes.data, (array.shape, array.dtype, None)
        return None

    def stream(self, array: Any) -> int:
        return 0

    def empty(
        self, like: Any, shape: tuple[int, ...], dtype: np.dtype[Any], stream: int, owner: object = None
    ) -> Any:
        return np.empty(shape, dtype)


class _CuPy(Library):
    def ordinal(self, array: Any) -> int:
        return int(array.data.device_id)

    def view(self, array: Any) -> View:
        strides = None if array.flags.c_contiguous else array.strides
        return View(array.data.ptr, array.shape, array.dtype, strides)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def plain(self, array: Any, writable: bool = False) -> tuple[int, Kind] | None:
        data = array.data
        dtype = array.dtype
        if (address := data.ptr) and array._c_contiguous and not address % (dtype.itemsize or 1):
            return address, (array.shape, dtype, data.device_id)
        return None

    def stream(self, array: Any) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(array.data.device_id).ptr)

    def empty(
        self, like: Any, shape: tuple[int, ...], dtype: np.dtype[Any], stream: int, owner: object = None
    ) -> Any:
        cupy = sys.modules["cupy"]
        if (
            cupy.cuda.runtime.getDevice() == like.data.device_id
            and stream == cupy.cuda.get_current_stream().ptr
        ):
            return cupy.empty(shape, dtype)
        # Its pool keeps memory by stream, so the result must be allocated on the one that writes it.
        with like.device, self._wrapped_stream(cupy.cuda, stream, like.data.device_id):
            return cupy.empty(shape, dtype)

    @staticmethod
    def _wrapped_stream(cuda: Any, stream: int, ordinal: int) -> Any:
        if not hasattr(cuda, "ExternalStream"):
            return cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))
        # In CuPy 14 this class's constructor warns, and what `from_external` gives can destroy the stream.
        wrapped = object.__new__(cuda.ExternalStream)
        wrapped.ptr = stream
        wrapped.device_id = ordinal
        return wrapped


class _Torch(Library):
    def ordinal(self, array: Any) -> int:
        return int(array.get_device())

    def view(self, array: Any) -> View:
        dtype = torch_dtype(array)
        shape = tuple(array.shape)
        check_memory(array)
        strides = None if array.is_contiguous() else tuple(dtype.itemsize * step for step in array.stride())
        writable = not array.requires_grad
        return View(array.data_ptr(), shape, dtype, strides, writable, array.is_neg(), array.is_conj())

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def plain(self, array: Any, writable: bool = False) -> tuple[int, Kind] | None:
        if (
            array.is_cuda
            and array.layout is sys.modules["torch"].strided
            and not (array.is_nested or array.is_conj() or array.is_neg())
            and not (writable and array.requires_grad)
            and array.is_contiguous()
            and has_memory(array)
            and (address := array.data_ptr()) % array.itemsize == 0
        ):
            return address, (tuple(array.shape), _from_torch(array.dtype), array.get_device())
        return None

    def stream(self, array: Any) -> int:
        # `torch.cuda.current_stream` wraps this function, and takes ten times as long.
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(array.get_device()))

    def empty(
        self, like: Any, shape: tuple[int, ...], dtype: np.dtype[Any], stream: int, owner: object = None
    ) -> Any:
        torch = sys.modules["torch"]
        cuda = torch.cuda
        device = like.device
        try:
            if stream == self.stream(like):
                return torch.empty(shape, dtype=as_torch(dtype), device=device)
            foreign = cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)
            with cuda.stream(foreign):
                return torch.empty(shape, dtype=as_torch(dtype), device=device)
        except cuda.OutOfMemoryError as error:
            raise MemoryError(str(error)) from None


_OTHER = Library()
_CUPY = _CuPy()
_TORCH = _Torch()


def _is_numba(array: object) -> bool:
    return hasattr(array, "__cuda_ndarray__")


@memoised(64)
def as_torch(dtype: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], dtype.name)  # NumPy takes microseconds to spell a name.


@memoised(64)
def _from_torch(dtype: Any) -> np.dtype[Any]:
    if (found := _TENSOR_DTYPES.get(str(dtype).removeprefix("torch."))) is None:
        raise TypeError(f"tensors must hold booleans, integers or floats of 16 to 64 bits; got {dtype}")
    return found


def _unless_contiguous(shape: tuple[int, ...], strides: Any, dtype: np.dtype[Any]) -> tuple[int, ...] | None:
    expected = dtype.itemsize
    for size, stride in zip(shape[::-1], (strides or ())[::-1], strict=False):
        if size > 1 and stride != expected:
            return tuple(strides)
        expected *= size
    return None


def is_instance(array: object, package: str, name: str) -> bool:
    """Return whether `array` is of the class `package.name`, without importing that package."""
    # `torch.compile` refuses to test a tensor against a class with its own `__instancecheck__`, as JAX's has.
    if type(array) is np.ndarray or (package == "jax" and is_tensor(array)):
        return False
    return isinstance(array, getattr(sys.modules.get(package), name, ()))


def is_cupy(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_tensor(array: object) -> bool:
    return type(array) is not np.ndarray and isinstance(
        array, getattr(sys.modules.get("torch"), "Tensor", ())
    )


def torch_dtype(tensor: Any) -> np.dtype[Any]:
    if tensor.layout != sys.modules["torch"].strided or tensor.is_nested:
        raise TypeError(f"tensors must be dense and not nested; got layout {tensor.layout}")
    return _from_torch(tensor.dtype)


def has_memory(tensor: Any) -> bool:
    """Return whether a dense tensor's entries lie at its address. A wrapper or a lazy zero has none."""
    try:
        storage = tensor.untyped_storage()
        held = storage.data_ptr() and storage.nbytes()
    except RuntimeError:
        held = 0
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return bool(held >= (tensor.storage_offset() + span) * tensor.itemsize or not tensor.numel())


def check_memory(tensor: Any) -> None:
    if not has_memory(tensor):
        raise TypeError(
            f"tensors must hold their values in memory of their own; got a {type(tensor).__name__} whose "
            "storage is missing or was freed"
        )


def shape_of(array: Any) -> tuple[int, ...]:
    """Return the shape, even of a device array that has nothing but the CUDA array interface."""
    library = None if hasattr(array, "shape") else device_library(array)
    return tuple((library.view(array) if library else array).shape)


def device_library(array: Any) -> Library | None:
    """Return the library of a device array, or None for an array in host memory."""
    if isinstance(array, np.ndarray):
        return None
    if is_cupy(array):
        return _CUPY
    if is_tensor(array):
        if array.is_cuda:
            return _TORCH
        if array.device.type != "cpu":
            raise ValueError(f"tensors must be on the CPU or a CUDA device; got one on {array.device}")
        return None
    if isinstance(array, InternalArray):
        return array.library
    return _OTHER if hasattr(array, "__cuda_array_interface__") else None


@memoised(64)
def library_of_type(kind: type) -> Library | None:
    """Return the library for exactly this type, if its `plain` may be trusted. A subclass's may not."""
    if kind is np.ndarray:
        return _NumPy()
    if kind is getattr(sys.modules.get("cupy"), "ndarray", None):
        return _CUPY
    torch = sys.modules.get("torch")
    return _TORCH if torch and kind in (torch.Tensor, torch.nn.Parameter) else None


def host_view(array: Any) -> View:
    """Return the view of a NumPy array or a CPU tensor."""
    if not isinstance(array, np.ndarray):
        return _TORCH.view(array)
    strides = None if array.flags.c_contiguous else array.strides
    return View(array.ctypes.data, array.shape, array.dtype, strides, array.flags.writeable)


def note_written(array: Any) -> None:
    """Record that a call wrote `array`, so that PyTorch refuses a gradient that needs its old values."""
    if isinstance(array, InternalArray):
        array.note_written()
    elif is_tensor(array) and not array.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(array)


def _raw_handle(stream: Any) -> Any:
    if isinstance(stream, type | int):
        return stream
    if callable(protocol := getattr(stream, "__cuda_stream__", None)):
        return int(protocol()[1])
    # Events and pointers have the same attributes, and the driver would crash on their handles.
    if any("stream" in kind.__name__.lower() for kind in type(stream).__mro__):
        for attribute in "ptr", "cuda_stream", "native_handle", "handle":
            if hasattr(stream, attribute):
                handle = getattr(stream, attribute)
                return int(getattr(handle, "value", handle) or 0)
        return int(stream) if hasattr(stream, "__int__") else stream
    return stream


def stream_handle(stream: Any) -> int:
    """Return the handle of a CuPy, PyTorch or Numba stream, of a `__cuda_stream__`, or of a bare handle."""
    try:
        handle = integer("stream", _raw_handle(stream), 0, 2**63 - 1)
    except TypeError:
        raise TypeError(f"stream must be a CUDA stream or its integer handle; got {stream!r}") from None
    if _PER_THREAD_STREAM < handle < _LOWEST_POINTER:
        raise ValueError(f"stream must be a CUDA stream or its handle, which is an address; got {handle}")
    return 0 if handle == _LEGACY_STREAM else handle


def is_single(dtype: Any) -> bool | None:
    """Return whether the argument `dtype` asks for single precision, or None if it follows the input."""
    if dtype is None:
        return None
    try:
        is_torch = is_instance(dtype, "torch", "dtype")
        name = np.dtype(str(dtype).removeprefix("torch.") if is_torch else dtype).name
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"dtype must be float32 or float64; got {dtype!r}") from None
    if name not in ("float32", "float64", "complex64", "complex128"):
        raise ValueError(f"dtype must be float32 or float64; got {name}")
    return name in ("float32", "complex64")
