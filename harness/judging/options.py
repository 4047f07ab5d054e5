"""The options that `pytest suites/` and `harness run` share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable


def add_options(add: Callable[..., object]) -> None:
    add("--platform", metavar="cpu|cuda|rocm|npu", help="default: the accelerator here, else cpu")
    add("--arch", help="the chip to emulate. Default: gfx942 for rocm, sm_90 for cuda")
    add("--require-device", action="store_true", help="refuse to emulate")
    add("--emulate", action="store_true", help="emulate even where there is a device or a driver")
    add(
        "--compiled",
        action="store_true",
        help="emulate Triton kernels as they are compiled for an NVIDIA chip, and not as source",
    )
    add(
        "--backend",
        action="append",
        default=[],
        metavar="NAME|FILE.py|FILE.cu|module:attr",
        help="repeatable. Default: torch, and triton unless the platform is cpu",
    )
    add(
        "--engine",
        action="append",
        default=[],
        metavar="vllm|sglang",
        help="judge a whole engine, in place of the default backends. Repeatable",
    )
    add("--engine-source", metavar="DIR", help="the folder that holds the engine's package")
    add("--op", action="append", default=[], help="only this operation. Repeatable")
    add("--check", action="append", default=[], help="only this check. Repeatable")
    add("--case", metavar="ID", help="run this case of one --op, in place of the checks' own")
    add(
        "--level",
        default="quick",
        metavar="quick|full",
        help="full adds production shapes and long fuzzing. Default: quick",
    )
    add("--seed", type=int, default=0, help="for all values and for fuzzing. Default: 0")
    add("--shard", metavar="I/N", help="run part I of N, counting from 1")
    add("--results", default="results", metavar="DIR", help="for the run file. Default: results")


def own_options(options: Namespace) -> Namespace:
    """Leave out pytest's options, some of which cannot be sent to another process."""
    add_options((parser := ArgumentParser()).add_argument)
    return Namespace(**{name: getattr(options, name) for name in vars(parser.parse_args([]))})
