// A block takes one tile at a time. If only one side of a tile is kept, it is the columns.
__device__ __forceinline__ void run(const Operands& operands, const Geometry& geometry) {
    const Share share(geometry);
    Place kept = kept_place(geometry, share.group);

    States total;
    Count item = share.start;
#pragma unroll 1
    while (item < share.end) {
        States chain;
#pragma unroll 1
        for (int done = 0; done < CHAIN_ITEMS && item < share.end; done++, item++) {
            const Item tile(geometry, reduced_place(geometry, kept, item));
            Inputs inputs = load(operands, tile);
            turn_all(inputs);
#pragma unroll
            for (int i = 0; i < WIDTH; i++)
                if (tile.has(i)) chain.take(i, body(operands, inputs, i));
        }
        total.take(chain);
    }
    if (total.take_lanes(geometry)) {
        kept.at = moved(kept.at, geometry.between_parts, share.part);
        Item tile(geometry, kept);
        if (STATES == 1) tile.rows = 1;
        store(operands, tile, total.finished());
    }
}
