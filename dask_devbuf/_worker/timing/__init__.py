"""Measures where a worker's time goes, for the report."""
