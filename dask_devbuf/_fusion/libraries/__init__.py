"""Replacements for functions that flox and SciPy call from inside a step."""
