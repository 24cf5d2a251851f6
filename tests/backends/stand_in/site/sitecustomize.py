"""Patches each GPU library as it is imported, so that the stand-in itself imports none."""

import importlib
import sys
from importlib.machinery import PathFinder

#: By the module to patch: the part of the stand-in, and the function there that patches it.
PATCHES = {
    "cuda.bindings.cydriver": ("patches", "patch_driver_bindings"),
    "cuda.core": ("patches", "patch_cuda_core"),
    "cupy._core._accelerator": ("cub", "patch_accelerators"),
    "cupy.cuda.compiler": ("patches", "patch_compiler"),
    "cupy.cuda.cub": ("cub", "patch_cub"),
    "cupy_backends.cuda.api.driver": ("patches", "patch_driver"),
    "cupy_backends.cuda.api.runtime": ("patches", "patch_runtime"),
    "dask_devbuf._backends.discovery": ("patches", "patch_discovery"),
    "dask_devbuf._compat.ucxx": ("patches", "patch_ucx_support"),
    "pynvml": ("patches", "patch_nvml"),
    "rmm._cuda.gpu": ("rmm", "patch_device"),
    "rmm.mr": ("rmm", "patch_resources"),
    "rmm.pylibrmm.device_buffer": ("rmm", "patch_buffer"),
    "rmm.rmm": ("rmm", "patch_setup"),
    "ucxx._lib_async.endpoint": ("patches", "patch_ucx_endpoint"),
}


class Patcher:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name in PATCHES else None
        if spec:
            load = spec.loader.exec_module

            def load_and_patch(module):
                load(module)
                part, function = PATCHES[name]
                getattr(importlib.import_module(f"stand_in_{part}"), function)(module)

            spec.loader.exec_module = load_and_patch
        return spec


sys.meta_path.insert(0, Patcher)
