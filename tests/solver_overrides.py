"""Override solver options, to select code paths that a small model would not use."""

from functools import partial
from unittest.mock import patch

from ineq.api import check
from ineq.options import SolverOptions


def override_options(**changes):
    """Return a context in which `check` and `gradient_norms` use these options."""
    return patch.object(check, "SolverOptions", partial(SolverOptions, **changes))
