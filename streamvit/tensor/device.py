"""Casts, rearrangements and kernels in torch, on a GPU or its CPU device. The bits equal NumPy's.

The host only reads, in the source's own order, into one half of a pinned buffer. Meanwhile the
other half is on its way to the device, or being worked on there.
"""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import cycle
from math import inf, prod
from queue import SimpleQueue
from typing import Any

import numpy as np

from streamvit.errors import Error, ExternalError, TransientError, UsageError, require
from streamvit.io.workspace import Buffer, Workspace, allocate
from streamvit.tensor import boxes
from streamvit.tensor.arrays import Array, Cast, Flattened, Joined, Strided, leaves_of
from streamvit.tensor.computed import Computed, is_computed
from streamvit.tensor.dtypes import DType
from streamvit.tensor.kernels import QUIET_NAN, CastOverflowError
from streamvit.tensor.operations import TorchOperations, Values

# A piece takes at most 40 bytes an element on the device, and a slab 4 MiB. With one of each in
# every stream, that is under 200 MiB.
_PIECE = 1 << 20
_STREAMS = 4
# To compute a view's gaps as well may take so many times its own elements.
_WIDEST_SPAN = 4
_CARRIERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}

# torch raises RuntimeError for nearly all of a GPU's faults. ROCm is "cuda" to it, and says "HIP".
_OF_A_GPU = re.compile("CUDA|HIP|NVIDIA")
_PASSING = re.compile("out of memory|busy or unavailable")
_OF_THE_BUILD = re.compile("no kernel image|invalid device function|NoBinaryForGpu|driver")


