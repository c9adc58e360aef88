"""Counts the machine instructions of a kernel's main loop, in which a thread takes 8 elements."""

import re
import subprocess

from build import ROOT

NVDISASM = ROOT / "build/nvcc/tools/nvidia/cu13/bin/nvdisasm"
LABEL = re.compile(r"(\.L\w+):")
INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]{4,}\*/\s+(.*?);")
BRANCH = re.compile(r"\bBRA\b.*`\((\.L\w+)\)")
WIDE_LOAD = re.compile(r"\bLDG\S*\.128\b")


def output_of(*command, text=None):
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def demangled(text):
    return re.sub(r"optext::|\(anonymous namespace\)::", "", output_of("c++filt", text=text))


def symbols(cubin):
    """Returns the index of each function in the symbol table, by its demangled name."""
    table = output_of("readelf", "--symbols", "--wide", cubin)
    rows = re.findall(r"^\s*(\d+):.* FUNC .*? (void .*)$", demangled(table), re.M)
    return {name: index for index, name in rows}


def loops(listing):
    """Yields the instructions from the target of each backward branch up to that branch."""
    instructions, labels = [], {}
    for line in listing.splitlines():
        label, instruction = LABEL.match(line), INSTRUCTION.match(line)
        if label:
            labels[label[1]] = len(instructions)
        if instruction:
            instructions.append(instruction[1])
            branch = BRANCH.search(instruction[1])
            if branch and branch[1] in labels:
                yield instructions[labels[branch[1]] :]


def wide_loads(loop):
    return sum(bool(WIDE_LOAD.search(instruction)) for instruction in loop)


def length(listing):
    """Returns the length of the shortest loop among those with the most wide loads."""
    found = list(loops(listing))
    most = max(map(wide_loads, found))
    assert most > 0, "no loop has wide loads"
    return min(len(loop) for loop in found if wide_loads(loop) == most)


def lengths(cubin, kernels):
    """Returns the length of each kernel's main loop, by its demangled name."""
    indices = symbols(cubin)
    chosen = ",".join(indices[kernel] for kernel in kernels)
    listing = output_of(NVDISASM, "--print-code", "-fun", chosen, cubin)
    _, *parts = re.split(r"^\.text\.(.*):$", listing, flags=re.M)
    return {demangled(kernel): length(code) for kernel, code in zip(parts[::2], parts[1::2])}
