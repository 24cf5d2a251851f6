// Reads and writes items that are WIDTH neighbours along the innermost loop.

// A whole pack, or else one element in every position of it.
struct Item {
    const Geometry& geometry;
    Offsets at;
    bool whole;

    template <Access ACCESS, int ARRAY, class T>
    __device__ __forceinline__ Pack<T> read(const T* array) const {
        const T* first = array + (Index)at.of[ARRAY];
        if (whole && ACCESS == PACKED) return *reinterpret_cast<const Pack<T>*>(first);
        const Index step = whole && ACCESS == STRIDED ? geometry.across.of[ARRAY] : 0;
        Pack<T> pack;
#pragma unroll
        for (int i = 0; i < WIDTH; i++) pack.at[i] = first[i * step];
        return pack;
    }

    template <Access ACCESS, int ARRAY, class T>
    __device__ __forceinline__ void write(T* array, const Pack<T>& pack) const {
        T* first = array + (Index)at.of[ARRAY];
        if (whole && ACCESS == PACKED) {
            *reinterpret_cast<Pack<T>*>(first) = pack;
            return;
        }
        const Index step = geometry.across.of[ARRAY];
#pragma unroll
        for (int i = 0; i < WIDTH; i++)
            if (whole || i == 0) first[i * step] = pack.at[i];
    }
};

// Finds this thread's element in the tail, which follows the last whole pack of a single loop.
__device__ __forceinline__ bool find_tail(const Geometry& geometry, Offsets& at) {
    const Count column = geometry.columns / WIDTH * WIDTH + threadIdx.x;
    at = moved(Offsets{}, geometry.across, column);
    return blockIdx.x == 0 && column < geometry.columns;
}
