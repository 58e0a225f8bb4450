"""What torch decides for CUDA tensors, checked without a device."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

import strideguard
from strideguard.base.formats import channels_last_order
from strideguard.base.layouts import lies_in
from tests.gpu_path.fake_cuda import Tensors, an_h100, built_for_sm_90, source_of, sources_of
from tests.support import allocations, assert_expected_inline

pytestmark = [pytest.mark.cuda_build, pytest.mark.triton, pytest.mark.short]

# The input's shape, the weight's, and other options.
CONVOLUTIONS = {
    "cudnn": ((8, 8, 8, 8), (4, 8, 3, 3), {}),
    "half": ((8, 8, 8, 8), (4, 8, 3, 3), {"dtype": torch.float16}),
    "float64": ((8, 8, 8, 8), (4, 8, 3, 3), {"dtype": torch.float64}),
    "transposed": ((8, 8, 8, 8), (8, 4, 3, 3), {"transposed": True}),
    "depthwise": ((8, 8, 8, 8), (8, 1, 3, 3), {"groups": 8}),
    "1x1": ((8, 8, 8, 8), (4, 8, 1, 1), {}),
    "one_channel": ((8, 1, 8, 8), (4, 1, 3, 3), {}),
    "3d": ((8, 8, 8, 8, 8), (4, 8, 3, 3, 3), {}),
}


@pytest.mark.parametrize("unknown", [0, -1], ids=["batch", "width"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_an_unbacked_size_gets_the_format_of_torchs_backend(name, unknown):
    shape, kernel, options = CONVOLUTIONS[name]
    rank, dtype = len(shape) - 2, options.get("dtype", torch.float32)
    geometry = (
        [1] * rank,
        [0] * rank,
        [1] * rank,
        options.get("transposed", False),
        [0] * rank,
        options.get("groups", 1),
    )
    formats = set()
    for x_last, weight_last in [(False, False), (True, False), (False, True)]:
        make = Tensors()
        x, weight = (
            make(*shape, last=x_last, dtype=dtype),
            make(*kernel, last=weight_last, dtype=dtype),
        )
        sizes = list(shape)
        sizes[unknown] = make.unbacked()
        with an_h100(), make.mode:
            backend = torch._C._select_conv_backend(x, weight, None, *geometry)
            expected = torch._C._conv_determine_backend_memory_format(x, weight, backend)
            result = torch.convolution(
                make(*sizes, last=x_last, dtype=dtype), weight, None, *geometry
            )
        assert backend.name.startswith(("Cudnn", "CudaDepthwise"))
        contiguous = expected == torch.contiguous_format
        assert lies_in(result, range(rank + 2) if contiguous else channels_last_order(rank + 2))
        formats.add(expected)
    assert len(formats) == 1 if name == "float64" else torch.contiguous_format in formats


def masked_convolution():
    def fn(x, keep, weight, bias):
        rows = torch.ops.aten.index(x, [keep])
        return torch.ops.aten.add(F.conv2d(rows, weight, bias), 1).flip(1)

    make = Tensors()
    return fn, [
        make(6, 8, 9, 9, last=True),
        make(6, dtype=torch.bool),
        make(16, 8, 3, 3, last=True),
        make(16),
    ]


def test_the_bias_is_split_off_and_channels_last_is_kept_and_held():
    source = source_of(*masked_convolution())
    assert re.search(r"extern_kernels.convolution\(.*bias=None\)\n.*_strideguard_conform\(", source)
    assert_expected_inline(allocations(source), """(u, 16, 7, 7), (784, 1, 112, 16)""")


def test_a_1x1_convolution_of_a_dynamic_batch_is_a_matmul_without_a_copy():
    make = Tensors()
    batch = make.dynamic(4)
    inputs = [batch, make(batch, 8, 9, 9, last=True), make(16, 8, 1, 1)]
    source = source_of(lambda _, x, weight: F.conv2d(x, weight).relu(), inputs, conv_1x1_as_mm=True)
    assert "extern_kernels.mm(" in source
    assert_expected_inline(allocations(source), """(81*s, 16), (16, 1)""")


def padded_batch(**settings):
    make = Tensors()
    batch = make.dynamic(4)
    return source_of(lambda _, x: x + 1, [batch, make(batch, 50, 1025)], **settings)


def test_a_dynamic_batch_is_padded_only_under_pad_outputs():
    assert_expected_inline(
        allocations(padded_batch(pad_outputs=True)), """(s, 50, 1025), (52800, 1056, 1)"""
    )
    assert_expected_inline(allocations(padded_batch()), """(s, 50, 1025), (51250, 1025, 1)""")


def test_a_returned_product_is_held_once_with_eagers_strides():
    make = Tensors()
    inputs = [make(64, 64, dtype=torch.half), make(64, 1029, dtype=torch.half)]
    source = source_of(lambda a, b: a @ b, inputs, force_shape_pad=True)
    assert allocations(source) == "(64, 1029), (1029, 1)"


def test_a_product_that_is_not_returned_is_still_padded():
    make = Tensors()
    inputs = [make(64, 64, dtype=torch.half), make(64, 1029, dtype=torch.half)]
    source = source_of(lambda a, b: (a @ b).softmax(-1), inputs, force_shape_pad=True)
    assert "(64, 1032)" in allocations(source)


def test_returned_logits_are_held_once():
    make = Tensors()
    inputs = [make(4, 32, 64, dtype=torch.half), make(50257, 64, dtype=torch.half)]
    source = source_of(F.linear, inputs, force_shape_pad=True)
    assert allocations(source) == "(128, 50257), (50257, 1)" and "triton_poi" not in source


def test_stock_torch_promises_contiguous_for_the_same_convolution():
    with strideguard.disabled():
        fn, inputs = masked_convolution()
        with an_h100(), inputs[0].fake_mode:
            assert lies_in(fn(*inputs), range(4))


@pytest.mark.parametrize("program", ["convolution", "padding"])
def test_the_generated_kernels_compile_for_sm_90(program, tmp_path):
    source = (
        source_of(*masked_convolution())
        if program == "convolution"
        else padded_batch(pad_outputs=True)
    )
    kernels = list(built_for_sm_90(source, tmp_path))
    assert kernels and all(each.asm["cubin"] and "sm_90" in each.asm["ptx"] for each in kernels)


NORMS = {
    "batch_training": lambda y, b: F.batch_norm(y, b, b, b, b, training=True),
    "batch_eval": lambda y, b: F.batch_norm(y, b, b, b, b),
    "instance": lambda y, b: F.instance_norm(y, weight=b, bias=b),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_traces_on_a_batch_with_no_upper_bound(name):
    def trace():
        make = Tensors()
        torch._check((kept := make.unbacked()) >= 2)
        y, b = make(kept, 8, 6, 6), make(8)
        with an_h100(), make.mode, enable_python_dispatcher(), torch.no_grad():
            return NORMS[name](y, b).shape[1:]

    assert trace() == (8, 6, 6)
    with strideguard.disabled(), pytest.raises(GuardOnDataDependentSymNode):
        trace()


def test_the_programs_own_question_about_such_a_limit_is_not_guessed():
    with pytest.raises(GuardOnDataDependentSymNode):
        bool(Tensors().unbacked() <= 65535)


@pytest.mark.parametrize(
    ("fn", "needs_its_memory"),
    [
        (lambda x: x.as_strided((3, 4), (16, 1), 0) + 1, True),
        (lambda x: x.as_strided((3, 12), (16, 1)) + 1, True),
        (lambda x: x.as_strided_scatter(x[:1, :2], (1, 2), (16, 1)), True),
        (lambda x: x.as_strided((2, 4), (16, 2)) + 1, False),
        (lambda x: x.unfold(1, 4, 2) + 1, False),
        (lambda x: x.as_strided_scatter(x[:1, :2], (1, 2), (16, 1)) + 1, False),
    ],
    ids=["before", "gaps", "returned_scatter", "inside", "unfold", "scatter_inside"],
)
def test_an_input_is_not_copied_if_a_window_sees_more_than_its_elements(fn, needs_its_memory):
    whole = Tensors()(6, 16)
    with an_h100(), whole.fake_mode:
        x = whole.as_strided((4, 8), (16, 1), 16)
    ((source, graph),) = sources_of(fn, [x])
    assert bool(graph.disable_cudagraphs_reason) == needs_its_memory
    assert list(graph.inputs_to_check) == ([] if needs_its_memory else [0])
    assert bool(graph.unaligned_buffers) == needs_its_memory
    assert not (needs_its_memory and "copy_if_misaligned(" in source)
