"""Compiles kernels for an H100 and reads their machine code, neither of which needs a GPU."""

import importlib.util
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.kernels.cuda.harness import cupy_includes, joined
from tests.support import need


class MachineCode(NamedTuple):
    registers: int
    #: In bytes. Spilled registers go to the stack.
    stack: int
    shared: int
    #: Each instruction with its operands, and without its predicate.
    instructions: list

    def count(self, pattern):
        return sum(bool(re.match(pattern, each)) for each in self.instructions)

    def loads_in_flight(self, pattern="LDG"):
        """The most such loads that are issued before anything reads what one of them loads."""
        most, pending, loaded = 0, 0, set()
        for instruction in self.instructions:
            written, _, read = instruction.partition(",")
            if loaded.intersection(map(int, re.findall(r"\bR(\d+)", read))):
                pending, loaded = 0, set()
            if re.match(pattern, instruction):
                first = int(re.search(r"\bR(\d+)", written)[1])
                loaded.update(
                    range(first, first + 1 + (".64" in written) + 3 * (".128" in written))
                )
                pending += 1
                most = max(most, pending)
        return most


def tools_folder():
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations if spec else []
    found = [path.parent for folder in folders for path in Path(folder).glob("*/bin/cuobjdump")]
    need("rapids", None if found else "nvidia-cuda-cuobjdump is missing")
    return found[0]


def cubin_of(text, options):
    includes = cupy_includes()
    from cuda.bindings import nvrtc

    # CuPy adds the last two to any options that it is given.
    options = [*options, *includes, "-arch=sm_90", "--device-as-default-execution-space"]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernels.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status:
            log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
            nvrtc.nvrtcGetProgramLog(program, log)
            raise SyntaxError(log.decode())
        cubin = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def disassembled(cubin, folder):
    """The machine code of each kernel, by its name."""
    path, tools = folder / "kernels.cubin", tools_folder()
    path.write_bytes(cubin)
    listing = subprocess.run(
        [tools / "cuobjdump", "--dump-resource-usage", "--dump-sass", path],
        env=os.environ | {"PATH": str(tools)},
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    usage = re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", listing)
    bodies = dict(body.split(None, 1) for body in listing.split("Function : ")[1:])
    instruction = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([^;]+?)\s*;")
    return {
        name: MachineCode(*map(int, numbers), instruction.findall(bodies[name]))
        for name, *numbers in usage
    }


def machine_code(codes, folder):
    """Return the machine code of each of the *codes*, which must have the same options."""
    (options,) = {code.options for code in codes}
    kernels = disassembled(cubin_of(joined(codes), options), folder)
    return {code: kernels[f"kernel{i}"] for i, code in enumerate(codes)}
