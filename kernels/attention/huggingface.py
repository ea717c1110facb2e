"""`prefill` as an attention implementation of Hugging Face's transformers."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tirx_prof.kernels.attention.api import prefill
from tirx_prof.kernels.attention.masks import options_for
from tirx_prof.kernels.operands import OperandError
from tirx_prof.support.errors import Error

# Arguments by which some models change the scores or the keys, and which prefill cannot follow.
_REFUSED = ("s_aux", "sinks", "position_bias", "head_mask", "cache", "indices", "block_indices")


def register_with_transformers(name: str = "tirx") -> str:
    """Make `prefill` an attention implementation of transformers 5.

    Args:
        name: What to pass as a model's `attn_implementation`, or to `set_attn_implementation`.

    Returns:
        The name.

    Raises:
        Error: transformers is not installed.
    """
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
        from transformers.masking_utils import sdpa_mask
    except ImportError as error:
        raise Error(f"{error}; install it with: pip install 'transformers>=5'") from None
    read_mask = torch.compiler.disable(options_for)  # as a decorator, it would slow our import
    AttentionInterface.register(name, functools.partial(_attend, read_mask))
    # For a name without a mask function, transformers would drop every mask.
    AttentionMaskInterface.register(name, sdpa_mask)
    return name


def _attend(
    read_mask: Callable[..., dict[str, Any]],
    module: torch.nn.Module,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes heads before tokens, and returns tokens before heads, as transformers' SDPA does."""
    used = [name for name in _REFUSED if others.get(name) is not None]
    flags = {"dropout": dropout, "output_attentions": others.get("output_attentions")}
    used += [name for name, is_set in flags.items() if is_set]
    if used:
        raise OperandError(f'prefill cannot do {used[0]}; use attn_implementation="eager"')
    if torch.is_autocast_enabled(q.device.type):
        q, k, v = (it.to(torch.get_autocast_dtype(q.device.type)) for it in (q, k, v))
    q, k, v = (it.transpose(1, 2) for it in (q, k, v))
    (batch, queries, _, dim), kv_heads = q.shape, k.shape[2]
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if attention_mask is not None:
        options = read_mask(attention_mask, batch, queries, k.shape[1], id(module))
    elif others.get("cu_seq_lens_q") is not None:
        options = {"causal": causal, "window": others.get("sliding_window")}
        options |= {"cu_seqlens": others["cu_seq_lens_q"], "cu_seqlens_k": others["cu_seq_lens_k"]}
    elif queries > 1 and causal:
        # Without a mask, any further keys are the empty end of a static cache.
        k, v, options = k[:, :queries], v[:, :queries], {"causal": True}
    else:
        options = {}
    shape = q.shape
    if "cu_seqlens" in options:
        q, k, v = (it.flatten(0, 1) for it in (q, k, v))
    elif queries == 1:  # the heads of a group become the queries of one tile, and share its keys
        q = q.view(batch, kv_heads, -1, dim).transpose(1, 2)
        out = prefill(q, k, v, scale=scaling, softcap=softcap, key_range=options.get("key_range"))
        return out.transpose(1, 2).reshape(shape), None
    out = prefill(q, k, v, scale=scaling, softcap=softcap, **options)
    return out.contiguous().view(shape), None
