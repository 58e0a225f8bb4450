"""Compiles for an H100 that is not there: as far as the generated source, on fake tensors."""

import types
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, config, scheduler
from torch._inductor.fx_passes import pad_mm
from torch._inductor.graph import GraphLowering
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _triton

from strideguard.patches._strides.formats import channels_last_order
from strideguard.patches._strides.layouts import dense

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


def source_of(fn, inputs, **settings):
    """The code that Inductor generates for `fn`, after all of its passes."""

    def stop_after_codegen(graph):
        raise _Generated(graph.codegen()[0].value)

    mode = inputs[-1].fake_mode
    settings = {"fx_graph_cache": False, "compile_threads": 1, **settings}
    with (
        an_h100(),
        config.patch(settings),
        torch._functorch.config.patch(enable_autograd_cache=False),
        mock.patch.object(GraphLowering, "compile_to_module", stop_after_codegen),
        torch._guards.tracing(torch._guards.TracingContext(mode)),
        torch.no_grad(),
    ):
        with mode:
            graph = make_fx(lambda *args: (fn(*args),))(*inputs)
        try:
            compile_fx.compile_fx(graph, inputs)
        except _Generated as done:
            return done.args[0]
    raise AssertionError("Inductor generated no code")
