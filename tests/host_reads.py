"""Record the operations that make the host wait for a GPU. They can be counted on the CPU."""

import traceback
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

SYNCHRONIZING_KERNELS = {
    *("_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select"),
    *("_unique2", "unique_dim", "_linalg_eigh", "_linalg_svd", "_linalg_check_errors"),
}
INDEXING_KERNELS = {"index", "index_put", "index_put_"}


def describe_caller(name):
    frames = [frame for frame in traceback.extract_stack() if "/ineq/" in frame.filename]
    return f"{name} in {frames[-1].name}" if frames else name


class HostReadMode(TorchDispatchMode):
    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        name = kernel.overloadpacket.__name__
        indices = args[1] if name in INDEXING_KERNELS else ()
        has_mask = any(index is not None and index.dtype == torch.bool for index in indices)
        if name in SYNCHRONIZING_KERNELS or has_mask:
            self.reads.append(describe_caller(name))
        return kernel(*args, **(kwargs or {}))


@contextmanager
def record_host_reads():
    """Yield a list that receives a description of each host read."""
    reads = []

    def wrap_method(name):
        method = getattr(torch.Tensor, name)

        def run(*args, **kwargs):
            reads.append(describe_caller(name))
            return method(*args, **kwargs)

        return patch.object(torch.Tensor, name, run)

    with ExitStack() as stack:
        stack.enter_context(wrap_method("tolist"))
        stack.enter_context(wrap_method("numpy"))
        stack.enter_context(HostReadMode(reads))
        yield reads
