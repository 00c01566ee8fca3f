"""One-sided transfers of arrays between processes, over shared memory and UCX.

An `Agent` needs no launcher, and survives its peers. A `World` is a job under mpirun.
"""

from ._native import Agent, Notification, Region, Remote, Transfer
from .errors import (
    ArgumentError,
    Cancelled,
    ClosedError,
    DeviceError,
    Error,
    PeerError,
    RangeError,
    ReadOnlyError,
    ResourceError,
    Timeout,
    TokenError,
)
from .world import Window, World

__all__ = [
    "Agent",
    "ArgumentError",
    "Cancelled",
    "ClosedError",
    "DeviceError",
    "Error",
    "Notification",
    "PeerError",
    "RangeError",
    "ReadOnlyError",
    "Region",
    "Remote",
    "ResourceError",
    "Timeout",
    "TokenError",
    "Transfer",
    "Window",
    "World",
]
