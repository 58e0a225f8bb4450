"""Two storages can hold the same memory, if one has borrowed it: from NumPy, a buffer or DLPack.

Such a storage cannot be resized, which is the quick way to rule it out.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

import torch
from torch import UntypedStorage

_META = torch.device("meta")
_is_resizable = UntypedStorage.resizable


def any_is_borrowed(storages: Iterable[UntypedStorage]) -> bool:
    return not all(map(_is_resizable, storages))


def joined(storages: Collection[UntypedStorage]) -> list[list[UntypedStorage]]:
    """Of distinct storages, the groups that overlap, each in the order of their addresses."""
    if all(map(_is_resizable, storages)):
        return []
    groups: list[list[UntypedStorage]] = []
    end = 0
    real = (each for each in storages if each.nbytes() and each.device != _META)
    for storage in sorted(real, key=UntypedStorage.data_ptr):
        if (start := storage.data_ptr()) >= end:
            groups.append([])
        groups[-1].append(storage)
        end = max(end, start + storage.nbytes())
    return [group for group in groups if len(group) > 1]
