// What the stand-in cannot do from Python: raise an error in Cython code, run a kernel's grid on
// one CPU thread, and survive the kernel's fault.
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#include <array>
#include <cstdint>
#include <utility>

#define GRID_LINKAGE
#include "grid.h"

struct PyObject;
extern "C" {
void PyErr_SetObject(PyObject*, PyObject*);
void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
}

// ctypes swallows a callback's exception, so the callback stores it here for `relay` to raise.
static thread_local PyObject *error_type, *error;

extern "C" void leave_error(PyObject* type, PyObject* value) {
    Py_IncRef(value);
    error_type = type, error = value;
}

// Every argument of the functions that are replaced is an integer or a pointer.
using Word = intptr_t;
using Function = Word (*)(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);

constexpr int RELAYS = 64;
static Function callbacks[RELAYS];

template <int index>
Word relay(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, Word k,
           Word l) {
    Word result = callbacks[index](a, b, c, d, e, f, g, h, i, j, k, l);
    if (!error) return result;
    PyErr_SetObject(error_type, error);
    Py_DecRef(std::exchange(error, nullptr));
    return 0;
}

template <int... index> auto all_relays(std::integer_sequence<int, index...>) {
    return std::array<Function, RELAYS>{relay<index>...};
}

extern "C" Function relay_to(Function callback) {
    static int used;
    callbacks[used] = callback;
    return all_relays(std::make_integer_sequence<int, RELAYS>()).at(used++);
}

// One kernel runs at a time.
static sigjmp_buf before_kernel;
static pthread_t kernel_thread;
static const int FAULTS[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP};

static void on_fault(int number) {
    if (pthread_equal(pthread_self(), kernel_thread)) siglongjmp(before_kernel, number);
    signal(number, SIG_DFL);
}

// Runs a kernel on a grid. Returns the signal that stopped the kernel, or 0.
extern "C" int run_guarded(void (*call)(void**), void** arguments, unsigned* size, int barriers) {
    struct sigaction ours = {}, theirs[std::size(FAULTS)];
    ours.sa_handler = on_fault;
    kernel_thread = pthread_self();
    for (size_t i = 0; i < std::size(FAULTS); i++) sigaction(FAULTS[i], &ours, &theirs[i]);
    int number = sigsetjmp(before_kernel, 1);
    // A fault leaves the coroutines in the middle of the kernel.
    if (number) coroutines_started = 0;
    else run_grid({call, arguments}, size, barriers);
    for (size_t i = 0; i < std::size(FAULTS); i++) sigaction(FAULTS[i], &theirs[i], nullptr);
    return number;
}
