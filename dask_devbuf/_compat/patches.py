"""The table of everything that the plugin changes in other libraries.

The tests pin each on the oldest and the newest Dask.
"""

from __future__ import annotations

import functools
import importlib
import operator
from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum
from types import FunctionType
from typing import Any

_ABSENT = object()
_TARGET = "_devbuf_target"
_UCXX = "distributed_ucxx.ucxx"


class Patch(Enum):
    """Each is an owner and one of its names.

    An owner is a module, or a path that starts at an object which is passed in.
    """

    # Admit a task, and bring its inputs back before it starts.
    EXECUTE = "Worker", "execute"
    # Run a task on its queue, with its known steps compiled.
    RUN_SPEC = "TaskState", "run_spec"
    # Count a running method of an actor as a holder of memory, and give it a queue.
    ACTOR_CALLS = "Worker.handlers", "actor_execute"
    ACTOR_THREAD = "Worker.executors.actor", "submit"
    # Keep track of the results that hold device memory. Worker(data=) is for new workers only.
    MANAGED_RESULTS = "Worker.memory_manager", "data"
    STATE_RESULTS = "Worker.state", "data"
    # Give idle memory back before Dask decides to spill or pause on account of it.
    PROCESS_MEMORY = "Worker.monitor", "get_process_memory"
    # Keep a worker paused whose set-up has failed.
    PAUSE_FRACTION = "Worker.memory_manager", "memory_pause_fraction"
    # Add to the heartbeat.
    METRICS = "Worker", "metrics"
    # From a preload, be set up after dask-cuda's plugins.
    STARTUP_PLUGINS = "Worker", "_pending_plugins"
    # From a preload, add the page before Bokeh reads its list. This is never undone.
    DASHBOARD_START = "Scheduler", "start_http_server"
    # Choose the route of a transfer, on both sides.
    SEND = "Worker.handlers", "get_data"
    FETCH = "distributed.worker", "get_data_from_worker"
    # In a task, Dask stores scattered data as it is. Wait for the work that is pending on it.
    CLIENT_SCATTER = "Client", "scatter"
    # In a task, Dask reads its worker's results on the loop. Keep it from the spilled ones.
    CLIENT_GATHER = "Client", "_gather"
    # Receive frames straight into pooled memory.
    TCP_FRAMES = "distributed.comm.tcp", "host_array"
    UCX_HOST_FRAMES = _UCXX, "host_array"
    UCX_DEVICE_FRAMES = _UCXX, "device_array"
    # Do not wait for the whole device before moving frames that are known to be complete.
    UCX_SYNC = _UCXX, "synchronize_stream"
    # Keep UCX from using memory that has been freed. These three are never undone.
    UCX_HANDSHAKE = "ucxx._lib_async.exchange_peer_info", "exchange_peer_info"
    UCX_LISTENER_START = "UCXXListener", "start"
    UCX_LISTENER_STOP = "UCXXListener", "stop"
    # End the read that a closing local cluster waits for. It goes with that cluster.
    CLUSTER_STATUS_CLOSE = "Cluster._watch_worker_status_comm", "close"
    # Put off loading the parts of a message that need device memory, to load them off the loop.
    TCP_MESSAGES = "distributed.comm.tcp", "from_frames"
    WEBSOCKET_MESSAGES = "distributed.comm.ws", "from_frames"
    UCX_MESSAGES = _UCXX, "from_frames"
    SERIALIZED_PARTS = "distributed.protocol.core", "merge_and_deserialize"
    PICKLED_PARTS = "distributed.protocol.pickle", "loads"
    # P2P takes a memoryview of its shards to learn their size, which device arrays refuse.
    P2P_SHARD_SIZE = "distributed.shuffle._core", "_mean_shard_size"
    # In a Pod, keep shuffles and spills together within the volume.
    P2P_WRITE = "DiskShardsBuffer", "_write_frames"
    P2P_CLOSE = "DiskShardsBuffer", "close"
    # In a Pod, start another worker when one closes by itself.
    NANNY_FAREWELL = "Nanny.handlers", "close_gracefully"
    # Pickle CuPy arrays of any dtype through pinned memory. The name is their type.
    CUPY_PICKLES = "copyreg", "dispatch_table"
    # Keep our allocator when cuDF is imported, and notice that it has been.
    CUPY_ALLOCATOR = "cupy.cuda", "set_allocator"
    # Let cuDF spill under our callback, since it refuses to add its own to that.
    CUDF_SPILL_ON_DEMAND = "cudf.core.buffer.spill_manager", "set_spill_on_demand_globally"
    # Take the 0-d NumPy arrays of xarray's fillna and rolling.
    CUPY_WHERE = "cupy", "where"
    # Send the device arrays of a graph in a form that the scheduler loads with no GPU.
    CLIENT_GRAPHS = "Client", "_graph_to_futures"
    # Reduce the groups of a device chunk, which each of flox's engines refuses.
    FLOX_AGGREGATE = "flox.aggregations", "generic_aggregate"
    # Add up the groups' partial results in one kernel.
    FLOX_COMBINE = "flox.dask", "_simple_combine"
    # Compile the passes of SciPy's separable filters.
    CORRELATE_1D = "scipy.ndimage._filters", "correlate1d"
    # Label a mask by its runs.
    LABEL = "scipy.ndimage._measurements", "label"
    # Work out a meta or a dtype with NumPy where the device refuses a step.
    COMPUTE_META = "dask.array.utils", "compute_meta"
    META_FROM_ARRAY = "dask.array.utils", "meta_from_array"
    INFER_DTYPE = "dask.array.core", "apply_infer_dtype"
    PARTIAL_REDUCE = "dask.array._reductions_generic", "partial_reduce"
    BINCOUNT = "dask.array.routines", "bincount"
    SEARCHSORTED = "dask.array.routines", "searchsorted"
    UNIQUE = "dask.array.routines", "unique"
    # Keep the meta through a parallel scan, such as flox's.
    PARALLEL_SCAN = "dask.array.reductions", "prefixscan_blelloch"
    # Upload the host arrays that are joined to device arrays.
    CONCATENATE = "dask.array.core", "concatenate"
    STACK = "dask.array.core", "stack"
    # Download the chunks for numpy.asarray, and so for xarray's values and plots.
    TO_NUMPY = "Array", "__array__"
    # Download a variable that has been computed, for its values or for a file.
    XARRAY_VALUES = "xarray.core.variable", "_as_array_or_item"
    XARRAY_WRITES = "ArrayWriter", "add"
    # Refuse to assign masked values to a device array.
    ASSIGN = "Array", "__setitem__"
    # Under our backend, make the older kind of random choice with NumPy, and upload it.
    RANDOM_CHOICE = "RandomState", "choice"
    # Give tasks on the threaded and the synchronous scheduler the host fallback.
    LOCAL_TASKS = "dask.local", "execute_task"
    # Download an array that becomes columns of pandas, and find its index after a shuffle.
    FRAME_FROM_ARRAY = "dask.dataframe.io.io", "from_dask_array"
    # Keep the partitions of a frame that is given an array as a column.
    ASSIGN_COLUMNS = "DataFrame", "assign"
    # Solve with simulated arrays where Dask would turn to cupyx.
    SCIPY_LINALG = "dask.array.utils", "scipy_linalg_safe"
    # Download a simulated array where xarray would download CuPy's.
    XARRAY_TO_NUMPY = "xarray.namedarray.pycompat", "to_numpy"
    # Name cupyx's filters in a graph, so that a scheduler without CuPy can load it.
    IMAGE_FILTERS = "Dispatcher", "__call__"
    # Accept NumPy weights for an image on the device.
    IMAGE_WEIGHTS = "dask_image.dispatch._utils", "check_arraytypes_compatible"

    def __init__(self, path: str, attribute: str) -> None:
        self.path = path
        self.attribute = attribute

    def owner(self, root: Any = None) -> Any:
        if root is None:
            return importlib.import_module(self.path)
        for step in self.path.split(".")[1:]:
            root = _read(root, step)
        return root

    def get(self, root: Any = None) -> Any:
        return _read(self.owner(root), self.attribute)

    def set(self, value: object, root: Any = None) -> None:
        setattr(self.owner(root), self.attribute, value)

    def replace(self, undo: ExitStack, value: object, root: Any = None) -> None:
        """Set it until *undo* closes."""
        owner = self.owner(root)
        put(undo, _entries_of(owner), self.attribute, value)

    def wrap(
        self,
        undo: ExitStack,
        wrapper: Callable[..., Any],
        root: Any = None,
        *,
        defer: Callable[..., object] = operator.call,
    ) -> None:
        """Until *undo* closes, have each call go to ``wrapper(original, ...)``.

        Whoever has looked the name up by then reaches *wrapper* until *defer* makes its call.
        """
        original = self.get(root)
        target = [functools.partial(wrapper, original)]

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            return target[0](*args, **kwargs)

        self.replace(undo, call, root)
        # If another plugin has wrapped ours since, ours stays in place and passes calls on.
        undo.callback(defer, target.__setitem__, 0, original)

    def wrap_everywhere(self, undo: ExitStack, wrapper: Callable[..., Any]) -> None:
        """Like `wrap`, and also for whoever has imported the function by name, at any time.

        The function object itself is changed, so that the order of imports cannot matter.
        """
        func = self.get()
        if type(func) is not FunctionType or func.__closure__:
            # Only the code of a plain function can be exchanged.
            self.wrap(undo, wrapper)
            return
        code, keywords = func.__code__, func.__kwdefaults__
        original = FunctionType(code, func.__globals__, None, func.__defaults__)
        functools.update_wrapper(original, func)
        original.__dict__, original.__kwdefaults__ = dict(vars(func)), keywords
        put(undo, vars(func), "__wrapped__", original)
        # In this order, a call on another thread always finds the defaults that its code needs.
        undo.callback(setattr, func, "__kwdefaults__", keywords)
        func.__kwdefaults__ = {**(keywords or {}), _TARGET: functools.partial(wrapper, original)}
        undo.callback(setattr, func, "__code__", code)
        func.__code__ = _redirected.__code__


