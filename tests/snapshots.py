"""Comparable snapshots of a model and of torch's global state, to detect side effects."""

import warnings

import numpy as np
import torch

from ineq.cleanup import LOCK


def snapshot_model(model):
    def describe(value):
        if isinstance(value, torch.Tensor):
            grad = value.grad.tolist() if value.is_leaf and value.grad is not None else None
            return id(value), value.tolist(), value.dtype, value.requires_grad, grad
        if isinstance(value, dict):
            return {key: describe(item) for key, item in value.items()}
        return id(value)

    return [describe(vars(m)) for m in model.modules()], torch.get_rng_state().tolist()


def snapshot_torch_state():
    flags = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.backends.mkldnn.enabled
    mode_stack_depths = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    flags += LOCK._is_owned(), torch._C._is_torch_function_enabled()
    return (
        flags,
        mode_stack_depths,
        torch.is_inference_mode_enabled(),
        np.geterr(),
        list(warnings.filters),
    )
