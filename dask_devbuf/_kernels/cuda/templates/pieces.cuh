// Copies many strided pieces in one launch. `pieces.py` defines the constants first.

// A row of the table of `pieces.py`. The innermost loop is first, and strides are in bytes.
struct Piece {
    // The table is sorted by this field, and each piece has as many blocks as its units need.
    unsigned long long first_block;
    unsigned long long target, source;
    // The bytes of one load: 1, 2, 4, 8 or 16.
    unsigned long long unit;
    unsigned long long units;
    unsigned long long lengths[LOOPS];
    long long target_strides[LOOPS], source_strides[LOOPS];
};

struct alignas(16) Sixteen {
    unsigned long long low, high;
};

template <class Unit> __device__ __forceinline__ void copy_span(const Piece piece) {
    const Count first = Count(blockIdx.x - piece.first_block) * (THREADS * DEPTH) + threadIdx.x;
    Unit values[DEPTH];
    Unit* targets[DEPTH];
    // All the loads come before the first store, so that they are in flight together. A thread
    // beyond the end reads the last unit, and writes nothing.
#pragma unroll
    for (int turn = 0; turn < DEPTH; turn++) {
        Count rest = min(first + turn * THREADS, Count(piece.units - 1));
        unsigned long long target = piece.target, source = piece.source;
#pragma unroll
        for (int loop = 0; loop < LOOPS; loop++) {
            const Count length = piece.lengths[loop];
            const Count outer = loop == LOOPS - 1 ? 0 : rest / length;
            const long long along = rest - outer * length;
            target += along * piece.target_strides[loop];
            source += along * piece.source_strides[loop];
            rest = outer;
        }
        values[turn] = *reinterpret_cast<const Unit*>(source);
        targets[turn] = reinterpret_cast<Unit*>(target);
    }
#pragma unroll
    for (int turn = 0; turn < DEPTH; turn++)
        if (first + turn * THREADS < Count(piece.units)) *targets[turn] = values[turn];
}

extern "C" __global__ void __launch_bounds__(THREADS) devbuf_kernel(
    const Piece* __restrict__ pieces, const unsigned count) {
    unsigned low = 0, high = count;
    while (high - low > 1) {
        const unsigned middle = (low + high) / 2;
        if (pieces[middle].first_block <= blockIdx.x) low = middle;
        else high = middle;
    }
    switch (pieces[low].unit) {
        case 16: return copy_span<Sixteen>(pieces[low]);
        case 8: return copy_span<unsigned long long>(pieces[low]);
        case 4: return copy_span<unsigned>(pieces[low]);
        case 2: return copy_span<unsigned short>(pieces[low]);
        default: return copy_span<unsigned char>(pieces[low]);
    }
}
