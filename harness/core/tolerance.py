"""The one rule for how far a result may be from the oracle's.

The oracle is the reference in float64, on the very values that the backend was given. The baseline
is the reference on the same values in their own types, with float32 arithmetic. It represents a
correct kernel, so its distance from the oracle is what rounding costs on this input.

Each row (the last axis) gets its own bound, so that one bad row cannot hide in a mean: a margin
times the largest of

- the baseline's worst error in that row;
- the mean of those over the head's rows, since the baseline can be lucky in any one;
- one rounding of the row's largest element, since it can be lucky in all of a small tensor.

A row of zeros has nothing to round, and must be zero. Integers are exact, and so is what an
operation only moves. An fp8 result is right if it is the rounding of some value within the bound.
"""

from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from harness.core.op import Argument, Op, Role, list_of, members
from harness.core.operators import tensors_in
from harness.core.poison import unwritten
from harness.core.users_reference import NARROW, NudgedRounding, run_users_reference
from reference.kernels.fp8 import FP8_TYPES, dequantize, quantize

# A kernel as good as the baseline has errors of the same size in other rows. They are about normal,
# so 8 times their mean is over 6 standard deviations, which millions of rows do not reach.
MARGIN = 8
# Chunked and split kernels chain more matrix products than the reference does, and each one rounds
# its operands again. That about doubles the error. docs/checks.md has the measurements.
MATRIX_MARGIN = 2 * MARGIN
# Chips compute exp, log and rsqrt to within a few float32 steps, where the baseline's are exact
# to one. So no result is taken to be more precise than this.
FINEST_PRECISION = 4 * torch.finfo(torch.float32).eps
# Chips may flush anything smaller to zero.
SMALLEST_NORMAL = torch.finfo(torch.float32).tiny
MASK_FILL = -5000
FEWEST_TO_SHARE = 4  # elements. With fewer, a shared error cannot be told from individual ones.
TF32_BITS, FP8_BITS = 10, 3  # of mantissa
# Our references use `@` for just the products that a fast kernel gives to matrix units.
MATMULS = (Tensor.matmul, Tensor.__matmul__, torch.matmul)
ANY_PRODUCTS = (
    *MATMULS,
    *(getattr(owner, name) for owner in (torch, Tensor) for name in ("mm", "bmm", "addmm")),
    *(torch.einsum, torch.baddbmm, F.linear, F.scaled_dot_product_attention),
)


@dataclass(frozen=True)
class Expected:
    """The right value of a written argument, and how far from it a result may be."""

    value: Tensor  # float64
    bound: Tensor  # one per row, or per element
    undefined: Tensor | None = field(default=None, kw_only=True)  # which the reference left out

    def error(self, got: Tensor) -> Tensor:
        """Each element's error, as a share of its bound: up to 1 is right."""
        got = got.double()
        same = (got == self.value) | (got.isnan() & self.value.isnan())
        share = ((got - self.value).abs() / self.bound).nan_to_num(torch.inf, torch.inf)
        return share.masked_fill(same, 0)

    def describe(self, index: tuple[int, ...]) -> str:
        bound = self.bound.expand_as(self.value)[index]
        exact = bound <= SMALLEST_NORMAL
        return f"{self.value[index]:.10g}" if exact else f"{self.value[index]:.7g} ± {bound:.2g}"

    @cached_property
    def limits(self) -> list[Tensor]:
        """The least and the greatest right value, as stored."""
        return [self.value - self.bound, self.value + self.bound]

    @property
    def as_stored(self) -> Tensor:
        return self.value


