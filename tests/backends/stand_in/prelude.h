// What g++ needs in order to compile a CUDA kernel, and to run its grid on one CPU thread.
#include <math.h>
#include <ucontext.h>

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

struct Dim { unsigned x, y, z; };
static Dim gridDim, blockDim, blockIdx, threadIdx;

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

static unsigned __umulhi(unsigned a, unsigned b) { return (uint64_t)a * b >> 32; }
static uint64_t __umul64hi(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }
template <class T, class U> T atomicAdd(T* at, U value) { return std::exchange(*at, *at + value); }

// CuPy's float16 needs only these when there is no toolkit.
#define __float2half_rn(value) bits_as<unsigned short, _Float16>(value)
#define __half2float bits_as<_Float16, unsigned short>
#define __half_as_ushort(value) __half_raw(value).x
#define __ushort_as_half(bits) half(__half_raw{bits})

// A kernel with copies of its arguments, since it runs after the launch has returned.
struct Bound {
    virtual void call() = 0;
    virtual ~Bound() {}
};

template <class... A, size_t... I>
Bound* bind_kernel(void (*kernel)(A...), void** arguments, std::index_sequence<I...>) {
    auto closure = [kernel](A... copies) { return [=] { kernel(copies...); }; }(*(A*)arguments[I]...);
    struct Call : Bound {
        decltype(closure) held;
        Call(decltype(closure) given) : held(given) {}
        void call() override { held(); }
    };
    return new Call(closure);
}

template <class... A> Bound* bind_kernel(void (*kernel)(A...), void** arguments) {
    return bind_kernel(kernel, arguments, std::index_sequence_for<A...>());
}

// The threads of a block that has barriers are coroutines, which take turns between them.
// Each starts once, with ucontext. They switch with jumps, which need no system call.
static void *scheduler[5], *coroutines[1024][5];
static char stacks[1024][1 << 16];
static enum { READY, AT_BARRIER, FINISHED } states[1024];
static Bound* running;

static __attribute__((noipa)) void jump(void** to) { __builtin_longjmp(to, 1); }
static __attribute__((noipa)) void pass(void** from, void** to) {
    if (!__builtin_setjmp(from)) jump(to);
}

static void __syncwarp(unsigned = 0) { pass(coroutines[threadIdx.x], scheduler); }
static void __syncthreads() { states[threadIdx.x] = AT_BARRIER, __syncwarp(); }

template <class T> T shuffle(T value, unsigned source) {
    static T offered[1024];
    offered[threadIdx.x] = value, __syncwarp();
    return value = offered[source], __syncwarp(), value;
}
#define __shfl_xor_sync(mask, value, bits, ...) shuffle(value, threadIdx.x ^ (bits))
#define __shfl_up_sync(mask, value, by, ...) \
    shuffle(value, threadIdx.x - (threadIdx.x % 32 < (by) ? 0 : (by)))

static __attribute__((noipa)) void start_coroutine() {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
    makecontext(&context, +[] { for (;; states[threadIdx.x] = FINISHED) __syncwarp(), running->call(); }, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

static void run_coroutines() {
    static unsigned started;
    for (; started < blockDim.x; started++) threadIdx.x = started, start_coroutine();
    for (unsigned i = 0; i < blockDim.x; i++) states[i] = READY;
    for (bool busy = true; std::exchange(busy, false);) {
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)
            if (states[threadIdx.x] == READY) busy = true, pass(scheduler, coroutines[threadIdx.x]);
        if (busy) continue;
        for (unsigned i = 0; i < blockDim.x; i++)
            if (states[i] == AT_BARRIER) busy = true, states[i] = READY;
    }
}

static void run_grid(Bound* bound, const unsigned* size, bool barriers) {
    running = bound;
    gridDim = {size[0], size[1], size[2]};
    blockDim = {size[3], size[4], size[5]};
    assert(gridDim.y * gridDim.z * blockDim.y * blockDim.z == 1);
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
        if (barriers) run_coroutines();
        else for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) bound->call();
    }
    delete bound;
}
