"""The catalogue of patches. It is read before torch is imported, so it imports none of them.

The patch "family.name" is the module of that name, with two functions: `install(edit)` says
what to wrap and which rules to hand to hooks, and `demo(device)` gives a small program that shows
the fault. A hook runs its rules in the order of this catalogue.
"""

from __future__ import annotations

import sys
from typing import NamedTuple

# A patch is applied when its stage, a module, has been imported. Eager users never import the
# last, which takes seconds. DYNAMO is for what every backend needs before its first compile.
TORCH = "torch"
DYNAMO = "torch._dynamo"
COMPILER = "torch._inductor.compile_fx"

OLDEST = (2, 11)
NEWEST = (2, 16)


class Patch(NamedTuple):
    stage: str = COMPILER
    requires: tuple[str, ...] = ()
    broken_from: tuple[int, int] = OLDEST  # the first torch that has the fault
    fixed_in: tuple[int, int] | None = None  # the first after it that has not
    opt_in: bool = False  # applied only when asked for by its own name

    def needed_on(self, version: tuple[int, ...]) -> bool:
        return self.broken_from <= version and (self.fixed_in is None or version < self.fixed_in)


# Machinery that patches depend on; users do not select it. Some waits for the very module that it
# wraps, since importing that from another stage could meet a module that is half imported.
SUPPORT = {
    "_infra.frames": Patch(DYNAMO),
    "_infra.precompile": Patch("torch._dynamo.package"),
    "_infra.cache": Patch(),
    "_analysis.traced": Patch(),
    "_lowering.order": Patch(),
    "_restride.reinplaced": Patch(requires=("_analysis.traced",), broken_from=(2, 16)),
    "_restride.copies": Patch(TORCH),
    "_restride.early_write": Patch("torch._functorch._aot_autograd.graph_compile"),
    "alias._parts": Patch("torch._dynamo.backends.common"),
    "alias._inductor_parts": Patch(),
    "alias._recomputed": Patch("torch._functorch.partitioners"),
    "alias._merging": Patch("torch._functorch._aot_autograd.graph_compile"),
    "alias._assigned_state": Patch("torch.export._trace"),
    "alias._assigned_ties": Patch("torch.export._trace", ("alias._assigned_state",)),
    "alias._new_buffers": Patch("torch.export._trace"),
    "aten._fresh_inputs": Patch("torch._functorch._aot_autograd.graph_capture_wrappers"),
    "conv._attention": Patch(TORCH, fixed_in=(2, 15)),
    "conv._pooled_size": Patch(TORCH, fixed_in=(2, 13)),
    "view._difference_loops": Patch(fixed_in=(2, 13)),
    "view._exported_contiguous": Patch("torch.export._trace"),
    "view._exported_windows": Patch("torch.export._trace"),
    "view._repeated_examples": Patch("torch.export._trace"),
    "view._update_times": Patch("torch.export._trace"),
    "view._decomposed_overlap": Patch("torch.export._unlift", ("view._update_times",)),
    "view._layout_breaks": Patch(DYNAMO),
    "view._scan_gradients": Patch(TORCH, fixed_in=(2, 13)),
    "_restride.removal": Patch(requires=("_analysis.traced",)),
}
ALWAYS = ("_infra.frames", "_infra.precompile", "_infra.cache")

_PINS = ("_analysis.traced", "_lowering.order", "_restride.reinplaced")
_VIEWS = ("view.freeze", "view.as_strided", "view.dtype", "view.control_flow", "view.outputs")
# Making one op's traced strides right can make two branches, or a loop's carry, disagree.
_RETRACE = ("view.branches", "view.carries")
_RESTRIDE = (
    "_restride.copies",
    "_restride.early_write",
    "_restride.removal",
    "aten.results",
    *_RETRACE,
)
_CONTROL = ("view.control_flow", "view._layout_breaks")
_EXPORT = (
    "view._exported_contiguous",
    "view._exported_windows",
    "view._decomposed_overlap",
    "view._repeated_examples",
)
_PARTS = ("alias._parts", "alias._inductor_parts")

