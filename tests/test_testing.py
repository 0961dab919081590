"""The strategies of `ineq.testing`: option ranges, edge case coverage and RNG isolation."""

import subprocess
import sys

import pytest
import torch
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from torch import nn

import ineq
from ineq.mlp import Residual
from ineq.testing import LayerRecipe, Recipe, ScalarFunction, inputs, mlps, scalar_functions
from tests import model_cases
from tests.properties.cases import STRUCTURAL_OPTIONS, Case, cases

LINEAR = nn.Linear(3, 2)


def draw_examples(strategy, max_examples=300):
    examples = []

    @settings(max_examples=max_examples, derandomize=True, phases=[Phase.generate])
    @given(strategy)
    def collect_example(value):
        examples.append(value)

    collect_example()
    return examples


def get_linear_layers(model):
    return Case(model, None, None).get_linear_layers()


@pytest.fixture(scope="module")
def default_cases():
    return draw_examples(cases())


def has_weight(predicate):
    return lambda case: any(
        predicate(layer.weight.detach().double()) for layer in case.get_linear_layers()
    )


def is_orthogonal(weight):
    singular_values = torch.linalg.svdvals(weight)
    return (
        len(singular_values) > 2
        and weight.all()
        and singular_values[0] < singular_values[-1] * (1 + 1e-5)
    )


def has_activation(module_type, predicate):
    return lambda case: any(
        isinstance(module, module_type) and predicate(case.model[: i + 1](case.x))
        for i, module in enumerate(case.model)
    )


EDGE_CASES = {
    "width 1": has_weight(lambda w: len(w) == 1),
    "zero matrix": has_weight(lambda w: not w.any()),
    "rank one": has_weight(
        lambda w: min(w.shape) > 2 and torch.linalg.matrix_rank(w, rtol=1e-5) == 1
    ),
    "orthogonal": has_weight(is_orthogonal),
    "large weights": has_weight(lambda w: w.abs().max() > 50),
    "small weights": has_weight(lambda w: 0 < w.abs().max() < 0.02),
    "dead layer": has_activation(nn.ReLU, lambda h: h.numel() > 7 and not h.any()),
    "saturated tanh": has_activation(nn.Tanh, lambda h: (h.abs() == 1).any()),
    "deep saturation": has_activation((nn.Sigmoid, nn.Softplus), lambda h: (h < 1e-15).any()),
    "zero input": lambda case: not case.x[-1].any(),
    "no bias": lambda case: any(layer.bias is None for layer in case.get_linear_layers()),
    "float32": lambda case: case.x.dtype == torch.float32,
    "float64": lambda case: case.x.dtype == torch.float64,
    "one layer": lambda case: len(case.get_linear_layers()) == 1,
    "five layers": lambda case: len(case.get_linear_layers()) == 5,
}


@pytest.mark.parametrize("edge_case", EDGE_CASES)
def test_default_strategies_generate_edge_case(default_cases, edge_case):
    assert any(EDGE_CASES[edge_case](case) for case in default_cases)


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_most_default_cases_have_nonzero_lhs(default_cases, stride):
    is_nonzero = [case.check().lhs.any().item() for case in default_cases[::stride]]
    assert sum(is_nonzero) > 0.6 * len(is_nonzero)


def get_structural_options(model):
    weight_ids = [id(layer.weight) for layer in get_linear_layers(model)]
    norm_types = (nn.LayerNorm, nn.BatchNorm1d, nn.RMSNorm)
    is_present_by_option = {
        "skips": any(isinstance(module, Residual) for module in model),
        "ties": len(set(weight_ids)) < len(weight_ids),
        "norms": any(isinstance(module, norm_types) for module in model.modules()),
    }
    return {name for name, is_present in is_present_by_option.items() if is_present}


@pytest.mark.parametrize("option", [None, *STRUCTURAL_OPTIONS])
def test_structural_option_enables_only_its_structure(option):
    options = {option: True} if option else {}
    assert set().union(*map(get_structural_options, draw_examples(mlps(**options), 50))) == set(
        options
    )


@given(
    mlps(
        min_depth=2,
        max_depth=4,
        min_width=3,
        max_width=5,
        in_features=9,
        out_features=1,
        min_scale=2,
        max_scale=7,
        weights="orthogonal",
        activations=["tanh"],
        biases=None,
        dtypes=torch.float64,
        skips=True,
        ties=True,
    )
)
def test_mlps_respects_its_options(model):
    *hidden, last = layers = get_linear_layers(model)
    assert 2 <= len(layers) <= 4
    assert (layers[0].in_features, last.out_features) == (9, 1)
    assert all(3 <= layer.out_features <= 5 for layer in hidden)
    for layer in layers:
        assert layer.bias is None and layer.weight.dtype == torch.float64
        assert 2 - 1e-9 < torch.linalg.matrix_norm(layer.weight, 2) < 7 + 1e-9
    assert {type(m) for m in model.modules()} <= {nn.Sequential, Residual, nn.Linear, nn.Tanh}


@given(mlps(dtypes=[torch.float64, torch.bfloat16]), st.sampled_from([(0, 1), (5, 6)]), st.data())
def test_inputs_respects_batch_size_value_range_and_dtype(model, interval, data):
    low, high = interval
    x = data.draw(inputs(model, min_samples=2, max_samples=3, min_value=low, max_value=high))
    assert len(x) in (2, 3) and low <= x.min() and x.max() <= high
    assert model(x).dtype == x.dtype == model[0].weight.dtype


