"""Inputs that share memory but no storage: from NumPy, or through DLPack."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import strideguard
from strideguard.tensors.copies import Copier
from strideguard.tensors.variation import Variation
from tests.support import keeps_its_code


def step(target, source, *others):
    before = (source + 1).sum()
    target *= 2
    return source.sum() * target + before + sum(others)


def read_only(array):
    array.flags.writeable = False
    return array


def itself_through_dlpack(pool, n):
    own = pool[:6].clone()
    return own, torch.from_dlpack(own) if n < 6 else own + 1


KINDS = {
    "from_numpy": lambda pool, n: [torch.from_numpy(pool.numpy()[k : k + 6]) for k in (0, n)],
    "dlpack_read": lambda pool, n: (pool[:6], torch.from_dlpack(pool[n : n + 6])),
    "dlpack_written": lambda pool, n: (torch.from_dlpack(pool[:6]), pool[n : n + 6]),
    "itself": itself_through_dlpack,
    "arrays": lambda pool, n: (pool.numpy()[:6], pool.numpy()[n : n + 6]),
    "read_only": lambda pool, n: (pool.numpy()[:6], read_only(pool.numpy()[n : n + 6])),
}


def compiles(make, starts, others=0, backend="aot_eager"):
    """Asserts that each call does what eager does."""
    torch._dynamo.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(step, backend=counter, fullgraph=True)
    for n in starts:
        seen = []
        for run in (step, compiled):
            pool = torch.arange(48.0).sin()
            target, source = make(pool, n)
            result = run(target, source, *[target * 0 for _ in range(others)])
            seen.append([torch.as_tensor(result), pool])
        torch.testing.assert_close(seen[1], seen[0])
    return counter.frame_count


@pytest.mark.parametrize("others", [0, 9])
@pytest.mark.parametrize("kind", KINDS)
def test_they_may_come_to_overlap_at_any_offset(kind, others):
    assert compiles(KINDS[kind], (7, 3, 1, 9, 0, 5), others) == 2


@pytest.mark.short
@pytest.mark.parametrize("kind", ["from_numpy", "read_only"])
def test_they_may_overlap_at_first(kind):
    assert compiles(KINDS[kind], (3, 7, 2), backend="inductor") == 2


def test_columns_of_one_array_need_no_second_graph():
    def columns(pool, n):
        return [torch.from_numpy(pool.numpy().reshape(6, 8)[:, k]) for k in (0, n)]

    assert compiles(columns, (1, 2, 7)) == 1
    assert keeps_its_code("alias.inputs", step, columns(torch.ones(48), 1))


@pytest.mark.parametrize("widen", [None, torch.float64])
def test_their_copies_overlap_alike(widen):
    array = np.arange(9, dtype=np.float32)
    pair = torch.from_numpy(array[:6]), torch.from_numpy(array[3:])
    first, second = map(Copier(Variation(widen)).expecting(pair), pair)
    first.neg_()
    assert second.tolist() == [-3, -4, -5, 6, 7, 8] and array[3] == 3


@pytest.mark.parametrize("kind", ["from_numpy", "dlpack_read", "arrays"])
def test_a_watch_raises_no_alarm_over_them(kind):
    with strideguard.watch(on_fault="raise") as watched:
        compiles(KINDS[kind], (3, 2), backend="inductor")
    assert not watched.faults


def test_a_check_sees_the_overlap_that_stock_torch_misses():
    args = tuple(KINDS["from_numpy"](torch.arange(48.0), 3))
    assert strideguard.check(step, args, layouts="given").ok
    with strideguard.disabled():
        assert strideguard.check(step, args, layouts="given", raise_exception=False).faults
