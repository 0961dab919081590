"""Format formulas as ASCII text, for any terminal or log encoding."""

import re

from sympy import Expr, Piecewise, Symbol
from sympy.printing.str import StrPrinter

# Applied in order. They cover the LaTeX in the labels and the prose of `components.py`.
_LATEX_REPLACEMENTS = (
    (r"\^\{\((\d+)\)\}", r"\1"),
    (r"_\{([\d,]+)\}", r"[\1]"),
    (r"\^\{2\}", "^2"),
    (r"\^\\top", "^T"),
    (r"\\frac\{\\partial f\}\{\\partial (.*?)\}", r"df/d\1"),
    (r"\\nabla_(\S+) f", r"df/d\1"),
    (r"\\lVert (.*?) \\rVert", r"|\1|"),
    (r"\\le\b", "<="),
    (r"\\mathrm|\$`|`\$|[\\{}]", ""),
)


class _TextPrinter(StrPrinter):
    def _print_Symbol(self, symbol: Symbol) -> str:
        return str(symbol.name)

    _print_Dummy = _print_Symbol

    def _print_Piecewise(self, piecewise: Piecewise) -> str:
        branches = (" if ".join(map(self._print, branch)) for branch in piecewise.args)
        return f"({' else '.join(branches).removesuffix(' if True')})"


def convert_latex(text: str) -> str:
    """Convert the LaTeX symbols in `text`: `w^{(1)}_{2,3}` becomes `w1[2,3]`."""
    for pattern, replacement in _LATEX_REPLACEMENTS:
        text = re.sub(pattern, replacement, text)
    return text


def format_text(expr: Expr) -> str:
    return convert_latex(_TextPrinter().doprint(expr)).replace("**", "^")
