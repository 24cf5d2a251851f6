"""Puts the stand-in under each library, at the lowest level that Python can reach."""

import ctypes
import inspect
from types import SimpleNamespace

import stand_in_kernels as kernels
import stand_in_log as log
import stand_in_runtime as runtime

C_TYPES = {
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "intptr_t": ctypes.c_ssize_t,
    "size_t": ctypes.c_size_t,
    "float": ctypes.c_float,
    "cudaMemcpyKind": ctypes.c_int,
}

capsule_name = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
set_pointer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetPointer", ctypes.pythonapi)
)
keep_for_ever = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


def replace(module, fakes):
    """Cython modules call each other through the pointers in ``__pyx_capi__``."""
    for name, fake in fakes.items():
        capsule = module.__pyx_capi__[name]
        result, _, rest = ctypes.string_at(capsule_name(capsule)).decode().partition("(")
        declared = rest.partition("int __pyx_skip_dispatch")[0].replace("void)", "").split(",")
        types = [C_TYPES.get(kind.strip(), ctypes.py_object) for kind in declared if kind.strip()]
        inspect.signature(fake).bind(*types)
        callback = ctypes.PYFUNCTYPE(C_TYPES.get(result.strip(), ctypes.py_object), *types)(fake)
        keep_for_ever(callback)
        set_pointer(capsule, ctypes.cast(callback, ctypes.c_void_p))
        if hasattr(module, name):
            setattr(module, name, checked(fake, types))


def checked(fake, types):
    """For callers in Python, who must give what the real function's C types accept."""

    def call(*args):
        for kind, value in zip(types, args, strict=True):
            if kind is not ctypes.py_object and kind(value).value != value:
                raise OverflowError(f"{fake.__name__}: {value} is no {kind.__name__}")
        return fake(*args)

    return call


def patch_runtime(module):
    runtime.real = module
    replace(module, runtime.FAKES)


def patch_driver(module):
    replace(module, kernels.FAKES)


def patch_compiler(module):
    module._compile_module_with_cache = kernels.load_module
    kernels.real_nvrtc, module.compile_using_nvrtc = module.compile_using_nvrtc, kernels.nvrtc


def patch_discovery(module):
    module.find_driver = lambda: module.Driver(13000, runtime.getDeviceCount())


def patch_rmm_device(module):
    module.getDevice = runtime.getDevice
    module.setDevice = runtime.setDevice


def rmm_allocate(nbytes, stream):
    return runtime.allocate(nbytes, runtime.DEVICE)


def rmm_free(ptr, nbytes, stream):
    runtime.free(ptr)


def patch_rmm_resource(module):
    def plain():
        # RMM's C++ side can outlive this object, and so the callbacks must too.
        return module.CallbackMemoryResource(rmm_allocate, rmm_free)

    module.CudaMemoryResource = plain
    for device in range(runtime.getDeviceCount()):
        module.set_per_device_resource(device, plain())


def patch_rmm_setup(module):
    def initialize(pool_allocator, initial_pool_size, maximum_pool_size, **others):
        import rmm.mr

        resource = rmm.mr.CudaMemoryResource()
        if pool_allocator:
            resource = rmm.mr.PoolMemoryResource(resource, initial_pool_size, maximum_pool_size)
        rmm.mr.set_current_device_resource(resource)

    module._initialize = initialize


def patch_cuda_core(module):
    module.Device = lambda device=0: SimpleNamespace(
        set_current=lambda: None, sync=runtime.deviceSynchronize
    )


def patch_nvml(module):
    module.nvmlInit = lambda: None
    module.nvmlDeviceGetCount = runtime.getDeviceCount
    module.nvmlDeviceGetHandleByIndex = int
    module.nvmlDeviceGetUUID = "GPU-stand-in-{}".format
    module.nvmlDeviceGetMemoryInfo = lambda handle: SimpleNamespace(total=runtime.TOTAL_BYTES)
    module.nvmlDeviceGetBAR1MemoryInfo = lambda handle: SimpleNamespace(bar1Total=2**40)
    module.nvmlDeviceGetCpuAffinity = lambda handle, words: [2**64 - 1] * words


def patch_ucx_support(module):
    real = module.direct_problem
    module.direct_problem = lambda needs_cuda: real(needs_cuda=False)


def patch_ucx_endpoint(module):
    """UCXX reads a device frame's address and size; UCX then moves it as host memory.

    Counting mode moves one byte of a large frame, so both ends must hold it on the device.
    """

    def through_host(method, name):
        async def call(self, buffer, *args, **kwargs):
            frame = buffer if isinstance(buffer, module.Array) else module.Array(buffer)
            if frame.cuda:
                assert frame.contiguous and runtime.kind_at(frame.ptr) == runtime.DEVICE
                log.note(name, frame.nbytes)
                nbytes = 1 if log.skips_copy(frame.nbytes) else frame.nbytes
                frame = memoryview((ctypes.c_ubyte * nbytes).from_address(frame.ptr))
            await method(self, frame, *args, **kwargs)

        return call

    module.Endpoint.send = through_host(module.Endpoint.send, "send")
    module.Endpoint.recv = through_host(module.Endpoint.recv, "receive")
