"""`prove`: its formulas against torch, its failure on wrong formulas, its output and its limits."""

import math
import re
from dataclasses import replace

import pytest
import sympy
import torch
from torch import nn

import ineq
from ineq.mlp import ACTIVATIONS
from proofs import activations, components, derivation, prove
from proofs.claims import Identity

LATEX_MACROS = (
    "alpha allowdisplaybreaks begin cos delta documentclass end frac lVert lambda le left log "
    "mathrm nabla operatorname partial pi rVert right sin sqrt subsection tanh text theta top "
    "usepackage"
)


def compute_torch_values(widths, names, bias):
    """Return the value of each symbol of the text output, from autograd and SVDs."""
    model = ineq.MLP(widths, names, bias=bias).double()
    h = x = torch.randn(widths[0], dtype=torch.float64, requires_grad=True)
    inputs, outputs = [], []
    for index, linear in enumerate(model[::2]):
        inputs.append(h)
        outputs.append(z := linear(h))
        h = model[2 * index + 1](z) if index < len(names) else z
    f = (h * torch.arange(1, len(h) + 1)).sin().sum()

    def compute_gradient(scalar, tensor):
        return torch.autograd.grad(scalar, tensor, retain_graph=True)[0]

    values = {"x": x, "df/dx": compute_gradient(f, x)}
    for t, (linear, h, z) in enumerate(zip(model[::2], inputs, outputs, strict=True), start=1):
        values |= {f"h{t}": h, f"z{t}": z, f"W{t}": linear.weight}
        values |= {f"v{t}": compute_gradient(f, h), f"delta{t}": compute_gradient(f, z)}
        values[f"J{t}"] = torch.stack([compute_gradient(entry, x) for entry in h])
        for name, parameter in linear.named_parameters():
            values[f"{name[0]}{t}"] = parameter
            values[f"df/d{name[0]}{t}"] = compute_gradient(f, parameter)
        gradients = [compute_gradient(f, p).flatten() for p in linear.parameters()]
        values[f"df/dtheta{t}"] = torch.cat(gradients)
    values["df/dtheta"] = torch.cat([v for k, v in values.items() if k.startswith("df/dtheta")])
    return model, {name: value.detach() for name, value in values.items()}


def evaluate_text(formula, values, functions):
    """Evaluate one side of a printed formula as Python."""
    formula = re.sub(r"\|([\w/]+)\|_2", lambda m: repr(values[m[1]].svd().S[0].item()), formula)
    formula = re.sub(r"\|([\w/]+)\|", lambda m: repr(values[m[1]].norm().item()), formula)

    def replace_entry(match):
        indices = tuple(int(index) - 1 for index in match[2].split(","))
        return f"({values[match[1]][indices].item()!r})"

    formula = re.sub(r"((?:df/d)?\w+)\[([\d,]+)\]", replace_entry, formula)
    return eval(formula.replace("^", "**").replace("'", "_derivative"), functions)


