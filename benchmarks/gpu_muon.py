"""Muon's rows for gpu.py: the matmuls of backends/orthogonal.py, in torch since it has no Paddle.

They show which method is faster on a card, and how near each comes to float32's result.
"""

from collections import Counter
from functools import partial

import torch

A, B, C = 3.4445, -4.7750, 2.0315
WAVE = 1 << 25


def normalized(x, dtype):
    return (x / x.norm(dim=(1, 2), keepdim=True)).to(dtype)


def plain(x, dtype):
    x = normalized(x, dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=B, alpha=C), x, beta=A)
    return x


def gram(x, dtype):
    x = normalized(x, dtype)
    for steps in (2, 3):
        r, q = x @ x.mT, None
        for step in range(1, steps + 1):
            z = torch.baddbmm(r, r, r, beta=B, alpha=C)
            if step < steps:
                t = torch.baddbmm(r, r, z, beta=A)
                r = torch.baddbmm(t, z, t, beta=A)
            if q is None:
                q = z + A * torch.eye(z.shape[1], dtype=dtype, device=z.device)
            else:
                q = torch.baddbmm(q, q, z, beta=A)
        x = q @ x
    return x


def time_methods(shapes, device, timed):
    """Prints a row for each method on one wave of each shape of the model's hidden matrices."""
    on_cpu = torch.device(device).type == "cpu"  # which only tests this script
    methods = [("plain", plain, torch.bfloat16), ("gram", gram, torch.float16)]
    methods += [("plain", plain, torch.float32), ("gram", gram, torch.float32)]
    hidden = Counter(tuple(sorted(s)) for s in shapes.values() if len(s) == 2 and max(s) < 50000)
    print("\n| Muon's iteration | Matrices | ms | Error |\n" + "|---" * 4 + "|")
    for (rows, columns), count in hidden.items():
        if on_cpu:
            rows, columns, count = min(rows, 32), min(columns, 128), 1
        count = min(count, max(1, WAVE // (rows * columns)))
        x = torch.randn(count, rows, columns, device=device)
        exact = plain(x, torch.float32)
        for name, method, dtype in methods:
            error = (method(x, dtype).float() - exact).norm() / exact.norm()
            label = f"{name}, {str(dtype).removeprefix('torch.')}"
            ms = timed(partial(method, x, dtype))
            print(f"| {label} | {count} of {rows}x{columns} | {ms:.2f} | {error:.1e} |", flush=True)