def _redirected(*args: Any, _devbuf_target: Any, **kwargs: Any) -> Any:
    return _devbuf_target(*args, **kwargs)


_THIS_FILE = _redirected.__code__.co_filename


def unpatched(part: Any) -> Any:
    """The library's own function, if *part* is one that has been wrapped here."""
    while type(part) is FunctionType and part.__code__.co_filename == _THIS_FILE:
        if "__wrapped__" not in vars(part):
            break
        part = vars(part)["__wrapped__"]
    return part


def put(undo: ExitStack, mapping: dict[Any, Any], key: object, value: object) -> None:
    """Set an entry until *undo* closes. If someone else has replaced it by then, theirs stays."""
    before = mapping.get(key, _ABSENT)

    def restore() -> None:
        if mapping.get(key, _ABSENT) is not value:
            return
        if before is _ABSENT:
            del mapping[key]
        else:
            mapping[key] = before

    mapping[key] = value
    undo.callback(restore)


class _ClassEntries:
    """The attributes of a class as a mapping, since its own cannot be written to."""

    def __init__(self, owner: type) -> None:
        self.get = vars(owner).get
        self._owner = owner

    def __setitem__(self, name: str, value: object) -> None:
        setattr(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)


def _entries_of(owner: Any) -> Any:
    if isinstance(owner, type):
        return _ClassEntries(owner)
    return owner if isinstance(owner, dict) else vars(owner)


def _read(owner: Any, name: str) -> Any:
    return owner[name] if isinstance(owner, dict) else getattr(owner, name)