@given(scalar_functions(LINEAR, kinds="component", min_scale=2, max_scale=5))
def test_scalar_functions_respects_kind_and_scale_range(f):
    (value,) = f({"a": torch.ones(1, 2), "tag": "text", "b": (torch.ones(1, 3, 1),)})
    assert 2 <= value <= 5


@pytest.mark.parametrize(
    "name", ["convolutional_stem", "two_inputs", "categorical_input", "tuple_output"]
)
@settings(max_examples=8)
@given(data=st.data())
def test_like_generates_valid_inputs_for_non_mlp_models(name, data):
    case = model_cases.build_case(name)
    x, f = (
        data.draw(inputs(case.model, like=case.make_inputs())),
        data.draw(scalar_functions(LINEAR)),
    )
    assert type(x) is type(case.make_inputs())
    assert ineq.check(case.model, x, f=f).holds


def test_like_resamples_integer_tensors_with_shared_indices():
    ids, mask = torch.tensor([[3, 4], [7, 8]]), torch.tensor([True, False])
    examples = draw_examples(inputs(LINEAR, like=(torch.zeros(2, 3).numpy(), ids, mask)), 20)
    rows = {(*i.tolist(), m.item()) for _, *rest in examples for i, m in zip(*rest, strict=True)}
    assert rows == {(3, 4, True), (7, 8, False)}


def test_input_width_is_inferred_from_first_executed_layer():
    model = model_cases.build_case(
        "pre_norm_residual"
    ).model  # Its output layer is registered first.
    assert find(inputs(model), lambda _: True).shape == (1, 4)


@given(st.data())
def test_saturated_activations_stay_within_float64_range(data):
    activations = ["gelu", "sigmoid", "silu", "mish", "softplus", "elu", "selu"]
    case = data.draw(
        cases(min_depth=4, max_width=2, min_scale=3, activations=activations, **STRUCTURAL_OPTIONS)
    )
    report = case.check()
    assert report.holds or report.unresolved.all()


def test_inputs_are_rescaled_only_enough_to_avoid_underflow():
    layers = LayerRecipe(1, "identity", 3.0, None, "gelu"), LayerRecipe(1)
    model = Recipe(1, layers, torch.float64).build()
    with pytest.raises(ineq.OutOfRangeError):
        ineq.check(model, torch.tensor([[-9.5]]))
    x = torch.cat(draw_examples(inputs(model), 50))
    assert ineq.check(model, x).holds
    assert x.min() < -4 and x.max() == 10


def test_strategies_do_not_use_global_rng(monkeypatch):
    for name in "set_rng_state", "manual_seed":  # Also forbid saving and restoring the state.
        monkeypatch.setattr(torch, name, None)
        monkeypatch.setattr(torch.random, name, None)
    initial_rng_state = torch.get_rng_state()
    for case in draw_examples(cases(needs_f=True, **STRUCTURAL_OPTIONS), 50):
        case.f(case.model(case.x))
    assert torch.equal(torch.get_rng_state(), initial_rng_state)


def test_examples_are_independent_of_global_seed():
    def compute_outputs(seed):
        torch.manual_seed(seed)
        examples = draw_examples(cases(needs_f=True, **STRUCTURAL_OPTIONS), 20)
        return [case.f(case.model(case.x)).tolist() for case in examples]

    assert compute_outputs(1) == compute_outputs(2)


def test_model_shrinks_to_minimal_failing_recipe():
    model = find(mlps(**STRUCTURAL_OPTIONS), lambda model: "skips" in get_structural_options(model))
    assert model.recipe == Recipe(1, (LayerRecipe(1, activation="relu", skip=True), LayerRecipe(1)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mlps(min_depth=0), "min_depth is 0"),
        (lambda: mlps(max_width=2.5), "max_width is 2.5"),
        (lambda: mlps(min_width=20), "min_width=20 is greater than max_width=12"),
        (lambda: mlps(in_features=0), "in_features is 0"),
        (lambda: mlps(activations=["rleu"]), "activations has the unknown value 'rleu'.*relu"),
        (lambda: mlps(weights=[]), "weights is empty"),
        (lambda: mlps(dtypes=torch.int64), "dtypes has the unknown value torch.int64"),
        (lambda: mlps(min_scale=0), "min_scale is 0"),
        (lambda: inputs(LINEAR, max_value=float("inf")), "max_value is inf"),
        (lambda: inputs(LINEAR, min_samples=9), "min_samples=9 is greater than"),
        (lambda: inputs(LINEAR, like=torch.zeros(3)), "one sample or many"),
        (lambda: inputs(model_cases.build_case("convolutional_stem").model), "like="),
        (lambda: inputs(mlps()), "not a torch.nn.Module"),
        (lambda: scalar_functions(LINEAR, kinds="hinge"), "kinds has the unknown value 'hinge'"),
        (lambda: ScalarFunction("linear")(torch.tensor([[1]])), "no floating-point tensor"),
        (lambda: Recipe(2, (LayerRecipe(3, skip=True),)).build(), "input width 2 .* width=3"),
        (lambda: Recipe(2, (LayerRecipe(2, tie="weight"),)).build(), r"layers\[0\] has tie="),
    ],
)
def test_invalid_options_raise_before_drawing(call, message):
    with pytest.raises(ineq.IneqError, match=message):
        call()


def test_missing_hypothesis_error_names_the_extra():
    script = """
import sys, ineq
sys.modules["hypothesis"] = None
try:
    ineq.testing.mlps()
except ineq.errors.MissingExtraError as error:
    print(type(error.__cause__).__name__, error)
"""
    stdout = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert stdout.startswith("ModuleNotFoundError ineq.testing needs the 'testing' extra")
