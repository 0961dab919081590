"""Failures of `assert_bound_holds`: conditions, messages and replay scripts."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import ineq
from examples import property_test
from ineq.testing import assert_bound_holds, inputs, mlps, replay, scalar_functions
from tests import model_cases
from tests.properties.cases import STRUCTURAL_OPTIONS

# Collect the tests of examples/property_test.py as part of this module.
test_example_classifier_includes_every_layer = (
    property_test.test_every_layer_of_the_classifier_counts
)
test_example_pruning_preserves_bound = (
    property_test.test_pruning_keeps_the_bound_and_repeats_exactly
)
test_example_classifier_is_insensitive = property_test.test_classifier_is_insensitive_to_its_input

without_shrinking = settings(phases=[Phase.generate], report_multiple_bugs=False)


def set_linear_weights(model, *weights):
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    for layer, weight in zip(layers, weights, strict=True):
        layer.weight.data = torch.tensor(weight)
    return model


def test_violation_message_names_worst_sample_and_layer():
    # f = x + b(a(x)) with a = 1/2 and b = 2. At x = 3 the terms of a are 4·9/(1/2)² and (2·3)².
    layers = {name: nn.Linear(1, 1, bias=False) for name in "ab"}
    model = set_linear_weights(
        model_cases.Net(lambda m, x: x + m.b(m.a(x)), **layers), [[0.5]], [[2.0]]
    )
    with pytest.raises(
        AssertionError, match=r"violated on sample 1: .* 'a', with lhs=144 and rhs=36"
    ):
        assert_bound_holds(model, torch.tensor([[0.0], [3.0]]), assume_chain=True)


def test_vacuous_bound_fails_with_exclusion_reasons():
    case = model_cases.build_case("skip_over_everything")
    with pytest.raises(AssertionError, match=r"vacuous.*Layer 'a': .*bypasses.*Layer 'b'"):
        assert_bound_holds(case.model, case.make_inputs())


@pytest.mark.parametrize(
    ("name", "message"),
    [("residual_blocks", "'2.0': .*bypasses"), ("tied_weights", "'1': .*more than once")],
)
def test_require_all_layers_fails_on_skip_or_tied_weights(name, message):
    case = model_cases.build_case(name)
    assert assert_bound_holds(case.model, case.make_inputs()).holds
    with pytest.raises(AssertionError, match=message):
        assert_bound_holds(case.model, case.make_inputs(), require_all_layers=True)


def test_min_tightness_message_names_least_tight_sample_and_layer():
    # The second output has gain 1 and the spectral norm is 2, so its tightness is 1/4.
    model = set_linear_weights(nn.Sequential(nn.Linear(2, 2)), [[2.0, 0.0], [0.0, 1.0]])
    arguments = model, torch.ones(2, 2), torch.eye(2)

    def f(u, y):
        return (u * y).sum(1)

    assert assert_bound_holds(*arguments, f=f, min_tightness=0.24).holds
    with pytest.raises(
        AssertionError, match=r"sample 1: .*tightness 0.25.*'0', with lhs=0.75 and rhs=3"
    ):
        assert_bound_holds(*arguments, f=f, min_tightness=0.26)


def test_max_input_grad_message_names_sample_with_largest_norm():
    # ∇ₓf = Wᵀy, whose norms are 1, 6 and 2.
    model = set_linear_weights(nn.Sequential(nn.Linear(2, 2)), [[2.0, 0.0], [0.0, 1.0]])
    arguments = model, torch.ones(3, 2), torch.tensor([[0.0, 1.0], [3.0, 0.0], [1.0, 0.0]])

    def f(u, y):
        return (u * y).sum(1)

    assert assert_bound_holds(*arguments, f=f, max_input_grad=6, max_lipschitz=2).holds
    with pytest.raises(AssertionError, match=r"is 6 on sample 1, above max_input_grad=1.5.*2 of 3"):
        assert_bound_holds(*arguments, f=f, max_input_grad=1.5)
    with pytest.raises(AssertionError, match="max_input_grad=0"):
        assert_bound_holds(*arguments, f=f, max_input_grad=0)


def test_max_lipschitz_message_names_sample_with_largest_spectral_norm():
    # The Jacobian is diag(3, 4) on the active units. Its Frobenius norm would be 5 on sample 2.
    weights = [[1.0, 0.0], [0.0, 1.0]], [[3.0, 0.0], [0.0, 4.0]]
    model = set_linear_weights(ineq.MLP([2, 2, 2], bias=False), *weights)
    x = torch.tensor([[1.0, -1.0], [-1.0, -1.0], [1.0, 1.0]])
    assert assert_bound_holds(model, x, max_lipschitz=4).holds
    with pytest.raises(AssertionError, match=r"is 4 on sample 2, above max_lipschitz=3.99.*1 of 3"):
        assert_bound_holds(model, x, f=lambda u: u[:, 0], max_lipschitz=3.99)


@pytest.mark.parametrize("name", ["max_input_grad", "max_lipschitz"])
def test_limit_detects_scaled_weight(name):
    model, x = ineq.MLP([4, 8, 3]), torch.randn(16, 4)
    assert assert_bound_holds(model, x, **{name: 5}).holds
    model[0].weight.data *= 1e6
    assert assert_bound_holds(model, x, require_all_layers=True).holds
    with pytest.raises(AssertionError, match=f"above {name}=5"):
        assert_bound_holds(model, x, **{name: 5})


def test_max_lipschitz_is_measured_at_the_selected_layer():
    model = nn.Sequential(nn.Embedding(5, 2), nn.Flatten(), nn.Linear(2, 1))
    set_linear_weights(model, [[3.0, 4.0]])
    with pytest.raises(AssertionError, match=r"is 5 on sample \d, above max_lipschitz=4"):
        assert_bound_holds(model, torch.tensor([[1], [3]]), at="0", max_lipschitz=4)


def test_unresolved_example_is_not_discarded_if_it_exceeds_a_limit(monkeypatch):
    model, x = set_linear_weights(nn.Linear(2, 1), [[3.0, 4.0]]), torch.ones(1, 2)
    report = replace(ineq.check(model, x), verdict="vacuous", unresolved=torch.ones(1))
    monkeypatch.setattr("ineq.testing.assertions.check", lambda *args, **kwargs: report)

    @given(st.just(x))
    def test(x):
        assert_bound_holds(model, x, max_lipschitz=4)

    assert "above max_lipschitz=4" in capture_failure(test)[0]


def test_equality_case_passes_min_tightness_of_one():
    assert assert_bound_holds(nn.Linear(5, 1), torch.randn(50, 5), min_tightness=1).holds


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_tightness": 50}, "min_tightness is 50"),
        ({"min_tightness": float("nan")}, "min_tightness is nan"),
        ({"max_input_grad": -1}, "max_input_grad is -1"),
        ({"max_input_grad": True}, "max_input_grad is True"),
        ({"max_lipschitz": float("nan")}, "max_lipschitz is nan"),
        ({"max_lipschitz": "1"}, "max_lipschitz is '1'"),
        ({"require_all_layers": True, "assume_chain": True}, "has no effect"),
        ({"require_all_layers": True, "constant": "optimal"}, "has no effect"),
    ],
)
def test_invalid_assertion_options_raise(options, message):
    with pytest.raises(ineq.IneqError, match=message):
        assert_bound_holds(nn.Linear(2, 1), torch.ones(1, 2), **options)


def test_out_of_range_example_is_discarded_only_inside_hypothesis():
    model = set_linear_weights(ineq.MLP([1, 1, 1], "gelu", bias=False), [[1.0]], [[1.0]])
    model, passed_values = model.double(), set()
    with pytest.raises(ineq.OutOfRangeError):
        assert_bound_holds(model, torch.tensor([[-30.0]]))

    @given(st.sampled_from([-30.0, 1.0]))
    def check_value(value):
        assert_bound_holds(model, torch.tensor([[value]]))
        passed_values.add(value)

    check_value()
    assert passed_values == {1.0}


def capture_failure(test):
    """Run `test`, and return its error message and its replay script."""
    with pytest.raises(AssertionError) as exception_info:
        test()
    notes = "\n".join(exception_info.value.__notes__)
    assert notes.count(replay.BEGIN_MARKER) == 1
    start, end = notes.index(replay.BEGIN_MARKER), notes.index(replay.END_MARKER)
    return str(exception_info.value), notes[start:end]


def assert_replay_raises_same_error(test, **namespace):
    message, script = capture_failure(test)
    with pytest.raises(AssertionError) as replayed:
        exec(script, namespace)
    assert str(replayed.value) == message


def test_replay_script_reproduces_shrunk_violation():
    @settings(max_examples=500, phases=[Phase.generate, Phase.shrink], report_multiple_bugs=False)
    @given(mlps(min_depth=2, max_depth=2, max_width=2, skips=True), st.data())
    def test(model, data):
        x, f = data.draw(inputs(model, max_samples=2)), data.draw(scalar_functions(model))
        assert_bound_holds(model, x, f=f, assume_chain=True)

    assert_replay_raises_same_error(test)


def test_replay_script_includes_mutations_after_drawing():
    @without_shrinking
    @given(mlps(min_depth=3, min_width=3, dtypes=torch.float32, **STRUCTURAL_OPTIONS), st.data())
    def test(model, data):
        x = data.draw(inputs(model)) + 1 / 3
        next(model.double().parameters()).data.add_(torch.pi)
        y = torch.zeros(len(x), dtype=torch.long)
        assert_bound_holds(model, x, y, f=F.cross_entropy, min_tightness=1)

    assert_replay_raises_same_error(test)


def test_replay_script_defines_everything_except_user_model():
    case = model_cases.build_case("categorical_input")

    @without_shrinking
    @given(inputs(case.model, like=case.make_inputs()))
    def test(x):
        assert_bound_holds(case.model, x, wrt=[0], min_tightness=1)

    assert "Define model first" in capture_failure(test)[1]
    assert_replay_raises_same_error(test, model=case.model)


def test_replay_script_includes_limits_and_names_of_parameter_objects():
    @without_shrinking
    @given(mlps(min_depth=2, activations="tanh", weights="normal", biases="zero"), st.data())
    def test(model, data):
        x, parameters = data.draw(inputs(model)), model[0].parameters()
        assert_bound_holds(model, x, parameters=parameters, max_input_grad=0, max_lipschitz=0)

    assert_replay_raises_same_error(test)


def test_unrelated_failure_prints_bit_exact_replay_script():
    outputs = []

    @without_shrinking
    @given(mlps(min_width=40, max_width=50, **STRUCTURAL_OPTIONS), st.data())
    def test(model, data):
        x, f = data.draw(inputs(model)), data.draw(scalar_functions(model))
        outputs.append(f(model(x)))
        assert len(model) < 4 or not x.all()

    namespace = {}
    exec(capture_failure(test)[1], namespace)
    assert torch.equal(namespace["f"](namespace["model"](namespace["x"])), outputs[-1])


def test_example_fails_if_classifier_has_skip_connection():
    skip_hook = property_test.classifier.hidden.register_forward_hook(lambda _, h, z: z + h[0])
    test = property_test.test_every_layer_of_the_classifier_counts.hypothesis.inner_test
    with skip_hook, pytest.raises(AssertionError, match="Layer 'hidden'"):
        test(torch.rand(2, 1, 6, 6), None)


def test_example_limit_passes_on_random_images_and_fails_on_a_low_contrast_one():
    test = property_test.test_standardized_classifier_is_insensitive_to_its_input
    x = torch.rand(64, 1, 6, 6)
    test.hypothesis.inner_test(x)
    x[17] *= 0.01
    with pytest.raises(AssertionError, match=r"on sample 17, above max_lipschitz=1.*1 of 64"):
        test.hypothesis.inner_test(x)


@pytest.mark.exhaustive
def test_example_failure_is_found_and_shrunk_to_one_sample():
    model = property_test.standardized_classifier
    test = property_test.test_standardized_classifier_is_insensitive_to_its_input
    message, script = capture_failure(test)
    assert "on sample 0, above max_lipschitz=1. Samples above the limit: 1 of 1." in message
    namespace = {"model": model}
    with pytest.raises(AssertionError, match="above max_lipschitz=1"):
        exec(script, namespace)
    assert namespace["x"].shape == (1, 1, 6, 6)
