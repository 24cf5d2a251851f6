"""The table of everything that the plugin changes in other libraries.

Each `Patch` belongs to a `Feature`, which must be on before any of its patches is applied:

>>> import distributed.shuffle._core as p2p
>>> with ExitStack() as undo:
...     if Feature.P2P.is_on():
...         Patch.P2P_SHARD_SIZE.wrap(undo, lambda original, shards: 2 * original(shards))
...     p2p._mean_shard_size([b"abc"])
6

``python -m tests.compat.page`` generates docs/patches.md from the table.
"""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable
from contextlib import ExitStack, suppress
from enum import Enum
from types import FunctionType
from typing import Any

from dask_devbuf._compat import wrapping
from dask_devbuf._compat.targets import (
    is_installed,
    is_override,
    read,
    resolve,
    takes,
    with_version,
)

logger = logging.getLogger(__name__)

_UCXX = "distributed_ucxx.ucxx"
#: The features that start at this moment all depend on the first, and only they are undone.
_SET_UP = "the plugin's set-up on a worker"
_META = "the first device meta"
_IMPORT = "a task after its import"
_UCX = "the first use of UCX"
_POD = "the preload, in a Pod"

#: Why each feature that this process has checked is off, or None if it is on.
_problems: dict[Feature, str | None] = {}


