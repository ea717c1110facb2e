"""Finds the options of `prefill` that give an attention mask, or refuses the mask."""

from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from tirx_prof.kernels.operands import OperandError

_known = WeakTensorKeyDictionary()  # a mask's stamp, options, and the layers that have asked


def options_for(
    mask: torch.Tensor, batch: int, queries: int, keys: int, layer: int = 0
) -> dict[str, Any]:
    """The options for a `[batch, 1, queries, keys]` mask, which is boolean or added to the scores.

    They are exact, except that under a causal mask the tokens of right padding see each other.

    The host reads three numbers for each query, once for all layers of a pass. A `layer` that asks
    again begins a new pass, as a CUDA graph may have refilled the same tensor unseen.
    """
    if mask.ndim != 4 or mask.shape[0] not in (1, batch) or mask.shape[1:] != (1, queries, keys):
        expected = (batch, 1, queries, keys)
        raise OperandError(f"the mask must be {expected}, for all heads; got {tuple(mask.shape)}")
    stamp = batch, 0 if mask.is_inference() else mask._version
    known_stamp, options, layers = _known.get(mask, (None, None, ()))
    if known_stamp != stamp or layer in layers:
        first, end = (it.expand(batch, queries) for it in _visible_ranges(mask[:, 0]))
        options = _padded(first, end, keys) or _packed(first, end, keys)
        if options is None:
            raise _refusal("it is not made of padding, packed sequences, causality and a window")
        for name in options.keys() & {"key_range", "cu_seqlens"}:
            options[name] = options[name].to(mask.device, torch.int32)
        layers = ()
    _known[mask] = stamp, options, (*layers, layer)
    return options  # type: ignore[no-any-return]


def _refusal(cause: str) -> OperandError:
    return OperandError(
        f'prefill cannot express this mask: {cause}; use attn_implementation="sdpa"'
    )


def _visible_ranges(mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The first key that each query sees, and the end; both are 0 if it sees none."""
    if mask.is_floating_point():
        if not ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all():
            raise _refusal("it adds a bias to the scores")
        mask = mask == 0
    seen = mask.bool().view(torch.uint8)
    found = (seen.argmax(-1), seen.flip(-1).argmax(-1), seen.count_nonzero(-1))
    first, after, count = torch.stack(found).cpu()
    if ((count > 0) & (first + count + after != mask.shape[-1])).any():
        raise _refusal("the keys that a query sees have a gap, as after right padding")
    return first, first + count


def _padded(first: torch.Tensor, end: torch.Tensor, keys: int) -> dict[str, Any] | None:
    """The options for one range of keys in each entry of the batch, if that gives the mask."""
    sees, query = end > 0, torch.arange(first.shape[1])
    last = end.amax(1, keepdim=True)
    start = torch.minimum(first.where(sees, keys).amin(1, keepdim=True), last)
    if ((first == start) & (end == last)).all():
        return {"key_range": torch.cat([start, last], 1)}
    own_end = query + (end - query).where(sees, -keys).amax(1, keepdim=True)
    window = int((end - first).max()) if (first > start).any() else None
    low = torch.maximum(start, own_end - (window or keys))
    is_exact = torch.where(sees, (first == low) & (end == own_end), own_end <= low)
    is_padding = (own_end > last) & ((end == last) & (first == low) | ~sees & (low >= last))
    if not (is_exact | is_padding).all() or own_end.max() > keys:
        return None
    return {"causal": True, "window": window, "key_range": torch.cat([start, own_end[:, -1:]], 1)}


def _packed(first: torch.Tensor, end: torch.Tensor, keys: int) -> dict[str, Any] | None:
    """The options for causal sequences that follow each other in a row, if they give the mask."""
    query = torch.arange(first.shape[1])
    if len(query) != keys or (end != query + 1).any():
        return None
    is_start, longest = first == query, int((end - first).max())
    start = (query * is_start).cummax(1).values
    if (first != torch.maximum(start, end - longest)).any():
        return None
    offsets = torch.cat([is_start.flatten().nonzero()[:, 0], torch.tensor([first.numel()])])
    return {
        "causal": True,
        "window": longest if (first > start).any() else None,
        "cu_seqlens": offsets,
    }
