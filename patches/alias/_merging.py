"""AOTAutograd merges inputs that may overlap, and passes their base in their place.

It errs on the side of overlap, and raises for inputs that it cannot merge. Those of them that have
no element in common, as the pages of two caches in one pool, are left as they are.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch._dynamo.utils import to_fake_tensor
from torch._guards import TracingContext, detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensor

from ...base import record
from ...base.edit import Edit, Function
from ._sharing import storage_of

_APART = "strideguard_apart"


def can_merge(fakes: Sequence[Tensor], real: Tensor, needs_grad: bool) -> bool:
    """Whether AOTAutograd takes these inputs, which lie in one storage, as views of one tensor."""
    bases = [x._base for x in fakes if x._base is not None]
    if any(type(x) is not FakeTensor or x.dtype != fakes[0].dtype for x in (*fakes, *bases)):
        return False
    if bases:
        same_base = all(x is bases[0] or x._base is bases[0] for x in fakes)
        return same_base and len({x.is_leaf for x in fakes}) == 1
    # It makes a base of their storage, which has neither a gradient nor a symbolic size, and
    # whose fake may have only the size that the first of them needs.
    is_static = not any(x._has_symbolic_sizes_strides for x in fakes)
    sizes = {x.untyped_storage().nbytes() for x in (fakes[0], real)} if is_static else ()
    return len(sizes) == 1 and not needs_grad


def leave_apart(examples: Iterable[Tensor]) -> None:
    """For this compile, the inputs in these tensors' storages. A guard has to keep them apart."""
    vars(TracingContext.get()).setdefault(_APART, []).extend(map(weakref.ref, examples))


def _overlapping(
    original: Function, aot_config: Any, fwd_inputs: Any, aliased_input_indices: Any
) -> set[int]:
    fake = fwd_inputs[aliased_input_indices[0]]
    for example in getattr(TracingContext.try_get(), _APART, ()):
        if storage_of(to_fake_tensor(example(), detect_fake_mode(fwd_inputs))) == storage_of(fake):
            record.note("alias.inputs", "inputs in one storage", "have no element in common")
            return set()
    return original(aot_config, fwd_inputs, aliased_input_indices)


def install(edit: Edit) -> None:
    from torch._functorch._aot_autograd import runtime_wrappers

    edit.wrap(runtime_wrappers, "compute_overlapping_inputs", _overlapping)