@pytest.mark.parametrize(
    ("widths", "names", "bias"),
    [
        ([2, 3, 1], ["tanh"], True),
        ([2, 2, 1, 2], ["gelu", "leaky_relu"], False),
        ([3, 2], [], True),
        pytest.param([3, 4, 3, 2, 2], ["silu", "elu", "sin"], True, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_every_printed_formula_matches_torch(widths, names, bias):
    result = prove(widths, names, bias=bias)
    assert result.holds and result and str(result).isascii()
    model, values = compute_torch_values(widths, names, bias)
    namespace, checked_sides = dict(vars(math)), set()
    for line in re.findall(r"^    (.*)", str(result), re.MULTILINE):
        left, relation, right = re.split(r" (:=|<=|=) ", line)
        if left.endswith("(z)"):
            source = f"lambda z: {right}".replace("^", "**")
            namespace[left[:-3].replace("'", "_derivative")] = eval(source, namespace)
            continue
        actual = evaluate_text(right, values, namespace)
        if relation == ":=" and left.isidentifier():
            namespace[left] = actual
        elif relation == "<=":
            slack = actual - evaluate_text(left, values, namespace)
        elif left.isidentifier():  # The certificate of the inequality on the previous line.
            namespace[left] = actual
            assert actual == pytest.approx(slack, abs=1e-12) and slack > -1e-12, line
        else:
            assert actual == pytest.approx(evaluate_text(left, values, namespace), abs=1e-12), line
            checked_sides.add(left)
    parameter_count = sum(p.numel() for p in model.parameters())
    assert sum(side.startswith(("df/dw", "df/db")) for side in checked_sides) == parameter_count
    assert "s" in namespace
    assert namespace["C"] == pytest.approx(ineq.check(model, values["x"][None]).constant.item())


@pytest.mark.parametrize("name", sorted(set(ACTIVATIONS) - {"softmax", "log_softmax"}))
def test_activation_formula_and_derivative_match_torch(name):
    constants = {r"\alpha": 0.25 if name == "prelu" else 1.6732632423543772}
    constants[r"\lambda"] = 1.0507009873554805
    formula = activations.FORMULAS[name]
    formula = formula.xreplace({s: constants.get(s.name, s) for s in formula.free_symbols})
    z = torch.tensor([-1.5, -0.2, 0.7, 2.0], dtype=torch.float64, requires_grad=True)
    h = ACTIVATIONS[name]().double()(z)
    (slopes,) = torch.autograd.grad(h.sum(), z)
    for expr, expected in (formula, h), (formula.diff(activations.Z), slopes):
        actual = [float(expr.subs(activations.Z, value)) for value in z.tolist()]
        assert actual == pytest.approx(expected.tolist(), rel=1e-12)


def test_sympy_expression_is_a_valid_activation():
    u = sympy.Symbol("u")
    result = prove([1, 1, 1, 1], [u**3, "ReLU"])
    assert result.holds
    assert "g1'(z) := 3*z^2" in str(result) and "relu'(z) := (1 if z > 0 else 0)" in str(result)


def test_every_claim_is_rejected_after_a_mutation():
    for step in prove([2, 2, 1], "tanh").steps:
        for claim in step.claims:
            sides = ["rhs"] if isinstance(claim, Identity) else ["lhs", "rhs", "certificate"]
            for side in sides:
                first_term = sympy.Add.make_args(getattr(claim, side))[0]
                mutant = replace(claim, **{side: getattr(claim, side) - 2 * first_term})
                assert "differ" in mutant.find_failure()


def test_failed_step_is_reported_in_every_format(monkeypatch):
    differentiate_mlp = components.differentiate_mlp

    def transpose_weight_gradients(*arguments):
        layers = differentiate_mlp(*arguments)
        return [replace(layer, weight_grad=layer.weight_grad.T) for layer in layers]

    monkeypatch.setattr(components, "differentiate_mlp", transpose_weight_gradients)
    result = prove([2, 2])
    assert not result.holds and not result
    for text in str(result), result.to_latex(), result._repr_markdown_():
        assert "FAILED at claim 2: the two sides differ." in text
        assert "Not proved: 1 of 7 steps failed." in text and "Proved" not in text


def test_latex_and_notebook_output_are_well_formed():
    result = prove([1, 2, 1, 1, 1], ["leaky_relu", "gelu", "selu"])
    document, markdown = result.to_latex(), result._repr_markdown_()
    assert document.startswith(r"\documentclass") and document.endswith(r"\end{document}")
    assert set(re.findall(r"(?<!\\)\\([A-Za-z]+)", document)) <= set(LATEX_MACROS.split())
    formula = r"\frac{\partial f}{\partial w^{(2)}_{1,2}} = \delta^{(2)}_{1} h^{(2)}_{2}"
    for text in document, markdown:
        assert formula in text and "`" not in text
        assert text.count("{") == text.count("}") and text.count("$") % 2 == 0
        assert text.count(r"\begin") == text.count(r"\end")
        assert not re.search(r"\^\{[^{}]*\}(_\{[^{}]*\})?\^", text)  # A double superscript.
    assert markdown.count("$$") == 2 * len(result.steps)
    prose = re.sub(r"\\begin\{gather\*\}.*?\\end\{gather\*\}|\$.*?\$", "", document, flags=re.S)
    assert not re.search(r"(?<!\\)[_^%&#]", prose)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([784, 256, 10],), r"203,264 weights, and the limit is 128"),
        (([1] * 8,), r"7 layers, and the limit is 6"),
        (([4] * 5,), r"1,024 paths .* the limit is 256"),
        (([2, 11],), r"11 outputs, and the limit is 10"),
        (([3],), r"widths is \[3\]"),
        (([2, 0],), r"widths is \[2, 0\]"),
        (("2,3",), r"widths is '2,3'"),
        ((5,), r"widths is 5"),
        (([2, 3, 1], "softmax"), r"'softmax' is not a known elementwise function"),
        (([2, 1], "tahn"), r"'tahn' is not a known"),
        (([2, 3, 1], nn.Tanh()), r"Tanh\(\) is not a known"),
        (([2, 3, 1], sympy.Mul(*sympy.symbols("a b"))), r"a\*b is not .* in one symbol"),
        (([2, 3, 1], ["tanh", "relu"]), r"2 items for 1 hidden layers"),
    ],
)
def test_invalid_network_is_refused_before_any_derivation(arguments, message, monkeypatch):
    monkeypatch.delattr(derivation, "derive_steps")
    with pytest.raises(ineq.IneqError, match=message):
        prove(*arguments)


@pytest.mark.exhaustive
@pytest.mark.parametrize("widths", [[8, 8, 4], [4, 2, 2, 2, 2, 2, 2], [1, 64, 1], [2, 10]], ids=str)
def test_network_at_the_limits_is_proved(widths):
    assert prove(widths, "tanh").holds
