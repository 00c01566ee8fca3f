"""The forms of a list's offsets and sizes that the native module leaves to NumPy."""

import numpy as np
import numpy.typing as npt

from .errors import ArgumentError


def plain(values: npt.ArrayLike, name: str) -> int | npt.NDArray[np.int64]:
    """Return an int, or an array of int64 in one dimension."""
    array = np.asarray(values)
    if array.ndim > 1:
        raise ArgumentError(f"{name} has {array.ndim} dimensions, and not one")
    if array.size and array.dtype.kind not in "iu":
        raise ArgumentError(f"{name} holds {array.dtype}, and not integers of up to 64 bits")
    return int(array) if array.ndim == 0 else array.astype(np.int64)
