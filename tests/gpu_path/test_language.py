"""The interpreter computes what Triton's compiler would, and sees each access."""

import importlib

import pytest
import torch

from strideguard.process import budget
from strideguard.process.errors import Unchecked
from strideguard.triton.launches import recorded
from tests.support import line_of

pytestmark = [pytest.mark.triton, pytest.mark.short]
BF16, F32 = torch.bfloat16, torch.float32


@pytest.fixture
def idioms():
    from strideguard.triton.interpreter import interpreting

    with interpreting():
        yield importlib.import_module("tests.gpu_path.idioms")


def _square(x):
    return torch.stack([x.roll(-n) for n in range(16)]).float()


def _in_words(x):
    return torch.where((torch.arange(16) > 1) & (torch.arange(16) <= 12), x, 0).flip(0).clamp(-0.5)


def _halves(x):
    return torch.where(torch.arange(16) < 8, x.float().sum().to(BF16), x.max())


IDIOMS = {
    "arithmetic": (BF16, BF16, lambda x: (x * x - 3 * x).abs() + torch.tensor(0.3, dtype=BF16)),
    "narrowed": (F32, BF16, lambda x: x.to(BF16)),
    "truncated": (F32, BF16, lambda x: (x.view(torch.int32) & -65536).view(F32).to(BF16)),
    "sign_bit_set": (BF16, BF16, lambda x: -torch.cat([x[:15], x.new_tensor([2.5])]).abs()),
    "outer_product_rows": (BF16, F32, lambda x: (_square(x) @ _square(x)).amax(1)),
    "reduced": (BF16, BF16, _halves),
    "added_up": (BF16, BF16, lambda x: torch.cat([x[::2] + x[1::2], x.new_zeros(8)])),
    "scaled": (BF16, F32, lambda x: x.float() * 1.001 + 1.001),
    "counted": (F32, F32, lambda x: x + 2),
    "by_its_type": (F32, F32, lambda x: x + 1),
    "of_libdevice": (F32, F32, lambda x: x.tanh() + (x * x + 1).rsqrt() + x.exp() + 3),
    "in_words": (F32, F32, _in_words),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_gives_the_right_values(name, idioms):
    given, returned, expected = IDIOMS[name]
    x, out = torch.randn(16, dtype=given), torch.zeros(16, dtype=returned)
    if name == "narrowed":  # ties go to even, and the largest values to infinity
        x[:5] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, torch.nan, 1e-40])
    getattr(idioms, name)[(1,)](x, out, 1.001)
    exactly = {"rtol": 0, "atol": 0} if returned == BF16 else {}
    torch.testing.assert_close(out, expected(x), equal_nan=True, **exactly)


@pytest.mark.parametrize(("name", "why"), [("assembly", "inline_asm"), ("bessel", "libdevice.y1")])
def test_what_cannot_be_interpreted_is_named(name, why, idioms):
    with pytest.raises(Unchecked, match=f"cannot run {name}.*{why}"):
        getattr(idioms, name)[(1,)](torch.ones(16), torch.ones(16), 0)


def test_heuristics_and_pruning_choose_the_config_and_nothing_is_cached(idioms):
    out = torch.zeros(10, dtype=torch.int32)
    idioms.tuned[lambda named: [-(-named["count"] // named["BLOCK"])]](out, 10)
    assert out.tolist() == [104] * 10 and not idioms.tuned.fn.cache


@pytest.mark.parametrize("distance", [1, -1, 10**9])
@pytest.mark.parametrize(
    ("which", "text"), [(0, "tl.load("), (1, "tl.store("), (2, "tl.atomic_add(")]
)
def test_an_access_beyond_the_memory_is_named_and_not_made(which, text, distance, idioms):
    shifts = [distance * (n == which) for n in range(3)]
    with recorded() as launches:
        idioms.moved[(1,)](torch.ones(16), torch.zeros(16), *shifts)
    (fault,) = launches.beyond()
    assert (fault.argument, fault.source) == (
        "out" if which else "x",
        line_of(idioms.moved.fn, text),
    )


def test_an_access_between_the_elements_is_a_miss_and_pointers_from_elsewhere_are_none(idioms):
    x, y, z, out = (torch.randn(16) for _ in range(4))
    with recorded() as launches:
        idioms.moved[(1,)](torch.ones(32)[::2], out, 0, 0, 0)
        idioms.either[(1,)](x, y, torch.tensor([z.data_ptr()]), out)
    assert [list(launch.misses) for launch in launches] == [[("x", False)], []]
    assert torch.equal(out, torch.cat([x[:8], y[8:]]) + z)


def test_a_launch_is_repeated_only_for_the_same_bytes_and_overlaps(idioms):
    x = torch.randn(16)
    with recorded() as launches:
        outs = [torch.full((16,), float(n)) for n in range(2)]
        for out in outs:
            idioms.counted[(1,)](x, out, 0)
        assert launches[0] is launches[1] and torch.equal(*outs)
        idioms.counted[(1,)](x + 1, outs[0], 0)
        torch.testing.assert_close(outs[0], x + 3)
    for start in (0.0, 5.0, 5.0):  # it reads `out`, and leaves half of it alone
        out = torch.full((16,), start)
        idioms.added_up[(1,)](x, out, 0)
        torch.testing.assert_close(out, torch.cat([x[::2] + x[1::2], torch.zeros(8)]) + start)


def test_a_launch_that_would_overrun_the_budget_is_given_up_early(idioms):
    out = torch.zeros(4, dtype=torch.int32)
    with budget.of(3600), pytest.raises(Unchecked, match=r"tuned would overrun .* of 3600 s"):
        idioms.tuned[(10**9,)](out, 4)


def test_triton_compiles_afterwards_and_the_users_module_is_as_it_was(tmp_path, monkeypatch):
    import triton

    from strideguard.triton.interpreter import interpreting
    from tests.gpu_path import idioms

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    before = dict(vars(idioms))
    with interpreting():
        idioms.reduced[(1,)](torch.randn(16), torch.zeros(16), 0)
    assert vars(idioms) == before
    source = triton.compiler.ASTSource(
        idioms.reduced, {"x": "*bf16", "out": "*bf16", "number": "i32"}
    )
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    assert "sm_90" in triton.compile(source, target=target).asm["ptx"]


def test_a_comparison_of_scalars_is_broadcast_as_a_boolean(idioms):
    x, out = torch.randn(16), torch.zeros(16, dtype=torch.bool)
    idioms.above_or_nan[(1,)](x, out)
    assert torch.equal(out, x > x[0])


@pytest.mark.parametrize("wide", [F32, BF16, torch.float16])
@pytest.mark.parametrize("narrow", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_rounds_to_even_and_saturates(narrow, wide, idioms):
    codes, most = torch.arange(256, dtype=torch.uint8).view(narrow), torch.finfo(narrow).max
    idioms.converted[(1,)](codes, values := torch.zeros(256, dtype=wide), 0)
    torch.testing.assert_close(values, codes.to(wide), rtol=0, atol=0, equal_nan=True)
    halfway = ((values.float() + values.float().roll(-1)) / 2).nan_to_num(60_000).to(wide)
    idioms.converted[(1,)](halfway, out := torch.zeros(256).to(narrow), 0)
    assert torch.equal(out.float(), halfway.clamp(-most, most).to(narrow).float())
