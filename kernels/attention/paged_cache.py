"""Paged KV caches, with FlashInfer's page table or with a 2-D block table."""

from typing import Any, Literal

import torch

from tirx_prof.kernels import operands
from tirx_prof.kernels.attention.list_pages import list_pages
from tirx_prof.kernels.contract import layout as layout_of
from tirx_prof.kernels.hopper.host import TMA_ALIGNMENT_BYTES
from tirx_prof.kernels.operands import OperandError

MOST_TOKENS = 1 << 30
_OF_PAGES = ("keys", "values", "pages", "page_size", "heads", "head_dim", "byte_strides")
Pages = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


class Cache:
    """The pages of a cache: `keys` and `values` are `[pages, page_size, heads, dim]`."""

    def __init__(self, kv: Pages, layout: str, check: bool) -> None:
        if layout not in ("NHD", "HND"):
            raise OperandError(f'layout is "NHD" or "HND", not {layout!r}')
        keys, values = _halves(kv)
        if layout == "HND":
            keys, values = keys.transpose(1, 2), values.transpose(1, 2)
        self.keys, self.values = keys, values
        self.pages, self.page_size, self.heads, self.head_dim = keys.shape
        self.byte_strides = tuple(stride * keys.element_size() for stride in keys.stride()[:3])
        if not torch.compiler.is_compiling():  # there, the operator does it when it runs
            self._check_pages()
            self._check_tensors()
        if check:
            self.check_table()

    def paged(self, last_tokens: int | None = None) -> "PagedCache":
        """The cache with FlashInfer's table, which may list only the pages of the last tokens."""
        raise NotImplementedError

    def check_table(self) -> None:
        """Raise unless the page table describes pages and tokens that exist."""
        if torch.compiler.is_compiling():
            raise OperandError("torch.compile cannot hold the page table's check; pass check=False")
        if self.keys.is_cuda and torch.cuda.is_current_stream_capturing():
            raise OperandError("a CUDA graph cannot hold the page table's check; pass check=False")
        name, used = self._used_pages()
        missing = used[(used < 0) | (used >= self.pages)]
        if len(missing):
            raise OperandError(f"{name} names page {int(missing[0])}, but there are {self.pages}")

    def _listed(self, pages: Any, lengths: Any, indptr: Any, last_tokens: Any) -> "PagedCache":
        table = list_pages(pages, lengths, indptr, self.page_size, last_tokens or MOST_TOKENS)
        listed = object.__new__(PagedCache)  # the constructor would check the same pages again
        for name in _OF_PAGES:
            setattr(listed, name, getattr(self, name))
        listed.indptr, listed.indices, listed.last_page_len = table
        return listed

    def _used_pages(self) -> tuple[str, torch.Tensor]:
        """Check the requests' lengths; returns the name of the table, and its entries in use."""
        raise NotImplementedError

    def _check_tensors(self) -> None:
        raise NotImplementedError

    def _check_pages(self) -> None:
        keys, values = self.keys, self.values
        if keys.shape != values.shape or keys.stride() != values.stride():
            raise OperandError("keys and values must have the same shape and strides")
        if not (self.page_size and self.heads):
            raise OperandError("a page holds at least one token of one head")
        offsets = (keys.data_ptr(), values.data_ptr(), *self.byte_strides)
        if keys.stride(3) != 1 or any(offset % TMA_ALIGNMENT_BYTES for offset in offsets):
            raise OperandError("each key and value must be contiguous, and aligned to 16 bytes")

    def _check_capacity(self, table: torch.Tensor) -> None:
        if table.numel() * self.page_size > MOST_TOKENS:
            raise OperandError(f"a page table holds at most {MOST_TOKENS} tokens")


class PagedCache(Cache):
    """A paged KV cache with its page table, in FlashInfer's layout.

    The table is three int32 tensors, which may be updated in place.

    Args:
        kv: `[pages, 2, page_size, heads, dim]` for "NHD", `[pages, 2, heads, page_size, dim]` for
            "HND", or a pair of keys and values without the 2.
        indptr, indices: Request `i` owns the pages `indices[indptr[i] : indptr[i + 1]]`.
        last_page_len: The number of tokens in each request's last page.
        layout: The order of the axes of `kv`.
        check: Read the table back from the GPU once. Without that, a page that does not exist is
            read out of bounds.

    Raises:
        OperandError: The tensors do not fit together, or the table is wrong.
    """

    def __init__(
        self,
        kv: Pages,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        last_page_len: torch.Tensor,
        layout: Literal["NHD", "HND"] = "NHD",
        *,
        check: bool = True,
    ) -> None:
        self.indptr, self.indices, self.last_page_len = indptr, indices, last_page_len
        super().__init__(kv, layout, check)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """The keys, the values and the three tensors of the page table, by name."""
        names = ("keys", "values", "indptr", "indices", "last_page_len")
        return {name: getattr(self, name) for name in names}

    @property
    def signature(self) -> str | None:
        """A string that is equal for caches of one layout and batch; None while compiling."""
        if torch.compiler.is_compiling():
            return None
        return repr((layout_of(self.keys), layout_of(self.values), self.indptr.shape))

    def paged(self, last_tokens: int | None = None) -> "PagedCache":
        """The cache itself, or one whose table lists only the pages of the last tokens."""
        if last_tokens is None:
            return self
        return self._listed(self.indices, self.last_page_len, self.indptr, last_tokens)

    def _used_pages(self) -> tuple[str, torch.Tensor]:
        indptr, tails = self.indptr.cpu(), self.last_page_len.cpu()
        counts = indptr.diff()
        if indptr[0] < 0 or (counts < 0).any() or indptr[-1] > len(self.indices):
            raise OperandError(f"indptr must rise, from 0 to at most {len(self.indices)} indices")
        wrong = (counts > 0) & ((tails < 0) | (tails > self.page_size))
        if wrong.any():
            request = int(wrong.nonzero()[0])
            raise OperandError(
                f"last_page_len[{request}] is {int(tails[request])}, "
                f"but a page holds {self.page_size}"
            )
        return "indices", self.indices[int(indptr[0]) : int(indptr[-1])]

    def _check_tensors(self) -> None:
        if getattr(self.indices, "ndim", 1) == 2:
            raise OperandError("indices has two axes; BlockTableCache takes such a table")
        for name in ("indptr", "indices", "last_page_len"):
            require_table(name, getattr(self, name))
        if len(self.indptr) != len(self.last_page_len) + 1:
            raise OperandError(
                f"indptr has {len(self.indptr)} entries, "
                f"but {len(self.last_page_len)} requests need one more"
            )
        self._check_capacity(self.indices)


