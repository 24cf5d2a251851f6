// What g++ needs in order to compile a CUDA kernel.

// Leave out C++17's special functions, which g++ would instantiate for every kernel.
#define _GLIBCXX_BITS_SPECFUN_H
#include <math.h>

#include <cassert>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <new>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __noinline__
#define __shared__ static
#define __launch_bounds__(threads)
#define __trap __builtin_trap
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __clz __builtin_clz
#define __ffs __builtin_ffs
#define __float2ll_rn llrintf

// The stand-in compiles thousands of kernels, which share the one copy of grid.h in its bridge.
#ifdef GRID_IS_IN_BRIDGE
extern struct Dim { unsigned x, y, z; } gridDim, blockDim, blockIdx, threadIdx;
void __syncwarp(unsigned mask = 0);
void __syncthreads();
#else
#define GRID_LINKAGE static
#include "grid.h"
#endif

template <class To, class From> To bits_as(From value) { return __builtin_bit_cast(To, value); }
#define __int_as_float bits_as<float, int>
#define __float_as_int bits_as<int, float>
#define __longlong_as_double bits_as<double, long long>
#define __double_as_longlong bits_as<long long, double>

// A card's minimum and maximum skip a NaN, and put -0.0 below 0.0.
template <class A, class B> std::common_type_t<A, B> min(A a, B b) {
    return b < a || a != a || (a == b && signbit((double)b)) ? b : a;
}
template <class A, class B> std::common_type_t<A, B> max(A a, B b) {
    return b > a || a != a || (a == b && signbit((double)a)) ? b : a;
}
template <class A, class B> auto card_fmin(A a, B b) { return min(a, b); }
template <class A, class B> auto card_fmax(A a, B b) { return max(a, b); }
#define fmin card_fmin
#define fmax card_fmax
#define fminf card_fmin
#define fmaxf card_fmax

inline unsigned __umulhi(unsigned a, unsigned b) { return (uint64_t)a * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }
template <class T, class U> T atomicAdd(T* at, U value) { return std::exchange(*at, *at + value); }

// CuPy's float16 needs only these when there is no toolkit.
#define __float2half_rn(value) bits_as<unsigned short, _Float16>(value)
#define __half2float bits_as<_Float16, unsigned short>
#define __half_as_ushort(value) __half_raw(value).x
#define __ushort_as_half(bits) half(__half_raw{bits})

template <class T> T shuffle(T value, unsigned source) {
    static T offered[1024];
    offered[threadIdx.x] = value, __syncwarp();
    return value = offered[source], __syncwarp(), value;
}
#define __shfl_xor_sync(mask, value, bits, ...) shuffle(value, threadIdx.x ^ (bits))
#define __shfl_up_sync(mask, value, by, ...) \
    shuffle(value, threadIdx.x - (threadIdx.x % 32 < (by) ? 0 : (by)))

// Calls a kernel of any signature with the addresses of its arguments, as the driver does.
template <class Kernel> struct Signature;
template <class... A> struct Signature<void(A...)> {
    static constexpr size_t sizes[] = {sizeof(A)..., 0};
    using Indices = std::index_sequence_for<A...>;
    template <size_t... I>
    static void call(void (*kernel)(A...), void** arguments, std::index_sequence<I...>) {
        kernel(*(A*)arguments[I]...);
    }
};
#define CALL_KERNEL(kernel, arguments) \
    Signature<decltype(kernel)>::call(kernel, arguments, Signature<decltype(kernel)>::Indices())
#define bind_kernel(kernel, arguments) Bound{[](void** given) { CALL_KERNEL(kernel, given); }, arguments}
