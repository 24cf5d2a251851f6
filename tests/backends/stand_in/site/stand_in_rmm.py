"""Replaces RMM's buffer and resources, since the CUDA runtime inside RMM cannot be replaced."""

import numpy as np
import stand_in_runtime as runtime


def patch_device(module):
    module.getDevice = runtime.getDevice
    module.setDevice = runtime.setDevice


def allocate(nbytes, stream):
    return runtime.allocate(nbytes, runtime.DEVICE)


def free(ptr, nbytes, stream):
    runtime.free(ptr)


def patch_resources(module):
    def plain():
        # RMM's C++ side can outlive this object, and so the callbacks must too.
        return module.CallbackMemoryResource(allocate, free)

    class CudaAsyncMemoryResource(module.PoolMemoryResource):
        def __new__(cls):
            return super().__new__(cls, plain(), 0)

        def __init__(self):
            pass

    module.CudaMemoryResource = plain
    module.CudaAsyncMemoryResource = CudaAsyncMemoryResource
    module.available_device_memory = runtime.memGetInfo
    for device in range(runtime.getDeviceCount()):
        module.set_per_device_resource(device, plain())


def patch_setup(module):
    def initialize(pool_allocator, initial_pool_size, maximum_pool_size, **others):
        import rmm.mr

        resource = rmm.mr.CudaMemoryResource()
        if pool_allocator:
            resource = rmm.mr.PoolMemoryResource(resource, initial_pool_size, maximum_pool_size)
        rmm.mr.set_current_device_resource(resource)

    module._initialize = initialize


def patch_buffer(module):
    """Replace DeviceBuffer with one that copies on the default stream, and waits for each copy."""

    def copy_ptr_to_host(ptr, host, stream=None):
        host = np.frombuffer(host, "u1")
        runtime.memcpy(host.ctypes.data, ptr, host.nbytes, None)

    def to_device(host, stream=None):
        host = np.frombuffer(host, "u1")
        return DeviceBuffer(ptr=host.ctypes.data, size=host.nbytes)

    class DeviceBuffer(module.DeviceBuffer):
        __module__, __qualname__, __slots__ = module.__name__, "DeviceBuffer", ()

        def __new__(cls, *, ptr=0, size=0, **options):
            buffer = super().__new__(cls, size=size, **options)
            if ptr and size:
                runtime.memcpy(buffer.ptr, ptr, size, None)
            return buffer

        def copy_to_host(self, host=None, stream=None):
            host = np.empty(self.size, "u1") if host is None else host
            copy_ptr_to_host(self.ptr, memoryview(host)[: self.size])
            return host

    to_device.__module__, to_device.__qualname__ = module.__name__, "to_device"
    DeviceBuffer.to_device = staticmethod(to_device)
    module.DeviceBuffer = DeviceBuffer
    module.to_device = to_device
    module.copy_ptr_to_host = copy_ptr_to_host
