"""The facts that the derivation assumes, and the restrictions on what a step checks."""

from enum import Enum


class Assumption(Enum):
    """A premise that a step uses besides algebra, with its title and its statement."""

    CHAIN_RULE = (
        "the chain rule (textbook)",
        "If a differentiable function depends on a variable only through a vector, its derivative "
        "is the sum, over that vector's entries, of the two partial derivatives' product. sympy "
        "cannot differentiate an arbitrary function of a symbolic number of arguments, so this "
        "sum is stated explicitly and sympy computes the inner derivatives.",
    )
    SPECTRAL_NORM = (
        "the spectral norm (definition)",
        r"$`\lVert A \rVert_2`$ is the maximum of $`\lVert A v \rVert`$ over unit vectors "
        "$`v`$. Some unit vector attains it, and the transpose has the same norm.",
    )
    MIN_EIGENVALUE = (
        "the smallest eigenvalue (textbook)",
        r"The smallest eigenvalue of a symmetric $`G`$ is the minimum of $`v^\top G v`$ over "
        "unit vectors $`v`$.",
    )
    RANGE = (
        "range and null space (textbook)",
        "The range of a symmetric $`K`$ is the orthogonal complement of its null space. So either "
        r"$`A = K Z`$ for some $`Z`$, or some $`v`$ has $`K v = 0`$ and $`A^\top v \ne 0`$.",
    )
    DISTINCT_PARAMETERS = (
        "distinct parameters (definition)",
        r"$`\lVert \nabla_\theta f \rVert^2`$ is the sum of the squared gradients of all the "
        r"parameters, and each included weight or bias is a different tensor of $`\theta`$.",
    )
    UNIFORM_SAMPLING = (
        "uniform sampling (definition)",
        "Every minibatch of the given size is equally likely, and the expectation of a sum is the "
        "sum of the expectations.",
    )
    INDUCTION = (
        "induction (textbook)",
        "sympy checks one optimizer step from an arbitrary state. An invariant that holds "
        "initially and is preserved by each step holds after any number of steps.",
    )
    CONCRETE_SIZES = (
        "concrete sizes",
        "The step is checked for the listed layer widths only, with every entry symbolic.",
    )
    SINGLE_POINT = (
        "one exact point",
        "The step is evaluated at one point in exact arithmetic, which suffices for a "
        "counterexample or an example.",
    )

    def __init__(self, title: str, statement: str) -> None:
        self.title = title
        self.statement = statement
