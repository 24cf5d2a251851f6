// A thread starts the loads of DEPTH packs before it waits for the first.
__device__ __forceinline__ void run(const Operands& operands, const Geometry& geometry) {
    const Share share(geometry);
    const Count lanes = geometry.reduced_lanes;
    const Count kept_lane = (threadIdx.x >> geometry.kept_shift) & (geometry.kept_lanes - 1);
    const Count kept_item = share.group * geometry.kept_lanes + kept_lane;
    const Place kept = kept_place(geometry, kept_item);
    // A thread with no kept item reads nothing, but still meets the others at their barriers.
    const bool idle = kept_item >= geometry.kept;
    const Count end = idle ? 0 : share.end;

    States total;
    if (Offsets at; HAS_TAIL && find_tail(geometry, at)) {
        total.take(0, body(operands, load(operands, Item{geometry, at, false}), 0));
    }
    Count first = share.start + ((threadIdx.x >> geometry.reduced_shift) & (lanes - 1));
#pragma unroll 1
    while (first < end) {
        States chain;
#pragma unroll 1
        for (int done = 0; done < CHAIN_ITEMS && first < end; done += DEPTH) {
            Inputs inputs[DEPTH];
#pragma unroll
            for (int d = 0; d < DEPTH; d++) {
                const Count item = first + d * lanes;
                if (item >= end) continue;
                const Offsets at = reduced_place(geometry, kept, item).at;
                inputs[d] = load(operands, Item{geometry, at, true});
            }
#pragma unroll
            for (int d = 0; d < DEPTH; d++) {
                if (first + d * lanes >= end) continue;
#pragma unroll
                for (int i = 0; i < WIDTH; i++) chain.take(i, body(operands, inputs[d], i));
            }
            first += DEPTH * lanes;
        }
        total.take(chain);
    }
    if (total.take_lanes(geometry) && !idle) {
        const Offsets at = moved(kept.at, geometry.between_parts, share.part);
        store(operands, Item{geometry, at, STATES > 1}, total.finished());
    }
}
