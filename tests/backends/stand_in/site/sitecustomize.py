"""Patches each GPU library as it is imported, so a process that imports none stays without."""

import importlib
import sys
from importlib.machinery import PathFinder

#: The function of `stand_in_patches` that each module is given.
PATCHES = {
    "cuda.core": "patch_cuda_core",
    "cupy.cuda.compiler": "patch_compiler",
    "cupy_backends.cuda.api.driver": "patch_driver",
    "cupy_backends.cuda.api.runtime": "patch_runtime",
    "dask_devbuf._backends.discovery": "patch_discovery",
    "dask_devbuf._compat.ucxx": "patch_ucx_support",
    "pynvml": "patch_nvml",
    "rmm._cuda.gpu": "patch_rmm_device",
    "rmm.mr": "patch_rmm_resource",
    "rmm.rmm": "patch_rmm_setup",
    "ucxx._lib_async.endpoint": "patch_ucx_endpoint",
}


class Patcher:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name in PATCHES else None
        if spec:
            load = spec.loader.exec_module

            def load_and_patch(module):
                load(module)
                getattr(importlib.import_module("stand_in_patches"), PATCHES[name])(module)

            spec.loader.exec_module = load_and_patch
        return spec


sys.meta_path.insert(0, Patcher)
