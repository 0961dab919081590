"""Small MLPs differentiated end to end, with an arbitrary activation and an arbitrary f."""

from collections.abc import Callable, Iterator

from sympy import Matrix

from ..assumptions import Assumption
from ..claims import Chapter, ElementwiseIdentity, Identity, Step
from ..mlp import Layer, differentiate_mlp

WIDTHS = ((3, 1), (2, 2, 1), (1, 3, 2), (2, 1, 2, 2), (2, 3, 2, 1))
NETWORKS = {widths: differentiate_mlp(widths) for widths in WIDTHS}


def _make_claim_for_all_layers(
    statement: str, get_sides: Callable[[Layer], tuple[Matrix, Matrix]]
) -> ElementwiseIdentity:
    def iter_identities() -> Iterator[Identity]:
        for layers in NETWORKS.values():
            for left, right in map(get_sides, layers):
                yield from (Identity(*pair) for pair in zip(left, right, strict=True))

    return ElementwiseIdentity(statement, tuple(iter_identities()))


def _make_step(title: str, text: str, *claims: ElementwiseIdentity) -> Step:
    return Step(title, text, claims, extra_assumptions=(Assumption.CONCRETE_SIZES,))


CHAPTER = Chapter(
    "Small networks, differentiated directly",
    "The first chapter assumes the chain rule. Here sympy differentiates whole networks "
    "instead, with $`h_{t+1} = g_t(z_t)`$, arbitrary activations $`g_t`$ and an arbitrary "
    "function $`f`$ of all the outputs. Every entry of every layer is checked, for the widths "
    + ", ".join("-".join(map(str, widths)) for widths in WIDTHS)
    + ". The test suite evaluates these same expressions numerically and compares them with "
    "`ineq.check`.",
    (
        _make_step(
            "Parameter gradients",
            r"$`\delta_t`$ is the gradient of the part of the network that follows $`z_t`$.",
            _make_claim_for_all_layers(
                r"\nabla_{W_t} f = \delta_t h_t^\top",
                lambda layer: (layer.weight_grad, layer.delta * layer.h.T),
            ),
            _make_claim_for_all_layers(
                r"\nabla_{b_t} f = \delta_t", lambda layer: (layer.bias_grad, layer.delta)
            ),
        ),
        _make_step(
            "Input gradient",
            "$`J_t`$ is found by differentiating $`h_t`$.",
            _make_claim_for_all_layers(
                r"\nabla_x f = J_t^\top W_t^\top \delta_t",
                lambda layer: (layer.input_grad, layer.jacobian.T * layer.weight.T * layer.delta),
            ),
        ),
        _make_step(
            "The input gradient from the weight gradient",
            r"This identity does not involve $`\delta_t`$.",
            _make_claim_for_all_layers(
                r"(\nabla_x f) h_t^\top = J_t^\top W_t^\top \nabla_{W_t} f",
                lambda layer: (
                    layer.input_grad * layer.h.T,
                    layer.jacobian.T * layer.weight.T * layer.weight_grad,
                ),
            ),
        ),
    ),
)
