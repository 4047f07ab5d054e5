"""PTX's types, exact rounding into them, and samples of them that are rich in edge values."""

import math
from fractions import Fraction
from functools import cache

import ml_dtypes
import numpy as np

FLOATS = {
    **{"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64},
    **{"tf32": np.float32, "e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2},
}
# Operands that are integers with few interesting values.
SMALL = {
    "pred": np.array([0, 1], np.uint8),
    "shift": np.array([*range(67), 255, 256, 2**31, 2**32 - 1], np.uint32),
    "field": np.array([*range(67), 128, 255], np.uint32),
}
ROUNDINGS = ("rn", "rz", "rm", "rp")


def element(type_):
    return type_.removesuffix("x2")


@cache
def dtype(type_):
    """Of one element, if the type is a pair."""
    if (name := element(type_)) in SMALL:
        return SMALL[name].dtype
    return np.dtype(FLOATS.get(name) or f"{'i' if name[0] == 's' else 'u'}{int(name[1:]) // 8}")


def width(type_):
    return 8 * dtype(type_).itemsize * (1 + type_.endswith("x2"))


@cache
def limits(type_):
    info = np.iinfo(dtype(type_))
    return int(info.min), int(info.max)


def wrapped(x, type_):
    low, high = limits(type_)
    return (x - low) % (high - low + 1) + low


def clamped(x, type_):
    low, high = limits(type_)
    return min(max(x, low), high)


@cache
def shape_of(type_):
    """A float's fraction bits, the exponent of its least normal number, and its largest number."""
    info = ml_dtypes.finfo(dtype(type_))
    if type_ == "tf32":
        return 10, info.minexp, math.ldexp(2 - 2**-10, 127)
    return info.nmant, info.minexp, float(info.max)


def ulp(x, type_):
    fraction_bits, least, _ = shape_of(type_)
    return math.ldexp(1, max(math.frexp(x)[1] - 1 if x else least, least) - fraction_bits)


def rounded(x, type_, mode="rn"):
    """An integer, a float or a `Fraction`, rounded once into the type."""
    if x == 0 or (isinstance(x, float) and not math.isfinite(x)):
        return float(x)
    fraction_bits, least, largest = shape_of(type_)
    top, bottom = abs(x).as_integer_ratio()
    exponent = top.bit_length() - bottom.bit_length()
    exponent -= top << max(-exponent, 0) < bottom << max(exponent, 0)
    step = max(exponent, least) - fraction_bits
    top, bottom = top << max(-step, 0), bottom << max(step, 0)
    steps, rest = divmod(top, bottom)
    is_outward = mode == ("rp" if x > 0 else "rm")
    if mode in ("rn", "rna"):
        steps += 2 * rest > bottom or (2 * rest == bottom and (mode == "rna" or steps % 2))
    else:
        steps += is_outward and rest > 0
    if step > 0 and steps << step > largest:
        magnitude = math.inf if is_outward or mode in ("rn", "rna") else largest
    else:
        magnitude = math.ldexp(steps, step)
    return magnitude if x > 0 else -magnitude


def is_subnormal(x, type_):
    return 0 < abs(x) < 2.0 ** shape_of(type_)[1]


def flushed(x, type_):
    return math.copysign(0, x) if is_subnormal(x, type_) else x


def is_negative(x):
    return math.copysign(1, x) < 0


def square_root(x):
    """To so many bits that it rounds as the exact root does."""
    scaled = int(Fraction(x) * 4**600)
    root = math.isqrt(scaled)
    return Fraction(2 * root + (root * root != scaled), 2**601)


@cache
def edges(type_):
    if (name := element(type_)) in SMALL:
        return SMALL[name][:2]
    if name not in FLOATS:
        (low, high), half = limits(name), 2 ** (width(name) - 1)
        values = [0, 1, 2, -1, -2, low, high, low + 1, half - 1, half, 127, 128, 255, 256, -129]
        return np.array([wrapped(x, name) for x in values], dtype(name))
    _, least, largest = shape_of(name)
    signed = [0.0, 1, largest, math.inf, 2.0**least, ulp(0, name)]
    others = [math.nan, 0.5, -2.5, 1 + ulp(1, name), 2.0**least - ulp(0, name)]
    return np.array([*signed, *(-x for x in signed), *others]).astype(dtype(name))


def samples(rng, type_, count):
    if type_.endswith("x2"):
        return samples(rng, element(type_), 2 * count).reshape(count, 2)
    if type_ in SMALL:
        return rng.choice(SMALL[type_], count)
    kind, bits = dtype(type_), width(type_)
    noise = random_bits(rng, f"u{bits // 8}", count)
    # Low bits that are all zeros or all ones make ties, and numbers right beside them.
    cut = rng.integers(0, bits, count).astype(noise.dtype)
    nudge = rng.integers(-1, 2, count).astype(noise.dtype)
    if type_ in FLOATS:
        scale = 2.0 ** np.where(noise % 2, rng.integers(-3, 4, count), rng.integers(-27, 67, count))
        with np.errstate(all="ignore"):
            usual = (rng.normal(size=count) * scale).astype(kind).view(noise.dtype)
        cut %= shape_of(type_)[0] + 1
    else:
        usual = noise >> rng.integers(0, bits, count).astype(noise.dtype)
    rare = rng.choice(edges(type_), count).view(noise.dtype)
    choices = [noise, usual, (usual >> cut << cut) + nudge, rare]
    return np.choose(rng.choice(4, count, p=[0.2, 0.35, 0.3, 0.15]), choices).view(kind)


def random_bits(rng, kind, *shape):
    size = math.prod(shape) * np.dtype(kind).itemsize
    return np.frombuffer(rng.bytes(size), kind).reshape(shape).copy()
