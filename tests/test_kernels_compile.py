"""The interpreter runs code that the compiler would reject, so our kernels meet both."""

import json
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize(("arch", "kibibytes"), [("gfx942", 64), ("sm_90", 227)])
def test_our_kernels_compile_and_fit_in_shared_memory(arch, kibibytes, shell):
    run = shell("python", Path(__file__).with_name("compile_kernels.py"), arch)
    assert run.code == 0, run.output
    needs = json.loads(run.output.splitlines()[-1])
    assert set(needs) == {
        f"{name}_kernel" for name in ("recurrent", "chunk", "scan", "conv", "norm")
    }
    assert max(needs.values()) <= kibibytes * 1024
