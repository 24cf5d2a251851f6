"""dask-cuda's cluster, with room for several workers on one GPU."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any

from dask_cuda import LocalCUDACluster


class SharingCUDACluster(LocalCUDACluster):  # type: ignore[misc]
    """Puts each new worker on the GPU that has fewest."""

    def __init__(self, **options: Any) -> None:
        # dask-cuda appends its own preload to a list.
        if isinstance(options.get("preload"), str):
            options["preload"] = [options["preload"]]
        super().__init__(**options)

    def new_worker_spec(self) -> dict[Any, Any]:
        cards = self.cuda_visible_devices
        load = Counter(map(_card_of, self.worker_spec.values()))
        card = min(cards, key=lambda card: load[str(card)])
        (spec,) = LocalCUDACluster.new_worker_spec(_OnlyFree(self, card)).values()

        # dask-cuda overwrites the caller's `env` and `plugins`, so merge them back in.
        given, made = self.new_spec["options"], spec["options"]
        made["env"] = {**(given.get("env") or {}), **made["env"]}
        made["plugins"] = (*made["plugins"], *given.get("plugins", ()))

        numbers = (number for number in itertools.count() if number not in cards)
        name = next(n for n in itertools.chain([card], numbers) if n not in self.worker_spec)
        return {name: spec}


class _OnlyFree:
    """A view of the cluster in which only *card* is free. dask-cuda names workers by GPU."""

    def __init__(self, cluster: Any, card: int | str) -> None:
        self._cluster = cluster
        self.worker_spec = set(cluster.cuda_visible_devices) - {card}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cluster, name)


def _card_of(spec: dict[str, Any]) -> str:
    visible: str = spec["options"]["env"]["CUDA_VISIBLE_DEVICES"]
    return visible.partition(",")[0]
