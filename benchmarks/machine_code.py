"""What a kernel's text compiles to on an H100. No card is needed."""

import re
import subprocess
import tempfile
from collections import Counter
from importlib.metadata import files
from pathlib import Path
from typing import NamedTuple

from sgd_vce.codegen.launch import compile_cuda

_LINE = re.compile(
    r"^(?P<label>\.L_x_\d+):|^\s+/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?(?P<name>\w+)(?P<rest>.*)",
    re.MULTILINE,
)


class MachineCode(NamedTuple):
    """The instructions of the largest loop with no loop inside it, and a thread's registers.

    A thread that has too few registers spills to memory, which shows as LDL and STL in `loop`.
    """

    loop: Counter[str]
    registers: int


def machine_code(text: str, architecture: str = "sm_90") -> MachineCode:
    listing = disassembled(compile_cuda(text, architecture, "cubin"))
    registers = re.search(r"EIATTR_REGCOUNT.*?\.word\s+0x(\w+)", listing, re.DOTALL)
    return MachineCode(largest_inner_loop(listing), int(registers[1], 16))


def disassembled(cubin: bytes) -> str:
    tool = next(file for file in files("nvidia-cuda-nvdisasm") if file.stem == "nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        return subprocess.check_output([tool.locate(), path], text=True)


def largest_inner_loop(listing: str) -> Counter[str]:
    """A loop runs from a label to a branch back to it."""
    names, labels, loops = [], {}, []
    for line in _LINE.finditer(listing):
        if line["label"]:
            labels[line["label"]] = len(names)
            continue
        names.append(line["name"])
        target = re.search(r"\.L_x_\d+", line["rest"]) if line["name"] == "BRA" else None
        # Every kernel ends with a branch to itself, which is no loop.
        if target and labels.get(target[0], len(names)) < len(names) - 1:
            loops.append(range(labels[target[0]], len(names)))
    # Rare cases lie after the last exit, and their way back is no loop either.
    end = max(k for k, name in enumerate(names) if name == "EXIT")
    loops = [loop for loop in loops if loop[-1] < end]
    inner = [a for a in loops if not any(b != a and b[0] in a and b[-1] in a for b in loops)]
    return Counter(names[k] for k in max(inner, key=len, default=()))
