"""The format of a grouped convolution that ATen computes one group at a time.

The fake picks it from the whole operands. But a group of one value has no format to pass on.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...base.examples import example
from ...base.formats import channels_last_order, passes_on_channels_last
from ...base.layouts import lies_in

_OPTIONS = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")


def _is_channels_last(weight: Tensor) -> bool:
    """Once ATen has asked for it in that format."""
    converted = not lies_in(weight, channels_last_order(weight.dim()))
    return converted or passes_on_channels_last(weight)


def is_made_contiguous(named: dict[str, Any], result: Tensor) -> bool:
    """Whether the forward call with these arguments is such a case."""
    x, weight, (groups,) = named["input"], named["weight"], example([named["groups"]])
    if groups == 1 or x.device.type != "cpu":
        return False

    def has_one_value_a_group(tensor: Tensor) -> bool:
        return example(tensor.shape[1:]) == [groups] + [1] * (tensor.dim() - 2)

    copied = example(x.shape)[0] > 1  # the slice of one image keeps its strides, and its format
    from_neither = copied and has_one_value_a_group(x) and not _is_channels_last(weight)
    if not (from_neither or has_one_value_a_group(result)):
        return False
    options = {key: named[key] for key in _OPTIONS}
    backend = torch._C._select_conv_backend(x, weight, bias=named["bias"], **options)
    return backend.name.startswith("Slow")
