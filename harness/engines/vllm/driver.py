"""Start vLLM with a case's settings, and observe its model runner without changing a result."""

import pkgutil
import types
from collections.abc import Callable
from math import ceil
from typing import Any

import torch
from torch import Tensor
from vllm import EngineArgs, LLMEngine, ModelRegistry, SamplingParams
from vllm.model_executor.models.interfaces import SupportsEagle3
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
from vllm.v1.engine import core
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from harness.core.errors import Unsupported
from harness.core.op import DTYPES
from harness.engines.serving import grammar
from harness.engines.serving.driver import Driver, Setup, on_host
from harness.engines.serving.patches import observe, patch
from harness.engines.serving.trace import EngineCounters, Round, Trace
from harness.engines.serving.workload import ScheduledRequest
from harness.engines.vllm.pages import FreePages

PAGE = 16  # tokens. vLLM raises it until a page can hold a KDA state.
Method = Callable[..., Any]


class VllmDriver(Driver):
    def __init__(self, setup: Setup, trace: Trace) -> None:
        super().__init__(setup, trace)
        self.is_kept: Tensor | None = None
        self.blocks: dict[str, Tensor] = {}  # the states of each request's last block
        if setup.platform.name == "rocm" and setup.params.pair == "kimi":
            _let_text_only_kimi_feed_a_draft()
        lacks_grouped_write = setup.params.pair == "kimi" and setup.params.dtype != "bf16"
        if lacks_grouped_write and setup.platform.runs_compiled_code:
            _write_context_layer_by_layer()
        observe(GPUModelRunner, "load_model", self._load_model)
        observe(core, "get_kv_cache_configs", self._size_the_pool)
        self.engine = LLMEngine.from_engine_args(EngineArgs(**_arguments(setup)))
        self.pool = self.engine.engine_core.engine_core.scheduler.kv_cache_manager.block_pool
        self.free_pages = FreePages(self.pool, self.runner.kv_caches)
        observe(self.runner.model, "compute_logits", self._keep_logits)
        observe(self.runner.sampler.sampling_states, "apply_top_k_top_p", self._keep_filtered)
        observe(self.runner, "sample", self._keep_verdicts)
        observe(self.runner.speculator, "propose", self._record_rounds)
        observe(CudaGraphManager, "run_fullgraph", self._count_replay)

    def submit(self, number: int, request: ScheduledRequest) -> None:
        settings = SamplingParams(
            temperature=request.temperature,
            top_k=request.top_k or 0,
            top_p=request.top_p,
            seed=request.seed,
            max_tokens=request.new_tokens,
            stop_token_ids=sorted(request.stop_tokens),
            ignore_eos=True,
            detokenize=False,
            structured_outputs=(
                StructuredOutputsParams(regex=grammar.REGEX) if request.has_grammar else None
            ),
        )
        self.engine.add_request(str(number), {"prompt_token_ids": list(request.prompt)}, settings)

    def abort(self, number: int) -> None:
        self.engine.abort_request([str(number)])

    def step(self) -> None:
        with self.free_pages.watching():
            outputs = self.engine.step()
        for output in outputs:
            if output.finished:
                self.trace.outputs[int(output.request_id)] = list(output.outputs[0].token_ids)

    def counters(self) -> EngineCounters:
        values = {each.name: getattr(each, "value", 0) for each in self.engine.get_metrics()}
        self.trace.events["preemption"] = values["vllm:num_preemptions"]
        self.trace.events["prefix hit"] = (
            values["vllm:prefix_cache_hits"] // self.pool.hash_block_size
        )
        return EngineCounters(
            values["vllm:spec_decode_num_drafts"], values["vllm:spec_decode_num_accepted_tokens"]
        )

    def _size_the_pool(
        self, plan: Method, config: Any, specs: Any, memory: Any, groups: Any
    ) -> Any:
        """Only vLLM knows how many pages a request takes, which for KDA includes its states."""
        p, own = self.params, (get_kv_cache_config_builder(config), config, groups)
        longest_bytes = planning._max_memory_usage_bytes_from_groups(*own)
        pages = longest_bytes / planning._pool_bytes_per_block_from_builder(*own)
        requests = p.pool / p.longest if p.pool else 1.5 * p.batch  # Blocks reach past the limit.
        config.cache_config.num_gpu_blocks_override = 1 + ceil(pages * requests)  # and a null page
        return plan(config, specs, memory, groups)

    def _load_model(self, load_model: Method, runner: Any, *args: Any, **kwargs: Any) -> None:
        """The draft's states go to a buffer, by a copy that its graphs must capture."""
        load_model(runner, *args, **kwargs)
        self.runner, self.draft_rows = runner, torch.empty_like(runner.speculator.hidden_states)
        observe(runner.speculator, "_run_model", self._keep_draft_rows)

    def _keep_draft_rows(self, run_model: Method, *args: Any, **kwargs: Any) -> Tensor:
        rows = run_model(*args, **kwargs)
        self.draft_rows[: len(rows)] = rows
        return rows

    def _keep_logits(self, compute_logits: Method, *args: Any, **kwargs: Any) -> Tensor:
        logits = compute_logits(*args, **kwargs)
        self.logits, self.is_kept = on_host(logits), None
        return logits

    def _keep_filtered(self, apply_top_k_top_p: Method, *args: Any, **kwargs: Any) -> Tensor:
        logits = apply_top_k_top_p(*args, **kwargs)
        if logits.shape == self.logits.shape:  # A large batch is verified in pieces.
            self.is_kept = on_host(logits).isfinite()
        return logits

    def _keep_verdicts(self, sample: Method, *args: Any, **kwargs: Any) -> Any:
        cached = self.runner.speculator.draft_logits
        self.draft_logits = None if cached is None else on_host(cached)
        output, counts, _ = returned = sample(*args, **kwargs)
        rows = zip(output.sampled_token_ids.tolist(), counts.tolist(), strict=True)
        self.committed = [tokens[:count] for tokens, count in rows]
        return returned

    def _record_rounds(self, propose: Method, batch: Any, *args: Any, **kwargs: Any) -> Tensor:
        states = on_host(torch.cat(args[3], dim=-1))  # `aux_hidden_states`
        for i, name in enumerate(batch.req_ids):
            self.trace.rounds.append(self._round(batch, i, name, states))
        drafts = propose(batch, *args, **kwargs)
        rows = self.draft_rows[self.runner.speculator.sample_indices[: drafts.numel()]]
        self.blocks.update(
            zip(batch.req_ids, on_host(rows).unflatten(0, drafts.shape), strict=True)
        )
        return drafts

    def _round(self, batch: Any, i: int, name: str, states: Tensor) -> Round:
        rows = slice(*batch.query_start_loc[i : i + 2].tolist())
        logits = self.logits[verified := slice(*batch.cu_num_logits[i : i + 2].tolist())]
        block = self.blocks.get(name) if len(logits) > 1 else None
        by_slot = None if block is None else self.draft_logits
        return Round(
            step=self.trace.step,
            request=int(name.partition("-")[0]),
            start=int(batch.positions[rows.start]),
            tokens=batch.input_ids[rows].tolist(),
            states=states[rows],
            logits=logits,
            committed=self.committed[i],
            draft_states=block,
            draft_logits=None if by_slot is None else by_slot[batch.idx_mapping_np[i]],
            is_kept=None if self.is_kept is None else self.is_kept[verified],
        )

    def _count_replay(self, run_fullgraph: Method, *args: Any, **kwargs: Any) -> Any:
        self.trace.events["graph replay"] += 1
        return run_fullgraph(*args, **kwargs)


