"""Runs a library's step on device chunks, or on the host if the device refuses it."""
