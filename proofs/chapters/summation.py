"""Sum the terms of one layer over a network, over several outputs and over a batch."""

from sympy import Expr, Idx, IndexedBase, Symbol

from ..assumptions import Assumption
from ..claims import Chapter, Inequality, Slack, Step
from ..expressions import (
    NamedExpr,
    make_array,
    make_dimension,
    make_index,
    make_nonnegative_array,
    make_norm,
    sum_over,
)
from . import terms
from .gradients import BIAS_GRAD_NORM, H_NORM, INPUT_GRAD_NORM, WEIGHT_GRAD_NORM

t, o = make_index("t", make_dimension("l")), make_index("o", make_dimension("K"))
OTHER_GRAD_SQ = Symbol("R", nonnegative=True)


# Each of one layer's norms becomes an array with an entry per layer.
PER_LAYER_NORMS = {
    H_NORM: make_nonnegative_array(r"\lVert h_t \rVert"),
    WEIGHT_GRAD_NORM: make_nonnegative_array(r"\lVert \nabla_{W_t} f \rVert"),
    BIAS_GRAD_NORM: make_nonnegative_array(r"\lVert \nabla_{b_t} f \rVert"),
    terms.W_NORM: make_nonnegative_array(r"\lVert W_t \rVert_2"),
    terms.J_NORM: make_nonnegative_array(r"\lVert J_t \rVert_2"),
    terms.WJ_NORM: make_nonnegative_array(r"\lVert W_t J_t \rVert_2"),
}


def _index_arrays(arrays: dict[Expr, IndexedBase], idx: Idx) -> dict[Expr, Expr]:
    return {quantity: NamedExpr(base.name, base[idx]) for quantity, base in arrays.items()}


def _substitute_layer(formula: Expr, t: Idx) -> Expr:
    return formula.xreplace(_index_arrays(PER_LAYER_NORMS, t))


def _make_layer_slack(bound: Inequality, t: Idx) -> Slack:
    return bound.substitute_slack(f"{bound.name}^{{(t)}}", _index_arrays(PER_LAYER_NORMS, t))


def _sum_over_layers(formula: Expr) -> Expr:
    return sum_over(lambda t: _substitute_layer(formula, t), t)


def _sum_layer_bounds(
    name: str, constant: NamedExpr, weight: Inequality, bias: Inequality
) -> Inequality:
    slacks = sum_over(lambda t: _make_layer_slack(weight, t) + _make_layer_slack(bias, t), t)
    return Inequality(
        name, constant * INPUT_GRAD_NORM**2, PARAMETER_GRAD_SQ, slacks + OTHER_GRAD_SQ
    )


def _make_parameter_grad_sq(included_grad_sq: Expr) -> NamedExpr:
    label = r"\lVert \nabla_\theta f \rVert^2"
    return NamedExpr(label, included_grad_sq + OTHER_GRAD_SQ, Assumption.DISTINCT_PARAMETERS)


PUBLISHED_CONSTANT = NamedExpr("C", _sum_over_layers((1 + H_NORM**2) / terms.SCALE))
LAYERWISE_CONSTANT = NamedExpr(r"\tilde C", _sum_over_layers((1 + H_NORM**2) / terms.WJ_NORM**2))
PARAMETER_GRAD_SQ = _make_parameter_grad_sq(
    _sum_over_layers(WEIGHT_GRAD_NORM**2 + BIAS_GRAD_NORM**2)
)
BOUND = _sum_layer_bounds("s_C", PUBLISHED_CONSTANT, terms.WEIGHT_TERM, terms.BIAS_TERM)


def _prove_masked_bound() -> Step:
    alpha, beta = make_nonnegative_array(r"\alpha"), make_nonnegative_array(r"\beta")

    def mask_terms(t: Idx, weight: Expr, bias: Expr) -> Expr:
        return _substitute_layer(alpha[t] * weight + beta[t] * bias, t)

    def mask_slacks(t: Idx) -> Expr:
        return mask_terms(
            t, *(_make_layer_slack(b, t) for b in (terms.WEIGHT_TERM, terms.BIAS_TERM))
        )

    constant = NamedExpr(
        "C", sum_over(lambda t: mask_terms(t, H_NORM**2, 1) / _substitute_layer(terms.SCALE, t), t)
    )
    rhs = _make_parameter_grad_sq(
        sum_over(lambda t: mask_terms(t, WEIGHT_GRAD_NORM**2, BIAS_GRAD_NORM**2), t)
    )
    return Step(
        "Including only some terms",
        "A skip connection, a tied tensor or a missing bias violates the conditions of the "
        r"first chapter for some terms. Let $`\alpha_t`$ be 1 if layer $`t`$ meets them for its "
        r"weight and 0 otherwise, and $`\beta_t`$ the same for its bias. The gradients of the "
        "excluded tensors move into $`R`$, and the right side is still the full gradient.",
        (
            Inequality(
                "s", constant * INPUT_GRAD_NORM**2, rhs, sum_over(mask_slacks, t) + OTHER_GRAD_SQ
            ),
        ),
        definitions=(constant, rhs),
    )


