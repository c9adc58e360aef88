"""What the oldest and the newest nvcc make of the kernels. `make test-nvcc` fetches both."""

import re
import subprocess

import main_loops
import pytest
import reference
from build import OPS, ROOT
from main_loops import demangled

COMPILERS = {"oldest": "oldest/bin/nvcc", "newest": "newest/nvidia/cu13/bin/nvcc"}
FLAGS = ["-std=c++17", "-O2", "--fmad=false", "-Werror", "all-warnings", "-Xptxas=-v", "--keep"]
# The numbers of request.h.
GRADIENT_BYTES = {-1: [], 1: [4], 3: [2], 4: [2]}
WEIGHT_BYTES = {-1: [], 0: [4], 2: [2], 3: [2], 4: [2, 4], 5: [2, 4], 6: [2, 2], 7: [2, 1], 8: [2]}
MOMENT_BYTES = {-1: [], 0: [4], 1: [2], 2: [1]}
STRUCTS = re.search(r"RuleList<(.*?)>;", (OPS / "core/rules.h").read_text(), re.S)[1]
RULES = {re.findall(r"\w+", STRUCTS)[rule.kernel]: rule for rule in reference.RULES.values()}
# A pass with its gradient, weights and moments, and the instructions of its main loop for sm_80 and
# sm_90 by the oldest nvcc. The newest changes under us, so its counts are only reported.
MAIN_LOOPS = {
    "AdamW": ("Apply<Adam>", (1, 0, 0), (403, 402)),
    "AdamW, bfloat16 and its master": ("Apply<Adam>", (1, 5, 0), (520, 527)),
    "AdamW, bfloat16 moments, split32": ("Apply<Adam>", (4, 6, 1), (610, 616)),
    "AdamW, int8, split24": ("Apply<Adam>", (4, 7, 2), (955, 964)),
    "Adam-mini": ("Apply<AdamMini>", (1, 0, 0), (257, 256)),
    "Adam-mini, int8, stochastic": ("Apply<AdamMini>", (4, 8, 2), (573, 566)),
    "Lamb, first pass": ("MeasureLayers<Lamb>", (1, 0, 0), (429, 436)),
    "Lamb, second pass": ("ApplyStored<Lamb>", (-1, 0, 0), (291, 298)),
    "Momentum": ("Apply<Momentum>", (1, 0, 0), (121, 121)),
    "RMSProp": ("Apply<RmsProp>", (1, 0, 0), (393, 386)),
    "SGD": ("Apply<Sgd>", (1, 0, 0), (74, 74)),
}
ARCHITECTURES = ["sm_80", "sm_90"]


def wide_accesses(element_bytes):
    """How many of 16 bytes and of 8 it takes to move eight elements of each size."""
    return [sum(size // 2 for size in element_bytes), element_bytes.count(1)]


def elementwise_buffers(struct):
    if struct not in RULES:
        return 0
    buffers = RULES[struct].buffers(reference.Options())
    return sum(buffers.values()) if RULES[struct].has_blocks else len(buffers)


def kernel_for(name, formats, kernels):
    ending = "(Dtype){}, (Weights){}, (Moments){}> >(Context)".format(*formats)
    (kernel,) = (each for each in kernels if f"<{name}, " in each and each.endswith(ending))
    return kernel


def check_main_loops(cubin, kernels, compiler, architecture):
    chosen = {row: kernel_for(*MAIN_LOOPS[row][:2], kernels) for row in MAIN_LOOPS}
    lengths = main_loops.lengths(cubin, chosen.values())
    print(f"Instructions for 8 elements, by the {compiler} nvcc for {architecture}:")
    grown = {}
    for row, kernel in chosen.items():
        print(f"{lengths[kernel]:6}  {row}")
        allowed = MAIN_LOOPS[row][2][ARCHITECTURES.index(architecture)]
        if compiler == "oldest" and lengths[kernel] > allowed:
            grown[row] = f"from {allowed} to {lengths[kernel]}"
    assert grown == {}


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("compiler", COMPILERS)
def test_registers_spills_accesses_and_instructions(compiler, architecture, tmp_path):
    nvcc = ROOT / "build/nvcc" / COMPILERS[compiler]
    command = [nvcc, *FLAGS, f"-arch={architecture}", f"-I{OPS}", "-c", OPS / "cuda/kernels.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    report = r"entry function '(.*?)' for.*?(\d+) bytes stack frame.*?Used (\d+) registers"
    used = re.findall(report, demangled(done.stderr), re.S)
    tuned = [row for row in used if "Variant<" in row[0]]
    # 15 pairs of weights and gradient for each rule but Muon: in 3 moment formats, or in 1 for SGD
    # and RMSProp. Then Lamb's 8, 9 for sums, and Muon's 3 and 8.
    assert len(tuned) == 15 * (3 * (len(RULES) - 3) + 2) + 8 + 9 + 3 + 8
    assert [row for row in tuned if row[1] != "0" or int(row[2]) > 80] == []
    assert set(re.findall(r"(\d+) bytes spill", done.stderr)) == {"0"}

    kernels = demangled((tmp_path / "kernels.ptx").read_text()).split(".entry ")[1:]
    assert not any(re.search(r"\b(atom|red)\.", kernel) for kernel in kernels)
    variant = r"void pass_kernel<(\w+)<?(\w*)>?, float, Variant<\S+" + r" \(\w+\)(-?\d)[,>]" * 3
    found = [(match, kernel) for kernel in kernels if (match := re.match(variant, kernel))]
    assert len(found) == len(tuned)
    for match, kernel in found:
        name, rule, (grad, weights, moments) = match[1], match[2], map(int, match.groups()[2:])
        state = MOMENT_BYTES[moments] * elementwise_buffers(rule)
        written = {
            "Apply": WEIGHT_BYTES[weights] + state,
            "ApplyStored": WEIGHT_BYTES[weights],
            "Descend": WEIGHT_BYTES[weights],
        }
        read = GRADIENT_BYTES[grad] + WEIGHT_BYTES[weights] + state
        for verb, sizes in (("ld", read), ("st", written.get(name, []))):
            # Only the hand-written accesses take their vector in this form.
            counts = [len(re.findall(rf"asm\s+{verb}\.global\.v{n}\.u32", kernel)) for n in (4, 2)]
            assert all(map(int.__ge__, counts, wide_accesses(sizes))), match[0]

    (cubin,) = tmp_path.glob("*.cubin")
    check_main_loops(cubin, [row[0] for row in tuned], compiler, architecture)
