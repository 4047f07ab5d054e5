"""Faults that only compiled code shows. They are tried on the PTX interpreter, for sm_90."""

import importlib.util
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from harness.core.errors import BadInput
from harness.core.suites import PROJECT
from harness.emulation.building import built
from harness.faults.edits import before
from harness.faults.fault import Fault, edited

if TYPE_CHECKING:
    from harness.backends.cuda import CudaModule
    from harness.runtime.backend import Backend

IN_TRITON = "gated_norm", "harness.backends.triton.norm"
IN_CUDA = "gated_norm", "examples/my_kernel.cu"
EXPORT = "TVM_FFI_DLL_EXPORT_TYPED_FUNC("

OUT = "out + rows * out_s[0] + h * out_s[1] + vs * out_s[2]"
SQUARES = "    values *= tl.rsqrt(tl.sum(values * values, 1)"
# The rows go through memory, and come back mirrored, which does not change their norms.
EXCHANGE = """\
    row = out + rows * out_s[0] + h * out_s[1]
    tl.store(row + vs * out_s[2], values, mask=inside)
    mirrored = tl.load(row + (V - 1 - vs) * out_s[2], mask=inside, other=0.0).to(tl.float32)
    tl.debug_barrier()
    values *= tl.rsqrt(tl.sum(mirrored * mirrored, 1)"""
SIGMOID = "*= tl.sigmoid(load_features(gate, gate_s, rows, h, vs, inside))"
IN_ASSEMBLY = """/= 1 + tl.inline_asm_elementwise(
        "ex2.approx.f32 $0, $1;", "=r,r", [-load_features(gate, gate_s, rows, h, vs, inside)],
        dtype=tl.float32, is_pure=True, pack=1)"""
FROM_A_VECTOR = """\
template <class T> __device__ T from_a_vector(const T *values, int index) {
  uint4 vector = ((const uint4 *)values)[index / (16 / sizeof(T))];
  return ((T *)&vector)[index % (16 / sizeof(T))];
}"""
WEIGHT = "weight[f * weight_stride]"
WEIGHT_BY_VECTOR = f"weight_stride == 1 && features % 8 == 0 ? from_a_vector(weight, f) : {WEIGHT}"


@dataclass(frozen=True)
class CudaFault(Fault):
    """Its `module` is a CUDA file of a checkout."""

    def backend(self) -> "Backend":
        from harness.backends.cuda import implementing  # late, as in `Fault`

        return implementing(self.name, {self.op: getattr(_all_copies(self.module), self.name)})

    def why_it_cannot_run(self) -> str | None:
        if not (PROJECT / self.module).exists():
            return "They need a checkout, which has examples/."
        return None if importlib.util.find_spec("tvm_ffi") else "They need `make vendors`."


@cache
def _all_copies(file: str) -> "CudaModule":
    """Most of nvcc's time goes to the headers, so the edited copies are compiled together."""
    from harness.backends.cuda import load_cuda

    if not (PROJECT / file).exists():
        raise BadInput(f"it needs a checkout, which has {file}.")
    source = (PROJECT / file).read_text(encoding="utf-8")
    text = "".join(line for line in source.splitlines(True) if line.startswith("#include"))
    for fault in (each for each in FAULTS if each.module == file):
        renamed = fault.edits | {f"{EXPORT}{fault.op},": f"{EXPORT}{fault.name},"}
        text += f"namespace {fault.name} {{\n{edited(source, renamed, file)}}}\n"
    name = Path(file).name
    return load_cuda(built("faults", text, lambda x: (x / name).write_text(text)) / name)


# fmt: off
FAULTS = [
    Fault(
        "false_multiple_of", "strides", *IN_TRITON,
        {OUT: f"tl.multiple_of({OUT}, [16, 16])"},
        "past a multiple of",
    ),
    Fault(
        "false_max_contiguous", "strides", *IN_TRITON,
        {"vs * out_s[2]": "tl.max_contiguous(tl.multiple_of(vs * out_s[2], [1, 8]), [1, 8])"},
        "is in a gap between its elements",
    ),
    Fault(
        "exchange_without_a_barrier", "values", *IN_TRITON,
        {SQUARES: EXCHANGE},
        "Two warps share an element of `out` with no barrier between",
    ),
    Fault(
        "assembly_in_base_2", "values", *IN_TRITON,
        {SIGMOID: IN_ASSEMBLY},
        "elements are wrong",
    ),
    CudaFault(
        "missing_syncthreads", "values", *IN_CUDA,
        {"  __syncthreads();\n": ""},
        "of shared memory with no barrier between",
    ),
    CudaFault(
        "idle_warp_writes_no_sum", "values", *IN_CUDA,
        {"threadIdx.x % 32 == 0": "threadIdx.x % 32 == 0 && x > 0"},
        "of shared memory before anything has written it",
    ),
    CudaFault(
        "shared_array_too_short", "values", *IN_CUDA,
        {"of_warps[WARPS]": "of_warps[WARPS / 2]"},
        "outside its shared memory",
    ),
    CudaFault(
        "vector_load_unaligned", "strides", *IN_CUDA,
        before("// One block for each", FROM_A_VECTOR) | {WEIGHT: WEIGHT_BY_VECTOR},
        "past a multiple of 16",
    ),
    CudaFault(
        "launch_on_the_default_stream", "replay", *IN_CUDA,
        {"THREADS, 0, stream>>>": "THREADS>>>"},
        "runs on another stream than the current one",
    ),
]
# fmt: on
