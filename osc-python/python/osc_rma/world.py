"""A job under mpirun, mpiexec or srun, and its windows as NumPy arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self

import numpy as np
import numpy.typing as npt

from . import _native
from .errors import ArgumentError

Op = Literal["sum", "product", "min", "max", "and", "or", "xor", "replace", "no_op"]


class _Memory:
    """The base of a window's array, which keeps the window's memory mapped."""

    def __init__(self, window: _native.Window, size: int) -> None:
        self.window = window
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (window.address(), False)}


class Window:
    """An array on each rank, which all can reach. Offsets count elements.

    Operations need an epoch: `lock`, `lock_all` or `fence`. Each returns once it is done with its arrays,
    and an update has reached its target after a `flush` or the end of the epoch.
    """

    array: npt.NDArray[Any]
    """This rank's part."""

    def __init__(self, window: _native.Window, length: int, dtype: np.dtype[Any]) -> None:
        self._window = window
        self.array = np.asarray(_Memory(window, length * dtype.itemsize)).view(dtype) if length else np.empty(0, dtype)

    @contextmanager
    def lock(self, target: int, *, exclusive: bool = True) -> Iterator[Self]:
        """Hold a lock on one rank."""
        self._window.lock(target, exclusive)
        try:
            yield self
        finally:
            self._window.unlock(target)

    @contextmanager
    def lock_all(self) -> Iterator[Self]:
        """Hold a shared lock on every rank."""
        self._window.lock(None, False)
        try:
            yield self
        finally:
            self._window.unlock(None)

    def fence(self) -> None:
        """Complete all ranks' operations and let the next ones begin, on all ranks together."""
        self._window.fence()

    def flush(self, target: int | None = None) -> None:
        """Complete this process's operations on one rank, or on all."""
        self._window.flush(target)

    def put(self, data: npt.ArrayLike, target: int, offset: int = 0) -> None:
        """Store `data` in the part of `target`."""
        self._window.execute((self._elements(data), None), None, (target, offset))

    def get(self, into: npt.NDArray[Any], target: int, offset: int = 0) -> None:
        """Fill `into` from the part of `target`."""
        if into.dtype != self.array.dtype:
            raise ArgumentError(f"the array holds {into.dtype}, and the window {self.array.dtype}")
        self._window.execute((None, into), None, (target, offset))

    def accumulate(self, op: Op, data: npt.ArrayLike, target: int, offset: int = 0) -> None:
        """Combine `data` into the part of `target`, each element atomically."""
        self._window.execute((self._elements(data), None), (op, str(self.array.dtype)), (target, offset))

    def get_accumulate(self, op: Op, data: npt.ArrayLike, target: int, offset: int = 0) -> npt.NDArray[Any]:
        """Do as `accumulate` does, and return the values that it replaces."""
        elements = self._elements(data)
        old = np.empty_like(elements)
        self._window.execute((elements, old), (op, str(self.array.dtype)), (target, offset))
        return old

    def free(self) -> None:
        """Free it, on all ranks together. `array` keeps its values."""
        self._window.free()

    def _elements(self, data: npt.ArrayLike) -> npt.NDArray[Any]:
        if isinstance(data, np.ndarray) and data.dtype != self.array.dtype:
            raise ArgumentError(f"the array holds {data.dtype}, and the window {self.array.dtype}")
        return np.ascontiguousarray(data, self.array.dtype)


class World:
    """The ranks that a launcher has started, or this process alone.

    Leaving its `with` block finalizes it. Leaving by an exception ends the job: the other ranks get a `PeerError`.
    """

    def __init__(self) -> None:
        self._world = _native.World()
        self.rank, self.size = self._world.rank, self._world.size

    def allocate(self, length: int, dtype: npt.DTypeLike = np.float64) -> Window:
        """Make a window in which this rank has `length` zeros, on all ranks together."""
        dtype = np.dtype(dtype)
        if dtype.hasobject or not dtype.itemsize or length < 0:
            raise ArgumentError(f"a window cannot hold {length} x {dtype}")
        return Window(self._world.allocate(length * dtype.itemsize, dtype.itemsize), length, dtype)

    def barrier(self) -> None:
        """Wait for all ranks. It completes no operation."""
        self._world.barrier()

    def finalize(self) -> None:
        """Complete all operations and shut down, on all ranks together."""
        self._world.finalize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.finalize()
        else:
            self._world.abandon()
