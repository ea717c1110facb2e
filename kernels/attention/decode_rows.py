"""The 16 rows of a decode warp's MMAs: heads of one query token, or of several."""

import operator

from tvm.script import tirx as T

from tirx_prof.codegen.ir import Expr
from tirx_prof.kernels.attention.decode_arguments import DecodeArguments
from tirx_prof.kernels.hopper import Accumulator, held, when
from tirx_prof.kernels.hopper.softmax import keep_columns


@T.meta_class
class HeadRows:
    """`count` rows from `first` on, of a contiguous q with one token."""

    def __init__(self, call: DecodeArguments, first: Expr, count: Expr, lane: Expr) -> None:
        self._call, self.first, self.count, self._lane = call, first, count, lane

    def result_row(self, row: Expr) -> Expr:
        """A row's place among its request's results."""
        return row

    def query_pair(self, request: Expr, offset: Expr, pair: Expr) -> Expr:
        """Two elements of the row `first + offset` as a 32-bit word; zeros where q has none."""
        word = self._call.q_pairs[request, self.first + offset, pair]
        return T.if_then_else(offset < self.count, word, T.uint32(0))

    def first_visible(self, start: Expr, end: Expr) -> Expr:
        """The first token of a request that any query sees."""
        return start

    def mask(self, scores: Accumulator, left: Expr, left_in_request: Expr) -> None:
        """Mask a step, from whose first token on that many are left to the warp, and in all."""
        keep_columns(scores, operator.lt, left, left, self._lane)


@T.meta_class
class TokenRows(HeadRows):
    """The same for any q. A KV head's rows are its group of heads, token after token."""

    def __init__(self, call: DecodeArguments, first: Expr, count: Expr, lane: Expr) -> None:
        super().__init__(call, first, count, lane)
        self._group = T.truncdiv(call.token_heads, call.kv_heads)

    def _locate(self, row: Expr) -> tuple[Expr, Expr]:
        """A row's token and head."""
        outer, tokens = T.truncdiv(row, self._group), self._call.tokens
        head = T.truncdiv(outer, tokens) * self._group + T.truncmod(row, self._group)
        return T.truncmod(outer, tokens), head

    def result_row(self, row: Expr) -> Expr:
        """A row's place among its request's results."""
        token, head = self._locate(row)
        return token * self._call.token_heads + head

    def query_pair(self, request: Expr, offset: Expr, pair: Expr) -> Expr:
        """Two elements of the row `first + offset` as a 32-bit word; zeros where q has none."""
        at = zip((request, *self._locate(self.first + offset)), self._call.q_strides, strict=True)
        start = self._call.q_at + 2 * sum(T.Cast("int64", index) * stride for index, stride in at)
        word = T.alloc_local((1,), "uint32")
        T.buffer_store(word, T.uint32(0), [0])
        with when(T.And(offset < self.count, 2 * pair < self._call.dim)):
            address = T.reinterpret("handle", start + T.Cast("int64", 4 * pair))
            T.evaluate(T.ptx["ld.global.b32"](word[0], address))
        return word[0]

    def first_visible(self, start: Expr, end: Expr) -> Expr:
        """The first token of a request that any query sees."""
        return T.max(start, end - self._call.tokens + 1 - self._call.window)

    def mask(self, scores: Accumulator, left: Expr, left_in_request: Expr) -> None:
        """Mask a step, from whose first token on that many are left to the warp, and in all."""
        first_end, window = left_in_request - self._call.tokens + 1, self._call.window
        with when(T.Or(T.min(first_end, left) < scores.columns, left_in_request > window)):
            row = held(self.first) + self._lane // 4  # so that no register keeps the rows' tokens
            ends = [T.Bind(first_end + self._locate(row + it)[0]) for it in (0, 8)]
            keep_columns(scores, operator.lt, *(T.min(it, left) for it in ends), self._lane)
            keep_columns(scores, operator.ge, *(it - window for it in ends), self._lane)
