// The code that reductions of packs and of tiles share. A block folds one span of the reduced
// items, for a group of kept ones. A thread has one state, or one for each element of a kept item.

struct Share {
    Count group, part;
    // The block's span.
    Count start, end;

    __device__ __forceinline__ Share(const Geometry& geometry) {
        const unsigned groups = geometry.groups;
        part = blockIdx.x / groups;
        group = blockIdx.x % groups;
        start = part * geometry.span;
        end = geometry.reduced - start < geometry.span ? geometry.reduced : start + geometry.span;
    }
};

struct States {
    State at[STATES];

    __device__ __forceinline__ States() {
#pragma unroll
        for (int i = 0; i < STATES; i++) at[i] = empty();
    }

    __device__ __forceinline__ void take(int element, const Values& values) {
        at[element % STATES] = add(at[element % STATES], values);
    }

    __device__ __forceinline__ void take(const States& other) {
#pragma unroll
        for (int i = 0; i < STATES; i++) at[i] = merge(at[i], other.at[i]);
    }

    template <bool IN_WARP> __device__ __forceinline__ void take_lane(unsigned bit) {
#pragma unroll
        for (int i = 0; i < STATES; i++) at[i] = merge(at[i], swap_state<IN_WARP>(at[i], bit));
    }

    // Merges the lanes' states as a tree, and returns whether this thread stores the result.
    __device__ __forceinline__ bool take_lanes(const Geometry& geometry) {
        const unsigned bits = (geometry.reduced_lanes - 1) << geometry.reduced_shift;
#pragma unroll 1
        for (unsigned bit = 1; bit < WARP; bit *= 2)
            if (bits & bit) take_lane<true>(bit);
#pragma unroll 1
        for (unsigned bit = WARP; bit < THREADS; bit *= 2)
            if (bits & bit) take_lane<false>(bit);
        return (threadIdx.x & bits) == 0;
    }

    __device__ __forceinline__ Outputs finished() const {
        Outputs outputs = {};
#pragma unroll
        for (int i = 0; i < STATES; i++) put(outputs, i, finish(at[i]));
        return outputs;
    }
};

// How many items give each state CHAIN elements.
constexpr int CHAIN_ITEMS = CHAIN * STATES / WIDTH;
static_assert(CHAIN_ITEMS % DEPTH == 0, "a chain is a whole number of batches");
