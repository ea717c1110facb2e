"""Operands that lie inside guard zones of NaN, and the check of a product against float64."""

import torch
from torch.nn import functional

from tirx_prof.kernels.gemm import gemm

FP8 = torch.float8_e4m3fn
GUARD = 16
ACTIVATIONS = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}


def guarded(rows, columns, dtype, transposed=False):
    """A view, and the whole that it is the middle of."""
    lines, length = (columns, rows) if transposed else (rows, columns)
    shape = (lines + 2 * GUARD, -(-length // GUARD) * GUARD + 2 * GUARD)
    whole = torch.full(shape, float("nan"), device="cuda", dtype=torch.bfloat16).to(dtype)
    view = whole[GUARD : GUARD + lines, GUARD : GUARD + length]
    return view.T if transposed else view, whole


def operands(m, n, k, dtype=torch.bfloat16, flipped=(False, False)):
    torch.manual_seed(m + n + k)
    return [
        guarded(rows, k, dtype, transposed)[0].copy_(torch.randn(rows, k, device="cuda"))
        for rows, transposed in zip((m, n), flipped, strict=True)
    ]


def random_options(draw, a, b):
    options, dtype = {"activation": draw.choice(list(ACTIVATIONS))}, a.dtype
    if dtype == FP8:
        dtype = options["out_dtype"] = draw.choice([torch.bfloat16, torch.float16])
        options["fast_accum"] = draw.random() < 0.5
        for name, matrix in (("scale_a", a), ("scale_b", b)):
            options[name] = torch.rand(draw.choice([(), (len(matrix),)]), device="cuda") + 0.5
    if draw.random() < 0.7:
        options["bias"] = 9 * torch.randn(len(b) + 1, device="cuda", dtype=dtype)[1:]
    return options


def assert_right(a, b, transposed_out=False, **options):
    out, whole = guarded(len(a), len(b), options.get("out_dtype", a.dtype), transposed_out)
    assert gemm(a, b, out=out, **options) is out
    exact, depth = a.double() @ b.double().T, a.shape[1]
    noise = 1e-4 * depth**0.5
    if a.dtype == FP8:  # its tensor cores keep 14 bits of a sum
        exact = exact * options["scale_a"].view(-1, 1) * options["scale_b"].view(1, -1)
        noise *= 25 + (depth / 10 if options["fast_accum"] else 0)
    exact = ACTIVATIONS[options.get("activation")](exact + options.get("bias", 0))
    rounding = torch.finfo(out.dtype).eps
    what = f"{len(a)}x{len(b)}x{depth} {a.dtype} {a.stride()} {b.stride()} {out.stride()}"
    what += f" { {name: getattr(value, 'shape', value) for name, value in options.items()} }"
    torch.testing.assert_close(
        out.double(), exact, rtol=rounding, atol=noise, equal_nan=True, msg=lambda m: f"{m}\n{what}"
    )
    result = out.clone()
    out.fill_(float("nan"))
    assert whole.isnan().all(), what
    return result
