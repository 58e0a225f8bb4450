"""The interpreter's short cut gives what its long way does."""

import itertools
import operator

import numpy as np
import pytest

pytestmark = [pytest.mark.triton, pytest.mark.short]
OPERATORS = ["add", "sub", "mul", "lt", "le", "gt", "ge", "and_", "or_"]


def operands():
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle, _get_np_dtype

    rng = np.random.default_rng(0)
    types = [tl.int1, tl.int8, tl.uint32, tl.int32, tl.int64, tl.float16, tl.float32]
    for dtype, shape in itertools.product(
        [*types, tl.pointer_type(tl.int16)], [[], [4, 1], [1, 2]]
    ):
        numbers = rng.integers(-(2**31), 2**31, shape or 1)
        data = (numbers > 0 if dtype == tl.int1 else numbers / 7).astype(_get_np_dtype(dtype))
        yield tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, shape) if shape else dtype)
    yield from (-3, 2**24 + 1, 2**40, 0.1, 1e39, True, tl.constexpr(5))


def outcome(function, left, right):
    try:
        result = function(left, right)
    except Exception as error:
        return type(error)
    handle = result.handle
    return (
        str(result),
        str(handle.dtype),
        handle.data.dtype,
        handle.data.shape,
        handle.data.tobytes(),
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", OPERATORS)
def test_each_pair_of_operands(name):
    import triton.language as tl

    from strideguard.triton import arithmetic, language

    with language.interpreted(), pytest.MonkeyPatch.context() as patch:
        function, slow = getattr(operator, name), set()
        pairs = itertools.product(operands(), repeat=2)
        pairs = [p for p in pairs if tl.tensor in map(type, p) and type(p[0]) is not tl.constexpr]
        with pytest.MonkeyPatch.context() as long_way:
            long_way.setattr(arithmetic, "_kind", lambda value: None)
            want = [outcome(function, *pair) for pair in pairs]
        for pair in pairs:
            outcome(function, *pair)
        init = tl.tensor.__init__
        patch.setattr(tl.tensor, "__init__", lambda *a: (slow.add(id(pair)), init(*a))[1])
        for pair, expected in zip(pairs, want, strict=True):
            assert outcome(function, *pair) == expected, [*map(str, pair)]
        results = {id(pair) for pair, each in zip(pairs, want, strict=True) if type(each) is tuple}
        assert results - slow
