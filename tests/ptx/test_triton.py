import pytest

from tests.environment import ROOT

USED = {
    "sm_80": ["mma.sync", "ldmatrix", ".trans", "cp.async.cg"],
    "sm_90": ["wgmma.mma_async", "cp.async.bulk.tensor", "tensormap.replace", "mbarrier.try_wait"],
}


@pytest.mark.soak
@pytest.mark.parametrize("arch", USED)
def test_tritons_matrix_products_are_torchs(arch, shell):
    run = shell("python", "-m", "tests.ptx.triton_kernels", arch, cwd=ROOT)
    assert run.code == 0, run.output
    assert all(opcode in run.output for opcode in USED[arch])
