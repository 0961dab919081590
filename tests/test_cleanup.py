"""`CleanupStack`."""

from types import SimpleNamespace

import pytest
import torch

from ineq.cleanup import CleanupStack


def test_callbacks_run_in_reverse_order_after_an_exception():
    calls = []
    with pytest.raises(KeyError), CleanupStack() as cleanup:
        cleanup.callback(calls.append, "first")
        cleanup.callback(calls.append, "second")
        raise KeyError
    assert calls == ["second", "first"]


def test_patch_restores_existing_and_missing_attributes():
    owner = SimpleNamespace(existing=1)
    with CleanupStack() as cleanup:
        cleanup.patch([(owner, "existing", 2), (owner, "missing", 3), (owner, "existing", 4)])
        assert vars(owner) == {"existing": 4, "missing": 3}
    assert vars(owner) == {"existing": 1}


def test_outer_stack_exits_an_inner_stack_that_was_left_open():
    owner = SimpleNamespace()
    with CleanupStack():
        CleanupStack().__enter__().patch([(owner, "name", 1)])
    assert vars(owner) == {}


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_grad_mode_is_restored(context):
    with context():
        with CleanupStack() as cleanup:
            cleanup.enable_grad()
            assert (torch.ones(1, requires_grad=True) * 2).requires_grad
        assert not torch.is_grad_enabled()
        assert torch.is_inference_mode_enabled() == (context is torch.inference_mode)
