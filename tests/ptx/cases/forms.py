"""Test instructions that compute each thread's results from its operands, many in one kernel."""

import itertools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from tests.ptx.case import Case, Expected, Recipe
from tests.ptx.cases.numbers import FLOATS, dtype, edges, element, samples, width, wrapped

THREADS, BLOCKS, FORMS_IN_A_KERNEL = 128, 4, 40
COUNT = THREADS * BLOCKS


class Near(NamedTuple):
    value: float
    slack: float


UNDEFINED, EITHER_ZERO = Near(0, math.inf), Near(0.0, math.ulp(0))


@dataclass
class Form:
    opcode: str
    signature: str  # such as `pred pred <- f32 f32`
    define: Callable  # from the operands to the result, or to a list of them. Integers wrap.
    operands: str = ""  # if they are not just the registers in order, as in `{0}|{1}, {2}, !{3}`
    before: str = ""  # instructions around it, which use the same registers
    after: str = ""
    arch: str = "sm_80"

    def __post_init__(self):
        self.outputs, self.inputs = (side.split() for side in self.signature.split("<-"))


def spellings(*parts):
    """Each way to join one choice for each part. A part is a string, such as `ftz|`."""
    for chosen in itertools.product(*(part.split("|") for part in parts)):
        yield ".".join(filter(None, chosen))


def on_both_halves(define, type_):
    if not type_.endswith("x2"):
        return define
    return lambda *operands: [
        define(*(x[half] if isinstance(x, list) else x for x in operands)) for half in (0, 1)
    ]


def in_batches(forms):
    """The quick forms show each instruction with each of its modifiers and types once."""
    groups, seen = {}, set()
    for form in forms:
        name, *parts = form.opcode.split(".")
        features = {(name, part) for part in [*parts, form.operands]}
        if name == "cvt":
            families = tuple(re.sub(r"^[su]\d+", "integer", x) for x in parts[-2:])
            features |= {families, *((families[0], part) for part in parts)}
        groups.setdefault((features <= seen, form.arch), []).append(form)
        seen |= features
    return [
        Recipe(f"{some[0].opcode}..{some[-1].opcode}-{start}", partial(batch, forms=some), is_soak)
        for (is_soak, _), group in groups.items()
        for start in range(0, len(group), FORMS_IN_A_KERNEL)
        if (some := group[start : start + FORMS_IN_A_KERNEL])
    ]


def batch(rng, forms):
    lines, inputs, expected = [], {}, {}
    for number, form in enumerate(forms):
        types = form.outputs + form.inputs
        names = [f"x{number}_{n}" for n in range(len(types))]
        operands, split = _operands(rng, form.inputs), len(form.outputs)
        inputs |= dict(zip(names[split:], operands, strict=True))
        expected |= dict(zip(names[:split], _results(form, operands), strict=True))
        registers = [f"%{_letter(type_)}{n}" for n, type_ in enumerate(types)]
        places = list(zip(types, registers, names, strict=True))
        order = form.operands or ", ".join(registers)
        lines += [_load(*place) for place in places[split:]]
        lines.append(f"{form.before} {form.opcode} {order}; {form.after}".format(*registers))
        lines += [_store(*place) for place in places[:split]]
    return Case("\n".join(lines), inputs, expected, THREADS, BLOCKS, arch=forms[0].arch)


def _operands(rng, types):
    """The first two meet in every pair of their edge values."""
    operands = [samples(rng, type_, COUNT) for type_ in types]
    grids = np.meshgrid(*map(edges, types[:2]))
    for operand, grid in zip(operands, grids, strict=False):
        operand.reshape(-1)[: grid.size] = grid.ravel()
    return operands


def _results(form, operands):
    rows = [form.define(*row) for row in zip(*(x.tolist() for x in operands), strict=True)]
    columns = zip(*rows, strict=True) if len(form.outputs) > 1 else [rows]
    for type_, column in zip(form.outputs, columns, strict=True):
        shape, name = (COUNT, 2) if type_.endswith("x2") else (COUNT,), element(type_)
        flat = itertools.chain(*column) if len(shape) == 2 else column
        values, slack = zip(*(x if isinstance(x, Near) else (x, 0) for x in flat), strict=True)
        if name not in FLOATS:
            values = [wrapped(x, name) for x in values]
        values = np.array(values, dtype(name)).reshape(shape)
        yield Expected(values, np.reshape(slack, shape), form.opcode, tuple(operands))


def _letter(type_):
    return "p" if type_ == "pred" else {8: "h", 16: "h", 32: "r", 64: "d"}[width(type_)]


def _load(type_, register, name):
    if type_ == "pred":
        return f"ld.global.u8 %r9, [%my_{name}]; setp.ne.u32 {register}, %r9, 0;"
    return f"ld.global.b{width(type_)} {register}, [%my_{name}];"


def _store(type_, register, name):
    if type_ == "pred":
        return f"selp.u32 %r9, 1, 0, {register}; st.global.u8 [%my_{name}], %r9;"
    return f"st.global.b{width(type_)} [%my_{name}], {register};"
