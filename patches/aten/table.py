"""Which rule each op follows, for the ops whose fake does not. `strideguard ops` finds them."""

from __future__ import annotations

from .layouts import Rule, contiguous, dense_or_suggested, follows, suggested

# One piece of ATen's source allocates the result for CPU and CUDA alike: a structured meta, or a
# kernel that both share. A test holds this list to native_functions.yaml.
ANY_DEVICE: dict[str, Rule] = {
    "_log_softmax_backward_data": contiguous,
    "copysign.Tensor": follows(),
    "div.Tensor_mode": follows(),
    "floor_divide": follows(),
    "fmax": follows(),
    "fmin": follows(),
    "hardswish_backward": follows(),
    "hardtanh_backward": follows(),
    "heaviside": follows(),
    "huber_loss_backward": contiguous,
    "logaddexp": follows(),
    "logaddexp2": follows(),
    "logical_and": follows(),
    "logical_or": follows(),
    "logical_xor": follows(),
    "logit_backward": follows(),
    "mse_loss_backward": contiguous,
    "pow.Scalar": contiguous,
    "smooth_l1_loss_backward": contiguous,
    "softshrink_backward": follows(),
    "special_xlog1py": follows(),
    "xlogy.Tensor": follows(),
}

# Seen on a CPU, where these ops have a kernel of their own.
CPU_ONLY: dict[str, Rule] = {
    "_batch_norm_no_update": dense_or_suggested(0),
    "_batch_norm_with_update": dense_or_suggested(0),
    "_batch_norm_with_update_functional": dense_or_suggested(0),
    "_native_batch_norm_legit": dense_or_suggested(0),
    "_native_batch_norm_legit.no_stats": dense_or_suggested(0),
    "_native_batch_norm_legit_functional": dense_or_suggested(0),
    "_native_batch_norm_legit_no_training": dense_or_suggested(0),
    "_upsample_nearest_exact1d": contiguous,
    "_upsample_nearest_exact1d.vec": contiguous,
    "_upsample_nearest_exact3d": suggested(0),
    "_upsample_nearest_exact3d.vec": suggested(0),
    "batch_norm_backward": suggested(1),
    "binary_cross_entropy": follows(0),
    "binary_cross_entropy_backward": follows(1),
    "channel_shuffle": suggested(0),
    "glu_backward": contiguous,
    "log_sigmoid_forward": contiguous,
    "max_unpool2d": suggested(0),
    "native_batch_norm": dense_or_suggested(0),
    "native_batch_norm_backward": suggested(1),
    "native_dropout_backward": follows(),
    "native_layer_norm_backward": contiguous,
    "nll_loss2d_forward": contiguous,
    "normal.Tensor_Tensor": contiguous,
    "quantize_per_tensor": suggested(0),
    "reflection_pad2d": suggested(0),
    "reflection_pad2d_backward": suggested(1),
    "reflection_pad3d": suggested(0),
    "reflection_pad3d_backward": suggested(1),
    "replication_pad2d": suggested(0),
    "replication_pad2d_backward": suggested(1),
    "replication_pad3d": suggested(0),
    "replication_pad3d_backward": suggested(1),
    "upsample_nearest1d": contiguous,
    "upsample_nearest1d.vec": contiguous,
    "upsample_nearest3d": suggested(0),
    "upsample_nearest3d.vec": suggested(0),
}
