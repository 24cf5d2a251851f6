// How the threads of a block that share a kept item pass their states to each other.

constexpr unsigned WARP = 32;

__device__ __forceinline__ void* lane_buffer() {
    __shared__ unsigned long long cells[THREADS];
    return cells;
}

// Returns `value` of the thread whose index differs in `bit`. The whole block must call this.
template <bool IN_WARP, class T> __device__ __forceinline__ T swapped(T value, unsigned bit) {
    // The unary plus promotes a narrow integer to an int, for which there is a shuffle.
    if (IN_WARP) return (T)__shfl_xor_sync(0xffffffffu, +value, bit);
    T* cells = static_cast<T*>(lane_buffer());
    __syncthreads();
    cells[threadIdx.x] = value;
    __syncthreads();
    return cells[threadIdx.x ^ bit];
}