@dataclass(frozen=True)
class ExpectedFp8(Expected):
    """`value` and `bound` are those before the cache's scale and rounding."""

    scale: Tensor
    dtype: torch.dtype

    def error(self, got: Tensor) -> Tensor:
        got, (low, high) = got.double(), self.limits
        outside = (low - got).maximum(got - high).nan_to_num(torch.inf, torch.inf)
        return (2 + outside * self.scale / self.bound).where(outside > 0, 0)

    def describe(self, index: tuple[int, ...]) -> str:
        low, high = (f"{limit[index]:.7g}" for limit in self.limits)
        allowed = low if low == high else f"{low} to {high}"
        return f"{allowed}, for {self.value[index]:.7g} at scale {self.scale:.7g}"

    @cached_property
    def limits(self) -> list[Tensor]:
        ends = self.value - self.bound, self.value + self.bound
        return [quantize(end, self.scale, self.dtype).double() for end in ends]

    @property
    def as_stored(self) -> Tensor:
        return quantize(self.value, self.scale, self.dtype).double()


@dataclass(frozen=True)
class Choice:
    """An output with more than one right value, such as a sampled token."""

    # From a symptom's name and what was expected, to the elements that show it.
    faults: Mapping[tuple[str, str], Tensor]
    undefined: Tensor | None = None  # elements that the backend's own choices leave undefined

    def error(self, got: Tensor) -> Tensor:
        wrong = torch.stack(list(self.faults.values())).any(0)
        return torch.zeros(got.shape, dtype=torch.float64).masked_fill(wrong, torch.inf)

    def describe(self, index: tuple[int, ...]) -> str:
        return self.fault_at(index)[1]

    def fault_at(self, index: tuple[int, ...]) -> tuple[str, str]:
        return next(fault for fault, wrong in self.faults.items() if wrong[index])


def expect(
    op: Op, args: Mapping[str, Any], defined: Mapping[str, Tensor], computes_in: str | None
) -> dict[str, Expected]:
    """What `op` should write, given `args`."""
    operands = _operand_type(op, args, computes_in)
    partial = [name for name in defined if op.argument(name).is_partial]
    args = {**args, **{name: unwritten(args[name], "nan") for name in partial}}
    oracle, at_ties = _oracle(op, args)
    products = ANY_PRODUCTS if op.is_users else MATMULS
    with RoundedOperands(operands, products) if operands else nullcontext():
        baseline = run_reference(op, args, None)
    expected: dict[str, Expected] = {}
    for name, mask in defined.items():
        argument, dtype, value = op.argument(name), args[name].dtype, oracle[name].double()
        is_fp8 = dtype in FP8_TYPES
        if op.is_users:  # `finfo(x.dtype).min`, with which a reference masks, is float64's here.
            is_beyond = value.isfinite() & (value.abs() > 1e300)
            value = baseline[name].double().where(is_beyond, value)
        slack = at_ties.get(name, 0) + SMALLEST_NORMAL
        if not dtype.is_floating_point or (op.exact and not is_fp8):
            expected[name] = Expected(value, torch.as_tensor(slack))
            continue
        # Half a step is between a quarter and a half of eps, relative to the value.
        stored_as = _activation_type(op, args) if is_fp8 else dtype
        rounding = max(_eps(stored_as), _operand_eps(operands)) / 4
        precision = max(FINEST_PRECISION, rounding, _precision_of_weights(op, args))
        if op.exact:  # It may divide by the scale in the activations' type.
            bound = MARGIN * precision * value.abs()
        elif argument.is_log and operands:
            bound = _bound_of_log(value, baseline[name], mask, argument, operands)
        else:
            error = _rounding_error(value, baseline[name], mask, argument, precision)
            if op.is_users and (fills := mask_fills(value, mask)).any():
                rest = _rounding_error(value, baseline[name], mask & ~fills, argument, precision)
                error = error.where(fills, rest)
            bound = (MATRIX_MARGIN if op.matrix_units else MARGIN) * error
        if argument.quantized:
            bound = bound + _quantization_error(value.where(mask, 0), argument.quantized)
        bound = bound + slack
        if is_fp8:
            expected[name] = ExpectedFp8(value, bound, _scale_of(name, op, oracle), dtype)
        else:
            expected[name] = Expected(value, bound)
    for name in partial:
        value = expected[name].value
        left_out = value.isnan() | (value == args[name].double())
        expected[name] = replace(expected[name], undefined=left_out)
    return expected


