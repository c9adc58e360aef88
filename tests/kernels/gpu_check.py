"""Checks the CUDA kernels on a GPU. It needs nvcc, NumPy and torch, but no Paddle.

    python tests/kernels/gpu_check.py
    compute-sanitizer python tests/kernels/gpu_check.py --library PATH

With --device cpu the same steps run on CPU buffers, which tests this script.
"""

import argparse
import functools
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tests/support"))

import averaging  # noqa: E402
import cases  # noqa: E402
import driver  # noqa: E402
import numpy as np  # noqa: E402
import reference  # noqa: E402
import torch  # noqa: E402


class Torch:
    def __init__(self, library, device):
        self.kernels, self.device = reference.load("_kernels", library), torch.device(device)
        self.on_gpu = self.device.type == "cuda"

    @property
    def stream(self):
        return torch.cuda.current_stream().cuda_stream if self.on_gpu else 0

    @staticmethod
    def from_numpy(array):
        if array.dtype == np.uint16:
            return torch.tensor(array.view("int16")).view(torch.bfloat16)
        return torch.tensor(array)

    def put(self, array, offset=0):
        values = self.from_numpy(np.asarray(array))
        buffer = torch.empty(array.size + offset, dtype=values.dtype, device=self.device)
        return buffer[offset:].view(values.shape).copy_(values)

    def assign(self, buffer, array):
        buffer.copy_(self.from_numpy(np.asarray(array)))

    def get(self, buffer):
        if buffer.dtype == torch.bfloat16:
            return self.get(buffer.view(torch.int16)).view("uint16")
        return buffer.cpu().numpy().copy()

    def describe(self, t):
        code, memory = driver.CODES[str(t.dtype)[6:]], driver.CUDA if t.is_cuda else driver.CPU
        memory = driver.PINNED if self.on_gpu and not t.is_cuda and t.is_pinned() else memory
        return t.data_ptr(), code, list(t.shape), t.is_contiguous(), memory, t.device.index or 0

    def viewer(self):
        return self.describe, getattr(torch.Tensor, "__dlpack_c_exchange_api__", None), False

    def capture(self, work):
        if not self.on_gpu:
            return work
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # this fails if the step waits or allocates
            work()
        return graph.replay


def build(with_cuda):
    folder = ROOT / "build/gpu-check"
    command = [
        "setup.py",
        "-q",
        "build_ext",
        f"--build-lib={folder}",
        f"--build-temp={folder}/temp",
    ]
    environment = {**os.environ, "PADDLE_OPT_EXT_CUDA": str(int(with_cuda))}
    subprocess.run([sys.executable, *command], cwd=ROOT, env=environment, check=True)
    return next(folder.glob("paddle_opt_ext/_kernels*.so"))


def parser_for(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--library", type=Path, help="a built extension, in place of a new build")
    return parser


def open_device(arguments):
    on_gpu = arguments.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("torch sees no GPU")
    library = arguments.library or build(on_gpu)
    device = Torch(library, arguments.device)
    if on_gpu and (obstacle := device.kernels.cuda_obstacle(torch.cuda.current_device())):
        sys.exit(obstacle)
    device.kernels.threads(torch.get_num_threads())
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU buffers, no GPU'}; {library}")
    return device


def main():
    device = open_device(parser_for(__doc__).parse_args())
    for case, rule in cases.TABLE:
        try:
            cases.check(case, rule, driver.Runner(case, rule, device))
        except AssertionError as error:
            sys.exit(f"case {case.name} with {rule} is wrong: {error}")
    print(f"{len(cases.TABLE)} cases match the float64 reference")
    host = driver.Host(device.kernels.__file__)
    for case in cases.WITHOUT_REDUCTIONS:
        runners = (driver.Runner(case, "adamw", each) for each in (device, host))
        cases.assert_same_bits(*(cases.run(case, runner) for runner in runners))
    print(f"{len(cases.WITHOUT_REDUCTIONS)} cases without a reduction give the CPU's bits")
    for case, rule in cases.TRACKED:
        cases.check_norms(case, functools.partial(driver.Runner, case, rule, device))
    print(f"{len(cases.TRACKED)} cases have NumPy's norms, and the same bits, when tracked")
    for rule in cases.RULES:
        driver.check_graph_replay(device, rule)
    print("a replayed step matches the eager one")
    averaging.check(device)
    print("averages of every format have NumPy's bits")


if __name__ == "__main__":
    main()
