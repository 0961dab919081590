import copy
import pickle

import numpy as np
import pytest
import torch
from sklearn import preprocessing as pre
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from torch import nn

import ineq
from tests.oracle import assert_close, compute_per_sample

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def get_layer_types(model):
    return [type(layer).__name__ for layer in model]


def test_output_matches_explicit_formula():
    model, x = (
        ineq.MLP([3, 5, 4, 2], ["tanh", nn.ReLU], output_activation="sigmoid"),
        torch.randn(6, 3),
    )
    a, b, c = model[0], model[2], model[4]
    h = ((x @ a.weight.T + a.bias).tanh() @ b.weight.T + b.bias).relu()
    torch.testing.assert_close(model(x), (h @ c.weight.T + c.bias).sigmoid())


def test_options_add_expected_layer_types():
    model = ineq.MLP([3, 5, 2], "gelu", bias=False, norm="batch", dropout=0.1)
    assert get_layer_types(model) == ["Linear", "BatchNorm1d", "GELU", "Dropout", "Linear"]
    assert model[0].bias is None and get_layer_types(ineq.MLP([3, 2])) == ["Linear"]


def test_activation_instance_is_copied_per_layer():
    model = ineq.MLP([3, 5, 5, 2], nn.PReLU(init=0.1))
    assert model[1] is not model[3] and model[3].weight.item() == pytest.approx(0.1)


def test_residual_wraps_only_square_hidden_layers():
    model, h = ineq.MLP([3, 5, 5, 2], "tanh", residual=True), torch.randn(6, 5)
    assert get_layer_types(model) == ["Linear", "Tanh", "Residual", "Linear"]
    torch.testing.assert_close(model[2](h), h + model[2][0](h).tanh())


@pytest.mark.parametrize(
    ("init", "variance"),
    [("he", 2 / 400), ("lecun", 1 / 400), ("xavier", 2 / 600), ("orthogonal", 1 / 400)],
)
def test_init_sets_weight_variance_and_zero_bias(init, variance):
    layer = ineq.MLP([400, 200], init=init)[0]
    assert_close(layer.weight.detach().var(), variance, 0.03)
    assert not layer.bias.any()


def test_slicing_deepcopy_and_pickle_preserve_output():
    model, x = ineq.MLP([3, 5, 5, 2], "sin", residual=True), torch.randn(6, 3)
    assert model[:2][0] is model[0]
    for model_copy in (
        nn.Sequential(model[:2], model[2:]),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert torch.equal(model_copy(x), model(x))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([3],), {}, "widths"),
        (([3, 0, 2],), {}, "positive integers"),
        (([3, 2], "rleu"), {}, "'rleu' is unknown"),
        (([3, 4, 2], ["relu", "tanh"]), {}, "2 items for 1 hidden"),
        (([3, 4, 2], torch.relu), {}, "does not construct an nn.Module"),
        (([3, 4, 2],), {"norm": "group"}, "norm 'group'"),
        (([3, 4, 2],), {"residual": True}, "residual=True has no effect"),
        (([3, 4, 2],), {"dropout": 1.0}, "dropout"),
    ],
)
def test_invalid_options_raise(arguments, options, message):
    with pytest.raises(ineq.IneqError, match=message):
        ineq.MLP(*arguments, **options)


def test_state_dict_keys_are_layer_indices():
    assert list(ineq.MLP([3, 5, 2]).state_dict()) == ["0.weight", "0.bias", "2.weight", "2.bias"]


FEATURES = np.random.default_rng(0).normal([5, -300, 0.1], [1, 40, 0.02], (30, 3))
LABELS = np.arange(30) % 3
BOOLEANS = True, False
SCALERS = [
    *([pre.StandardScaler(with_mean=a, with_std=b)] for a in BOOLEANS for b in BOOLEANS),
    *([pre.RobustScaler(with_centering=a, with_scaling=b)] for a in BOOLEANS for b in BOOLEANS),
    [pre.RobustScaler(quantile_range=(10, 80), unit_variance=True)],
    [pre.MinMaxScaler((-1, 3))],
    [pre.MaxAbsScaler()],
    ["passthrough"],
    [make_pipeline(pre.MaxAbsScaler(), None, pre.StandardScaler()), pre.MinMaxScaler()],
]


