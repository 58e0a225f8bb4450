"""What an error of torch's means. Most have no class of their own, so their texts are read here."""

from __future__ import annotations

import re
import traceback

import torch

# The CPU's allocator; the CUDA driver, also through Triton; cuBLAS, cuDNN and their kin.
_NO_MEMORY = re.compile("allocate memory|out of memory|_ALLOC(ATION)?_FAILED")
_CRASH = re.compile(r"CUDA (driver )?error|Triton Error \[CUDA\]|CUDNN_STATUS_EXECUTION_FAILED")
_ADVICE = re.compile(r"\n\n|This error most often|\(unhinted:")
_ALIAS = re.compile("must not also be an input|may not alias any inputs")
_WRONG_STRIDE = re.compile(r"stride (\d+)==\d+ at dim=(\d+)")
_DEVICE = re.compile(r"(?i)(?<![a-z])(cpu|cuda|gpu)s?(?![a-z])")


def brief(error: BaseException) -> str:
    """Returns the exception on one line, without torch's advice on how to debug it."""
    text = _ADVICE.split(str(error).strip())[0]
    return f"{type(error).__name__}: {' '.join(text.split())[:300]}".removesuffix(": ")


def is_out_of_memory(error: BaseException) -> bool:
    kinds = (MemoryError, torch.OutOfMemoryError)
    return isinstance(error, kinds) or bool(_NO_MEMORY.search(str(error)))


def is_crash(error: BaseException) -> bool:
    """Whether the device has failed, after which the process may have lost its CUDA context."""
    is_of_device = isinstance(error, torch.AcceleratorError) or _CRASH.search(str(error))
    return bool(is_of_device) and not is_out_of_memory(error)


def has_no_fake(error: BaseException) -> bool:
    """Whether a call on fake tensors failed because the op cannot be traced at all."""
    from torch._subclasses import fake_tensor

    kinds = (
        fake_tensor.UnsupportedOperatorException,
        fake_tensor.DataDependentOutputException,
        fake_tensor.DynamicOutputShapeException,
    )
    return isinstance(error, kinds) or "no fake impl" in str(error)


def is_undeclared_alias(error: BaseException) -> bool:
    """Whether `custom_op` has found that its kernel returns an argument, or a view of one."""
    return bool(_ALIAS.search(str(error)))


def ends_a_recompute(error: BaseException) -> bool:
    """Whether it is `checkpoint`'s way to stop a forward once it has all that backward needs."""
    return type(error).__module__ == "torch.utils.checkpoint"


def real_strides(error: BaseException | None) -> dict[int, int]:
    """Returns, by dimension, the strides that a stride assertion of compiled code has refused."""
    return {int(dim): int(stride) for stride, dim in _WRONG_STRIDE.findall(str(error))}


def names_a_device(error: BaseException) -> bool:
    """Whether torch or a library complains of the device. A test's own `assert` does not count."""
    if not isinstance(error, (RuntimeError, ValueError, AssertionError)):
        return False
    text = str(error).strip().partition("\n")[0]
    if not text and (frames := traceback.extract_tb(error.__traceback__)):  # a library's `assert`
        return "device.type" in (frames[-1].line or "")
    return not text.startswith("assert ") and bool(_DEVICE.search(text))
