"""The transports' errors."""


class TransportError(Exception):
    """A connection or a read failed. Nothing is still writing the target, which may hold part of the data."""


class TransportTimeout(TransportError):
    """The peer made no progress for the whole time-out."""


class NotApplicable(TransportError):
    """A transport does not fit this memory or this pair of hosts, so a fallback is expected."""
