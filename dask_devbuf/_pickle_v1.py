"""Keeps the names in users' pickles of format 1 resolving.

A pickle names each function and class by the module that defined it. Those in `MOVED` are now
defined elsewhere. Those below are still in place and must stay, with arguments and attributes
that mean the same; so must every public name. tests/test_format_1.py holds each to that.

=====================  ===============================================================
``_comm.parcel``       ``revive``
``_comm.skeleton``     ``_array``, ``_device_buffer``, ``_communication_buffer``
``_device.pool``       ``PoolStats``
``_kernels.stencil``   ``Field`` and ``Scheme``, in ``scheme``
``_worker.graphs``     ``arrive``, ``Named``
``_worker.steps``      ``downloaded`` and ``upload_chunk``, in ``operands``
``array._batches``     ``_fold_blocks``
``array._chunks``      ``on_host``, ``pooled``
``array._convert``     ``_read``
``array._files``       ``File``
``array._frames``      ``_partition``
``array._fused``       ``FusedPass`` and its ``reduce``
``array._merging``     ``merge``
``array._meta``        ``Placeholder``
``array._partials``    ``Partials``, ``divided``, ``finish``
``array._pieces``      ``assemble``, ``pack``, ``pack_pieces``, ``Boxes``
``array._random``      ``DevicePCG64``, ``RandomState``
``array._sources``     ``File``, ``MappedArray``, ``Hdf5Array``, ``ZarrArray``, ``ZarrState``
``array._stencils``    ``halos.Cut``, ``halos.cut_faces``, ``rounds.pick``, ``sweep.sweep``
``array._sweep``       ``Rule`` and its ``sweep``
=====================  ===============================================================
"""

from __future__ import annotations

import importlib
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

#: By the module that a pickle gives, each name in it and where that is now.
MOVED = {
    "_cluster": {},
    "_cluster.dask_internals": {"UnfusedTask": "_compat.distributed.UnfusedTask"},
    "_cluster.local": {"local_cluster": "_deploy.local.local_cluster"},
    "_cluster.placement": {"Placement": "array._placement.Placement"},
    "_cluster.plugin": {"DevbufPlugin": "_worker.plugin.DevbufPlugin"},
    "_cluster.report": {
        "Report": "_monitor.report.Report",
        "report": "_monitor.report.report",
        "_status": "_monitor.report._status",
    },
    "_device.block": {"BlockOwner": "_device.storage.BufferBase"},
}


def register() -> None:
    """Call once the modules of `MOVED` that still exist have been imported.

    An unpickler imports the package before it looks for a module in it, which is in time.
    """
    for old in MOVED:
        name = f"dask_devbuf.{old}"
        alias = module_from_spec(ModuleSpec(name, None, is_package=old == "_cluster"))
        vars(sys.modules.setdefault(name, alias))["__getattr__"] = partial(_resolve, old)


def _resolve(old: str, name: str) -> object:
    # On demand, so that importing the package does not import dask.array.
    if name not in MOVED[old]:
        raise AttributeError(f"module 'dask_devbuf.{old}' has no attribute {name!r}")
    module, _, attribute = MOVED[old][name].rpartition(".")
    return getattr(importlib.import_module(f"dask_devbuf.{module}"), attribute)
