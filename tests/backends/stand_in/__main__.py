"""Runs Python, with the given arguments, on the stand-in.

Its own options come first: ``--counting``, and ``--device-size=80GiB``.
"""

import os
import sys

from dask.utils import parse_bytes

from tests.backends.stand_in import environment

arguments, options = sys.argv[1:], {}
while arguments:
    if arguments[0] == "--counting":
        options["counting"] = True
    elif arguments[0].startswith("--device-size="):
        options["device_bytes"] = parse_bytes(arguments[0].partition("=")[2])
    else:
        break
    del arguments[0]

os.execve(sys.executable, [sys.executable, *arguments], environment(**options))
