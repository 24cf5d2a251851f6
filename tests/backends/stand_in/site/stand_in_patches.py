"""Puts the stand-in under each library, at the lowest level that Python can reach."""

import ctypes
from types import SimpleNamespace

import stand_in_kernels as kernels
import stand_in_log as log
import stand_in_runtime as runtime
from stand_in_native import replace


def patch_runtime(module):
    runtime.real = module
    replace(module, runtime.FAKES)


def patch_driver(module):
    kernels.real = module
    replace(module, kernels.FAKES)


def patch_driver_bindings(module):
    """cuDF asks for the context before it makes even a column that needs no kernel."""

    def cuCtxGetCurrent(context):
        context[0] = 1
        return 0

    replace(module, {"cuCtxGetCurrent": cuCtxGetCurrent})


def patch_compiler(module):
    module._compile_module_with_cache = kernels.load_module
    kernels.real_nvrtc, module.compile_using_nvrtc = module.compile_using_nvrtc, kernels.nvrtc


def patch_discovery(module):
    module.find_driver = lambda: module.Driver(13000, runtime.getDeviceCount())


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
    module.nvmlDeviceGetHandleByPciBusId = str
    module.nvmlDeviceGetNvLinkState = lambda handle, link: 0


def patch_ucx_support(module):
    real = module.direct_problem
    module.direct_problem = lambda needs_cuda: real(needs_cuda=False)


def patch_ucx_endpoint(module):
    """UCXX reads a device frame's address and size; UCX then moves it as host memory.

    Counting mode moves only the ends of a large frame, so both sides must hold it on the device.
    """

    def through_host(method, name):
        async def call(self, buffer, *args, **kwargs):
            frame = buffer if isinstance(buffer, module.Array) else module.Array(buffer)
            pieces = [frame]
            if frame.cuda:
                assert frame.contiguous and runtime.kind_at(frame.ptr) == runtime.DEVICE
                runtime.check()
                log.note(name, frame.nbytes)
                whole = memoryview((ctypes.c_ubyte * frame.nbytes).from_address(frame.ptr))
                ends = [whole[: log.SMALL_COPY], whole[-log.SMALL_COPY :]]
                pieces = ends if log.skips_copy(frame.nbytes) else [whole]
            for piece in pieces:
                await method(self, piece, *args, **kwargs)

        return call

    module.Endpoint.send = through_host(module.Endpoint.send, "send")
    module.Endpoint.recv = through_host(module.Endpoint.recv, "receive")
