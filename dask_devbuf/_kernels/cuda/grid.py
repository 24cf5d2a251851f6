"""Divides a kernel's items among blocks and threads.

Nothing here depends on the GPU's model, so a reduction adds in the same order on all of them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from dask_devbuf._kernels.cuda.form import THREADS, TILE, WARP
from dask_devbuf._kernels.cuda.geometry import Lanes
from dask_devbuf._kernels.cuda.items import Items, power_of_two_above
from dask_devbuf._kernels.program import LONGEST_CHAIN
from dask_devbuf._kernels.target import Loop

#: A few times as many as the largest GPUs run at once, so that the last wave matters little.
BLOCKS_WANTED = 4096
#: The fewest elements that a thread folds into one state, if there are that many. This keeps the
#: partial results, and the work of merging them, small beside the input.
FEWEST_ELEMENTS = 64
#: The most elements for one state. A thread merges its chains in a row, after any tail element.
MOST_ELEMENTS = LONGEST_CHAIN * (LONGEST_CHAIN - 1)
#: Fewer neighbouring elements than this do not fill a read of 32 bytes of floats.
SHORTEST_RUN = 8


class Grid(NamedTuple):
    lanes: Lanes
    #: How many blocks cover the kept items once.
    groups: int
    #: How many reduced items one block takes.
    span: int
    #: The number of spans. If there are several, each writes partial results.
    parts: int


def count_items(loops: Sequence[Loop]) -> tuple[int, int]:
    """Return the number of items in the kept loops, and in the reduced loops."""
    kept = math.prod(loop.length for loop in loops if not loop.reduced)
    return kept, math.prod(loop.length for loop in loops if loop.reduced)


def map_grid(items: Items) -> Grid:
    kept, _ = count_items(items.counted())
    per_block = 1 if items.tiled else THREADS * items.depth
    # A launch with no whole pack still needs a block for its tail.
    return Grid(_kept_first(THREADS), max(-(-kept // per_block), 1), 1, 1)


def reduction_grid(items: Items, *, merges_partials: bool) -> Grid:
    loops = items.counted()
    kept, reduced = count_items(loops)
    per_item = items.width // items.states
    if items.tiled:
        columns, rows = items.loops[:2]
        lanes = _kept_first(1 if columns.reduced else TILE if rows.reduced else THREADS)
        groups, at_once = kept, 1
    else:
        lanes = _merging_lanes(kept, reduced) if merges_partials else _pack_lanes(items, loops)
        groups, at_once = -(-kept // lanes.kept), lanes.reduced

    # Each thread takes this many items of all spans together.
    per_thread = max(-(-reduced // at_once), 1)
    fewest, most = FEWEST_ELEMENTS // per_item, MOST_ELEMENTS // per_item
    parts = max(-(-per_thread // most), min(-(-BLOCKS_WANTED // groups), per_thread // fewest))
    if merges_partials:
        # Partial results are so few that another stage would cost more than it gains.
        parts = -(-per_thread // most)
    span = -(-per_thread // parts) * at_once
    return Grid(lanes, groups, span, max(-(-reduced // span), 1))


def _kept_first(kept: int) -> Lanes:
    """Return lanes in which neighbouring threads have neighbouring kept items."""
    return Lanes(0, kept, kept.bit_length() - 1, THREADS // kept)


def _reduced_first(reduced: int) -> Lanes:
    """Return lanes in which neighbouring threads share a kept item."""
    return Lanes(reduced.bit_length() - 1, THREADS // reduced, 0, reduced)


def _pack_lanes(items: Items, loops: Sequence[Loop]) -> Lanes:
    """Choose lanes so that a warp reads adjacent memory, and no thread is needlessly idle."""
    kept, reduced = count_items(loops)
    # The threads that a block can spare for each kept item, if it takes them all.
    spare = max(THREADS // power_of_two_above(kept), 1)
    inner = loops[0]
    short_run = items.loops[0].length < SHORTEST_RUN and inner.length < reduced
    if inner.reduced and not (short_run and not loops[1].reduced):
        lanes = min(power_of_two_above(-(-reduced // items.depth)), WARP)
        # Lanes beyond one warp need barriers, which are worth their cost only for long rows.
        long_rows = power_of_two_above(reduced * items.width // FEWEST_ELEMENTS)
        return _reduced_first(min(max(lanes, long_rows, spare), THREADS))
    side_by_side = WARP if inner.reduced else min(power_of_two_above(inner.length), WARP)
    lanes = min(THREADS // side_by_side, power_of_two_above(reduced // LONGEST_CHAIN))
    return _kept_first(THREADS // max(lanes, spare))


def _merging_lanes(kept: int, parts: int) -> Lanes:
    """Choose lanes to merge partial results, which are cached: threads matter more than order."""
    spare = THREADS // power_of_two_above(kept)
    lanes = max(power_of_two_above(parts // LONGEST_CHAIN), spare)
    return _kept_first(THREADS // min(lanes, THREADS))
