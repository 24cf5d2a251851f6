// Runs a kernel's grid on one CPU thread, one kernel at a time. The file that includes this one
// defines GRID_LINKAGE: as nothing to export the names that kernels use, or else as `static`.
#include <ucontext.h>

#include <cassert>
#include <utility>

struct Dim { unsigned x, y, z; };
GRID_LINKAGE Dim gridDim, blockDim, blockIdx, threadIdx;

struct Bound { void (*call)(void**); void** arguments; };
static Bound running;

// The threads of a block that has barriers are coroutines, which take turns between the barriers.
// Each starts once, with ucontext. They switch with jumps, which need no system call.
static void *scheduler[5], *coroutines[1024][5];
static char stacks[1024][1 << 16];
static enum { READY, AT_BARRIER, FINISHED } states[1024];
static unsigned coroutines_started;

static __attribute__((noipa)) void jump(void** to) { __builtin_longjmp(to, 1); }
static __attribute__((noipa)) void pass(void** from, void** to) {
    if (!__builtin_setjmp(from)) jump(to);
}

GRID_LINKAGE void __syncwarp(unsigned = 0) { pass(coroutines[threadIdx.x], scheduler); }
GRID_LINKAGE void __syncthreads() { states[threadIdx.x] = AT_BARRIER, __syncwarp(); }

static void coroutine() {
    for (;; states[threadIdx.x] = FINISHED) __syncwarp(), running.call(running.arguments);
}

static __attribute__((noipa)) void start_coroutine() {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
    makecontext(&context, coroutine, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

static void run_coroutines() {
    for (; coroutines_started < blockDim.x; coroutines_started++)
        threadIdx.x = coroutines_started, start_coroutine();
    for (unsigned i = 0; i < blockDim.x; i++) states[i] = READY;
    for (bool busy = true; std::exchange(busy, false);) {
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)
            if (states[threadIdx.x] == READY) busy = true, pass(scheduler, coroutines[threadIdx.x]);
        if (busy) continue;
        for (unsigned i = 0; i < blockDim.x; i++)
            if (states[i] == AT_BARRIER) busy = true, states[i] = READY;
    }
}

static void run_grid(Bound bound, const unsigned* size, bool barriers) {
    running = bound;
    gridDim = {size[0], size[1], size[2]};
    blockDim = {size[3], size[4], size[5]};
    assert(gridDim.y * gridDim.z * blockDim.y * blockDim.z == 1);
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
        if (barriers) run_coroutines();
        else for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)
            running.call(running.arguments);
    }
}
