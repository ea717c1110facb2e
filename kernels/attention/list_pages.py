"""A small kernel that writes a page table in FlashInfer's form, with no read on the host.

It turns a 2-D block table into that form, and leaves out the pages that a window hides. Decode
shares out the tokens of all listed pages, so its workers then get no gaps.
"""

import functools
from typing import Any

import torch
from tvm.script import tirx as T

from tirx_prof.codegen.artifact import Artifact
from tirx_prof.codegen.ir import Expr, PrimFunc
from tirx_prof.kernels import operands
from tirx_prof.kernels.attention.sequences import paged_span, table_parameter
from tirx_prof.kernels.attention.token_maps import address_in, view_parameter
from tirx_prof.kernels.builds import build_whole
from tirx_prof.kernels.hopper.threads import WHOLE_WARP
from tirx_prof.kernels.operators import define_operator, is_traced

Table = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # indptr, indices and last_page_len
_THREADS = 256


@T.meta_class
class _Source:
    """Adds the table to a function's parameters: `pages`, `lengths`, and if 1-D its `indptr`."""

    def __init__(self, is_2d: bool, requests: Expr, page_size: Expr, reach: Expr) -> None:
        self._page_size, self._reach = page_size, reach
        if is_2d:
            self._pages = view_parameter("pages", (requests, T.int32()), "int32")
        else:
            self._pages = table_parameter("pages", T.int32())
        self._lengths = table_parameter("lengths", requests)
        self._indptr = None if is_2d else table_parameter("source_indptr", requests + 1)

    def length(self, request: Expr) -> Expr:
        if self._indptr is None:
            return T.max(T.min(self._lengths[request], self._pages.shape[1] * self._page_size), 0)
        return self._span(request).length

    def hidden_pages(self, request: Expr) -> Expr:
        return T.truncdiv(T.max(self.length(request) - self._reach, 0), self._page_size)

    def listed_pages(self, request: Expr) -> Expr:
        return T.ceildiv(self.length(request), self._page_size) - self.hidden_pages(request)

    def page(self, request: Expr, index: Expr) -> Expr:
        if self._indptr is None:
            page = T.alloc_local((1,), "int32")
            T.evaluate(T.ptx["ld.global.s32"](page[0], address_in(self._pages, request, index)))
            return page[0]
        return self._pages[T.truncdiv(self._span(request).start, self._page_size) + index]

    def _span(self, request: Expr) -> Any:
        return paged_span(self._indptr, self._pages, self._lengths, self._page_size, request)


def make_kernel(is_2d: bool) -> PrimFunc:
    """The kernel, with a block for each request. It keeps the pages of the last `reach` tokens."""

    @T.prim_func
    def list_pages(page_size: T.int32, reach: T.int32) -> None:
        requests = T.meta_var(T.Var("requests", "int32"))
        source = _Source(is_2d, requests, page_size, reach)
        indptr = T.meta_var(table_parameter("indptr", requests + 1))
        indices = T.meta_var(table_parameter("indices", T.Var("listed", "int32")))
        last_page_len = T.meta_var(table_parameter("last_page_len", requests))

        T.device_entry()
        request = T.cta_id([requests])
        thread = T.thread_id([_THREADS])
        first = 0
        for turn in T.serial(T.ceildiv(request - thread % 32, 32)):
            first = first + source.listed_pages(turn * 32 + thread % 32)
        for bit in T.unroll(5):
            first = first + T.tvm_warp_shuffle_xor(T.uint32(WHOLE_WARP), first, 1 << bit, 32, 32)
        end = T.min(first + source.listed_pages(request), indices.shape[0])
        hidden = source.hidden_pages(request)
        for turn in T.serial(T.ceildiv(end - first - thread, _THREADS)):
            index = turn * _THREADS + thread
            indices[first + index] = source.page(request, hidden + index)
        if thread == 0:
            indptr[request + 1] = end
            last_page_len[request] = T.truncmod(source.length(request) - 1, page_size) + 1
            if request == 0:
                indptr[0] = 0

    return list_pages


def list_pages(pages: Any, lengths: Any, indptr: Any, page_size: int, reach: int) -> Table:
    """A new table of the pages with each request's last `reach` tokens, on the current stream.

    The source is a 2-D block table and its lengths, or `indices`, `last_page_len` and `indptr`.
    """
    run = _OPERATOR if is_traced(pages, lengths) else _run
    return run(pages, lengths, indptr, page_size, reach)


@functools.cache
def _build(is_2d: bool) -> Artifact:
    return build_whole(make_kernel, is_2d)


def _describe(pages: Any, lengths: Any, *_: Any) -> Table:
    requests = lengths.shape[0]
    return pages.new_empty(requests + 1), pages.new_empty(pages.numel()), pages.new_empty(requests)


def _run(pages: Any, lengths: Any, indptr: Any, page_size: int, reach: int) -> Table:
    operands.hopper_of(page_table=pages, lengths=lengths)
    table = _describe(pages, lengths)
    if not (pages.numel() and lengths.numel()):
        return table[0].zero_(), table[1], table[2].zero_()
    if pages.stride(-1) != 1:  # of a single column, which TVM would refuse
        pages = pages.as_strided(pages.shape, (*pages.stride()[:-1], 1))
    source = (pages, lengths) if indptr is None else (pages, lengths, indptr)
    _build(indptr is None)["list_pages"](page_size, reach, *source, *table)
    return table


_OPERATOR = define_operator(
    "list_pages(Tensor pages, Tensor lengths, Tensor? indptr, SymInt page_size, SymInt reach) "
    "-> (Tensor, Tensor, Tensor)",
    _run,
    _describe,
)
