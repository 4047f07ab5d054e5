"""harness run --backend examples/my_draft_model.py"""

import torch
from torch import Tensor

from harness import Backend, add_draft_model
from reference.draft.layer import Binding, Mlp
from reference.draft.model import DraftModel


class MyMlp(Mlp):
    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.gate_and_up(x)
        return self.w.linear("down_proj", gate * gate.sigmoid() * up)


class MyModel(DraftModel):
    binding = Binding(mlp=MyMlp)


backend = Backend("mine")


@backend.implements("mla_cache_write", capturable=False)
def write(latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor, scale: Tensor) -> None:
    entries, P = torch.cat([latent, k_rope], dim=1)[slots >= 0], cache.shape[1]
    if cache.itemsize == 1:
        limit = torch.finfo(cache.dtype).max
        entries = (entries.float() / scale).clamp(-limit, limit)
    cache[slots[slots >= 0] // P, slots[slots >= 0] % P] = entries.to(cache.dtype)


# `draft_step` is then MyModel, on the kernel above and on the reference's for the rest.
add_draft_model(backend, MyModel)
