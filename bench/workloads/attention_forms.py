"""Ragged prefill, paged prefill and the backward pass as things to measure."""

import functools
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from bench.workloads import attention_peers as reference
from bench.workloads.attention import Decode, Prefill
from tirx_prof.kernels.attention import api, backward_kernel
from tirx_prof.kernels.attention.sequences import Form

_SHORTEST = 16


@dataclass(frozen=True)
class Ragged(Prefill):
    """Sequences of 16 to `keys` tokens, spread evenly in the logarithm, in a seeded order."""

    _kind = "ragged "

    @property
    def form(self) -> Form:
        """What the problem has besides dense tensors."""
        return Form(True, "bounded", self.window is not None)

    @functools.cached_property
    def lengths(self) -> list[int]:
        """The tokens of each sequence."""
        ratio = min(_SHORTEST / self.keys, 1) ** (1 / max(self.batch - 1, 1))
        lengths = [round(self.keys * ratio**it) for it in range(self.batch)]
        return random.Random(0).sample(lengths, self.batch)

    def make_case(self) -> tuple[Any, ...]:
        """Normal random q, k and v."""
        heads = (self.heads, self.kv_heads, self.kv_heads)
        return tuple(self._random(sum(self.lengths), it) for it in heads)

    @functools.cached_property
    def _options(self) -> dict[str, Any]:
        offsets = torch.tensor([0, *itertools.accumulate(self.lengths)]).to(
            self.device, torch.int32
        )
        return {"causal": self.causal, "window": self.window, "cu_seqlens": offsets}

    def _exact(self, case: Any) -> Any:
        sequences = zip(*(it[None].split(self.lengths, 1) for it in case), strict=True)
        return torch.cat([Prefill._exact(self, it)[0] for it in sequences])

    def _flops(self) -> int:
        return 4 * self.heads * self.head_dim * sum(self._pairs(it, it) for it in self.lengths)

    def _bytes(self, queries: int) -> int:
        return 4 * self.head_dim * sum(self.lengths) * (self.heads + self.kv_heads)


@dataclass(frozen=True)
class Paged(Prefill):
    """Equally many queries for each request, on the shuffled pages of `Decode`."""

    page_size: int = 16
    _kind = "paged "

    @property
    def form(self) -> Form:
        """What the problem has besides dense tensors."""
        return Form(False, "paged", self.window is not None)

    def make_case(self) -> tuple[Any, ...]:
        """Normal random q and cache."""
        sizes = (self.batch, self.keys, self.heads, self.kv_heads, self.head_dim, self.dtype)
        cache = Decode(*sizes, self.page_size, device=self.device).make_cache()
        return self._random(self.batch, self.queries, self.heads), cache

    def _exact(self, case: Any) -> Any:
        dense = map(torch.stack, zip(*reference.unpaged(case[1]), strict=True))
        return super()._exact((case[0], *dense))

    def _flashinfer(self, backend: str) -> Callable[..., torch.Tensor]:
        q, cache = self.make_case()
        return reference.flashinfer_paged_prefill(q.shape, cache, backend=backend, **self._options)


@dataclass(frozen=True)
class Backward(Prefill):
    """The gradients of q, k and v through autograd. Each case holds both forward passes."""

    deterministic: bool = False
    _kind = "backward "

    @property
    def _tolerance(self) -> float:
        """Delta comes from the rounded output, which shows in dQ of queries that see few keys.

        Under a causal mask, the worst of 2^25 elements then errs by about 0.1, and rarely by 0.2.
        """
        return 0.35 if self.causal else 0.05

    @property
    def config(self) -> Any:
        """The config of the backward pass for this problem."""
        return backward_kernel.choose_config(
            self.dtype, self.head_dim, self.causal, self.form, self.deterministic
        )

    def make_case(self) -> tuple[Any, ...]:
        """Normal random q, k and v, the output's gradient, our output and cuDNN's."""
        q, k, v = (it.requires_grad_() for it in super().make_case())
        with torch.enable_grad():
            ours = api.prefill(q, k, v, deterministic=self.deterministic, **self._options)
            return q, k, v, torch.randn_like(q), ours, reference.cudnn(q, k, v, self.causal)

    def prepare(self) -> Any:
        """A call on fresh inputs."""
        q, k, v = super().make_case()
        d_out = torch.randn_like(q)
        return api.prepare_backward(
            q, k, v, d_out, deterministic=self.deterministic, **self._options
        )

    def _ours(self, case: Any) -> Any:
        return torch.autograd.grad(case[4], case[:3], case[3], retain_graph=True)

    def _references(self) -> dict[str, Callable[[], Any]]:
        return {"cudnn": lambda: lambda case: self._ours((*case[:4], case[5]))}

    def _exact(self, case: Any) -> Any:
        """One KV head at a time, as autograd keeps all the scores."""
        parts = []
        for *inputs, d_out in zip(*(it.chunk(self.kv_heads, 2) for it in case[:4]), strict=True):
            leaves = [it.detach().float().requires_grad_() for it in inputs]
            with torch.enable_grad():
                parts.append(torch.autograd.grad(super()._exact(leaves), leaves, d_out.float()))
        return [torch.cat(it, 2) for it in zip(*parts, strict=True)]

    def _flops(self) -> int:
        return super()._flops() * 5 // 2

    def _bytes(self, queries: int) -> int:
        return 2 * super()._bytes(queries)
