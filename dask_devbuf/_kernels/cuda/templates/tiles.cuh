// Reads and writes items that are square tiles. A warp takes a row at a time, and each thread
// takes WIDTH elements of one column.

constexpr int ROWS_APART = THREADS / TILE;
static_assert(ROWS_APART * WIDTH == TILE, "a block covers one tile");

struct Item {
    const Geometry& geometry;
    Offsets at;
    // The elements left in the two loops from the tile's corner on, which may exceed a tile.
    Count columns, rows;

    __device__ __forceinline__ Item(const Geometry& given, const Place& place)
        : geometry(given),
          at(place.at),
          columns(given.columns - place.along[COLUMN_LOOP] * TILE),
          rows(given.rows - place.along[ROW_LOOP] * TILE) {}

    static __device__ __forceinline__ Count lane() { return threadIdx.x % TILE; }

    static __device__ __forceinline__ Count line(int i) {
        return threadIdx.x / TILE + i * ROWS_APART;
    }

    __device__ __forceinline__ bool has(int i) const { return lane() < columns && line(i) < rows; }

    template <int ARRAY> __device__ __forceinline__ Index offset(Count column, Count row) const {
        return at.of[ARRAY] + column * geometry.across.of[ARRAY] + row * geometry.down.of[ARRAY];
    }

    // A TURNED input is contiguous along columns. It is read that way, and `turn` transposes it.
    template <Access ACCESS, int ARRAY, class T>
    __device__ __forceinline__ Pack<T> read(const T* array) const {
        Pack<T> pack = {};
#pragma unroll
        for (int i = 0; i < WIDTH; i++) {
            const Count column = ACCESS == TURNED ? line(i) : lane();
            const Count row = ACCESS == TURNED ? lane() : line(i);
            if (column < columns && row < rows) pack.at[i] = array[offset<ARRAY>(column, row)];
        }
        return pack;
    }

    template <Access ACCESS, int ARRAY, class T>
    __device__ __forceinline__ void write(T* array, const Pack<T>& pack) const {
#pragma unroll
        for (int i = 0; i < WIDTH; i++)
            if (has(i)) array[offset<ARRAY>(lane(), line(i))] = pack.at[i];
    }
};

// All turned inputs use one buffer. The extra column puts a column's elements in different banks.
__device__ __forceinline__ void* tile_buffer() {
    struct alignas(TURNED_BYTES) Cell {
        unsigned char bytes[TURNED_BYTES];
    };
    __shared__ Cell cells[TILE * (TILE + 1)];
    return cells;
}

// Transposes a tile through shared memory. Every thread of the block must call this.
template <class T> __device__ __forceinline__ void turn(Pack<T>& pack) {
    T* cells = static_cast<T*>(tile_buffer());
    __syncthreads();
#pragma unroll
    for (int i = 0; i < WIDTH; i++) cells[Item::line(i) * (TILE + 1) + Item::lane()] = pack.at[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < WIDTH; i++) pack.at[i] = cells[Item::lane() * (TILE + 1) + Item::line(i)];
}
