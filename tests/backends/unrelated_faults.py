"""Add unrelated faults to the vendors' adapters, in a listed case of each known failure.

A process can emulate one platform, so `test_vendors.py` runs this as a script, with the options
of a run. It prints a line of JSON for each entry.
"""

import argparse
import json
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from unittest.mock import MagicMock, patch

import msgspec
import torch

from harness.backends.known_failures import explanation
from harness.core.case import Case
from harness.core.findings import Failure, FailureKind
from harness.core.placement import bits
from harness.emulation.memory.checker import Checker
from harness.judging.check import load_check
from harness.judging.job import Job, jobs_of
from harness.judging.options import add_options
from harness.judging.plan import CONTRACTS, make_plan

CHECKS = ("values", "strides", "offsets", "padding")
# For the entries whose failure is in none of those checks' own cases.
EXTRA_CASES = [
    ("top_k_top_p", "requests=65,vocabulary=2,dtype=f32"),
    ("top_k_top_p", "requests=28,vocabulary=8193,dtype=f32"),
    ("mla_decode", "lens=4+4+4,heads=1,scores=high"),
    ("kda_prefill", "lens=1,dtype=f32,heads=1,k=128"),
    ("kda_prefill", "lens=1,pad=1,bound=none"),
    ("kda_recurrent", "lens=2,bound=none,gate:row-gaps"),
    ("kda_recurrent", "lens=1,width=1,state:head-gaps,poison=huge"),
    ("kda_recurrent", "lens=1,q:feature-gaps,poison=huge"),
    ("sparse_attention", "lens=3,indices:feature-gaps,poison=inf"),
    ("rejection_sample", "lens=2,vocabulary=8,drafter=disjoint"),
    ("gated_norm", "tokens=3,heads=1,x:row-gaps"),
    ("rejection_sample", "lens=1,width=1,drafter=far,draft_probs:misaligned"),
    ("rejection_sample", "lens=1,width=1,dtype=f32,target_logits:misaligned"),
    ("mla_context_insert", "lens=3+1+2,slots:transposed"),
    ("mla_cache_write", "lens=3+1+2,latent:transposed"),
    ("worker", "draft=mla,dtype=f16,draft_length=4,top_k=5"),
]


def overwrite(change, op, implementation, call, args):
    """Change the outputs or the cache, and what the call has changed of a recurrent state."""
    written = {name: args[name] for name, a in op.arguments.items() if a.is_written}
    before = {name: bits(x).clone() for name, x in written.items()}
    call()
    for name, x in written.items():
        chosen = (bits(x) != before[name]) | (name != "state")
        x.copy_(torch.where(chosen, change(x.double()), x.double()))


def an_input(op, implementation, args):
    names = [name for name, a in op.arguments.items() if not a.is_written]
    kept = [args[name] for name in names if not implementation.may_clobber(name)]
    return next(x for x in kept if x is not None and x.numel())


def scribble(op, implementation, call, args):
    call()
    x = bits(an_input(op, implementation, args))
    x[(0,) * x.ndim] ^= 1


@cache
def kernels():
    import triton  # only now, after the emulator has started
    import triton.language as tl

    globals()["tl"] = tl

    @triton.jit
    def store(pointer):
        tl.store(pointer, tl.load(pointer))

    @triton.jit
    def load_before(pointer):
        tl.load(pointer - 2**40)

    return store, load_before


def scribble_first(op, implementation, call, args):
    kernels()[0][(1,)](an_input(op, implementation, args))
    call()


def stray_first(name, op, implementation, call, args):
    kernels()[1][(1,)](args[name] if name in args else an_input(op, implementation, args))
    call()


def raise_first(errors, op, implementation, call, args):
    """Only once, so that the contiguous twin is accepted, and a refusal stays a refusal."""
    if errors:
        raise errors.pop()
    call()


def faults_for(job, result):
    """A call that ends early is compared with nothing, so there the fault must come first."""
    first = result.findings[0]
    if first.rule not in ("value", "stray-write", "acceptance"):
        error = ValueError() if first.symptom == "ValueError" else AssertionError()
        return {
            "scribble": scribble_first,
            "stray": partial(stray_first, first.argument),
            "raise": partial(raise_first, [error]),
        }
    faults = {"zero": partial(overwrite, torch.zeros_like)}
    if job.contract.name == "worker":  # Its check watches no single call.
        return faults
    faults["scribble"] = scribble
    listed = " ".join(p.symptom for e in job._entries(job.case) for p in e.findings)
    if "nan" not in listed and first.argument in ("out", "lse", "state", "cache"):
        faults["nan"] = partial(overwrite, lambda x: x * torch.nan)
    if "wrong" not in listed:
        faults["scale"] = partial(overwrite, lambda x: 2 * x + 1)
    return faults