def fit_pipeline(*steps, x=FEATURES, estimator_class=MLPRegressor):
    mlp = estimator_class(hidden_layer_sizes=(5,), activation="tanh", max_iter=3, random_state=0)
    return make_pipeline(*steps, mlp).fit(x, LABELS)


@pytest.mark.parametrize("steps", SCALERS, ids=str)
def test_converted_pipeline_has_same_predictions_and_parameters(steps):
    pipeline = fit_pipeline(*steps)
    model, mlp = ineq.MLP.from_sklearn(pipeline), pipeline[-1]
    assert_close(model(torch.tensor(FEATURES)).detach()[:, 0], pipeline.predict(FEATURES), 1e-11)
    expected = [
        array for w, b in zip(mlp.coefs_, mlp.intercepts_, strict=True) for array in (w.T, b)
    ]
    assert [p.tolist() for p in model.parameters()] == [array.tolist() for array in expected]


def test_converted_pipeline_is_differentiated_by_unscaled_features():
    pipeline = fit_pipeline(pre.StandardScaler())
    model, x = ineq.MLP.from_sklearn(pipeline), torch.tensor(FEATURES[:6])
    report = ineq.check(model, x)
    perturbations = np.diag(1e-5 * FEATURES.std(0))
    derivatives = [
        (pipeline.predict(FEATURES[:6] + h) - pipeline.predict(FEATURES[:6] - h)) / (2 * h.sum())
        for h in perturbations
    ]
    assert_close(report.input_grad_sq, np.square(derivatives).sum(0), 1e-7)
    scaled = torch.tensor(pipeline[0].transform(FEATURES[:6]))
    assert_close(report.rhs, compute_per_sample(ineq.MLP.from_sklearn(pipeline[-1]), scaled).rhs)
    layers = compute_per_sample(model, x, layers=True).layers
    contributions = ((1 + t.input_norm**2) / (t.weight_norm * t.jacobian_norm) ** 2 for t in layers)
    assert_close(report.constant, sum(contributions), 4e-5)
    assert report.holds


def test_nested_float32_pipeline_with_constant_feature_matches_predict_proba():
    x = np.c_[FEATURES, np.ones(30)].astype(np.float32)
    inner_pipeline = fit_pipeline(pre.StandardScaler(), x=x, estimator_class=MLPClassifier)
    model = ineq.MLP.from_sklearn(Pipeline([("first", "passthrough"), ("rest", inner_pipeline)]))
    torch.testing.assert_close(
        model(torch.tensor(x)), torch.tensor(inner_pipeline.predict_proba(x))
    )
    with pytest.raises(ineq.IneqError, match="fitted on 4 features"):
        model(torch.ones(2, 1))


class StandardScaler(pre.StandardScaler):
    def transform(self, x):
        return np.tanh(super().transform(x))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (pre.Normalizer(), r"'normalizer' \(Normalizer\).* not one of the affine"),
        (make_pipeline(pre.PolynomialFeatures()), "'pipeline__polynomialfeatures'"),
        (StandardScaler(), "'standardscaler'.* not one of the affine"),
        (pre.MinMaxScaler(clip=True), "'minmaxscaler'.* clip=True"),
        (pre.MaxAbsScaler(clip=True), "'maxabsscaler'.* clip=True"),
    ],
)
def test_non_affine_step_raises_with_its_name(step, message):
    with pytest.raises(ineq.IneqError, match=message):
        ineq.MLP.from_sklearn(fit_pipeline(step))


def test_unfitted_or_incomplete_pipeline_raises():
    for scaler in pre.StandardScaler(), pre.StandardScaler().fit(FEATURES[:, :1]):
        with pytest.raises(ineq.IneqError, match=r"'standardscaler'.* not fitted on the 3"):
            ineq.MLP.from_sklearn(make_pipeline(scaler, fit_pipeline()[-1]))
    with pytest.raises(ineq.IneqError, match="StandardScaler without fitted layers"):
        ineq.MLP.from_sklearn(fit_pipeline(pre.StandardScaler())[:1])
