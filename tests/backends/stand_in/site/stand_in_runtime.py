"""The functions of CUDA's runtime, as CuPy spells them, over host memory."""

import ctypes
import functools
import importlib.util
import itertools
import mmap
import os
import sys
import threading
from pathlib import Path

import stand_in_log as log

TOTAL_BYTES = int(os.environ["DEVBUF_STAND_IN_BYTES"])
#: The values of cudaMemoryType.
PAGEABLE, PINNED, DEVICE = 0, 1, 2
KIND_NAMES = {PAGEABLE: "pageable", PINNED: "pinned", DEVICE: "device"}
CAPACITY = {DEVICE: TOTAL_BYTES, PINNED: 2**40 if log.COUNTING else 2**31}
#: Linux's flag for a mapping that may be larger than the machine's memory.
MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
OUT_OF_MEMORY, INVALID_PITCH, NOT_READY = 2, 12, 600
MAX_PITCH = 2**31 - 1
#: The flag cudaStreamNonBlocking.
NON_BLOCKING = 1
#: By cudaDeviceAttr: the threads of a block and of a warp, the memory's clock in kHz and its bus
#: in bits, and the major compute capability. They are an H100's.
ATTRIBUTES = {1: 1024, 10: 32, 36: 2_619_000, 37: 5120, 75: 9}


def _load_engine():
    """Load the engine by path. Importing the package would change the order of imports."""
    package = Path(importlib.util.find_spec("dask_devbuf").origin).parent
    spec = importlib.util.spec_from_file_location(
        "stand_in_engine", package / "_backends/simulated/engine.py"
    )
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.engine


engine = _load_engine()
#: CuPy's module, which has the error and result types.
real = None
FAKES = {}
#: After a kernel's fault, no more work is done, and every call that needs the context gives this.
sticky_error = 0

#: By address: the kind, the size and the mapping.
blocks = {}
streams = {0: engine.default, 1: engine.default}
flags = {}
events = {}
thread = threading.local()
_handles = itertools.count(0, 16)


def new_handle():
    """A handle that no other process has, even one that was forked from this one."""
    return os.getpid() << 32 | next(_handles)


def fake(func):
    FAKES[func.__name__] = func
    return func


def check():
    if sticky_error:
        raise real.CUDARuntimeError(sticky_error)


def fake_in_context(func):
    """Register a fake that raises after a kernel's fault, also one that happens during the call."""

    @functools.wraps(func)
    def call(*args):
        check()
        result = func(*args)
        check()
        return result

    return fake(call)


def enqueue(stream, work):
    engine.enqueue(streams[stream], lambda: sticky_error or work())


def held(kind):
    return sum(size for found, size, _ in list(blocks.values()) if found == kind)


def kind_at(ptr):
    found = (kind for start, (kind, size, _) in list(blocks.items()) if 0 <= ptr - start < size)
    return next(found, PAGEABLE)


def allocate(nbytes, kind):
    log.note("pin" if kind == PINNED else "malloc", nbytes, blocking=True)
    if sticky_error or held(kind) + nbytes > CAPACITY[kind]:
        raise MemoryError("out of memory")
    mapping = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    ptr = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    blocks[ptr] = kind, nbytes, mapping
    return ptr


@fake_in_context
def malloc(size):
    return allocate(size, DEVICE)


@fake_in_context
def hostAlloc(size, options):
    try:
        return allocate(size, PINNED)
    except MemoryError:
        raise real.CUDARuntimeError(OUT_OF_MEMORY) from None


@fake
def free(ptr):
    kind, nbytes, _ = blocks[ptr]
    log.note("unpin" if kind == PINNED else "free", nbytes, blocking=True)
    engine.synchronize_device()
    del blocks[ptr]


@fake
def freeHost(ptr):
    free(ptr)


@fake_in_context
def memGetInfo():
    return TOTAL_BYTES - held(DEVICE), TOTAL_BYTES


@fake
def pointerGetMemoryType(ptr):
    return kind_at(ptr)


@fake
def pointerGetAttributes(ptr):
    return real.PointerAttributes(getDevice(), ptr, ptr, kind_at(ptr))


def status_of(marker):
    has_passed = engine.poll(marker)
    return sticky_error or (0 if has_passed else NOT_READY)


