"""Has a script fork its workers. `tests.forking.environment` puts this folder on the path."""

import gc
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

# At the default threshold, collections take a third of the time of the imports.
gc.set_threshold(50_000)

# Python imports only the first module of this name, and the stand-in has one too.
others = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
if spec := PathFinder.find_spec("sitecustomize", others):
    spec.loader.exec_module(module_from_spec(spec))

# The helper processes of `multiprocessing` run with -c, and start no cluster.
if "-c" not in sys.orig_argv:
    from distributed.utils import LoopRunner

    from tests.forking import fork_workers_from_here

    create = LoopRunner.__init__

    def fork_and_create(*args, **kwargs):
        """A cluster's event loop is its first thread, so this is the last moment to fork."""
        fork_workers_from_here()
        create(*args, **kwargs)

    LoopRunner.__init__ = fork_and_create
