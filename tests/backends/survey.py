"""Calls every NumPy function, ufunc and method in many ways, to see which a device accepts."""

import inspect
import json
import warnings

import numpy as np

SAMPLES = {"matrix": np.array([[2.0, 1], [1, 3]]), "vector": np.array([0, 1])}
#: ``x`` is on the device, and ``h`` is the same on the host.
ARGUMENTS = [
    *("x", "x, x", "x, h", "h, x", "x, 1", "x, h.tolist()", "[x, x]", "[x, h]"),
    *("x, x, x", "x, x, h", "x, h, x", "h, x, x", "x, 0, 1", "x, 1, x", "x, 1, h"),
]
KEYWORDS = {
    "axis": "0",
    "casting": "'unsafe'",
    "dtype": "float",
    "initial": "0",
    "keepdims": "True",
    "order": "'C'",
    "subok": "True",
    "weights": "h",
    "where": "x > 0",
}
CREATORS = ["array", "asarray", "asanyarray"]
#: These use files or the terminal.
LEFT_OUT = {"save", "savetxt", "savez", "savez_compressed", "tofile", "dump", "dumps", "info"}
#: CuPy checks the values that these are given, which in counting mode are not there.
LEFT_OUT |= {"choose", "histogram", "histogram2d", "histogramdd", "percentile", "quantile"}
#: This hands any keyword on to the functions that it is given.
LEFT_OUT |= {"piecewise"}


def callables():
    """The source text of a call of each function, ufunc and method, up to its arguments."""
    for prefix in ("np", "np.linalg", "np.fft", "np.lib.stride_tricks"):
        for name, func in sorted(vars(eval(prefix)).items()):
            is_dispatched = type(func) in (type(np.sum), np.ufunc)
            if is_dispatched and name == func.__name__ and name not in LEFT_OUT:
                yield f"{prefix}.{name}("
    for ufunc in ("add", "multiply", "maximum", "minimum", "fmax", "logical_and", "logical_or"):
        for method in ("reduce", "accumulate", "reduceat", "outer", "at"):
            yield f"np.{ufunc}.{method}("
    for name, method in sorted(vars(np.ndarray).items()):
        is_public = not name.startswith("_") or name in ("__getitem__", "__setitem__")
        if is_public and inspect.ismethoddescriptor(method) and name not in LEFT_OUT:
            yield f"method({name!r}, "


def method(name, x, *args, **kwargs):
    return getattr(x, name)(*args, **kwargs)


def outcome(code, values, place):
    """True if the call is accepted, False if it is refused, and None if there is no telling."""
    names = {"np": np, "method": method, "x": place(values.copy()), "h": values.copy()}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            eval(code, names)
    except (TypeError, ValueError, AttributeError, LookupError, NotImplementedError):
        return False
    except Exception:
        return None
    return True


def calls():
    """Each call that NumPy accepts, and the name of the sample that it accepts it for."""
    for name in CREATORS:
        yield from ((f"np.{name}({each}, like=x)", "vector") for each in ("x", "h", "[x, x]"))
    for start in callables():
        for sample, values in SAMPLES.items():
            codes = [f"{start}{arguments})" for arguments in ARGUMENTS]
            if isinstance(getattr(np, start[3:-1], None), np.ufunc):
                codes.append(f"{start}x, np.array(1))")
            if start.startswith("method"):
                codes = [code for code in codes if code.startswith(f"{start}x")]
            accepted = [code for code in codes if outcome(code, values, np.asarray)]
            for name, value in KEYWORDS.items() if accepted else ():
                if outcome(code := f"{accepted[0][:-1]}, {name}={value})", values, np.asarray):
                    accepted.append(code)
            yield from ((code, sample) for code in accepted)


if __name__ == "__main__":
    import cupy

    # Fresh memory reads as zeros. What a pool hands out again could be taken for a huge size.
    cupy.cuda.set_allocator(None)
    outcomes = [(code, name, outcome(code, SAMPLES[name], cupy.asarray)) for code, name in calls()]
    print(json.dumps(outcomes))
