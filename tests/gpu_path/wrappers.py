"""A small library of plain functions over Triton kernels. `SOUND` switches its faults off."""

import dataclasses
import functools

import torch
import triton
import triton.language as tl

SOUND = False


@triton.jit
def negate_kernel(x, y, x_row, y_row, WIDE: tl.constexpr, N: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, N)
    if WIDE:
        row = row.to(tl.int64)
    tl.store(y + row * y_row + at, -tl.load(x + row * x_row + at))


def _negate(x, y, rows=None, wide=True):
    assert x.stride(1) == y.stride(1) == 1
    negate_kernel[(len(x),)](x, y, *(rows or (x.stride(0), y.stride(0))), wide, x.size(1))
    return y


def logged(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        return function(*args, **kwargs)

    return call


@logged
def takes_rows_for_dense(x):
    return _negate(x, x.new_empty(x.shape), None if SOUND else (x.size(1),) * 2)


def shares_a_stride(x, *, out):
    _negate(x, out, None if SOUND else (x.stride(0),) * 2)


def loses_its_update(state):
    _negate(dense := state.contiguous(), dense)
    if SOUND:
        state.copy_(dense)


def uses_a_view_as_scratch(x):
    is_scratch = not (SOUND or x.is_contiguous())
    return _negate(x, x if is_scratch else x.new_empty(x.shape)).clone()


@dataclasses.dataclass
class Batch:
    rows: list[torch.Tensor]
    order: torch.Tensor


def gathers(batch):
    return takes_rows_for_dense(batch.rows[0])[batch.order]


class Cache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(8, 8))
        self.length = 0

    def forward(self, new):
        shares_a_stride(new.contiguous(), out=self.keys[self.length :][: len(new)])
        self.length += len(new)


def in_place_through_out(x, out):
    _negate(x, out)


def narrow(x):
    return _negate(x, x.new_empty(x.shape), wide=SOUND)


@torch.no_grad()
def steps(weights):
    for weight in weights:
        weight.add_(takes_rows_for_dense(weight.grad), alpha=weight.rate)


class Negate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return takes_rows_for_dense(x.contiguous())

    @staticmethod
    def backward(ctx, grad):
        return takes_rows_for_dense(grad)
