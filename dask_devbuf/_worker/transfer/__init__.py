"""Moves results between workers."""