class Feature(Enum):
    """A group of patches that are applied together or not at all.

    A row has the user's name for the feature, when it is applied, and what happens without it.
    Then come the features that it depends on, and the private names that it only reads.
    """

    # fmt: off
    WORKER = ("the worker plugin", _SET_UP, "the worker runs as one without the plugin",
        "distributed.worker:_worker_cvar", "distributed.utils:_offload_executor",
        "distributed:Worker._instances")
    TRANSFERS = "direct transfers", _SET_UP, "device data is staged through the host"
    UCX_TRANSFERS = ("direct transfers over UCX", _SET_UP, "device data is staged through the host",
        "TRANSFERS", f"{_UCXX}:multi_buffer")
    ACTORS = "queues for actors", _SET_UP, "actors' methods cannot wait for memory"
    TRIMMING = "trimming idle memory", _SET_UP, "Dask may spill or pause sooner"
    P2P = "P2P rechunk", _SET_UP, "device arrays may need `method='tasks'`"
    CUPY = "CuPy's adapters", _SET_UP, "cuDF replaces our allocator, and `fillna` may raise"
    CUDF = "cuDF's spilling", _SET_UP, "its `spill_on_demand` may raise", "CUPY"
    GRAPHS = ("device arrays in graphs", _META, "the scheduler may need a GPU",
        "distributed:Worker._instances")
    METAS = "device metas", _META, "metas are NumPy arrays"
    NUMPY = "conversion to NumPy", _META, "`np.asarray` raises"
    LOCAL = "the local schedulers' host fallback", _META, "steps that the device refuses raise"
    XARRAY = "downloads for xarray", _META, "values and writes need `to_host`"
    DASK_IMAGE = "dask-image's adapters", _META, "filters need device weights and CuPy everywhere"
    COLUMNS = ("arrays as columns", f"{_META}, or `asarray` of a frame", "assigning one may raise",
        "dask.dataframe.dask_expr._shuffle:DiskShuffle",
        "dask.dataframe.dask_expr.io.parquet:ReadParquet")
    CHOICE = "random choice", "the first use of our array backend", "its chunks may be NumPy's"
    BALANCE = ("balanced rechunks", "the first of them", "`balance=True` is ignored",
        "dask.array.rechunk:_balance_chunksizes")
    FLOX = "flox's reductions", _IMPORT, "flox may refuse device chunks"
    FLOX_MERGES = "flox's merges", _IMPORT, "flox's own code runs"
    SCIPY = "SciPy's image kernels", _IMPORT, "SciPy's own code runs"
    DASHBOARD = "the dashboard page", "the preload", "use `db.report`"
    PRELOAD = "the worker preload", "the preload", "a client must register the plugin"
    POD_DISK = "the shuffles' disk limit", _POD, "shuffles do not count against `max-spill`"
    POD_RESTARTS = "replacing closed workers", _POD, "the whole container restarts"
    UCX_LISTENERS = ("UCX's listener guard", _UCX, "no new UCX listener can start",
        f"{_UCXX}:ucxx", "distributed:Scheduler._instances", "distributed:Nanny._instances",
        "distributed:Worker._instances")
    UCX_HANDSHAKES = ("UCX's handshake guard", _UCX, "UCX may crash when a peer leaves",
        "UCX_LISTENERS")
    UCX_CLOSING = "closing a UCX cluster", "`local_cluster`", "closing may hang"
    # Only the simulated backend uses these, which are in `simulated.py`.
    SIMULATED_LINALG = "simulated linear algebra", _META, "solving raises"
    SIMULATED_XARRAY = "simulated downloads for xarray", _META, "to_numpy raises"
    SIMULATED_IMAGES = ("simulated image filters", _META, "dask-image raises", "DASK_IMAGE",
        *(f"dask_image.dispatch._dispatch_nd{x}:" for x in ("filters", "interp", "morph")))
    # fmt: on

    def __init__(self, words: str, when: str, without: str, *needs: str) -> None:
        self.words, self.when, self.without, self.needs = words, when, without, needs
        self.is_undone = when == _SET_UP

    def patches(self) -> list[Patch]:
        return [patch for patch in Patch if patch.feature is self]

    def is_on(self, root: Any = None) -> bool:
        """Whether all the targets are in place. *root* is as for `Patch.owner`."""
        return self.problem(root) is None

    def problem(self, root: Any = None) -> str | None:
        """Why the feature is off, or None. The first call checks, and logs a target that moved."""
        if self not in _problems:
            problem, is_news = self._check(root)
            # Of several threads that check at once, only the first to store its answer logs it.
            if _problems.setdefault(self, problem) is problem and is_news:
                logger.warning("dask-devbuf: %s. Without it, %s.", problem, self.without)
        return _problems[self]

    def _check(self, root: Any) -> tuple[str | None, bool]:
        """The feature's problem, and whether the user needs to be told of it."""
        for name in self.needs:
            if name.isupper() and (problem := Feature[name].problem(root)):
                return problem, False
        targets = [(p.path, p.attribute, p.parameters) for p in self.patches()]
        targets += [(name, "", "") for name in self.needs if not name.isupper()]
        for path, attribute, parameters in targets:
            name = f"{path}.{attribute}".replace(":", ".").rstrip(".")
            library = "distributed" if name[0].isupper() else name.partition(".")[0]
            if not is_installed(library):
                return f"{library} is not installed", False
            with suppress(ImportError, AttributeError, KeyError):
                owner = resolve(path, root)
                if takes(read(owner, attribute) if attribute else owner, parameters, library):
                    continue
                name += f"({parameters})"
            return f"'{self.words}' is off: {with_version(library)} has no {name}", True
        return None, False


