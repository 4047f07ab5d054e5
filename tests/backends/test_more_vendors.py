"""The vendors' kernels of `examples/vendors`, which use the public interface alone."""

import ast

import pytest

import harness
from tests.environment import ROOT

FOLDER = ROOT / "examples/vendors"
# Each backend again, with the first rows of each result overwritten after the call.
SPOILED = """
import sys
from dataclasses import replace
sys.path.append({folder!r})
from {module} import backend

def spoiled(op, kernel):
    def call(*args, **kwargs):
        kernel(*args, **kwargs)
        for argument, tensor in zip(op.arguments.values(), args):
            if argument.is_written:
                tensor[:2] = 3
    return call

backend.name, backend.known_failures = "spoiled-{module}", None
for name, each in backend.implementations.items():
    target = spoiled(backend.contract(name), each.target)
    backend.implementations[name] = replace(each, target=target)
"""
SCRIPT = """
import torch
from harness import assert_conforms, import_kernel

norm = import_kernel("vllm.third_party.flash_linear_attention.ops.l2norm", "l2norm_fwd")

def contiguous_norm(x):
    assert x.is_contiguous()
    return norm(x)

assert_conforms(contiguous_norm, torch.nn.functional.normalize, torch.randn(5, 48))
"""


def test_they_import_only_public_names():
    for path in FOLDER.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(
                ("harness", "reference")
            ):
                assert node.module == "harness"
                assert {alias.name for alias in node.names} <= set(harness.__all__)


@pytest.mark.vendor
@pytest.mark.parametrize("platform", ["rocm", "cuda"])
def test_each_kernel_passes_and_a_fault_in_it_does_not(platform, shell, tmp_path):
    options = ["--platform", platform, "--emulate", "-n0", "--check", "values"]
    for module in ("more_vllm", "more_sglang"):
        (spoiled := tmp_path / f"spoiled_{module}.py").write_text(
            SPOILED.format(folder=str(FOLDER), module=module)
        )
        options += ["--backend", FOLDER / f"{module}.py", "--backend", spoiled]
    done = shell(
        "env", f"PYTHONPATH={ROOT}", "harness", "run", *options, "-p", "tests.devices.first_cases"
    )
    ran = [result for result in done.results if result["status"] != "unsupported"]
    verdicts = {(r["backend"].startswith("spoiled"), r["status"]) for r in ran}
    assert verdicts == {(False, "pass"), (True, "fail")}, done.output
    assert all(result["kernels"] for result in ran)
    assert len(ran) == 2 * {"rocm": 21, "cuda": 20}[platform]


@pytest.mark.vendor
def test_a_file_that_cannot_be_imported_for_another_platform_is_left_out(shell):
    files = *FOLDER.glob("more_*.py"), ROOT / "examples/my_kernel.cu"
    backends = [f"--backend={backend}" for backend in ("torch", *files)]
    options = "--platform=npu", "--emulate", "--op=gated_norm", "--check=values", "-n0"
    done = shell("harness", "run", *options, *backends)
    assert done.code == 0, done.output
    assert {result["backend"] for result in done.results} == {"torch"}
    assert done.output.count("its kernels are for cuda and rocm") == 2
    assert "runs only on NVIDIA" in done.output


@pytest.mark.vendor
def test_a_vendors_kernel_in_a_plain_script(shell, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = shell("python", "script.py")
    assert (done.code, "1 compile" in done.output) == (0, True), done.output


@pytest.mark.vendor
def test_a_plain_import_that_fails_names_import_kernel(shell, tmp_path):
    (tmp_path / "plain.py").write_text(
        "import sys; sys.modules['psutil'] = None\nimport vllm.distributed"
    )
    done = shell(
        "harness", "run", "--platform", "rocm", "--emulate", "--backend", "plain.py", "-n0"
    )
    assert done.code == 2
    assert "ModuleNotFoundError" in done.output
    assert "harness.import_kernel" in done.output