def _let_text_only_kimi_feed_a_draft() -> None:
    """On AMD, only the multimodal class around the same model declares that it can."""
    bases = pkgutil.resolve_name("vllm.models.kimi_k3:KimiLinearForCausalLM"), SupportsEagle3
    ModelRegistry.register_model("KimiLinearForCausalLM", types.new_class("FeedsADraft", bases))


def _write_context_layer_by_layer() -> None:
    """The Kimi-K3 draft picks the grouped write in any type, and that takes only bfloat16."""
    name = "vllm.models.kimi_k3.nvidia.dspark_mla:_GROUPED_KV_CACHE_DTYPES"
    patch(name, frozenset(), "the draft would otherwise crash in float16")


def _arguments(setup: Setup) -> dict[str, Any]:
    p = setup.params
    if p.pair == "v4" and setup.platform.name == "cuda" and setup.platform.emulated:
        raise Unsupported("NVIDIA's DeepSeek-V4 needs TileLang and compiled attention")
    if p.pair == "kimi" and p.cache == "fp8" and setup.platform.name == "cuda":
        raise Unsupported("with an fp8 cache, NVIDIA's Kimi needs Blackwell's compiled prefill")
    # The others are compiled, and take only real models' head sizes.
    backend = {"qwen3": "TRITON_ATTN", "kimi": "TRITON_MLA", "v4": None}[p.pair]
    # vLLM rounds each size up to whole blocks. The draft's are shorter, and would lack the largest.
    graph_tokens = [size * (p.draft_length + 1) for size in p.graphs]
    graph_tokens += [max(p.graphs) * p.draft_length] if p.graphs else []
    return {
        "model": str(setup.target),
        "speculative_config": {
            "method": "dspark",
            "model": str(setup.draft),
            "num_speculative_tokens": p.draft_length,
            "draft_sample_method": "greedy" if p.drafting == "greedy" else "probabilistic",
            "attention_backend": backend,
        },
        "attention_backend": backend,
        "dtype": DTYPES[p.dtype],
        "kv_cache_dtype": "fp8" if p.cache == "fp8" else "auto",
        "seed": setup.seed,
        "skip_tokenizer_init": not p.grammar,
        "structured_outputs_config": {"backend": "guidance"},
        "max_model_len": p.longest,
        "max_num_seqs": p.batch,
        "max_num_batched_tokens": setup.step_tokens,
        "block_size": PAGE,
        "prefix_match_unit": PAGE if p.shared else None,  # or a hit would take a whole page
        "enable_prefix_caching": p.shared > 0,
        "async_scheduling": p.overlap,
        "tensor_parallel_size": p.ranks,
        "decode_context_parallel_size": p.ranks if p.split_context else 1,
        "distributed_executor_backend": "external_launcher",
        "disable_custom_all_reduce": True,
        "enforce_eager": not p.graphs,
        "compilation_config": {
            "mode": "NONE",
            "custom_ops": ["none"],  # as under torch.compile, which a server uses
            "cudagraph_mode": "FULL_DECODE_ONLY" if p.graphs else "NONE",
            "cudagraph_capture_sizes": sorted(set(graph_tokens)),
        },
        "kernel_config": {
            "enable_jit_warmup": bool(p.graphs),  # It sizes the workspaces that graphs lock.
            "ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]},
        },
    }