def within_rounding(oracle: Tensor, baseline: Tensor, operands: torch.dtype) -> Expected:
    """The same bound for a tensor that matrix units computed, outside any operation."""
    value, rows = oracle.double(), Argument(Role.OUTPUT, ("row",) * oracle.ndim)
    error = _rounding_error(value, baseline, torch.tensor(True), rows, _operand_eps(operands) / 4)
    return Expected(value, MATRIX_MARGIN * error + SMALLEST_NORMAL)


def row_distances(got: Tensor, right: Tensor) -> Tensor:
    """The norm of each row's error, as a share of the right row's."""
    return (got - right).norm(dim=-1) / right.norm(dim=-1).clamp(min=SMALLEST_NORMAL)


def allowed_distances(oracle: Tensor, baseline: Tensor, operands: torch.dtype) -> Tensor:
    """The bound on `row_distances`. It suits a deep model's states, in which a few huge features
    would make a bound on each element wider than most of the elements."""
    own = row_distances(baseline, oracle)
    return MARGIN * own.maximum(own.median()).clamp(min=_operand_eps(operands) / 4)


def _oracle(op: Op, args: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Also returns how far each result moves, if a user's `round` goes the other way at ties."""
    with NudgedRounding(0) if op.is_users else nullcontext() as watched:
        oracle = run_reference(op, args, torch.float64)
    moves: dict[str, Tensor] = {}
    for sign in (1, -1) if watched and watched.has_rounded else ():
        with NudgedRounding(sign * MARGIN * FINEST_PRECISION):
            other = run_reference(op, args, torch.float64)
        for name in (name for name, a in op.tensors(args).items() if a.is_written):
            move = (other[name].double() - oracle[name].double()).abs().nan_to_num(0)
            moves[name] = move.maximum(moves.get(name, move))
    return oracle, moves


def mask_fills(value: Tensor, defined: Tensor) -> Tensor:
    """Values such as -1e4 that stand for -inf, and must not widen the bound of their rows."""
    is_low = (value < MASK_FILL) & defined
    others = value.abs().where(defined & ~is_low & value.isfinite(), 0).amax(-1, keepdim=True)
    return is_low & (-value > 100 * others)


def _quantization_error(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Half a step of `dtype`, under a scale that puts each row's largest element in the type's top
    quarter. A power of two takes one factor of 2, and a limit below the type's takes the other."""
    info, size = torch.finfo(dtype), value.abs().nan_to_num(0, 0)
    subnormal = 4 * size.amax(-1, keepdim=True) * info.smallest_normal / info.max
    return info.eps / 2 * size.maximum(subnormal)


def _bound_of_log(
    oracle: Tensor, baseline: Tensor, defined: Tensor, argument: Argument, operands: torch.dtype
) -> Tensor:
    """A log-sum-exp is large when all scores share an offset. Rounding that offset gives one error
    that every row shares, which has a worst case and so needs no statistical margin."""
    compared, eps = defined & oracle.isfinite(), _operand_eps(operands)
    errors = (baseline.double() - oracle).where(compared, 0)
    shared = errors[compared].median() if compared.sum() >= FEWEST_TO_SHARE else 0
    own = _rounding_error(torch.zeros_like(errors), errors - shared, compared, argument, eps / 4)
    return MATRIX_MARGIN * own + eps * oracle.abs().where(compared, 0)  # two roundings


def _precision_of_weights(op: Op, args: Mapping[str, Any]) -> float:
    """The relative error of exp(x), for an input x that is a logarithm and is rounded once."""
    logs = [args[n] for n, a in op.tensors(args).items() if a.is_log and not a.is_written]
    # Larger ones are poison.
    sizes = [float(x.abs().where(x.abs() < 1e4, 0).max()) for x in logs if x.numel()]
    return max(sizes, default=0) * _eps(torch.float32) / 2


def _rounding_error(
    oracle: Tensor, baseline: Tensor, defined: Tensor, argument: Argument, precision: float
) -> Tensor:
    compared = defined & oracle.isfinite()
    sizes = oracle.abs().clamp(min=1) if argument.is_log else oracle.abs()
    row_error = (baseline.double() - oracle).abs().where(compared, 0).amax(-1, keepdim=True)
    row_size = sizes.where(compared, 0).amax(-1, keepdim=True)
    within_head = [n for n, axis in enumerate(argument.axes[:-1]) if axis != "head"] + [-1]
    rows = (row_size > 0).sum(within_head, keepdim=True)
    head_error = row_error.sum(within_head, keepdim=True) / rows.clamp(min=1)
    return row_error.maximum(head_error).maximum(precision * row_size).where(row_size > 0, 0)


def run_reference(op: Op, args: Mapping[str, Any], dtype: torch.dtype | None) -> dict[str, Any]:
    """Run it in `dtype`, or with None in the arguments' own types. An fp8 cache keeps its values
    unrounded, unless this is the baseline of an operation that reads the cache back."""
    own, tensors = dict(args), op.tensors(args)
    written_fp8 = [n for n, a in tensors.items() if a.is_written and args[n].dtype in FP8_TYPES]
    for name in tensors:
        value, wanted = args[name], args[name].dtype
        if name in written_fp8 and (dtype or not op.reads_back):
            value = dequantize(value, _scale_of(name, op, args).double())
            wanted = dtype or (torch.float32 if op.is_users else _activation_type(op, args))
        elif wanted.is_floating_point and wanted not in FP8_TYPES:
            wanted = dtype or wanted
        own[name] = value.to(wanted, memory_format=torch.contiguous_format, copy=True)
    if op.is_users:
        run_users_reference(op, own, args, to_float64=dtype is torch.float64)
    else:
        op.invoke(op.reference, own)
    return own | {name: dequantize(own[name], _scale_of(name, op, own)) for name in written_fp8}


def _scale_of(cache: str, op: Op, args: Mapping[str, Any]) -> Tensor:
    argument = op.argument(cache)
    if argument.scaled_by is None or args[argument.scaled_by] is None:
        return torch.ones(())
    position = members(list_of(cache), args).index(cache)
    return args[argument.scaled_by].reshape(-1)[position]


def _activation_type(op: Op, args: Mapping[str, Any]) -> torch.dtype:
    """That of the first activation, or else of the first input that has 16 bits or more."""
    tensors = sorted(op.tensors(args).items(), key=lambda each: not each[1].is_activation)
    return next((args[n].dtype for n, _ in tensors if args[n].dtype in NARROW), torch.float32)


class RoundedOperands(TorchFunctionMode):
    """Make each matrix product round its operands to `dtype`, as a matrix unit does.

    For float32 that is tf32, and by truncation, which is Triton's default on NVIDIA and gfx942.
    """

    def __init__(self, dtype: torch.dtype, products: Collection[object] = MATMULS) -> None:
        super().__init__()
        self.dtype, self.products = dtype, products

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func not in self.products:
            return func(*args, **(kwargs or {}))
        rounded, keywords = tree_map_only(Tensor, self._round, (args, kwargs or {}))
        return func(*rounded, **keywords).to(tensors_in(args, keywords)[0].dtype)

    def _round(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        if self.dtype.itemsize == 2:
            # A kernel must keep what overflows the type, such as a large state, off matrix units.
            rounded = x.to(self.dtype).float()
            return rounded.where(rounded.isfinite(), x) if self.dtype is torch.float16 else rounded
        # An fp8 kernel scales its operands into range, so only the mantissa is lost there too.
        dropped = 23 - (TF32_BITS if self.dtype is torch.float32 else FP8_BITS)
        return (x.float().view(torch.int32) >> dropped << dropped).view(torch.float32)


def _operand_type(op: Op, args: Mapping[str, Any], computes_in: str | None) -> torch.dtype | None:
    if not op.matrix_units:
        return None
    if computes_in == "fp8":
        return torch.float8_e4m3fn
    return _activation_type(op, args)


def _operand_eps(dtype: torch.dtype | None) -> float:
    if dtype is torch.float32:
        return 2 * 2.0**-TF32_BITS  # Truncation loses twice what rounding does.
    return _eps(dtype) if dtype else 0


def _eps(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps
