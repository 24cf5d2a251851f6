// A block takes one tile.
__device__ __forceinline__ void run(const Operands& operands, const Geometry& geometry) {
    const Item tile(geometry, kept_place(geometry, blockIdx.x));
    Inputs inputs = load(operands, tile);
    turn_all(inputs);
    Outputs outputs;
#pragma unroll
    for (int i = 0; i < WIDTH; i++) put(outputs, i, body(operands, inputs, i));
    store(operands, tile, outputs);
}
