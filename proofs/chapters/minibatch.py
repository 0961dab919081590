"""The expected squared gradient of a minibatch, for any data set and batch size."""

from sympy import Idx, KroneckerDelta, Symbol

from ..assumptions import Assumption
from ..claims import Chapter, Identity, Step
from ..expressions import (
    NamedExpr,
    make_array,
    make_dimension,
    make_index,
    make_inner_product,
    make_norm,
    sum_over,
)
from ..latex import format_latex

N = make_dimension("N")
# Not declared an integer: the tests assign all integer symbols one value, and ρ is 0 at B = N.
B = Symbol("B", positive=True)
a, c = (make_index(name, N) for name in "ac")
r = make_index("r", make_dimension("P"))
g = make_array("g")

RHO = NamedExpr(r"\rho", (N - B) / (B * (N - 1)))


def make_pair_probability(a: Idx, c: Idx) -> NamedExpr:
    is_same_sample = KroneckerDelta(a, c)
    value = is_same_sample * B / N + (1 - is_same_sample) * B * (B - 1) / (N * (N - 1))
    return NamedExpr(
        rf"\pi_{{{format_latex(a)}{format_latex(c)}}}", value, Assumption.UNIFORM_SAMPLING
    )


def _make_gradient_product(a: Idx, c: Idx) -> NamedExpr:
    return make_inner_product(
        f"g_{format_latex(a)}, g_{format_latex(c)}", lambda r: g[a, r], lambda r: g[c, r], r
    )


EXPECTED_GRAD_SQ = NamedExpr(
    r"\mathrm{E} \lVert \nabla L_B \rVert^2",
    sum_over(lambda a, c: make_pair_probability(a, c) * _make_gradient_product(a, c), a, c) / B**2,
)
_FULL_BATCH_GRAD_NORM = make_norm(r"\nabla L", lambda r: sum_over(lambda a: g[a, r], a) / N, r)
_MEAN_PER_SAMPLE_GRAD_SQ = sum_over(lambda a: make_norm("g_a", lambda r: g[a, r], r) ** 2, a) / N

CHAPTER = Chapter(
    "The gradient of a minibatch",
    r"Draw $`B`$ of $`N \ge 2`$ samples without replacement. $`g_a`$ is the parameter gradient of "
    "sample $`a`$, which must not depend on the other samples. $`L_B`$ is the mean of $`f`$ over "
    "the minibatch and $`L`$ that over all samples. $`N`$ and $`B`$ are symbols.",
    (
        Step(
            "The inclusion probability of a pair",
            r"$`\pi_{ac}`$ is the probability that samples $`a`$ and $`c`$ are both drawn. By "
            "symmetry it has one value for $`a = c`$ and one otherwise. Every minibatch "
            "contains $`B`$ samples and $`B^2`$ ordered pairs, and these two counts determine "
            "the two values.",
            (
                Identity(sum_over(lambda a: make_pair_probability(a, a), a), B),
                Identity(sum_over(make_pair_probability, a, c), B**2),
            ),
            definitions=(make_pair_probability(a, c),),
        ),
        Step(
            "The expected squared gradient",
            "It is a convex combination of the batch penalty on the full data set and the "
            r"per-sample penalty, which is the one that bounds the input gradient. $`\rho`$ "
            "decreases from 1 at $`B = 1`$ to 0 at $`B = N`$.",
            (
                Identity(
                    EXPECTED_GRAD_SQ,
                    (1 - RHO) * _FULL_BATCH_GRAD_NORM**2 + RHO * _MEAN_PER_SAMPLE_GRAD_SQ,
                ),
            ),
            definitions=(EXPECTED_GRAD_SQ, RHO),
        ),
    ),
)