class BlockTableCache(Cache):
    """A paged KV cache with a 2-D block table, as in vLLM and FlashAttention.

    The table and the lengths are int32, and may be updated in place: each call launches a small
    kernel that lists the pages. `paged()` does that once, for calls that share the table as it is.

    Args:
        kv, layout, check: As for `PagedCache`.
        block_table: Row `i` begins with the pages of request `i`; the rest of it is not read.
        lengths: The number of tokens of each request.

    Raises:
        OperandError: The tensors do not fit together, or the table is wrong.
    """

    def __init__(
        self,
        kv: Pages,
        block_table: torch.Tensor,
        lengths: torch.Tensor,
        layout: Literal["NHD", "HND"] = "NHD",
        *,
        check: bool = True,
    ) -> None:
        self.block_table, self.lengths = block_table, lengths
        super().__init__(kv, layout, check)

    def paged(self, last_tokens: int | None = None) -> PagedCache:
        """The same pages under a new table in FlashInfer's form, of all tokens or of the last."""
        return self._listed(self.block_table, self.lengths, None, last_tokens)

    def _used_pages(self) -> tuple[str, torch.Tensor]:
        table, lengths = self.block_table.cpu(), self.lengths.cpu()
        most = table.shape[1] * self.page_size
        for request in ((lengths < 0) | (lengths > most)).nonzero()[:1, 0].tolist():
            raise OperandError(
                f"lengths[{request}] is {int(lengths[request])}, but a row of block_table holds "
                f"{most} tokens"
            )
        return "block_table", table[torch.arange(0, most, self.page_size) < lengths[:, None]]

    def _check_tensors(self) -> None:
        table = self.block_table
        require_table("lengths", self.lengths)
        is_matrix = isinstance(table, torch.Tensor) and table.ndim == 2
        if not is_matrix or table.dtype != torch.int32 or not table[:1].is_contiguous():
            raise OperandError("block_table must be a 2-D tensor of int32 with contiguous rows")
        if len(table) != len(self.lengths):
            raise OperandError(f"block_table has {len(table)} rows for {len(self.lengths)} lengths")
        self._check_capacity(table)


def as_cache(cache: object) -> Cache:
    """A cache as it is, or dense keys and values as a cache with one page for each request."""
    if isinstance(cache, Cache):
        return cache
    if not isinstance(cache, tuple):
        raise OperandError(
            "cache must be a PagedCache, a BlockTableCache or a tuple of keys and values, "
            f"not {type(cache).__name__}"
        )
    keys, values = _halves(cache)
    indptr = torch.arange(keys.shape[0] + 1, dtype=torch.int32, device=keys.device)
    lengths = indptr.new_full(keys.shape[:1], keys.shape[1])
    return PagedCache((keys, values), indptr, indptr[:-1], lengths, check=False)


def require_table(name: str, table: object, axes: int = 1) -> None:
    """Raise unless a table is a contiguous int32 tensor with that many axes."""
    is_dense = isinstance(table, torch.Tensor) and table.ndim == axes and table.is_contiguous()
    if not is_dense or getattr(table, "dtype", None) != torch.int32:
        raise OperandError(f"{name} must be a contiguous {axes}-D tensor of int32")


def _halves(kv: object) -> tuple[torch.Tensor, torch.Tensor]:
    if isinstance(kv, torch.Tensor) and kv.ndim == 5 and kv.shape[1] == 2:
        kv = kv.unbind(1)
    if isinstance(kv, tuple | list) and len(kv) == 2:
        keys, values = kv
        operands.dtype_name(keys=keys, values=values)
        if keys.ndim == values.ndim == 4:
            return keys, values
    raise OperandError(
        "kv is one 5-D tensor with keys and values on axis 1, or a pair of 4-D tensors"
    )
