"""Memory is compared by words only where every device can read them."""

import pytest
import torch

from strideguard.replay.observer import Observer
from strideguard.tensors.storage import memory_of, same_bytes


@pytest.mark.parametrize(
    ("start", "length", "unit"), [(0, 16, torch.int64), (4, 16, torch.uint8), (0, 12, torch.uint8)]
)
def test_only_whole_and_aligned_words_are_compared_as_words(start, length, unit, device):
    pool = torch.zeros(32, dtype=torch.uint8, device=device)
    now = memory_of(torch.from_dlpack(pool[start : start + length]))
    before, units = now.clone(), set()

    def on_call(op, args, kwargs):
        if op is torch.ops.aten.equal.default:
            units.add(args[0].dtype)
        return op(*args, **kwargs)

    with Observer(on_call):
        assert same_bytes(now, before)
        now[-1] = 1
        assert not same_bytes(before, now)
    assert units == {unit}
