"""The functions that repro scripts are made of. Each is copied as text, and needs only torch."""

from typing import Any

import torch


def tensor(
    size: Any,
    stride: Any,
    offset: int,
    dtype: Any,
    device: str,
    data: Any,
    grad: bool = False,
    dynamic: Any = (),
    unbacked: Any = (),
    at: Any = None,
    length: int = 0,
) -> Any:
    """Builds a tensor.

    `data` is the storage, or its values `at` some places, or its length if any will do.
    """
    if isinstance(data, int):
        data = torch.randn(data, generator=torch.Generator().manual_seed(data))
    memory = torch.as_tensor(data, dtype=dtype, device=device)
    if at is not None:
        values, memory = memory, memory.new_zeros(length)
        memory[at] = values
    result = memory.new_empty(0).set_(memory.untyped_storage(), offset, size, stride)
    for dim in dynamic:
        torch._dynamo.maybe_mark_dynamic(result, dim)
    for dim in unbacked:
        torch._dynamo.decorators.mark_unbacked(result, dim)
    return result.requires_grad_(grad)


def assert_within(got: Any, want: Any, measure: str = "worst", allowed: Any = None) -> None:
    """Compares two lists of tensors. A distance is relative to the values of `want`."""
    for n, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"size or dtype of {n}"
        is_float = theirs.is_floating_point() or theirs.is_complex()
        rounding = 3 * torch.finfo(theirs.dtype).eps ** 0.5 if is_float else 0
        most = rounding if allowed is None else allowed
        got_, want_ = (t.detach().to(torch.complex128).flatten() for t in (ours, theirs))
        finite, small = want_.isfinite(), want_.abs() < 2**13
        torch.testing.assert_close(got_[~finite], want_[~finite], equal_nan=True)
        huge = finite & ~small  # masks, unless the other values are about as large
        is_masked = small.any() and (want_[huge].abs() >= 32 * want_[small].abs().max()).all()
        for part in (small, huge) if is_masked else (finite,):
            g, w, error = got_[part].abs(), want_[part].abs(), (got_ - want_)[part].abs()
            if error.any():
                rms = w.square().mean().sqrt()
                distance = {
                    "element": (error / (w + rms)).max(),
                    "worst": error.max() / (w.max() or 1),
                    "average": error.square().mean().sqrt() / (rms or 1),
                    "norm": (g.norm() / w.norm() - 1).abs(),
                    "share": error.ne(0).double().mean(),
                }[measure]
                assert distance <= most, f"tensor {n} is off by {distance:.3g}, over {most:.3g}"


def assert_alike(got: Any, want: Any, verdict: Any) -> None:
    """Compares results, inputs and gradients. A `verdict` has a kind, a measure and a distance."""
    for kind, ours, theirs in zip(("values", "mutation", "gradient"), got, want, strict=True):
        if not verdict or verdict[0] == kind:
            assert_within(ours, theirs, *(verdict or [kind])[1:])


def against_eager(
    fn: Any,
    calls: Any,
    dynamic: Any = None,
    config: Any = None,
    export: bool = False,
    backend: str = "inductor",
    fullgraph: bool = True,
    verdict: Any = None,
) -> None:
    from torch.utils._pytree import tree_leaves

    def observe(run: Any, args: Any) -> Any:
        torch.manual_seed(0)
        outputs = [t for t in tree_leaves(run(*args)) if isinstance(t, torch.Tensor)]
        inputs = [t for t in args if isinstance(t, torch.Tensor)]
        ends, leaves = ([t for t in ts if t.requires_grad] for ts in (outputs, inputs))
        seeds = [torch.empty_like(t).copy_(torch.randn(t.shape)) for t in ends]
        grads = torch.autograd.grad(ends, leaves, seeds, materialize_grads=True) if ends else ()
        strides = [[s for n, s in zip(t.shape, t.stride(), strict=True) if n > 1] for t in outputs]
        memory = [t.untyped_storage().data_ptr() for t in inputs + outputs if t.numel()]
        return (outputs, inputs, grads), strides, [memory.index(address) for address in memory]

    with torch._inductor.config.patch(config or {}):
        if export:
            body = {"forward": lambda self, *args: fn(*args)}
            module = (
                fn if isinstance(fn, torch.nn.Module) else type("M", (torch.nn.Module,), body)()
            )
            program = torch.export.export(module, calls()[0])
            package = torch._inductor.aoti_compile_and_package(program)
            compiled = torch._inductor.aoti_load_package(package)
        else:
            compiled = torch.compile(fn, fullgraph=fullgraph, dynamic=dynamic, backend=backend)
        for args, same_args in zip(calls(), calls(), strict=True):
            want, got = observe(fn, args), observe(compiled, same_args)
            assert_alike(got[0], want[0], verdict)
            assert got[1] == want[1], f"strides: compiled {got[1]}, eager {want[1]}"
            assert got[2] == want[2], f"shared memory: compiled {got[2]}, eager {want[2]}"


