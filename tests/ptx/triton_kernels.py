"""Triton's layouts are known to work on chips, so its kernels are evidence apart from the manual.

`python -m tests.ptx.triton_kernels ARCH` checks them against torch, and prints the opcodes of each.
"""

import itertools
import re
import sys

import torch

from harness import emulation

emulation.install("cuda", sys.argv[1], compiled=True)

import triton  # noqa: E402  (It must come after the emulator.)
import triton.language as tl  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

M, N, K = 80, 96, 192  # Neither M nor N is a multiple of a tile.


@triton.jit
def by_pointers(a, b, out, am, ak, bk, bn, SIZES: tl.constexpr):
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    columns = tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), out.dtype.element_ty)
    for start in range(0, SIZES[2], 32):
        k = start + tl.arange(0, 32)
        x = tl.load(a + rows * am + k[None, :] * ak, rows < SIZES[0], 0.0)
        y = tl.load(b + k[:, None] * bk + columns * bn, columns < SIZES[1], 0.0)
        total = tl.dot(x, y, total, out_dtype=total.dtype)
    tl.store(out + rows * SIZES[1] + columns, total, (rows < SIZES[0]) & (columns < SIZES[1]))


@triton.jit
def by_descriptors(a, b, out, depth, SPECIALIZES: tl.constexpr):
    row, column = tl.program_id(0) * 64, tl.program_id(1) * 64
    total = tl.zeros((64, 64), tl.float32)
    for k in tl.range(0, depth, 32, warp_specialize=SPECIALIZES):
        total = tl.dot(a.load([row, k]), b.load([k, column]), total)
    out.store([row, column], total)


@triton.jit
def by_own_descriptors(a, b, out, m, n, k):
    by_descriptors(
        tl.make_tensor_descriptor(a, [m, k], [k, 1], [64, 32]),
        tl.make_tensor_descriptor(b, [k, n], [n, 1], [32, 64]),
        tl.make_tensor_descriptor(out, [m, n], [n, 1], [64, 64]),
        k,
        False,
    )


def check(launch, dtype, out_dtype=torch.float32, transposes=(False, False)):
    """Small whole numbers, so that every type gives the exact product."""
    a, b = (torch.randint(-2, 3, shape).to(dtype) for shape in [(M, K), (K, N)])
    a, b = (x.T.contiguous().T if flag else x for x, flag in zip((a, b), transposes, strict=True))
    out = torch.empty(M, N, dtype=out_dtype)
    compiled = launch(a, b, out)
    assert torch.equal(out.double(), a.double() @ b.double()), (launch, dtype, transposes)
    print(*set(re.findall(r"(?m)^\s+(?:@\S+ )?([a-z][\w.:]+)", compiled.asm["ptx"])))


def with_pointers(a, b, out):
    return by_pointers[2, 2](a, b, out, *a.stride(), *b.stride(), (M, N, K))


def with_descriptors(a, b, out, specializes=False):
    tiles = [64, 32], [32, 64], [64, 64]
    descriptors = map(TensorDescriptor.from_tensor, (a, b, out), tiles)
    return by_descriptors[2, 2](*descriptors, K, specializes)


def with_own_descriptors(a, b, out):
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.uint8))
    return by_own_descriptors[2, 2](a, b, out, M, N, K)


if __name__ == "__main__":
    torch.manual_seed(0)
    for transposes in itertools.product([False, True], repeat=2):
        check(with_pointers, torch.bfloat16, transposes=transposes)
    check(with_pointers, torch.float16, torch.float16)
    check(with_pointers, torch.float32)
    check(with_pointers, torch.float64, torch.float64)
    check(with_pointers, torch.int8, torch.int32, transposes=(False, True))
    check(with_pointers, torch.float8_e5m2, transposes=(False, True))
    check(with_descriptors, torch.float16)
    check(with_own_descriptors, torch.bfloat16)
    check(lambda *tensors: with_descriptors(*tensors, specializes=True), torch.float16)
