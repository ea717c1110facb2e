"""A stack of Llama's decoder layers as something to measure, on our kernels and on torch's."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tirx_prof.kernels.attention import PagedCache, decode, prefill
from tirx_prof.kernels.gemm import linear
from tirx_prof.kernels.operands import DTYPES
from tirx_prof.support.integers import ceil_div
from tirx_prof.timing.check import Check
from tirx_prof.timing.inputs import tensor_bytes
from tirx_prof.timing.sweep import Workload

HEAD_DIM, _PAGE_SIZE, _ROPE_BASE = 128, 16, 500_000
# For one layer: two to three times the worst error of torch's own bfloat16. Layers add in squares.
_TOLERANCES = {"prefill": 0.04, "decode": 0.04, "train": 0.1}


class Case(NamedTuple):
    """A step's inputs. Each layer has its two norms' gains and four matrices, in `weights`."""

    x: Tensor
    weights: list[Tensor]
    cos: Tensor
    sin: Tensor
    caches: list[PagedCache]  # for decode; a request's pages follow one another
    gradient: Tensor  # of the output, for training


@dataclass(frozen=True)
class Model:
    """A "prefill", "decode" or "train" step on `batch` sequences; the sizes are Llama-3-8B's."""

    phase: str
    batch: int
    length: int
    layers: int = 4
    dtype: str = "bfloat16"
    heads: int = 32
    kv_heads: int = 8
    inner: int = 14336

    @property
    def queries(self) -> int:
        """The new tokens of each sequence."""
        return 1 if self.phase == "decode" else self.length

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """The N and K of a layer's projections: QKV, output, gate and up, and down."""
        width, inner = self.heads * HEAD_DIM, self.inner
        qkv = width + 2 * self.kv_heads * HEAD_DIM
        return [(qkv, width), (width, width), (2 * inner, width), (width, inner)]

    def make_case(self, device: str = "cuda") -> Case:
        """Normal random inputs, and weights that keep their variance."""
        dtype, width = DTYPES[self.dtype], self.heads * HEAD_DIM
        normal = functools.partial(torch.randn, device=device, dtype=dtype)
        arange = functools.partial(torch.arange, device=device, dtype=torch.int32)
        pages, weights, caches = ceil_div(self.length, _PAGE_SIZE), [], []
        tails = arange(self.batch).fill_(self.length - (pages - 1) * _PAGE_SIZE)
        table = arange(self.batch + 1) * pages, arange(self.batch * pages), tails
        for _ in range(self.layers):
            weights += [1 + normal(width) / 8 for _ in range(2)]
            weights += [normal(n, k) / k**0.5 for n, k in self.matrices]
            if self.phase == "decode":
                keys, values = normal(2, self.batch * pages, _PAGE_SIZE, self.kv_heads, HEAD_DIM)
                caches.append(PagedCache((keys, values), *table))
        places = arange(self.length - self.queries, self.length)[:, None, None]
        angles = places * _ROPE_BASE ** (arange(HEAD_DIM) % (HEAD_DIM // 2) * -2 / HEAD_DIM)
        x, gradient = normal(2, self.batch, self.queries, width)
        return Case(x, weights, angles.cos().to(dtype), angles.sin().to(dtype), caches, gradient)

    def step(self, case: Case, *, ours: bool) -> list[Tensor]:
        """The last layer's output, and in training the gradients of the input and the weights."""
        is_training = self.phase == "train"
        inputs = [it.detach().requires_grad_(is_training) for it in (case.x, *case.weights)]
        project: Callable[..., Tensor] = linear if ours else functional.linear
        x, rest = inputs[0], iter(inputs[1:])
        for layer, weights in enumerate(zip(*[rest] * 6, strict=True)):
            first_gain, second_gain, qkv, output, gate_up, down = weights
            heads = project(_norm(x, first_gain), qkv).unflatten(-1, (-1, HEAD_DIM))
            q, k, v = heads.split([self.heads, self.kv_heads, self.kv_heads], 2)
            cache = case.caches[layer] if case.caches else None
            attended = self._attend(_rotated(q, case), _rotated(k, case), v, cache, ours)
            x = x + project(attended.reshape(x.shape), output)
            gate, up = project(_norm(x, second_gain), gate_up).chunk(2, -1)
            x = x + project(functional.silu(gate) * up, down)
        return [x.detach(), *(torch.autograd.grad(x, inputs, case.gradient) if is_training else ())]

    def exact(self, case: Case) -> list[Tensor]:
        """The step by torch in float32."""
        wide = case._replace(x=case.x.float(), weights=[it.float() for it in case.weights])
        return self.step(wide, ours=False)

    def workload(self) -> Workload:
        """Ours against stock torch. Decode is replayed from a CUDA graph."""

        def function(ours: bool) -> Callable[[Case], list[Tensor]]:
            step = functools.partial(self.step, ours=ours)
            return _graphed(step) if self.phase == "decode" else step

        def input_factory() -> tuple[Case, int]:
            case = self.make_case()
            return case, tensor_bytes(case)

        weights, is_decode = sum(n * k for n, k in self.matrices), self.phase == "decode"
        keys = 2 * self.length if is_decode else self.length + 1  # twice those that a query sees
        each = 2 * self.batch * self.queries * (weights + keys * self.heads * HEAD_DIM)
        cached = is_decode * 2 * self.batch * self.length * self.kv_heads * HEAD_DIM
        passes = self.layers * (3 if self.phase == "train" else 1)
        return Workload(
            name=f"{self.phase} {self.batch}x{self.length} {self.layers} layers {self.dtype}",
            funcs={"tirx": function(True)},
            input_factory=input_factory,
            references={"torch": lambda: function(False)},
            check=Check(self.exact, tolerance=_TOLERANCES[self.phase] * self.layers**0.5),
            flops=passes * each,
            bytes=passes * 2 * (weights + cached),
        )

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, cache: PagedCache | None, ours: bool
    ) -> Tensor:
        if cache is not None:
            halves = cache.keys, cache.values
            keys, values = (
                it.view(self.batch, -1, *k.shape[2:])[:, : self.length] for it in halves
            )
            keys[:, -1:], values[:, -1:] = k, v
            k, v = keys.to(q.dtype), values.to(q.dtype)
        if ours:
            out: Tensor = prefill(q, k, v, causal=True) if cache is None else decode(q[:, 0], cache)
            return out
        if q.dtype == torch.float32:  # with grouped heads, torch would keep all the scores
            k, v = (it.repeat_interleave(self.heads // self.kv_heads, 2) for it in (k, v))
        q, k, v = (it.transpose(1, 2) for it in (q, k, v))
        return functional.scaled_dot_product_attention(
            q, k, v, is_causal=cache is None, enable_gqa=q.shape[1] != k.shape[1]
        ).transpose(1, 2)


def _norm(x: Tensor, gain: Tensor) -> Tensor:
    return functional.rms_norm(x, gain.shape, gain, eps=1e-5)


def _rotated(heads: Tensor, case: Case) -> Tensor:
    """Queries or keys with their rotary position embedding."""
    low, high = heads.chunk(2, -1)
    return heads * case.cos + torch.cat((-high, low), -1) * case.sin


def _graphed(step: Callable[[Case], list[Tensor]]) -> Callable[[Case], list[Tensor]]:
    """A step that is captured as a CUDA graph at its first call on a case, and then replayed."""
    graphs: dict[int, tuple[torch.cuda.CUDAGraph, list[Tensor], Case]] = {}

    def replay(case: Case) -> list[Tensor]:
        if torch.cuda.is_current_stream_capturing():  # the timer makes the graph
            return step(case)
        if id(case) not in graphs:
            step(case)  # builds and loads the kernels
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                graphs[id(case)] = graph, step(case), case
        graph, outputs, _ = graphs[id(case)]
        graph.replay()
        return outputs

    return replay
