"""The records in which flox passes chunks between the steps of a grouped scan."""

from __future__ import annotations

#: The fields that lead to the values. The labels beside them stay on the host.
_FIELDS = {"AlignedArrays": ("array",), "ScanState": ("state", "result")}


def scan_fields(value: object) -> tuple[str, ...]:
    """The names of the fields of *value* that lead to arrays, if it is one of flox's records."""
    kind = type(value)
    return _FIELDS.get(kind.__name__, ()) if kind.__module__ == "flox.aggregations" else ()