def _compare_constants() -> Inequality:
    factor = (1 + H_NORM**2) / (terms.SCALE * terms.WJ_NORM**2)
    certificate = sum_over(
        lambda t: _substitute_layer(factor, t) * _make_layer_slack(terms.PRODUCT_NORM_BOUND, t), t
    )
    return Inequality("s", PUBLISHED_CONSTANT, LAYERWISE_CONSTANT, certificate)


def _sum_output_bounds() -> Inequality:
    arrays = {
        INPUT_GRAD_NORM: make_nonnegative_array(r"\lVert \nabla_x u_o \rVert"),
        PARAMETER_GRAD_SQ: make_nonnegative_array(r"\lVert \nabla_\theta u_o \rVert^2"),
    }
    return Inequality(
        "s",
        PUBLISHED_CONSTANT * sum_over(lambda o: _index_arrays(arrays, o)[INPUT_GRAD_NORM] ** 2, o),
        sum_over(lambda o: _index_arrays(arrays, o)[PARAMETER_GRAD_SQ], o),
        sum_over(lambda o: BOUND.substitute_slack("s_C^{(o)}", _index_arrays(arrays, o)), o),
    )


def _prove_jensen() -> Step:
    sample_count, g = make_dimension("N"), make_array("g")
    a, r = make_index("a", sample_count), make_index("r", make_dimension("P"))

    def g_bar(r: Idx) -> NamedExpr:
        return NamedExpr(r"\bar g_{r}", sum_over(lambda a: g[a, r], a) / sample_count)

    bound = Inequality(
        "s",
        make_norm(r"\bar g", g_bar, r) ** 2,
        sum_over(lambda a: make_norm("g_a", lambda r: g[a, r], r) ** 2, a) / sample_count,
        sum_over(lambda a, r: (g[a, r] - g_bar(r)) ** 2, a, r) / sample_count,
    )
    return Step(
        "Jensen's inequality for the batch and per-sample penalties",
        "Let $`g_a`$ be the parameter gradient of sample $`a`$ of $`N`$, with $`P`$ entries. "
        r"The gradient of the batch mean is $`\bar g`$, and the slack is the variance of the "
        "per-sample gradients. So the per-sample penalty on the right is at least the batch "
        "penalty. Only the per-sample penalty is guaranteed to bound the input gradient.",
        (bound,),
        definitions=(g_bar(r),),
    )


CHAPTER = Chapter(
    "The whole network",
    r"The layers are numbered $`t = 1, \dots, l`$, and $`s^{(t)}`$ is the slack $`s`$ of the "
    "previous chapter in layer $`t`$. The input gradient is the same in all of them.",
    (
        Step(
            "The published bound",
            r"Add both terms of every layer. $`R \ge 0`$ is the squared gradient of any other "
            "parameters, such as those of a normalisation layer.",
            (BOUND,),
            definitions=(PUBLISHED_CONSTANT, PARAMETER_GRAD_SQ),
        ),
        Step(
            "The layerwise bound",
            "Add the layerwise terms in the same way.",
            (
                _sum_layer_bounds(
                    "s", LAYERWISE_CONSTANT, terms.LAYERWISE_WEIGHT_TERM, terms.LAYERWISE_BIAS_TERM
                ),
            ),
            definitions=(LAYERWISE_CONSTANT,),
        ),
        Step(
            "The published constant is at most the layerwise one",
            "Compare the two sums term by term. No divisor is zero unless the output's Jacobian "
            "with respect to $`x`$ is zero.",
            (_compare_constants(),),
        ),
        Step(
            "Several outputs",
            "$`C`$ does not depend on $`f`$. Apply the bound to each of the $`K`$ outputs "
            "$`u_o`$ and sum, which bounds the Frobenius norms of the two Jacobians.",
            (_sum_output_bounds(),),
        ),
        _prove_masked_bound(),
        _prove_jensen(),
    ),
)
