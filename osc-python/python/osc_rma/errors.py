"""The package's exceptions."""


class Error(Exception):
    """The base of all the others."""


class ArgumentError(Error, ValueError):
    """An argument or a setting is not valid. Nothing has changed."""


class RangeError(Error, IndexError):
    """A piece, an offset or a rank is out of bounds. Nothing has changed."""


class ReadOnlyError(Error, PermissionError):
    """The memory is read-only. Nothing has changed."""


class TokenError(Error):
    """Some bytes are not a token, or the region has been revoked."""


class PeerError(Error, ConnectionError):
    """A peer has died, stopped or been cut off. An agent goes on with its other peers; a job cannot."""


class Timeout(Error, TimeoutError):
    """A wait's time has passed. The transfer goes on until it is cancelled."""


class Cancelled(Error):
    """The transfer was cancelled."""


class ResourceError(Error):
    """The system refused memory, descriptors or a thread, or the peer has too many notifications."""


class DeviceError(Error):
    """A GPU or its driver has failed or is missing, here or at the peer."""


class ClosedError(Error):
    """The agent is closed, or the world has ended."""
