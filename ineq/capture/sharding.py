"""ineq's own backward passes through a model under FSDP2's `fully_shard`.

FSDP gathers a module's weights when a backward pass reaches its output. At its input, FSDP frees
them and reduces their gradients. Only the user's `backward()` may do the latter.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from threading import get_ident
from typing import Any

from torch import Tensor, nn

from ineq import autograd_nodes, torch_private
from ineq.autograd_nodes import Node
from ineq.cleanup import CleanupStack
from ineq.errors import IneqError


@dataclass(frozen=True, eq=False)
class Sharding:
    """The FSDP modules that contain a part of a model, and all those inside them."""

    states: list[Any]  # One for each call of `fully_shard`, in the same order on every rank.
    thread: int = field(default_factory=get_ident)

    @cached_property
    def groups(self) -> list[Any]:
        """FSDP gathers, frees and reduces the parameters of a group together."""
        return [group for state in self.states for group in torch_private.get_fsdp_groups(state)]

    @property
    def is_local(self) -> bool:
        """Whether the model runs without communication, as it does after `gather_weights`."""
        is_gathered = all(group.is_unsharded for group in self.groups)
        return is_gathered and all(map(torch_private.is_fsdp_in_backward, self.states))

    def suspend_reduction(self, cleanup: CleanupStack) -> None:
        """Until `cleanup` exits, `autograd.grad` reduces no gradient and ends no FSDP iteration.

        A sharded group is gathered while a pass is inside its module, so every rank must run the
        same passes, with no `create_graph`. Each group ends sharded or gathered as it is now.
        """
        for group in self.groups:
            if not group.is_unsharded:
                cleanup.callback(_reshard, group)
        for state in self.states:
            torch_private.save_fsdp_iteration(state, cleanup.callback)
        for group in self.groups:
            release = partial(torch_private.release_fsdp_group, group)
            cleanup.patch([(group, "post_backward", _skip if group.is_unsharded else release)])

    def suspend_communication(self, cleanup: CleanupStack) -> None:
        """For the backward passes of a guard, which other ranks may have cached or not need."""
        self.suspend_reduction(cleanup)
        cleanup.patch((g, "unshard", _refuse_gather) for g in self.groups if not g.is_unsharded)

    def gather_weights(self, cleanup: CleanupStack) -> None:
        """Gather all weights until `cleanup` exits. Every rank must call this.

        Forward and backward passes then do not communicate, so ranks may run different guards.
        """
        self.use_one_thread(cleanup)
        self.suspend_reduction(cleanup)
        _unshard(self.groups)
        cleanup.patch((group, "post_backward", _skip) for group in self.groups)
        for state in self.states:
            torch_private.mark_fsdp_in_backward(state)

    def use_one_thread(self, cleanup: CleanupStack) -> None:
        """FSDP relies on `backward()` visiting nodes by descending sequence number.

        Each thread has its own counter, so a node that another one creates, such as a GPU's
        autograd thread, could run after the reduction of the gradient that it adds to.
        """
        if get_ident() != self.thread:
            raise IneqError(
                "Under FSDP, a penalty from another thread would lose a part of its gradient. "
                "Call ineq.record, the model and step.penalty in the same thread."
            )
        cleanup.use_one_autograd_thread()

    def gather_in_backward(self, penalties: Iterable[Tensor]) -> None:
        """The graph of a penalty reads the weights before `backward()` reaches any module."""
        for penalty in penalties:
            if penalty.requires_grad:
                penalty.register_hook(self._start_backward)

    def make_id_function(self) -> Callable[[Tensor], int]:
        """Like `id`, but with one value for the sharded and the gathered form of a parameter."""
        pairs = (pair for group in self.groups for pair in torch_private.iter_fsdp_aliases(group))
        shard_ids = {id(alias): id(shard) for alias, shard in pairs}
        return lambda parameter: shard_ids.get(id(parameter), id(parameter))

    def owns_hook(self, hook: Any) -> bool:
        return any(getattr(hook, "__self__", None) is state for state in self.states)

    def remove_own_handles(self, handles: list[Any]) -> None:
        """Keep the handles of the user's gradient hooks."""
        hooks = [(handle.hooks_dict_ref() or {}).get(handle.id) for handle in handles]
        pairs = zip(handles, hooks, strict=True)
        handles[:] = [handle for handle, hook in pairs if hook and not self.owns_hook(hook)]

    def _start_backward(self, gradient: Tensor) -> None:
        states = list(filter(torch_private.has_fsdp_started, self.states))
        _unshard(Sharding(states).groups)
        for state in states:
            torch_private.start_fsdp_backward(state, gradient)


def find_sharding(modules: Iterable[nn.Module], parameters: Mapping[str, Tensor]) -> Sharding:
    """For a model with an FSDP module or a `DTensor`. Refuse all but FSDP2, on this rank alone."""
    subtrees = {
        state: {module for root in roots for module in root.modules()}
        for state, roots in torch_private.find_fsdp_states().items()
    }
    own = set(modules)
    related = set().union(*(tree for tree in subtrees.values() if not own.isdisjoint(tree)))
    sharding = Sharding([state for state, tree in subtrees.items() if tree <= related])
    managed = {id(p) for group in sharding.groups for p in torch_private.get_fsdp_parameters(group)}
    for name, parameter in parameters.items():
        if torch_private.is_dtensor(parameter) and id(parameter) not in managed:
            raise IneqError(
                f"Parameter {name!r} is a DTensor of tensor parallelism, through which torch's "
                "second derivative is wrong. Use fully_shard alone, or DistributedDataParallel."
            )
    if not sharding.states:
        raise IneqError(
            "The model is sharded with FullyShardedDataParallel (FSDP1), which frees the weights "
            "that a second backward pass needs. Use torch.distributed.fsdp.fully_shard (FSDP2)."
        )
    return sharding


def check_no_other_sharding(sharding: Sharding | None, nodes: Sequence[Node]) -> None:
    """Refuse a graph that passes through an FSDP module outside the model."""
    for group in autograd_nodes.find_fsdp_groups(nodes) if torch_private.find_fsdp_states() else ():
        if not (sharding and group in sharding.groups):
            raise IneqError(
                f"The loss passes through a {type(group.modules[0]).__name__} that is sharded "
                "with FSDP and is not part of the model, so ineq cannot keep its weights gathered. "
                "Pass a module that contains both as the model."
            )


def _unshard(groups: Iterable[Any]) -> None:
    for group in groups:
        if not group.is_unsharded:
            group.lazy_init()
            group.unshard()
            group.wait_for_unshard()


def _reshard(group: Any) -> None:
    group.wait_for_unshard()  # A prefetch may be pending.
    group.reshard()


def _refuse_gather(*_: Any) -> None:
    raise IneqError(
        "Finding the batch dimension needs an extra backward pass through weights that FSDP has "
        "resharded, which the other ranks would not join. Pass batch_size= to ineq.record, and pad "
        "every other dimension of x and of the output that equals the batch size."
    )


def _skip() -> None:
    pass