def finish(stream):
    found = streams[stream]
    engine.wait(engine.enqueue(found, None) if found is engine.default else found.end())


def copy(target, target_pitch, source, source_pitch, width, height, stream, synchronous=False):
    """Copy late, on the stream. Pageable memory is read or written before the call returns."""
    source_kind, target_kind = kind_at(source), kind_at(target)
    log.note(
        "copy",
        width * height,
        blocking=synchronous or PAGEABLE in (source_kind, target_kind),
        source=KIND_NAMES[source_kind],
        target=KIND_NAMES[target_kind],
        stream=stream,
    )
    if log.skips_copy(width * height):
        height = 0
    rows = [source + row * source_pitch for row in range(height)]
    if source_kind == PAGEABLE:
        rows = [ctypes.string_at(row, width) for row in rows]

    def move():
        for index, row in enumerate(rows):
            ctypes.memmove(target + index * target_pitch, row, width)

    enqueue(stream, move)
    if synchronous or target_kind == PAGEABLE:
        finish(stream)


@fake_in_context
def memcpyAsync(target, source, size, direction, stream):
    copy(target, size, source, size, size, 1, stream)


@fake_in_context
def memcpy2DAsync(target, target_pitch, source, source_pitch, width, height, direction, stream):
    if not all(width <= pitch <= MAX_PITCH for pitch in (target_pitch, source_pitch)):
        raise real.CUDARuntimeError(INVALID_PITCH)
    copy(target, target_pitch, source, source_pitch, width, height, stream)


@fake_in_context
def memcpy(target, source, size, direction):
    copy(target, size, source, size, size, 1, 0, synchronous=True)


@fake_in_context
def memsetAsync(ptr, value, size, stream):
    if log.COUNTING:
        log.note("memset", size, target=KIND_NAMES[kind_at(ptr)], stream=stream)
    else:
        enqueue(stream, lambda: ctypes.memset(ptr, value, size))


@fake
def memset(ptr, value, size):
    memsetAsync(ptr, value, size, 0)


@fake
def getDeviceCount():
    return len(os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(","))


@fake
def getDevice():
    return getattr(thread, "device", 0)


@fake
def setDevice(device):
    thread.device = device


@fake
def getDeviceProperties(device):
    return {"name": b"stand-in (no GPU)", "totalGlobalMem": TOTAL_BYTES, "warpSize": 32}


@fake
def deviceGetPCIBusId(device):
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[device]
    return f"stand-in:{os.getppid()}:{card}"


@fake
def deviceGetAttribute(attribute, device):
    return ATTRIBUTES.get(attribute, 0)


@fake
def runtimeGetVersion():
    return 13000


@fake
def driverGetVersion():
    return 13000


@fake
def _ensure_context():
    pass


@fake_in_context
def deviceSynchronize():
    log.note("device_sync", blocking=True)
    engine.synchronize_device()


@fake_in_context
def streamCreateWithFlags(options):
    handle = new_handle()
    streams[handle] = engine.new_stream(blocking=not options & NON_BLOCKING)
    flags[handle] = options
    return handle


@fake
def streamCreateWithPriority(options, priority):
    return streamCreateWithFlags(options)


@fake
def streamGetFlags(stream):
    return flags.get(stream, 0)


@fake
def streamIsCapturing(stream):
    return 0


@fake
def streamDestroy(stream):
    del streams[stream]


@fake_in_context
def streamSynchronize(stream):
    log.note("stream_sync", blocking=True, stream=stream)
    finish(stream)


@fake
def streamQuery(stream):
    return status_of(streams[stream].end())


@fake_in_context
def streamWaitEvent(stream, event):
    engine.enqueue(streams[stream], None, events[event])


@fake_in_context
def eventCreateWithFlags(options):
    handle = new_handle()
    events[handle] = engine.new_stream().end()
    return handle


@fake
def eventDestroy(event):
    del events[event]


@fake_in_context
def eventRecord(event, stream):
    events[event] = engine.enqueue(streams[stream], None)


@fake
def eventQuery(event):
    return status_of(events[event])


@fake_in_context
def eventSynchronize(event):
    log.note("event_sync", blocking=True)
    engine.wait(events[event])
