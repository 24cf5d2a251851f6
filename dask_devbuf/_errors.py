"""The exceptions that users can catch."""


class OutOfDeviceMemory(MemoryError):
    """An allocation does not fit under ``pool_limit``, even after spilling."""
