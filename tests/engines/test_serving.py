"""What `--engine` does before and around an engine. None of this needs one."""

import sys
from types import ModuleType

import pytest
import torch

from harness.checks.fuzzing import Counterexample, Search
from harness.checks.serving.scenarios import any_schedule, eager, graphed
from harness.core.case import Case
from harness.core.errors import BadInput
from harness.core.findings import Failure, finding
from harness.core.platform import choose
from harness.engines.models import pairs
from harness.engines.models.teacher_forcing import Text, read
from harness.engines.models.wide_heads import with_wide_heads
from harness.engines.serving import process
from harness.engines.serving.calls import traits
from harness.engines.serving.cases import SERVER, ServingParams
from harness.engines.serving.patches import observe, patch
from harness.engines.serving.source import EngineSource
from harness.engines.serving.subject import ServerSubject
from harness.engines.worker.op_dispatch import REFERENCE, OpDispatch
from harness.runtime.backend import Backend
from reference.cache import UNQUANTISED


@pytest.fixture
def checkout(tmp_path):
    """A source tree whose `vllm` is empty."""
    (tmp_path / "src" / "vllm").mkdir(parents=True)
    (tmp_path / "src" / "vllm" / "__init__.py").touch()
    return tmp_path / "src"


def test_a_source_that_the_patches_do_not_fit_is_an_error_that_names_it(shell, checkout):
    options = ["--engine", "vllm", "--engine-source", checkout, "--check", "graphs", "-n", 0]
    done = shell("harness", "run", "--platform", "rocm", "--emulate", *options)
    assert done.code == 1
    assert f"vllm from {checkout / 'vllm'}" in done.output.partition("\n")[0]
    assert {result["status"] for result in done.results} == {"error"}
    assert "vllm.envs" in done.results[0]["message"]
    assert f"--engine-source {checkout}" in done.results[0]["repro"]


def test_wrong_options_are_refused_with_the_cause(plan, checkout):
    for words, cause in [
        (["--engine=vlm"], "Did you mean"),
        (["--engine=vllm", f"--engine-source={checkout / 'vllm'}"], f"Give {checkout}"),
        (["--engine=sglang", f"--engine-source={checkout}"], "there is no"),
        ([f"--engine-source={checkout}"], "exactly one --engine"),
        (["--engine=vllm", f"--engine-source={checkout}", "--case=pool=8"], "one request"),
    ]:
        with pytest.raises(BadInput, match=cause):
            plan("--platform=rocm", "--emulate", *words)


def test_a_module_of_another_copy_is_not_judged(checkout, monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        monkeypatch.delitem(sys.modules, name)
    source, stray = EngineSource.find("vllm", str(checkout)), ModuleType("vllm.envs")
    source.require_no_other_copy()
    stray.__file__ = "/elsewhere/vllm/envs.py"
    monkeypatch.setitem(sys.modules, "vllm.envs", stray)
    with pytest.raises(BadInput, match=r"vllm\.envs came from /elsewhere"):
        source.require_no_other_copy()


@pytest.mark.parametrize("name", ["json:gone", "json:JSONDecoder.gone", "json.gone:loads"])
def test_a_patch_whose_target_is_gone_names_it_and_its_reason(name):
    with pytest.raises(BadInput, match=f"{name}.*because it is a test"):
        patch(name, None, "it is a test")


def test_an_observed_method_that_is_gone_is_named():
    with pytest.raises(BadInput, match=r"dict\.propose"):
        observe({}, "propose", print)


def test_only_loopback_is_allowed():
    """The hook is called as Python would call it. No socket is made."""
    process._refuse_other_hosts("socket.connect", (None, ("127.0.0.1", 80)))
    process._refuse_other_hosts("socket.connect", (None, "/a/unix/socket"))
    for event, args in [
        ("socket.bind", (None, ("", 0))),
        ("socket.getaddrinfo", ("stats.invalid", 443)),
    ]:
        with pytest.raises(PermissionError, match="only loopback"):
            process._refuse_other_hosts(event, args)


def test_each_scenario_survives_its_id():
    for case in eager("full") + graphed("full"):
        assert Case.parse(case.id, SERVER) == case


def test_a_schedule_shrinks_to_what_a_failure_needs():
    def check(case):
        if case.params.overlap and len(case.params.prompts) > 1:
            raise Failure(finding("engine/stuck", request=0, steps=0))

    subject = ServerSubject(SERVER, Backend("none"), choose("rocm", None, emulate=True))
    with pytest.raises(Counterexample) as found:
        Search(examples=40, shrinks=60).run(subject, check, any_schedule())
    assert found.value.ran.params == ServingParams(prompts=(1, 1), new=(2, 2), overlap=True)


def test_a_calls_traits_tell_a_view_from_a_dense_tensor():
    table = torch.zeros(4, 6, dtype=torch.int32)
    assert list(traits(table)) == list(traits(table[:1, :3])) == ["int32"]
    assert list(traits(table[:, :3])) == ["int32", "gaps along axis 0"]
    assert list(traits(table[:, 0])) == ["int32", "strided last axis"]


def test_the_pair_with_wide_heads_computes_what_the_tiny_one_does():
    def outputs(pair, tensors):
        models, text = pair.models(tensors), Text.of([torch.arange(20)])
        states, logits = read(models, OpDispatch(REFERENCE), text, UNQUANTISED)
        return states, logits, tensors["draft.layers.0.self_attn.kv_b_proj.weight"].shape

    tiny = pairs.PAIRS["kimi"], pairs.load("kimi")
    (*narrow, _), (*wide, shape) = outputs(*tiny), outputs(*with_wide_heads(*tiny))
    assert shape == (2 * (128 + 128), 512)
    torch.testing.assert_close(wide, narrow, atol=1e-4, rtol=1e-4)
