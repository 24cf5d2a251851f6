"""Reads ``np.seterr`` and Python's warning filters, since a kernel cannot raise or warn itself."""

from __future__ import annotations

import sys
import warnings

import numpy as np

#: The report's reason for steps that were left to NumPy so that it could raise.
WARNING_IS_ERROR = "a warning may be an error"


def reports_errors() -> bool:
    """Whether ``np.seterr`` asks for more than a warning."""
    return not {"warn", "ignore"}.issuperset(np.geterr().values())


def may_be_error(category: type[Warning]) -> bool:
    """Whether a filter makes an error of this *category*, for some message or some module."""
    if getattr(sys.flags, "context_aware_warnings", False):
        return True  # The filters of this context cannot be read.
    for action, message, kind, module, line in warnings.filters:
        if issubclass(category, kind) and (action == "error" or not (message or module or line)):
            return action == "error"
    return getattr(warnings, "defaultaction", None) == "error"


def warnings_raise(*kinds: str) -> bool:
    """Whether ``np.seterr`` warns of any of these *kinds*, and a filter may make that an error."""
    if not may_be_error(RuntimeWarning):
        return False
    return any(action == "warn" for kind, action in np.geterr().items() if kind in kinds)
