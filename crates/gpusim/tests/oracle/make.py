#!/usr/bin/env python3
"""Writes cases beside this file: PTX from Triton's compiler, with inputs and NumPy's answers.

Triton lays out the fragments, swizzles and copies, so the cases catch a misreading of the PTX manual that our
kernels and our simulator might share. It needs no GPU: pip install triton numpy
"""

import json
import os
from pathlib import Path
from typing import Any

os.environ["TRITON_DISABLE_LINE_INFO"] = "1"

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

POINTERS = {"float16": "*fp16", "float32": "*fp32", "int8": "*i8", "uint8": "*i8", "int32": "*i32"}


@triton.jit  # type: ignore[untyped-decorator]
def matmul(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    B_IS_NK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    total = tl.zeros((BM, BN), out.dtype.element_ty)
    for start in range(0, K, BK):
        ks = start + tl.arange(0, BK)
        left = tl.load(a + rows[:, None] * K + ks[None, :], ks[None, :] < K, 0)
        offsets = columns[None, :] * K + ks[:, None] if B_IS_NK else ks[:, None] * N + columns[None, :]
        total = tl.dot(left, tl.load(b + offsets, ks[:, None] < K, 0), total, out_dtype=out.dtype.element_ty)
    tl.store(out + rows[:, None] * N + columns[None, :], total)


@triton.jit  # type: ignore[untyped-decorator]
def softmax(x: tl.tensor, out: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr) -> None:
    at, inside = tl.program_id(0) * N + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < N
    row = tl.load(x + at, inside, -float("inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, weights / tl.sum(weights, 0), inside)


def write(name: str, kernel: Any, arrays: list[Any], constants: dict[str, Any], grid: list[int], warps: int) -> None:
    """The last array is the answer. The kernel takes the arrays, then Triton's null scratch pointers."""
    signature = {arg: POINTERS[array.dtype.name] for arg, array in zip(kernel.arg_names, arrays, strict=False)}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(arrays))}
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", 80, 32), {"num_warps": warps, "num_stages": 3})
    ptx = compiled.asm["ptx"]
    if arrays[0].dtype == np.uint8:
        # Triton has no mixed product. The layouts are the same, so only the instruction changes.
        ptx = ptx.replace("satfinite.s32.s8.s8.s32", "s32.u8.s8.s32")

    folder = Path(__file__).parent / name
    folder.mkdir(exist_ok=True)
    (folder / "kernel.ptx").write_text(ptx)
    for index, array in enumerate(arrays[:-1]):
        array.tofile(folder / f"input{index}.bin")
    arrays[-1].tofile(folder / "expected.bin")
    case = {
        "entry": compiled.metadata.name,
        "grid": grid,
        "threads": 32 * warps,
        "shared_bytes": compiled.metadata.shared,
        "inputs": len(arrays) - 1,
        "null_pointers": ptx[ptx.index(".entry") :].split(")")[0].count(".param") - len(arrays),
        "output": arrays[-1].dtype.name,
        "tolerance": 0.0 if arrays[-1].dtype == np.int32 else 1e-5,
    }
    (folder / "case.json").write_text(json.dumps(case) + "\n")


def write_matmul(name: str, dtype: Any, b_is_nk: bool, k: int, tile: tuple[int, int, int], warps: int) -> None:
    rng, (m, n), exact = np.random.default_rng(0), (2 * tile[0], tile[1]), dtype in (np.int8, np.uint8)
    a, b = (rng.integers(-128, 128, shape) if exact else rng.standard_normal(shape) for shape in [(m, k), (k, n)])
    a, b = a.astype(dtype), b.astype(np.int8 if exact else dtype)
    product = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int32 if exact else np.float32)
    constants = {"K": k, "N": n, "BM": tile[0], "BN": tile[1], "BK": tile[2], "B_IS_NK": b_is_nk}
    write(name, matmul, [a, np.ascontiguousarray(b.T) if b_is_nk else b, product], constants, [2, 1, 1], warps)


def main() -> None:
    write_matmul("matmul-unsigned", np.uint8, True, 256, (32, 32, 64), warps=4)
    write_matmul("matmul-ldmatrix-x2", np.int8, True, 128, (16, 64, 32), warps=8)
    write_matmul("matmul-transposed-bytes", np.int8, False, 128, (32, 16, 64), warps=1)
    write_matmul("matmul-zero-filled", np.float16, False, 112, (16, 64, 32), warps=2)
    x = 3 * np.random.default_rng(0).standard_normal((3, 77)).astype(np.float32)
    weights = np.exp(x.astype(np.float64))
    answer = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    write("softmax-ragged", softmax, [x, answer], {"N": 77, "BLOCK": 128}, [3, 1, 1], warps=4)


if __name__ == "__main__":
    main()
