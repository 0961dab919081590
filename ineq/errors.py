"""The exceptions that ineq raises deliberately."""

import re
from typing import Any


class IneqError(Exception):
    """The base class of every error that ineq raises deliberately."""


class OutOfRangeError(IneqError):
    """A squared norm is too small or too large for float64, so it cannot be reported."""


class SampleIndexError(IneqError, IndexError):
    """An index is outside a report's samples."""


class MissingExtraError(IneqError, ImportError):
    """An optional module was used without the packages that it needs."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(
            f"{feature} needs the '{extra}' extra of ineq-torch, which is not installed. "
            f'Install ineq again with `[{extra}]` after its path, as in `pip install ".[{extra}]"`.'
        )


def make_disconnected_error() -> IneqError:
    return IneqError(
        "The value of f is not connected to x in the autograd graph, so there is no input "
        "gradient. Look in the model and in f for detach(), no_grad(), NumPy or a cast to "
        "integers, and remove it or pass the submodule that comes after it."
    )


def make_cross_sample_error(evidence: str) -> IneqError:
    return IneqError(
        f"The model mixes samples. {evidence}, so per-sample gradients are not defined. Look for "
        "an operation along the batch dimension, such as a mean, a softmax or a sum over "
        "neighbours. Only the 'input' and 'batch' penalties accept such a model."
    )


def make_batch_norm_error(layer: str) -> IneqError:
    return IneqError(
        f"{layer} normalises over the batch, which mixes samples: each has a gradient with "
        "respect to other samples. Use the 'input' or 'batch' penalty, make that layer use "
        "running statistics, or replace it with LayerNorm."
    )


def make_non_separable_error(evidence: str) -> IneqError:
    return IneqError(
        f"f couples samples: {evidence}, so there is no per-sample f. Use one that returns "
        "per-sample values, or their mean or sum. For the 'input' or 'batch' penalty of the loss "
        "as it is, pass loss_reduction='mean' or 'sum'."
    )


class wrap_user_errors:
    """A context manager that re-raises an exception from the user's code as an `IneqError`."""

    def __init__(self, context: str, hint: str, caught: type[Exception] = Exception) -> None:
        self.context, self.hint, self.caught = context, hint, caught

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        if not isinstance(error, self.caught) or isinstance(error, IneqError | MemoryError):
            return
        name, cause = type(error).__name__, str(error).strip().rstrip(".")
        # A checkpoint ends its recomputation with this exception.
        if name != "_StopRecomputationError" and not re.search("(out of|allocate) memory", cause):
            raise IneqError(f"{self.context}: {name}: {cause}. {self.hint}") from error