def run_with(fault, job):
    op = CONTRACTS["rejection_sample"] if job.contract.name == "worker" else job.contract
    implementations = job.plan.backends[job.backend].backend.implementations
    real = implementations[op.name]

    def faulty(*tensors, **settings):
        args = dict(zip(op.arguments, tensors, strict=True))
        fault(op, real, partial(real.target, *tensors, **settings), args)

    with patch.dict(implementations, {op.name: replace(real, target=faulty)}):
        return job.run()


@contextmanager
def like_a_device(entry):
    """A stray access goes through if that is safe here, and a kernel may not fit the chip."""
    from triton.runtime.errors import OutOfResources

    judge, launch = Checker.judge, Checker.launch

    def lenient(self, access, view, addresses, *rest):
        try:
            judge(self, access, view, addresses, *rest)
        except Failure as failure:
            ends = int(addresses.min()), int(addresses.max())
            is_safe = all(end in view.allocation for end in ends)
            if failure.findings[0].symptom != "outside" or not is_safe:
                raise
            self.stray = None

    def too_large(self, kernel, interpreter):
        if entry.kind == "exception" and kernel.startswith("chunk_gated_delta_rule_fwd_kernel_h"):
            # A mock raises it, so that the last frame of a backend's code is the vendor's.
            error = OutOfResources(2**17, 2**16, "shared memory")
            return MagicMock(**{"__enter__.side_effect": error})
        return launch(self, kernel, interpreter)

    with patch.multiple(Checker, judge=lenient, launch=too_large):
        yield


def candidates(plan, backend):
    for op, text in EXTRA_CASES:
        check = check_named("acceptance" if op == "worker" else "values")
        if CONTRACTS[op].is_run_by(plan.backends[backend].backend.implementations):
            yield Job(plan, backend, CONTRACTS[op], check, Case.parse(text, CONTRACTS[op]))
    for name in CHECKS:
        yield from (job for job in jobs_of(plan, check_named(name)) if job.backend == backend)


check_named = cache(load_check)


def try_entry(entry, jobs):
    """The first listed case that this entry excuses, and its status with each fault."""
    covered = [job for job in jobs if entry in job._entries(job.case)]
    for job in sorted(covered, key=lambda job: len(job._entries(job.case))):
        result = job.run()
        if result.status != "known":
            continue
        failure = Failure(*result.findings, kind=FailureKind(result.kind))
        if entry in explanation(job._entries(job.case), failure):
            faults = faults_for(job, result).items()
            statuses = {name: run_with(fault, job).status for name, fault in faults}
            return {"op": job.contract.name, "case": job.case.id, "statuses": statuses}
    return {"op": entry.op, "case": None, "statuses": {}}


def try_entries(plan, backend):
    def is_tried(entry):
        """An entry for both kinds of GPU is tried once, on `rocm`."""
        is_for_rocm = plan.platform.name == "cuda" and "rocm" in entry.platforms
        return plan.platform.name in entry.platforms and not is_for_rocm and not entry.compiled

    entries = [e for e in plan.known[backend] if e.kind != "compile" and is_tried(e)]
    for on_host in (True, False):
        here = [e for e in entries if e.emulated in (None, on_host)]
        known = [msgspec.structs.replace(entry, emulated=None) for entry in here]
        jobs = list(candidates(replace(plan, known={backend: known}), backend))
        if not on_host:
            jobs = [replace(job, case=replace(job.case, guards=True)) for job in jobs]
        for entry, usable in zip(here, known, strict=True):
            if on_host or entry.emulated is False:
                with nullcontext() if on_host else like_a_device(entry):
                    found = try_entry(usable, jobs)
                print(json.dumps({"backend": backend, "entry": entry.source} | found))


if __name__ == "__main__":
    torch.set_num_threads(1)
    add_options((parser := argparse.ArgumentParser()).add_argument)
    chosen = make_plan(parser.parse_args())
    for name in chosen.backends:
        try_entries(chosen, name)