class Patch(Enum):
    """A row has a feature, an owner, the owner's attribute that is changed, and the reason.

    An owner is a module, ``module:Class``, or a path from an object that the caller passes in,
    such as ``Worker.state``. Where we rely on a signature, the attribute is followed by the
    parameters' names, in which ``*`` stands for any text.
    """

    # fmt: off
    EXECUTE = (Feature.WORKER, "Worker", "execute(key, stimulus_id)",
        "Admit a task, and bring its spilled inputs back before it starts.")
    RUN_SPEC = (Feature.WORKER, "distributed.worker_state_machine:TaskState", "run_spec",
        "While a task runs, have it use its thread's queue, with its known steps compiled.")
    MANAGED_RESULTS = (Feature.WORKER, "Worker.memory_manager", "data",
        "Track the results that hold device memory, and on a small worker spill earlier.")
    STATE_RESULTS = (Feature.WORKER, "Worker.state", "data",
        "Replace the other reference to the results. Worker(data=) serves only new workers.")
    PAUSE_FRACTION = (Feature.WORKER, "Worker.memory_manager", "memory_pause_fraction",
        "Keep a worker paused after a failed set-up or a device fault.")
    SEND = (Feature.WORKER, "Worker.handlers", "get_data(comm, keys, who, serializers)",
        "Send by the route that the receiver names, and leave spilled results off the device.")
    CLIENT_SCATTER = (Feature.WORKER, "distributed:Client", "scatter",
        "In a task, wait for the task's device work, since Dask stores the data as it is.")
    CLIENT_GATHER = (Feature.WORKER, "distributed:Client", "_gather(*local_worker*)",
        "In a task, keep Dask from loading the worker's spilled results on the event loop.")
    MESSAGES = (Feature.WORKER, "distributed.comm.utils", "from_frames",
        "On any comm, load off the event loop the parts of a message that need device memory.")
    SERIALIZED_PARTS = (Feature.WORKER, "distributed.protocol.core",
        "merge_and_deserialize(header, frames*)", "Put off a part that needs device memory.")
    PICKLED_PARTS = (Feature.WORKER, "distributed.protocol.pickle", "loads",
        "Put off a pickled part that needs device memory.")
    FETCH = (Feature.WORKER, "distributed.worker", "get_data_from_worker(rpc, keys, worker, who*)",
        "Name a route, and keep on the host what has no room. Else two full pools can deadlock.")
    TCP_FRAMES = (Feature.TRANSFERS, "distributed.comm.tcp", "host_array(n)",
        "Receive frames straight into pooled memory.")
    UCX_HOST_FRAMES = Feature.UCX_TRANSFERS, _UCXX, "host_array(n)", "Receive into pinned memory."
    UCX_DEVICE_FRAMES = Feature.UCX_TRANSFERS, _UCXX, "device_array", "Receive into the pool."
    UCX_SYNC = (Feature.UCX_TRANSFERS, _UCXX, "synchronize_stream",
        "Skip the wait for the whole device if the frames are known to be complete.")
    ACTOR_CALLS = (Feature.ACTORS, "Worker.handlers", "actor_execute",
        "Count a running method of an actor as a holder of memory.")
    ACTOR_THREAD = (Feature.ACTORS, "Worker.executors.actor", "submit",
        "Give the method a queue. A wrapping executor would still replace Dask's own entry.")
    PROCESS_MEMORY = (Feature.TRIMMING, "Worker.monitor", "get_process_memory",
        "Give idle memory back before Dask decides to spill or pause on account of it.")
    P2P_SHARD_SIZE = (Feature.P2P, "distributed.shuffle._core", "_mean_shard_size(shards)",
        "P2P measures its shards with memoryview, which device arrays refuse.")
    CUPY_ALLOCATOR = (Feature.CUPY, "cupy.cuda", "set_allocator",
        "Keep our allocator when cuDF is imported, and notice that import.")
    CUPY_WHERE = Feature.CUPY, "cupy", "where", "Take the 0-d NumPy arrays that xarray passes."
    CUDF_SPILL_ON_DEMAND = (Feature.CUDF, "cudf.core.buffer.spill_manager",
        "set_spill_on_demand_globally", "cuDF cannot stack its callback on ours, which calls it.")
    CLIENT_GRAPHS = (Feature.GRAPHS, "distributed:Client", "_graph_to_futures",
        "Send a graph's device arrays in a form that needs no CuPy. A worker undoes its own patch.")
    COMPUTE_META = (Feature.METAS, "dask.array.utils", "compute_meta(func, *dtype, *)",
        "Work out a meta with NumPy where the device refuses a step.")
    META_FROM_ARRAY = Feature.METAS, "dask.array.utils", "meta_from_array", "As for COMPUTE_META."
    INFER_DTYPE = Feature.METAS, "dask.array.core", "apply_infer_dtype", "The same, for a dtype."
    PARTIAL_REDUCE = (Feature.METAS, "dask.array._reductions_generic", "partial_reduce",
        "Build the graph from NumPy metas if the function refuses device metas.")
    BINCOUNT = Feature.METAS, "dask.array.routines", "bincount", "As for PARTIAL_REDUCE."
    SEARCHSORTED = Feature.METAS, "dask.array.routines", "searchsorted", "As for PARTIAL_REDUCE."
    UNIQUE = Feature.METAS, "dask.array.routines", "unique", "As for PARTIAL_REDUCE."
    PARALLEL_SCAN = (Feature.METAS, "dask.array.reductions",
        "prefixscan_blelloch(func, preop, binop, x*)", "Keep the meta through flox's scans.")
    CONCATENATE = (Feature.METAS, "dask.array.core", "concatenate(seq*)",
        "Upload the host arrays among the members. concatenate_lookup could mend only the meta.")
    STACK = Feature.METAS, "dask.array.core", "stack(seq*)", "Upload the host members."
    TO_NUMPY = (Feature.NUMPY, "dask.array.core:Array", "__array__",
        "Download the chunks for numpy.asarray, and so for xarray's values and plots.")
    ASSIGN = (Feature.METAS, "dask.array.core:Array", "__setitem__",
        "Refuse to assign masked values to a device array.")
    LOCAL_TASKS = (Feature.LOCAL, "dask.local", "execute_task(key, task_info, dumps, loads*)",
        "Run every task step by step. A Callback misses nested and concurrent computations.")
    XARRAY_VALUES = (Feature.XARRAY, "xarray.core.variable", "_as_array_or_item",
        "Download a computed variable for its values.")
    XARRAY_WRITES = (Feature.XARRAY, "xarray.backends.common:ArrayWriter", "add",
        "Download a computed variable for a file.")
    IMAGE_FILTERS = (Feature.DASK_IMAGE, "dask_image.dispatch._dispatcher:Dispatcher", "__call__",
        "Put cupyx's filters in a graph by name, so that a scheduler without CuPy can load it.")
    IMAGE_WEIGHTS = (Feature.DASK_IMAGE, "dask_image.dispatch._utils",
        "check_arraytypes_compatible", "Accept NumPy weights for an image on the device.")
    FRAME_FROM_ARRAY = (Feature.COLUMNS, "dask.dataframe.io.io",
        "from_dask_array(x, columns, index, meta)", "Download arrays, and match shuffled rows.")
    ASSIGN_COLUMNS = (Feature.COLUMNS, "dask.dataframe:DataFrame", "assign",
        "Keep a Parquet frame's partitions. The results of to_host need it, so host arrays get it.")
    RANDOM_CHOICE = (Feature.CHOICE, "dask.array:random.RandomState", "choice",
        "Draw with NumPy and upload, since Dask's tasks for this method forget their backend.")
    FLOX_AGGREGATE = (Feature.FLOX, "flox.aggregations", "generic_aggregate(group_idx, array, *)",
        "Reduce groups in a kernel. Each of flox's engines refuses a device chunk.")
    FLOX_COMBINE = (Feature.FLOX_MERGES, "flox.dask", "_simple_combine(x_chunk, agg, axis*)",
        "Add up the groups' partial results in one kernel.")
    CORRELATE_1D = (Feature.SCIPY, "scipy.ndimage._filters",
        "correlate1d(input, weights, axis, output, mode, cval, origin)", "Compile a filter's pass.")
    LABEL = (Feature.SCIPY, "scipy.ndimage._measurements", "label(input, structure, output)",
        "Label a mask by its runs.")
    DASHBOARD_START = (Feature.DASHBOARD, "distributed:Scheduler", "start_http_server",
        "Add the page. Schedulers without this package could inherit a module in http.routes.")
    STARTUP_PLUGINS = (Feature.PRELOAD, "Worker", "_pending_plugins",
        "Set the plugin up after dask-cuda's plugins. plugin_add in a preload runs before them.")
    P2P_WRITE = (Feature.POD_DISK, "distributed.shuffle._disk:DiskShardsBuffer",
        "_write_frames(self, frames, id)", "Keep shuffles and spills together within the volume.")
    P2P_CLOSE = (Feature.POD_DISK, "distributed.shuffle._disk:DiskShardsBuffer", "close(self)",
        "Give a finished shuffle's share of the volume back to spills.")
    NANNY_FAREWELL = (Feature.POD_RESTARTS, "Nanny.handlers", "close_gracefully",
        "Start another worker when one closes by itself.")
    UCX_LISTENER_START = (Feature.UCX_LISTENERS, f"{_UCXX}:UCXXListener", "start(self)",
        "Hold the listener to the address that it was given.")
    UCX_LISTENER_STOP = (Feature.UCX_LISTENERS, f"{_UCXX}:UCXXListener", "stop(self)",
        "Keep the listener for a while, or UCX uses freed memory if a peer is connecting.")
    UCX_HANDSHAKE = (Feature.UCX_HANDSHAKES, "ucxx._lib_async.exchange_peer_info",
        "exchange_peer_info(endpoint*)", "Keep UCX from writing to an abandoned buffer.")
    CLUSTER_STATUS_CLOSE = (Feature.UCX_CLOSING, "Cluster._watch_worker_status_comm", "close",
        "End the read that would keep the cluster from closing. The patch goes with the cluster.")
    # Only the simulated backend uses these two.
    SCIPY_LINALG = (Feature.SIMULATED_LINALG, "dask.array.utils", "scipy_linalg_safe(func_name, *)",
        "Solve with simulated arrays where Dask would turn to cupyx. A worker undoes its own.")
    XARRAY_TO_NUMPY = (Feature.SIMULATED_XARRAY, "xarray.namedarray.pycompat", "to_numpy(data*)",
        "Download a simulated array where xarray would download CuPy's.")
    # fmt: on

    def __init__(self, feature: Feature, path: str, target: str, reason: str) -> None:
        self.feature, self.path, self.reason = feature, path, reason
        self.attribute, _, self.parameters = target.removesuffix(")").partition("(")

    def owner(self, root: Any = None) -> Any:
        """*root* is the worker, nanny or cluster at which the owner's path starts, if it does."""
        return resolve(self.path, root)

    def get(self, root: Any = None) -> Any:
        return read(self.owner(root), self.attribute)

    def set(self, value: object, root: Any = None) -> None:
        setattr(self.owner(root), self.attribute, value)

    def replace(self, undo: ExitStack, value: object, root: Any = None) -> None:
        """Set the attribute until *undo* closes."""
        wrapping.put(undo, wrapping.entries_of(self.owner(root)), self.attribute, value)

    def wrap(
        self,
        undo: ExitStack,
        wrapper: Callable[..., Any],
        root: Any = None,
        *,
        defer: Callable[..., object] = operator.call,
    ) -> None:
        """Until *undo* closes, have each call go to ``wrapper(original, ...)``.

        A caller that looked the name up earlier still reaches *wrapper* after that, until
        *defer* runs the callback that it is given.
        """
        self.replace(undo, wrapping.forwarder(undo, self.get(root), wrapper, defer), root)

    def wrap_everywhere(self, undo: ExitStack, wrapper: Callable[..., Any]) -> None:
        """Like `wrap`, but it also reaches the modules that import the function by name.

        The function's own code is exchanged, so the order of imports does not matter.
        """
        func = self.get()
        # Modules that imported the function earlier bypass a wrapper that another tool has set.
        while is_override(func, self.path.partition(".")[0]) and hasattr(func, "__wrapped__"):
            func = func.__wrapped__
        if type(func) is not FunctionType or func.__closure__:
            # Only the code of a plain function can be exchanged.
            self.wrap(undo, wrapper)
        else:
            wrapping.exchange_code(undo, func, wrapper)
