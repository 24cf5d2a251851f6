// The functions of a complex number. They use CuPy's versions for doubles, whatever the dtype,
// since CuPy's versions for floats are less exact.

using Complex = Parts<double>;

// Not inlined: a call costs little beside such a function, and each copy is slow to compile.
#define CUPYS_FUNCTION(name)                                                         \
    static __device__ __noinline__ Complex complex_cupy_##name(double x, double y) { \
        const auto result = thrust::name(thrust::complex<double>(x, y));             \
        return {result.real(), result.imag()};                                       \
    }

CUPYS_FUNCTION(sin)
CUPYS_FUNCTION(cos)
CUPYS_FUNCTION(tan)
CUPYS_FUNCTION(sinh)
CUPYS_FUNCTION(cosh)
CUPYS_FUNCTION(tanh)
CUPYS_FUNCTION(exp)
CUPYS_FUNCTION(log)
CUPYS_FUNCTION(sqrt)

// NumPy's results differ only where a part is infinite or NaN. There, `x - x` is a NaN.

__device__ __forceinline__ Complex complex_sinh(double x, double y) {
    return x == 0 && !isfinite(y) ? Complex{x, y - y} : complex_cupy_sinh(x, y);
}

__device__ __forceinline__ Complex complex_cosh(double x, double y) {
    if (x == 0 && !isfinite(y)) return {y - y, 0};
    return isnan(x) && y == 0 ? Complex{x, y} : complex_cupy_cosh(x, y);
}

__device__ __forceinline__ Complex complex_tanh(double x, double y) {
    return x == 0 && !isfinite(y) ? Complex{x, y - y} : complex_cupy_tanh(x, y);
}

__device__ __forceinline__ Complex complex_sin(double x, double y) {
    if (!isfinite(x) && y == 0) return {x - x, y};
    return !isfinite(x) && isinf(y) ? Complex{x - x, fabs(y)} : complex_cupy_sin(x, y);
}

__device__ __forceinline__ Complex complex_cos(double x, double y) {
    return complex_cosh(-y, x);
}

__device__ __forceinline__ Complex complex_tan(double x, double y) {
    return !isfinite(x) && y == 0 ? Complex{x - x, y} : complex_cupy_tan(x, y);
}

__device__ __forceinline__ Complex complex_exp(double x, double y) {
    const bool vanishes = isinf(x) && x < 0 && !isfinite(y);
    return vanishes ? Complex{0, copysign(0.0, y)} : complex_cupy_exp(x, y);
}

__device__ __forceinline__ Complex complex_log(double x, double y) {
    if (isinf(x) && isnan(y)) return {fabs(x), y};
    return isnan(x) && isinf(y) ? Complex{fabs(y), x} : complex_cupy_log(x, y);
}

__device__ __forceinline__ Complex complex_sqrt(double x, double y) {
    return complex_cupy_sqrt(x, y);
}