PATCHES = {
    "conv.lowering": Patch(requires=("_lowering.order",)),
    "conv.followers": Patch(TORCH, ("_lowering.order", *_RETRACE)),
    "conv.format": Patch(TORCH, ("conv.lowering", "conv.followers", "view.outputs")),
    "conv.matmul": Patch(requires=("conv._attention",)),
    "conv.nonempty": Patch(DYNAMO),
    "conv.norms": Patch(DYNAMO, ("conv.nonempty",)),
    "conv.pools": Patch(requires=("conv.followers", "conv._pooled_size")),
    "view.freeze": Patch(fixed_in=(2, 15)),
    "view.reshape": Patch(broken_from=(2, 12), fixed_in=(2, 15)),
    "view.unfold": Patch(),
    "view.as_strided": Patch(requires=_PINS),
    "view.input_offset": Patch(DYNAMO, ("view.as_strided",)),
    "view.returned_offset": Patch(
        "torch._functorch.aot_autograd", ("aten.inplace",), fixed_in=(2, 14)
    ),
    "view.dtype": Patch(requires=_PINS),
    "view.control_flow": Patch(requires=_PINS),
    "view.branches": Patch(TORCH, _CONTROL),
    "view.carries": Patch(TORCH, (*_CONTROL, "view._scan_gradients")),
    "view.outputs": Patch(requires=_PINS),
    "view.overlap": Patch(),
    "view.identity": Patch(requires=("view.outputs",)),
    "view.tangents": Patch(broken_from=(2, 12)),
    "view.diagonal": Patch(),
    "view.indices": Patch(fixed_in=(2, 15)),
    "view.negated": Patch(),
    "view.exported_inputs": Patch(requires=_EXPORT),
    "view.differences": Patch(
        DYNAMO, ("aten.inplace", "view._difference_loops"), broken_from=(2, 13)
    ),
    "view.size_one": Patch(fixed_in=(2, 15)),
    "view.branch_sizes": Patch(requires=("_lowering.order",), fixed_in=(2, 14)),
    "view.input_shape": Patch(DYNAMO, fixed_in=(2, 16)),
    "view.stale_shape": Patch(DYNAMO),
    "view.window_gradient": Patch(DYNAMO),
    "view.offset_gradient": Patch(DYNAMO, ("aten.surroundings", "view.as_strided")),
    "view.masked_gradient": Patch(DYNAMO, ("view.as_strided",)),
    "view.merged_dims": Patch(DYNAMO),
    "view.nested_slices": Patch(broken_from=(2, 12)),
    "view.empty_scatter": Patch(DYNAMO),
    "view.turned": Patch(DYNAMO),
    "view.inference": Patch(DYNAMO),
    "view.returned_scatter": Patch(DYNAMO, ("aten.surroundings", "view.as_strided")),
    "view.saved_strides": Patch(fixed_in=(2, 15)),
    "view.duals": Patch(DYNAMO, ("aten.inplace", "view.input_offset")),
    "ops.offsets": Patch(requires=("alias.whole_copy",)),
    "ops.mutation": Patch(requires=("view.as_strided",)),
    "ops.sliced_base": Patch(DYNAMO),
    "ops.early_copy": Patch(),
    "ops.effects": Patch(requires=("_analysis.traced",)),
    "ops.fallbacks": Patch(requires=("_analysis.traced", "aten.results")),
    "ops.wrong_fake": Patch(),
    "ops.assumed": Patch(requires=("_analysis.traced",)),
    "ops.attention": Patch(fixed_in=(2, 15)),
    "ops.unseen_update": Patch(TORCH),
    "padding.threshold": Patch(requires=_VIEWS),
    "padding.backward": Patch(requires=_PINS, fixed_in=(2, 15)),
    "padding.dynamic_batch": Patch(requires=_VIEWS),
    "padding.intermediates": Patch(requires=("padding.dynamic_batch",), opt_in=True),
    "aten.results": Patch(),
    "aten.rules": Patch(TORCH, _RESTRIDE),
    "aten.inplace": Patch(TORCH, (*_RESTRIDE, "aten._fresh_inputs")),
    "aten.tiled_add": Patch(fixed_in=(2, 14)),
    "aten.unfold_write": Patch(TORCH, ("aten.inplace", "view.input_offset")),
    "aten.surroundings": Patch(TORCH, ("aten.unfold_write", "aten.inplace")),
    "aten.view_copy": Patch(TORCH),
    "alias.self_read": Patch(),
    "alias.old_values": Patch(requires=("alias._recomputed",)),
    "alias.late_read": Patch(fixed_in=(2, 14)),
    "alias.snapshots": Patch(requires=("_analysis.traced",)),
    "alias.results": Patch(requires=("alias.old_values",)),
    "alias.whole_copy": Patch(fixed_in=(2, 15)),
    "alias.donation": Patch(),
    "alias.inputs": Patch(DYNAMO, ("view.input_offset", "alias._merging", *_PARTS)),
    "alias.outer_write": Patch(DYNAMO, ("view.input_offset", "aten.surroundings", *_PARTS)),
    "alias.returned_views": Patch("torch._functorch._aot_autograd.graph_compile"),
    "alias.returned_window": Patch(DYNAMO, _PARTS),
    "alias.pieces": Patch(DYNAMO),
    "alias.dropout": Patch(DYNAMO, fixed_in=(2, 14)),
    "alias.unsafe_views": Patch(DYNAMO),
    "alias.dirty": Patch(DYNAMO, broken_from=(2, 13)),
    "alias.numpy_copies": Patch("torch._numpy"),
    "alias.foreach": Patch(DYNAMO),
    "alias.broadcast": Patch(TORCH, ("aten.inplace",)),
    "alias.repeated": Patch(fixed_in=(2, 14)),
    "alias.set_data": Patch(requires=("alias.old_values",), fixed_in=(2, 14)),
    "alias.saved": Patch(DYNAMO),
    "alias.old_views": Patch(DYNAMO, _PARTS),
    "alias.set_view": Patch(DYNAMO, _PARTS),
    "alias.tied_state": Patch(
        requires=("alias.exported_data", "aten.surroundings", "view.as_strided")
    ),
    "alias.exported_data": Patch(DYNAMO, ("alias._assigned_ties", "alias._new_buffers")),
    "alias.backward_write": Patch(DYNAMO),
    "alias.loop_results": Patch(broken_from=(2, 15)),
    "alias.loop_updates": Patch(broken_from=(2, 13), fixed_in=(2, 15)),
    "alias.loop_operands": Patch(DYNAMO),
    "alias.maybe_view": Patch(DYNAMO, _PARTS),
    "alias.subclass_views": Patch(DYNAMO, _PARTS),
    "alias.twins": Patch(fixed_in=(2, 15)),
}

FAMILIES = tuple(dict.fromkeys(name.partition(".")[0] for name in PATCHES))

# What is applied, or will be once its stage comes. The registry writes it, and cache keys read it.
CHOSEN: set[str] = set()


def torch_version() -> tuple[int, int]:
    major, minor = sys.modules["torch"].__version__.split(".")[:2]
    return int(major), int(minor)
