"""Triton as libraries write it. Each kernel takes `x`, `out` and a number, on 16 elements."""

import triton
import triton.language as tl
from triton.language import gather
from triton.language.extra.cuda.libdevice import rsqrt
from triton.language.extra.libdevice import fast_expf, tanh, y1


@triton.jit
def arithmetic(x, out, number):
    at = tl.arange(0, 16)
    a = tl.load(x + at)
    tl.store(out + at, tl.abs(a * a - 3 * a) + tl.full((16,), 0.3, a.dtype))


@triton.jit
def narrowed(x, out, number):
    at = tl.arange(0, 16)
    tl.store(out + at, tl.load(x + at).to(tl.bfloat16))


@triton.jit
def truncated(x, out, number):
    at = tl.arange(0, 16)
    tl.store(out + at, tl.load(x + at).to(tl.bfloat16, fp_downcast_rounding="rtz"))


@triton.jit
def sign_bit_set(x, out, number):
    at = tl.arange(0, 16)
    bits = tl.load(x + at, at < 15, other=2.5).to(tl.uint16, bitcast=True)
    tl.store(out + at, (bits | 0x8000).to(tl.uint16).to(tl.bfloat16, bitcast=True))


@triton.jit
def outer_product_rows(x, out, number):
    at = tl.arange(0, 16)
    square = tl.load(x + (at[:, None] + at[None, :]) % 16)
    tl.store(out + at, tl.dot(square, square).max(1))


@triton.jit
def reduced(x, out, number):
    at = tl.arange(0, 16)
    a = tl.load(x + at)
    tl.store(out + at, tl.where(at < 8, a.sum(0), tl.max(a).to(a.dtype)))


@triton.jit
def added_up(x, out, number):
    at = tl.arange(0, 16)
    tl.atomic_add(out + at // 2, tl.load(x + at))


@triton.jit
def scaled(x, out, number):
    at = tl.arange(0, 16)
    tl.store(out + at, (tl.load(x + at) * number + number.to(tl.float32)).to(tl.float32))


@triton.jit
def counted(x, out, number):
    at = tl.arange(0, 16)
    total, weight = tl.load(x + at), 1
    for i in range(3):
        total += i.to(tl.float32) * weight.to(tl.float32)
    for i in tl.range(4, 0, -2, num_stages=2):
        total += (-i // 3).to(tl.float32)  # towards zero
    tl.store(out + at, total)


@triton.jit
def of_libdevice(x, out, number):
    at = tl.arange(0, 16)
    a = tl.load(x + at)
    rounded = tl.extra.libdevice.round(a * 0 + 2.5)
    tl.store(out + at, tanh(a) + rsqrt(a * a + 1) + fast_expf(a) + rounded)


@triton.jit
def in_words(x, out, number):
    at = tl.arange(0, 16)
    a = gather(tl.load(x + at, at > 1 and not at > 12, other=0), 15 - at, 0)
    tl.store(out + at, max(a, -0.5))


@triton.jit
def assembly(x, out, number):
    a = tl.load(x + tl.arange(0, 16))
    tl.inline_asm_elementwise("mov.f32 $0, $1;", "=r,r", [a], tl.float32, True, 1)


@triton.jit
def bessel(x, out, number):
    tl.store(out, y1(tl.load(x)))


def _without_the_first(configs, named, **_):
    return configs[1:]


@triton.heuristics({"IS_EVEN": lambda named: named["count"] % 2 == 0})
@triton.autotune(
    [triton.Config({"BLOCK": size}, num_warps=2) for size in (1, 4, 8)],
    key=["count"],
    prune_configs_by={"early_config_prune": _without_the_first},
)
@triton.jit
def tuned(out, count, IS_EVEN: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, BLOCK + 100 * IS_EVEN, at < count)


@triton.jit
def moved(x, out, load_at, store_at, add_at):
    at = tl.arange(0, 16)
    a = tl.load(x + at + load_at)
    tl.store(out + at + store_at, a)
    tl.atomic_add(out + at + add_at, a)


@triton.jit
def either(x, y, table, out):
    at = tl.arange(0, 16)
    through_a_table = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(out + at, tl.load(tl.where(at < 8, x + at, y + at)) + tl.load(through_a_table + at))


@triton.jit
def above_or_nan(x, out):
    at, least = tl.arange(0, 16), tl.load(x)
    tl.store(out + at, (tl.load(x + at) > least) | (least != least))


@triton.jit
def converted(x, out, number):
    at = tl.arange(0, 256)
    tl.store(out + at, tl.load(x + at).to(out.dtype.element_ty))


@triton.jit
def _one_if_float(dtype: tl.constexpr):
    return 1.0 if dtype.value.is_floating() else 0.0


@triton.jit
def by_its_type(x, out, number):
    at = tl.arange(0, 16)
    tl.store(out + at, tl.load(x + at) + _one_if_float(x.dtype.element_ty))