def against_fake(op: Any, args: Any, kwargs: Any) -> None:
    from torch._dispatch.python import enable_python_dispatcher
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv
    from torch.utils._pytree import tree_leaves, tree_map_only

    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    fake_args, fake_kwargs = tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs))
    with mode, enable_python_dispatcher():
        fakes = op(*fake_args, **fake_kwargs)
    for real, fake in zip(tree_leaves(op(*args, **kwargs)), tree_leaves(fakes), strict=True):
        if isinstance(real, torch.Tensor):
            kernel, promise = (f"{t.dtype} {t.shape} {t.stride()}" for t in (real, fake))
            assert kernel == promise, f"the kernel gives {kernel}, the fake {promise}"


def against_contiguous(
    op: Any, args: Any, kwargs: Any, gradients: Any = None, verdict: Any = None
) -> None:
    from torch.utils._pytree import tree_leaves, tree_map_only

    def dense(t: Any) -> Any:
        copy = t.detach().clone(memory_format=torch.contiguous_format)
        return copy.requires_grad_(t.requires_grad)

    def observe(args: Any, kwargs: Any, gradients: Any) -> Any:
        named = dict(zip((a.name for a in op._schema.arguments), args, strict=False), **kwargs)
        fixed: Any = [named.get(a.name) for a in op._schema.arguments if not a.alias_info]
        fixed = [t for t in tree_leaves(fixed) if isinstance(t, torch.Tensor)]
        before = [t.detach().clone() for t in fixed]
        results = [t for t in tree_leaves(op(*args, **kwargs)) if isinstance(t, torch.Tensor)]
        torch.testing.assert_close(fixed, before, msg="the op changed an argument", equal_nan=True)
        memory = {t.untyped_storage().data_ptr() for t in fixed if t.numel()}
        assert not any(t.untyped_storage().data_ptr() in memory for t in results), "an alias"
        inputs = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        ends, leaves = ([t for t in ts if t.requires_grad] for ts in (results, inputs))
        grads = gradients and torch.autograd.grad(ends, leaves, gradients, materialize_grads=True)
        return results, inputs, grads or ()

    want = observe(*tree_map_only(torch.Tensor, dense, (args, kwargs, gradients)))
    assert_alike(observe(args, kwargs, gradients), want, verdict)


def unpickled(data: bytes, tensors: Any) -> Any:
    """Builds an argument that is an object, around some of the tensors."""
    import io
    import pickle

    reader = type("Reader", (pickle.Unpickler,), {"persistent_load": lambda _, n: tensors[n]})
    return reader(io.BytesIO(data)).load()


def laid(t: Any, stride: Any, offset: int) -> Any:
    """Copies a tensor into a layout, with NaN around it. A stride of 0 repeats the first entry."""
    span = 1 + sum((size - 1) * step for size, step in zip(t.shape, stride, strict=True))
    memory = t.new_full([offset + max(span, t.numel())], torch.nan if t.is_floating_point() else 0)
    first = tuple(slice(None) if step else slice(1) for step in stride)
    result = memory.as_strided(t.shape, stride, offset)
    result[first] = t.detach()[first]
    return result.detach().requires_grad_(t.requires_grad)


def against_layouts(
    call: Any, tensors: Any, layouts: Any, gradients: Any = None, verdict: Any = None
) -> None:
    """Compares two calls on the same values. `layouts` has the second's strides and offsets."""
    from torch.utils._pytree import tree_leaves

    def observe(inputs: Any, gradients: Any) -> Any:
        torch.manual_seed(0)
        parts = [
            x if torch.is_tensor(x) else getattr(x, "__dict__", 0)
            for x in tree_leaves(call(inputs))
        ]
        results = list(filter(torch.is_tensor, tree_leaves(parts)))
        ends, leaves = ([t for t in ts if t.requires_grad] for ts in (results, inputs))
        results = [t.detach().clone() for t in results]  # backward may use their memory
        grads = gradients and torch.autograd.grad(ends, leaves, gradients, materialize_grads=True)
        return results, inputs, grads or ()

    usual, other = tensors(), tensors()
    for n, layout in layouts.items():
        other[n] = laid(other[n], *layout)
        usual[n] = laid(other[n], usual[n].stride(), usual[n].storage_offset())
    dense = [t.clone(memory_format=torch.contiguous_format) for t in gradients or ()]
    want = observe(usual, dense)
    assert_alike(observe(other, gradients), want, verdict)
