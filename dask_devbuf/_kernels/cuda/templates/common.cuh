// How every kernel finds, reads and writes its elements. `code.py` defines the constants first.

// An offset in elements for each input and then each output. The sums wrap round, and only the
// final offset is read as signed.
struct Offsets {
    Count of[ARRAYS];
};

struct Loop {
    // In items, which are packs or tiles.
    Count length;
    // A GPU has no instruction for integer division, so these two replace dividing by the length.
    Count multiplier, shift;
    Offsets strides;
};

// The fields of `geometry.Geometry`, in its order.
struct Geometry {
    // How many items all kept loops have together, and how many all reduced loops.
    Count kept, reduced;
    // The elements along the innermost loop, and along the other side of a tile.
    Count columns, rows;
    // The bits of a thread's index that choose its kept item, and its share of the reduced ones.
    Count kept_shift, kept_lanes, reduced_shift, reduced_lanes;
    // How many blocks cover the kept items once, and how many reduced items each block takes.
    Count groups, span;
    // The strides from one element to the next along a row, and along a column.
    Offsets across, down;
    // The strides from the partial results of one span to those of the next.
    Offsets between_parts;
    // The kept loops and then the reduced ones, each with the innermost first.
    Loop loops[KEPT_LOOPS + REDUCED_LOOPS];
};

// The elements that a thread takes from one item. No load is wider than 16 bytes.
template <class T> struct alignas(sizeof(T) * WIDTH < 16 ? sizeof(T) * WIDTH : 16) Pack {
    T at[WIDTH];
};

template <class T> struct alignas(2 * sizeof(T)) Parts {
    T real, imag;
};

// The members of `form.Access`.
enum Access { PACKED, REPEATED, STRIDED, TURNED };

__device__ __forceinline__ unsigned high_product(unsigned a, unsigned b) {
    return __umulhi(a, b);
}

__device__ __forceinline__ unsigned long long high_product(
    unsigned long long a, unsigned long long b) {
    return __umul64hi(a, b);
}

__device__ __forceinline__ Offsets moved(Offsets at, const Offsets& strides, Count steps) {
#pragma unroll
    for (int array = 0; array < ARRAYS; array++) at.of[array] += steps * strides.of[array];
    return at;
}

// Where an item is, with its position along each loop.
struct Place {
    Offsets at;
    Count along[KEPT_LOOPS + REDUCED_LOOPS];
};

template <int FIRST, int LOOPS>
__device__ __forceinline__ Place walk(const Geometry& geometry, Place place, Count item) {
#pragma unroll
    for (int i = FIRST; i < FIRST + LOOPS; i++) {
        const Loop& loop = geometry.loops[i];
        const bool outermost = i == FIRST + LOOPS - 1;
        const Count rest =
            outermost ? 0 : (high_product(item, loop.multiplier) + item) >> loop.shift;
        place.along[i] = item - rest * loop.length;
        place.at = moved(place.at, loop.strides, place.along[i]);
        item = rest;
    }
    return place;
}

__device__ __forceinline__ Place kept_place(const Geometry& geometry, Count item) {
    return walk<0, KEPT_LOOPS>(geometry, Place{}, item);
}

__device__ __forceinline__ Place reduced_place(
    const Geometry& geometry, const Place& kept, Count item) {
    return walk<KEPT_LOOPS, REDUCED_LOOPS>(geometry, kept, item);
}
