"""Attention: `prefill` for many queries, with gradients, and `decode` for a few, on a cache."""

from tirx_prof.kernels.attention.api import decode, prefill
from tirx_prof.kernels.attention.huggingface import register_with_transformers
from tirx_prof.kernels.attention.paged_cache import BlockTableCache, PagedCache

__all__ = ["BlockTableCache", "PagedCache", "decode", "prefill", "register_with_transformers"]
