// A thread starts the loads of DEPTH packs before it waits for the first.
__device__ __forceinline__ void run(const Operands& operands, const Geometry& geometry) {
    const Count first = (Count)blockIdx.x * (THREADS * DEPTH) + threadIdx.x;
    Inputs inputs[DEPTH];
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
        const Count item = first + d * THREADS;
        if (item >= geometry.kept) continue;
        inputs[d] = load(operands, Item{geometry, kept_place(geometry, item).at, true});
    }
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
        const Count item = first + d * THREADS;
        if (item >= geometry.kept) continue;
        Outputs outputs;
#pragma unroll
        for (int i = 0; i < WIDTH; i++) put(outputs, i, body(operands, inputs[d], i));
        store(operands, Item{geometry, kept_place(geometry, item).at, true}, outputs);
    }
    if (Offsets at; HAS_TAIL && find_tail(geometry, at)) {
        const Item element{geometry, at, false};
        Outputs outputs;
        put(outputs, 0, body(operands, load(operands, element), 0));
        store(operands, element, outputs);
    }
}