class Device:
    def __init__(self, name: Any) -> None:
        self.torch = torch = require("torch", "torch", f"The device {name}")
        self.device = _available(torch, "cpu" if name is None else name)
        self.is_cuda = self.device.type == "cuda"
        # Other accelerators lack some types or kernels, and so get finished values.
        self._working = self.device if self.is_cuda else torch.device("cpu")
        self.operations = TorchOperations(torch, self._working)
        self._runtime = torch.cuda if self.is_cuda else torch.cpu
        self._streams: SimpleQueue[Any] = SimpleQueue()
        for _ in range(_STREAMS):
            self._streams.put(None)
        if self.is_cuda:
            # CUDA starts at its first real call. That must come before a run measures its memory,
            # and before it writes anything for a GPU that cannot work.
            with self._in_use():
                torch.ones(1, device=self.device).half().item()

    def allocate(self, size: int) -> Buffer:
        """Allocate host memory that the device can copy without the processor.

        For a GPU, torch rounds it up to a power of two, and all of that is resident at once.
        """
        if not self.is_cuda:
            return allocate(size)
        with self._in_use():
            pinned = self.torch.empty(size, dtype=self.torch.uint8, device="cpu", pin_memory=True)
        return np.asarray(pinned)

    def empty(self, shape: boxes.Shape, dtype: DType) -> Any:
        if not hasattr(self.torch, dtype):
            raise Error(
                f"torch {self.torch.__version__} has no {dtype}. Upgrade it, or use numpy()."
            )
        with self._in_use():
            return self.torch.empty(shape, dtype=getattr(self.torch, dtype), device=self.device)

    def empty_like(self, tensor: Any) -> Any:
        with self._in_use():
            return self.torch.empty_like(tensor, device=self.device)

    def read(self, array: Array, out: Buffer, workspace: Workspace) -> None:
        """Read an array into a contiguous buffer. Each thread gets a stream of its own."""
        if _is_plain(array):
            array.read(out, workspace)
            return
        stream = self._streams.get()
        try:
            with self._in_use():
                stream = stream or self._new_stream()
                with self._runtime.stream(stream):
                    bits = self._wrap(out)
                    result = self.empty_like(bits)
                    self.fill(array, result, workspace)
                    bits.copy_(result)
        finally:
            self._streams.put(stream)

    def fill(self, array: Array, out: Any, workspace: Workspace) -> None:
        """Fill a torch tensor of the array's shape and width, which is on this device."""
        size = len(workspace.memory) * 3 // 8 // 64 * 64
        halves, rest = workspace.carve((2, size), np.dtype(np.uint8))
        capacity = min(_PIECE, size // max(each.dtype.size for each in leaves_of(array)))
        # As long as they can be on the fast axis, so as to read few gaps.
        pieces = boxes.cover(boxes.whole(array.shape), capacity, array.fast_axis, capacity)
        uploads: deque[Any] = deque()
        with self._in_use(), self.torch.inference_mode():
            overflowed = self.torch.zeros((), dtype=self.torch.bool, device=self._working)
            try:
                for half, box in zip(cycle(halves), pieces):
                    if len(uploads) == len(halves):
                        uploads.popleft().synchronize()
                    piece = _Piece(self, half, rest, overflowed)
                    out[boxes.as_index(box)].copy_(piece.evaluate(array.crop(box)).view(out.dtype))
                    uploads.append(self._mark())
            finally:
                self.wait()  # Before the buffers have another use.
            if overflowed.item():
                raise CastOverflowError(inf)

    def wait(self) -> None:
        """Wait until the device has done all that this thread has given it."""
        with self._in_use():
            self._mark().synchronize()

    def upload(self, bits: Buffer) -> Any:
        return self._wrap(bits).to(self._working, non_blocking=True)

    def _wrap(self, bits: Buffer) -> Any:
        return self.torch.from_numpy(bits.view(_CARRIERS[bits.itemsize]))

    def _new_stream(self) -> Any:
        return self._runtime.Stream(self.device) if self.is_cuda else self._runtime.Stream()

    def _mark(self) -> Any:
        """Record an event that comes once all that the stream has been given is done."""
        event = self._runtime.Event()
        event.record(self._runtime.current_stream(self._working))
        return event

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        try:
            with self.torch.cuda.device(self.device) if self.is_cuda else nullcontext():
                yield
        except RuntimeError as error:
            if not (self.is_cuda and _OF_A_GPU.search(str(error))):
                raise
            raise _failure(self.device, error) from error


def _failure(device: Any, error: RuntimeError) -> Error:
    reason = str(error).strip().splitlines()[0].partition(". ")[0]
    failed = f"The device {device} failed: {reason}."
    if _PASSING.search(reason):
        return TransientError(f"{failed} Free it, or choose another.", kind="memory")
    # No second try helps. After most other faults, this process cannot use the GPU again.
    remedy = "Install a torch that suits it and its driver"
    if not _OF_THE_BUILD.search(reason):
        remedy = "Run again in a new process"
    return ExternalError(
        f"{failed} {remedy}, or use the CPU, which gives the same values.", kind="unsupported"
    )


@dataclass
class _Piece:
    device: Device
    pinned: Buffer  # What is left of its half of the pinned buffer.
    workspace: Workspace
    overflowed: Any  # A flag on the device, as to ask for it there and then would stall the host.

    def evaluate(self, array: Array) -> Any:
        """Return the array's bits on the device, as integers."""
        match array:
            case Joined(members, axis):
                return self.device.torch.cat([self.evaluate(member) for member in members], axis)
            case Cast(inner, dtype):
                return self._cast(self.evaluate(inner), inner.dtype, dtype)
            case Computed():
                return self._computed(array)
            case Strided(Flattened(inner), _, shape, strides, offset) if is_computed(inner):
                span = boxes.span_of(shape, strides)
                if 0 < span <= _WIDEST_SPAN * prod(shape):
                    run = boxes.boxes_of_run(inner.shape, offset, offset + span)
                    flat = [self.evaluate(inner.crop(box)).reshape(-1) for box in run]
                    return self.device.torch.cat(flat).as_strided(shape, strides)
            case Strided(shape=shape, strides=strides):
                order = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
                stored = self._upload(array.permute(order))
                return stored.permute([order.index(axis) for axis in range(len(shape))])
        return self._upload(array)

    def _computed(self, array: Computed) -> Any:
        xp, kernel = self.device.operations, array.kernel
        carrier, result = getattr(xp, _CARRIERS[array.dtype.size]), None
        for piece in array.pieces():
            inputs = [self._values(each) for each in kernel.inputs(piece)]
            with np.errstate(all="ignore"):
                values = kernel.compute(piece, inputs, xp)
            # Which NaN arithmetic gives depends on the processor, so the host's is taken.
            if values.is_floating_point() and values.isnan().any():
                break
            if result is None:  # Only now, so that a chain of kernels holds one at a time.
                result = xp.empty(boxes.shape_of(array.box), carrier)
            bits = values.view(carrier)[boxes.shared_index(piece, array.box)]
            result[boxes.shared_index(array.box, piece)] = bits
        else:
            if result is not None:
                return result.permute(array.axes)
        return self._upload(array)

    def _values(self, array: Array) -> Values:
        """Return the array's values on the device, in the types that `computed.load` gives."""
        dtype = array.dtype.value if array.dtype.is_in_numpy else array.dtype.carrier.name
        return self.evaluate(array).contiguous().view(getattr(self.device.torch, dtype))

    def _upload(self, array: Array) -> Any:
        count, size = prod(array.shape), array.dtype.size
        start = len(self.pinned) % size  # Its end is aligned, and arrays may differ in width.
        if start + count * size <= len(self.pinned):
            memory, self.pinned = self.pinned[start:], self.pinned[start + count * size :]
        else:  # A kernel's inputs may be larger than its result.
            memory = allocate(count * size)
        bits = memory[: count * size].view(array.dtype.carrier).reshape(array.shape)
        array.read(bits, self.workspace)
        return self.device.upload(bits)

    def _cast(self, bits: Any, old: DType, new: DType) -> Any:
        torch = self.device.torch
        values = bits.view(getattr(torch, old))
        # On the CPU, torch takes float64 to 16 bits by way of float32. So must every device.
        single = values.float() if old is DType.FLOAT64 else values
        result = single.to(getattr(torch, new))
        self.overflowed.logical_or_((result.isinf() & ~values.isinf()).any())
        result = result.view(getattr(torch, _CARRIERS[new.size]))
        return result.masked_fill_(values.isnan(), QUIET_NAN[new])


def _is_plain(array: Array) -> bool:
    """Is there nothing to do but copy it?"""
    if isinstance(array, Joined):
        return all(map(_is_plain, array.members))
    return isinstance(array, Strided) and array.is_contiguous and not is_computed(array)


def _available(torch: Any, name: Any) -> Any:
    try:
        device = torch.device(name)
        if device.type != "cuda":
            return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError):
        raise UsageError(f"torch has no device {name!r} here. Name one such as 'cuda:0'.") from None
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count <= (device.index or 0):
        if not torch.backends.cuda.is_built():
            cause = f"torch {torch.__version__} is built without CUDA"
        else:
            cause = f"torch finds {count} GPUs"
        raise UsageError(
            f"There is no device {device}: {cause}. Use the CPU, which gives the same values, or "
            "check the build of torch, the driver and CUDA_VISIBLE_DEVICES."
        )
    # Each thread has a current GPU of its own, so the caller's is fixed here.
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
