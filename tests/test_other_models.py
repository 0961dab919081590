"""Compare `ineq.check` with a per-sample autograd loop on third-party and custom models."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from sklearn import datasets
from sklearn.neural_network import MLPClassifier, MLPRegressor

import ineq
from examples import constants, demo, other_models
from examples.common import load_mnist
from tests import oracle
from tests.oracle import assert_close

# The terms that C includes for each affine call: "w" for the weight, "b" for the bias.
EXPECTED_TERMS = {
    "rtdl MLP": "wb wb wb",
    "rtdl ResNet": "wb - - - - wb",
    "scikit-learn, two classes": "wb wb wb",
    "scikit-learn, three classes": "wb wb wb",
    "scikit-learn regressor": "wb wb wb",
    "SIREN": "wb wb wb",
    "discriminator with spectral_norm": "b b b",
    "actor-critic": "wb wb - -",
}


def assert_report_matches(report, expected, expected_terms):
    assert report.holds
    # The float32 residual y - u of a fitted model loses precision to cancellation.
    assert_close(report.input_grad_sq, expected.input_grad_sq, 1e-3)
    assert_close(report.rhs, expected.rhs, 1e-3)
    constant = 0
    for terms, norms in zip(expected_terms.split(), expected.layers, strict=True):
        numerator = ("w" in terms) * norms.input_norm**2 + ("b" in terms)
        constant = constant + numerator / (norms.weight_norm * norms.jacobian_norm) ** 2
    assert_close(report.constant, constant, 4e-5)


@pytest.mark.parametrize("name", EXPECTED_TERMS)
def test_check_matches_per_sample_loop(name):
    model, x, y, f = other_models.PROBLEMS[name]()
    x, y = x[:: len(x) // 8], y[:: len(y) // 8]
    # The actor-critic casts its input to float32, so it cannot run in float64.
    reference_model = model if name == "actor-critic" else copy.deepcopy(model).double()
    reference_x, reference_y = (
        t.to(next(reference_model.parameters()).dtype) if t.is_floating_point() else t
        for t in (x, y)
    )
    report = ineq.check(model, x, y, f=f)
    assert_report_matches(
        report,
        oracle.compute_per_sample(reference_model, reference_x, reference_y, f, layers=True),
        EXPECTED_TERMS[name],
    )
    optimal = ineq.check(model, x, y, f=f, constant="optimal")
    assert optimal.holds and (optimal.lhs >= report.lhs).all()


def compute_spectral_norm(matrix):
    """Use the smaller Gram matrix, which is several times faster than an SVD of `matrix`."""
    gram = matrix @ matrix.mT if matrix.shape[-2] < matrix.shape[-1] else matrix.mT @ matrix
    return torch.linalg.eigvalsh(gram)[..., -1].sqrt()


@pytest.mark.slow
@pytest.mark.parametrize("token_count", [2, pytest.param(None, marks=pytest.mark.exhaustive)])
def test_distilgpt2_feed_forward_matches_per_sample_loop(token_count):
    block, x, _, f = other_models.build_gpt2_feed_forward_problem()
    x = x[:token_count]
    report = ineq.check(block, x, f=f)
    assert [(t.name, t.excluded) for t in report.layers] == [("c_fc", None), ("c_proj", None)]
    reference_model, x = copy.deepcopy(block).double(), x.double()
    expected = oracle.compute_per_sample(reference_model, x, f=f)
    assert report.holds
    assert_close(report.rhs, expected.rhs, 1e-4)
    assert_close(report.input_grad_sq, expected.input_grad_sq, 1e-4)
    z = reference_model.c_fc(x[:3])
    (activation_grad,) = torch.autograd.grad(reference_model.act(z).sum(), z)
    jacobians = activation_grad[:, :, None] * reference_model.c_fc.weight.detach().T
    assert_close(report.layers[1].jacobian_norm[:3], compute_spectral_norm(jacobians), 1e-5)
    for layer, module in zip(
        report.layers, (reference_model.c_fc, reference_model.c_proj), strict=True
    ):
        assert_close(layer.weight_norm, compute_spectral_norm(module.weight.detach()), 1e-5)


@pytest.mark.parametrize("activation", ["relu", "tanh", "logistic", "identity"])
@pytest.mark.parametrize("task", ["binary", "classes", "labels", "value", "values", "counts"])
def test_from_sklearn_matches_estimator_predictions(activation, task):
    x, y = other_models.load_standardized(datasets.load_wine)
    multilabel_targets = np.stack([y == 0, y < 2], 1)
    estimator, targets = {
        "binary": (MLPClassifier(), y == 0),
        "classes": (MLPClassifier(), y),
        "labels": (MLPClassifier(), multilabel_targets),
        "value": (MLPRegressor(), y),
        "values": (MLPRegressor(), multilabel_targets),
        "counts": (MLPRegressor(loss="poisson"), y),
    }[task]
    estimator.set_params(hidden_layer_sizes=(6, 5), activation=activation)
    other_models.fit_estimator(estimator, x, targets)
    expected = getattr(estimator, "predict_proba", estimator.predict)(x).reshape(len(x), -1)
    rng_state = torch.get_rng_state()
    assert_close(ineq.MLP.from_sklearn(estimator)(torch.tensor(x)).detach(), expected, 1e-12, 1e-14)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_from_sklearn_rejects_unfitted_estimator():
    with pytest.raises(ineq.IneqError, match="without fitted layers"):
        ineq.MLP.from_sklearn(MLPClassifier())


@pytest.mark.parametrize(
    ("run_example", "expected"),
    [
        (demo.main, "Holds on all 360 samples"),
        (lambda: constants.main(["--quick"]), "| residual"),
        (lambda: other_models.main(["SIREN"]), "| SIREN"),
    ],
)
def test_example_prints_its_result(run_example, expected, capsys, monkeypatch):
    monkeypatch.setattr(constants, "load_mnist", partial(load_mnist, test=0.004))
    run_example()
    assert expected in capsys.readouterr().out
