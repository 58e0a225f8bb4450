"""Triton kernels as a user would write them."""

import torch
import triton
import triton.language as tl


@triton.jit
def double_kernel(x, out, count, BLOCK: tl.constexpr):
    """Right for a contiguous tensor, which is what its callers hand it in eager."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + index, mask=index < count)
    tl.store(out + index, values * 2, mask=index < count)


_configs = [triton.Config({"BLOCK": size}) for size in (512, 1024)]
autotuned_kernel = triton.autotune(_configs, key=["count"])(double_kernel)


def _double(kernel, x, **options):
    out, count = x.new_empty(x.shape), x.numel()
    kernel[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, out, count, **options)
    return out


def double_jit(x):
    return _double(double_kernel, x, BLOCK=512)


def double_autotuned(x):
    return _double(autotuned_kernel, x)


@torch.library.triton_op("test_kernels::double", mutates_args=())
def double_triton_op(x: torch.Tensor) -> torch.Tensor:
    return _double(torch.library.wrap_triton(double_kernel), x, BLOCK=512)


@triton.jit
def scale_rows_kernel(x, out, row_stride, width, BLOCK: tl.constexpr):
    """The planted bug: it honours the stride of rows, and takes that of columns to be 1."""
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * row_stride + columns, mask=columns < width)
    tl.store(out + row * width + columns, values * (row + 1), mask=columns < width)


def scale_rows(x, kernel=scale_rows_kernel):
    out = x.new_empty(x.shape)
    kernel[(x.size(0),)](x, out, x.stride(0), x.size(1), BLOCK=8)
    return out


@torch.library.triton_op("test_kernels::scale_rows", mutates_args=())
def scale_rows_op(x: torch.Tensor) -> torch.Tensor:
    return scale_rows(x, torch.library.wrap_triton(scale_rows_kernel))


class Sound(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return double_jit(x.contiguous())

    @staticmethod
    def backward(ctx, grad):
        return double_jit(grad.contiguous())


class BlindForward(Sound):
    @staticmethod
    def forward(ctx, x):
        return double_jit(x)


class BlindBackward(torch.autograd.Function):
    """Only its backward launches a kernel."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return double_jit(grad)


class BlindLoss(torch.autograd.Function):
    """Its gradient is made in forward, and scaled blindly unless the incoming one is 1."""

    @staticmethod
    def forward(ctx, x):
        double_jit(x.contiguous())
        ctx.save_for_backward(x.detach().clone())
        return (x * x).sum() / 2

    @staticmethod
    def backward(ctx, grad):
        (saved,) = ctx.saved_tensors
        return saved if grad == 1 else double_jit(saved) * grad / 2
