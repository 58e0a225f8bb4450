"""Compiles for an H100 that is not there: as far as the generated source, on fake tensors."""

import re
import runpy
import types
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx, config, scheduler
from torch._inductor.fx_passes import pad_mm
from torch._inductor.graph import GraphLowering
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _triton

from strideguard.base.formats import channels_last_order
from strideguard.base.layouts import dense

H100 = types.SimpleNamespace(
    name="H100",
    gcnArchName="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)


class Tensors:
    """Makes fake CUDA tensors, and the sizes to make them with."""

    def __init__(self):
        self.mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)

    def dynamic(self, hint):
        env, source = self.mode.shape_env, torch._dynamo.source.ConstantSource("batch")
        return env.create_symintnode(env.create_symbol(hint, source, DimDynamic.DYNAMIC), hint=hint)

    def unbacked(self):
        with self.mode.shape_env.ignore_fresh_unbacked_symbols():
            size = self.mode.shape_env.create_unbacked_symint()
        torch._check(size >= 0)
        return size

    def __call__(self, *shape, last=False, dtype=torch.float32):
        order = channels_last_order(len(shape)) if last else range(len(shape))
        with self.mode:
            return torch.empty_strided(shape, dense(shape, order), dtype=dtype, device="cuda:0")


@contextmanager
def an_h100():
    answers = [
        (torch.cuda, "get_device_properties", H100),
        (torch.cuda, "get_device_capability", (9, 0)),
        (torch.cuda, "current_device", 0),
        (torch.cuda, "_exchange_device", 0),
        (torch.cuda, "_maybe_exchange_device", 0),
        (torch.cuda, "_lazy_init", None),
        (CudaInterface, "get_device_properties", H100),
        (CudaInterface.Worker, "get_device_properties", H100),
        (CudaInterface, "raise_if_triton_unavailable", None),
        (_triton, "triton_hash_with_backend", "none"),
        (scheduler, "has_triton", True),
        (pad_mm, "has_triton", True),
        (pad_mm, "has_triton_for_device", True),
        (pad_mm, "_pad_pass_measured", True),
    ]
    with ExitStack() as stack:
        for owner, name, answer in answers:
            if hasattr(owner, name):
                stack.enter_context(mock.patch.object(owner, name, mock.Mock(return_value=answer)))
        yield


class _Generated(BaseException):
    pass


def sources_of(fn, inputs, **settings):
    """The code that Inductor generates for `fn`, after all of its passes, with its graph.

    If an input requires a gradient, backward follows.
    """
    graphs = []

    def stop_after_codegen(graph):
        graphs.append((graph.codegen()[0].value, graph))
        raise _Generated

    def inner(*args, **kwargs):
        with suppress(_Generated):
            compile_fx.compile_fx_inner(*args, **kwargs)
        return make_boxed_func(lambda *_: None)

    mode = inputs[-1].fake_mode
    settings = {"fx_graph_cache": False, "compile_threads": 1, **settings}
    eagerly = {"enable_autograd_cache": False, "force_non_lazy_backward_lowering": True}
    with (
        an_h100(),
        config.patch(settings),
        torch._functorch.config.patch(eagerly),
        mock.patch.object(GraphLowering, "compile_to_module", stop_after_codegen),
        torch._guards.tracing(torch._guards.TracingContext(mode)),
        torch.set_grad_enabled(any(getattr(each, "requires_grad", False) for each in inputs)),
        torch.autograd.set_multithreading_enabled(False),
    ):
        with mode:
            graph = make_fx(lambda *args: (fn(*args),), pre_dispatch=torch.is_grad_enabled())(
                *inputs
            )
        compile_fx.compile_fx(graph, inputs, inner_compile=inner)
    return graphs


def source_of(fn, inputs, **settings):
    ((source, _),) = sources_of(fn, inputs, **settings)
    return source


def built_for_sm_90(source, folder):
    """Each Triton kernel of the generated code, compiled."""
    import triton
    from triton.backends.compiler import GPUTarget

    pattern = (
        r"'signature': (\{.*?\}).*?'constants': (\{.*?\}).*?(@triton.jit\ndef (\w+).*?)\n(?=\S)"
    )
    head = """import triton, triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_helpers import libdevice, math as tl_math
"""
    for signature, constants, code, name in re.findall(pattern, source, re.DOTALL):
        (folder / f"{name}.py").write_text(f"{head}{code}\n")
        kernel = runpy.run_path(str(folder / f"{name}.py"))[name]
        blocks = {arg: 32 for arg in kernel.arg_names if arg.endswith("BLOCK")}
        tree = triton.compiler.ASTSource(kernel, eval(signature), eval(constants) | blocks)
        yield triton.compile(tree, GPUTarget("cuda", 90, 32))
