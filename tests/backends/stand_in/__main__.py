"""Runs Python, with the given arguments, on the stand-in."""

import os
import sys

from tests.backends.stand_in import HERE, environment

kernels = HERE.parents[2] / ".stand_in_cache"
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment(kernels))
