"""Shuffles, votes, matches and reductions, over whole warps and over parts of them."""

import functools
import operator

import numpy as np

from tests.ptx.case import Case, Expected, recipes
from tests.ptx.cases.integers import LOGIC
from tests.ptx.cases.numbers import random_bits, wrapped
from tests.ptx.cases.snippets import load_row, store_row, when

WARPS = 8
THREADS = 32 * WARPS


def mask(lanes):
    return sum(1 << int(lane) for lane in lanes)


def source_lane(mode, lane, b, c):
    b, clamp, segment = b % 32, c % 32, c >> 8 & 31
    first, last = lane & segment, lane & segment | clamp & ~segment
    source = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": first | b & ~segment}[mode]
    is_valid = source >= last if mode == "up" else source <= last
    return source if is_valid else lane, is_valid


def shuffles(rng, operands):
    """The interpreter compiles constant operands in, so those take another path."""
    modes, x = ("up", "down", "bfly", "idx"), random_bits(rng, "u4", THREADS, 3)
    x[:, 2] = np.repeat(rng.choice([0, 16, 24, 28], WARPS) << 8, 32) | rng.choice(
        [0, 9, 31], THREADS
    )
    lines, rows = [load_row("x", 0, 3)], []
    for n, mode in enumerate(modes):
        fixed = (3, 0x1800 | 31 * (mode != "up")) if operands == "constants" else None
        b, c = fixed or ("%r1", "%r2")
        lines += [f"shfl.sync.{mode}.b32 %r{10 + 3 * n}|%p0, %r0, {b}, {c}, -1;"]
        lines += [f"selp.u32 %r{11 + 3 * n}, 1, 0, %p0; mov.u32 %r{12 + 3 * n}, %r0;"]
        lines += [f"shfl.sync.{mode}.b32 %r{12 + 3 * n}, %r{12 + 3 * n}, {b}, {c}, 0xffffffff;"]
        found = [source_lane(mode, t % 32, *(fixed or x[t, 1:].tolist())) for t in range(THREADS)]
        values = [x[t // 32 * 32 + lane, 0] for t, (lane, _) in enumerate(found)]
        rows += [values, [is_valid for _, is_valid in found], values]
    body = "\n".join([*lines, store_row("out", 10, 12)])
    return Case(body, {"x": x}, {"out": np.array(rows, "u4").T}, THREADS)


def reduction(function, type_):
    def define(own, group):
        return functools.reduce(function, (wrapped(x, type_) for x in group.values()))

    return define


def ballot(test):
    return lambda own, group: mask(lane for lane, x in group.items() if test(own, x))


def agreed(own, group):
    return len(set(group.values())) == 1


def odd(group):
    return {x % 2 for x in group.values()}


# Each instruction's result, from a lane's own value and those of its group, by lane.
COLLECTIVES = {
    "vote.sync.all.pred %p1, %p0": lambda own, group: odd(group) == {1},
    "vote.sync.any.pred %p1, %p0": lambda own, group: 1 in odd(group),
    "vote.sync.any.pred %p1, !%p0": lambda own, group: 0 in odd(group),
    "vote.sync.uni.pred %p1, %p0": lambda own, group: len(odd(group)) == 1,
    "vote.sync.ballot.b32 %r2, %p0": ballot(lambda own, x: x % 2),
    "vote.sync.ballot.b32 %r2, !%p0": ballot(lambda own, x: x % 2 == 0),
    "match.any.sync.b32 %r2, %r0": ballot(operator.eq),
    "match.any.sync.b64 %r2, %d0": ballot(operator.eq),
    "match.all.sync.b32 %r2, %r0": lambda own, group: mask(group) * agreed(own, group),
    "match.all.sync.b64 %r3|%p1, %d0": agreed,
    **{
        f"redux.sync.{name}.{type_} %r2, %r0": reduction(function, type_)
        for name, function in {"add": operator.add, "min": min, "max": max, **LOGIC}.items()
        for type_ in (["b32"] if name in LOGIC else ["u32", "s32"])
    },
}


def collectives(rng, groups):
    """A warp's lanes fall into groups at random, and each lane names its own as the members."""
    pool = random_bits(rng, "u4", 4) >> 1 << 1 | np.array([0, 1, 1, 2**31], "u4")
    values = np.concatenate([rng.choice(rng.choice(pool, 1 + n % 4), 32) for n in range(WARPS)])
    teams = rng.integers(groups, size=THREADS)
    members = [
        {n % 32: int(values[n]) for n in range(t // 32 * 32, t // 32 * 32 + 32) if teams[n] == team}
        for t, team in enumerate(teams)
    ]
    x = np.stack([values, np.array(list(map(mask, members)), "u4")], 1)
    lines = [load_row("x", 0, 2), "and.b32 %r2, %r0, 1; setp.ne.u32 %p0, %r2, 0;"]
    lines, expected = [*lines, "mov.b64 %d0, {%warp, %r0};"], {}
    for n, (text, define) in enumerate(COLLECTIVES.items()):
        lines += [f"{text}, %r1;", "selp.u32 %r2, 1, 0, %p1;" * ("%p1" in text)]
        lines += [store_row(f"out{n}", 2, 1)]
        results = [define(int(a), group) % 2**32 for a, group in zip(values, members, strict=True)]
        expected[f"out{n}"] = Expected(np.array(results, "u4"), label=text)
    return Case("\n".join(lines), {"x": x}, expected, THREADS)


def election(rng):
    """Any one member may win, and all are told which."""
    members = 0x00FFFF00
    vote = f"""
        elect.sync %r0|%p0, {members};
        vote.sync.ballot.b32 %r1, %p0, {members};
        shl.b32 %r2, 1, %r0;
        xor.b32 %r2, %r1, %r2;
        popc.b32 %r3, %r1;"""
    body = f"""
        mov.u32 %r2, 0; mov.u32 %r3, 0; sub.u32 %r4, %lane, 8;
        {when("lt %r4, 16", vote)}
        {store_row("out", 2, 2)}"""
    out = np.array([[0, members >> lane & 1] for lane in range(32)], "u4")
    return Case(body, {}, {"out": out}, arch="sm_90")


def partial_warp(rng):
    """Lanes that never started, or that have exited, take no part."""
    body = f"""
        activemask.b32 %r0;
        {store_row("started", 0, 1)}
        setp.lt.u32 %p0, %lane, 3;
        @%p0 exit;
        vote.sync.ballot.b32 %r0, !%p0, -1;
        {store_row("left", 0, 1)}"""
    started = np.array([2**32 - 1] * 32 + [2**8 - 1] * 8, "u4")
    left = np.where(np.arange(40) % 32 < 3, 0, started >> 3 << 3)
    return Case(body, {"left": 0 * left}, {"started": started, "left": left}, threads=40)


RECIPES = [
    *recipes(shuffles, operands=["registers", "constants"]),
    *recipes(collectives, groups=[1, 3]),
    *recipes(election),
    *recipes(partial_warp),
]
