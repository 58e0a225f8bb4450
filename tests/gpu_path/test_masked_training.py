"""A training step on a masked batch is lowered for an H100 that is not there, and builds."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from tests.gpu_path.fake_cuda import Tensors, built_for_sm_90, sources_of

pytestmark = [pytest.mark.cuda_build, pytest.mark.triton, pytest.mark.short]


def without_streams(outputs, grads, _keep, _create, inputs, *_, **__):
    """Autograd's engine asks the driver for streams. This calls the same nodes, latest first."""
    given, waiting = {}, set()

    def hand(node, n, grad):
        if node is not None and grad is not None:
            grad = grad.sum_to_size(node._input_metadata[n].shape)
            given[node, n] = given[node, n] + grad if (node, n) in given else grad
            waiting.update([node] if node.next_functions else [])

    for output, grad in zip(outputs, grads, strict=True):
        hand(output.grad_fn, output.output_nr, grad)
    while waiting:
        waiting.remove(node := max(waiting, key=lambda each: each._sequence_nr()))
        with torch.no_grad():
            results = node(*(given.get((node, n)) for n in range(len(node._input_metadata))))
            results = results if isinstance(results, tuple) else (results,)
            for edge, grad in zip(node.next_functions, results, strict=True):
                hand(*edge, grad)
    return tuple(given.get(get_gradient_edge(each)[:2]) for each in inputs)


def one_block():
    stem = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, nn.AdaptiveAvgPool2d(1)), lambda result: result


def resnet_50():
    transformers = pytest.importorskip("transformers")
    return transformers.ResNetModel(transformers.ResNetConfig()), lambda out: out.pooler_output


@pytest.mark.parametrize("build", [one_block, pytest.param(resnet_50, marks=pytest.mark.slow)])
def test_it_is_lowered_forward_and_backward_and_builds(build, tmp_path):
    (model, pooled), make = build(), Tensors()
    state = {
        name: make(*t.shape, last=t.dim() == 4, dtype=t.dtype).requires_grad_(t.requires_grad)
        for name, t in model.state_dict(keep_vars=True).items()
    }

    def fn(x, keep, *values):
        rows = torch.ops.aten.index(x, [keep])
        torch._check(rows.size(0) >= 1)
        given = dict(zip(state, values, strict=True))
        return pooled(torch.func.functional_call(model, given, rows))

    inputs = [make(6, 3, 64, 64, last=True), make(6, dtype=torch.bool), *state.values()]
    with mock.patch.object(torch.autograd, "_engine_run_backward", without_streams):
        # Folding constants would compute on the device.
        (forward, _), (backward, _) = sources_of(fn, inputs, joint_graph_constant_folding=False)
    convolutions = sum(isinstance(each, nn.Conv2d) for each in model.modules())
    assert forward.count("extern_kernels.convolution(") == convolutions
    assert backward.count("= torch.ops.aten.convolution_backward.default(") == convolutions
    for source in (forward, backward):
        built = [each for each in built_for_sm_90(source, tmp_path) if each.asm["cubin"]]
        assert len(built) == source.count("@triton.jit\ndef triton_") > 0
