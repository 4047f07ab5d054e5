"""A case's target and draft: as models for the oracle, and as checkpoints for an engine."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from harness.core.deepseek_names import STAGES, stored_name
from harness.core.op import DTYPES
from harness.core.platform import Platform
from harness.engines.models import pairs, tiny
from harness.engines.models.wide_heads import with_wide_heads
from harness.engines.serving import grammar
from harness.engines.serving.cases import ServingParams
from harness.engines.serving.variants import VARIANTS
from reference.draft.config import DraftConfig
from reference.draft.families import read_config
from reference.draft.weights import EMBEDDING, HEAD, draft_shapes, random_weights
from reference.target import TargetConfig
from reference.worker import Models


@dataclass(frozen=True)
class ServedPair:
    params: ServingParams
    pair: pairs.Pair
    document: pairs.Document  # the draft's config
    tensors: tiny.Tensors  # under `target.` and `draft.`, in the case's type

    @classmethod
    def of(cls, params: ServingParams, platform: Platform) -> Self:
        variant = VARIANTS[params.variant]
        pair, trained = pairs.PAIRS[params.pair], pairs.load(params.pair)
        if platform.runs_compiled_code:
            pair, trained = with_wide_heads(pair, trained)
        document = {**pair.draft_document, **variant.changes}
        document = {
            key: x for key, x in document.items() if variant.changes.get(key, 0) is not None
        }
        shapes = draft_shapes(read_config(document).config)
        tensors = {f"target.{name}": x for name, x in tiny.part(trained, "target").items()}
        for name, drawn in random_weights(shapes, torch.Generator().manual_seed(0)).items():
            owner = "target" if name in (EMBEDDING, HEAD) else "draft"
            kept = trained.get(f"{owner}.{name}")
            if kept is None or kept.shape != drawn.shape or name.startswith(variant.random):
                tensors[f"draft.{name}"] = drawn
            elif owner == "draft":
                tensors[f"draft.{name}"] = kept
        return cls(params, pair, document, tiny.converted(tensors, DTYPES[params.dtype]))

    @property
    def draft(self) -> DraftConfig:
        """With its block shortened to the case's length, as engines shorten it."""
        config = read_config(self.document).config
        return replace(config, block=self.params.draft_length + config.bonus_anchor)

    def models(self, tensors: tiny.Tensors) -> Models:
        """`tensors` are this pair's, perhaps in another type."""
        return replace(self.pair.models(tensors), draft=self.draft)

    def export(self, folder: Path) -> tuple[Path, Path]:
        """Write the checkpoints as they are published. Returns the target's and the draft's."""
        pair = self.pair
        target, draft = (tiny.part(self.tensors, name) for name in ("target", "draft"))
        write = partial(_write, dtype=DTYPES[self.params.dtype])
        if pair.target.hyper:
            both = write(folder / "both", self.document, _deepseek(target, draft, self.draft))
            return both, both
        return (
            write(folder / "target", pair.target_document, _dense(target, pair.target)),
            write(folder / "draft", self.document, draft),
        )


def _write(
    folder: Path, document: Mapping[str, Any], weights: tiny.Tensors, dtype: torch.dtype
) -> Path:
    folder.mkdir()
    config = {**document, "dtype": str(dtype).removeprefix("torch.")}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    copies = {name: x.clone(memory_format=torch.contiguous_format) for name, x in weights.items()}
    safetensors.torch.save_file(copies, folder / "model.safetensors", {"format": "pt"})
    grammar.write_tokenizer(folder)
    return folder


def _dense(target: tiny.Tensors, config: TargetConfig) -> tiny.Tensors:
    weights = dict(target)
    for i in (i for i, kind in enumerate(config.kinds) if kind == "kda"):
        prefix = f"layers.{i}.self_attn."
        names = "in_proj.weight", "conv.weight", "a_log", "dt_bias"
        kda = _kimi_kda(*(weights.pop(prefix + name) for name in names))
        weights |= {prefix + name: x for name, x in kda.items()}
    return {name if name == HEAD else f"model.{name}": x for name, x in weights.items()}


def _kimi_kda(in_proj: Tensor, conv: Tensor, a_log: Tensor, dt_bias: Tensor) -> tiny.Tensors:
    """Kimi projects the decay in two steps, of which the first is here the identity."""
    H, K = dt_bias.shape
    q, k, v, decay, gate, beta = in_proj.split(H * K)
    projections = {"q": q, "k": k, "v": v, "f_b": decay, "g": gate, "b": beta}
    projections["f_a"] = torch.eye(K, dtype=q.dtype)
    return {
        **{f"{name}_proj.weight": x for name, x in projections.items()},
        **{f"{n}_conv1d.weight": x[:, None] for n, x in zip("qkv", conv.chunk(3), strict=True)},
        "A_log": a_log,
        "dt_bias": dt_bias.flatten(),
    }


def _deepseek(target: tiny.Tensors, draft: tiny.Tensors, config: DraftConfig) -> tiny.Tensors:
    """The target's tensors are named like the draft's, outside `mtp`."""
    weights = {stored_name(name, config.layers, ()): x for name, x in draft.items()}
    for name, x in target.items():
        stored = stored_name(name, 1, ())
        in_layer = name.startswith("layers.")
        weights[
            stored.replace(STAGES, "layers.") if in_layer else stored.removeprefix("mtp.0.")
        ] = x
    return weights
