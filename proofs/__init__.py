"""The library's inequalities, derived and checked in sympy. Needs the `proofs` extra.

`prove` derives the bound for one MLP, and `python -m ineq.proofs` checks the general derivation.
Imports are relative, because this directory is installed as `ineq.proofs`.
"""

from ineq.errors import MissingExtraError

try:
    import sympy  # noqa: F401
except ImportError as error:
    raise MissingExtraError("ineq.proofs", "proofs") from error

from .derivation import Derivation, prove

__all__ = ["Derivation", "prove"]
