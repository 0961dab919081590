"""Run the training examples in quick mode, and test the measurements that they report."""

import itertools
import math

import pytest
import torch
from matplotlib.image import imread
from sklearn.metrics import r2_score
from torch import nn

import ineq
from examples import circuit_figure, penalties
from examples.claims import __main__ as claims
from examples.claims import arc_length, drift, imitation, initial_norms, learning_rate
from examples.claims.sgd import iter_sgd_steps
from examples.common import (
    WIDTHS,
    DataSplits,
    Split,
    compute_geometric_complexity,
    load_small_mnist,
)
from examples.datasets import Task, load_task


@pytest.fixture(scope="module")
def data():
    return load_small_mnist(quick=True)


@pytest.fixture
def cached_mnist(data, monkeypatch):
    """Reuse `data`, so that each example does not parse the MNIST file again."""
    for module in drift, imitation, learning_rate:
        monkeypatch.setattr(module, "load_small_mnist", lambda quick: data)


def test_penalties_quick_mode_prints_every_method_and_reuses_saved_runs(
    tmp_path, capsys, monkeypatch
):
    arguments = ["--quick", "--out", str(tmp_path / "new")]
    penalties.main(arguments)
    output = capsys.readouterr().out
    for name in (*penalties.SEARCH_GRIDS, *penalties.QUICK_TASKS):
        assert output.count(f"| {name} ") >= 2  # Clean, and under attack.
    assert "nan" not in output
    monkeypatch.delattr(penalties, "train_model")
    penalties.main(arguments)
    assert capsys.readouterr().out == output


@pytest.mark.usefixtures("cached_mnist")
def test_claims_quick_mode_prints_every_claim_and_saves_figures(tmp_path, capsys):
    claims.main(["--quick", "--out", str(tmp_path / "new")])
    output = capsys.readouterr().out
    assert "nan ±" not in output
    for letter in "abcde":
        assert f"Claim {letter}." in output
        assert imread(tmp_path / "new" / f"claim_{letter}.png").std() > 0


def test_tuning_uses_validation_metrics_and_a_separate_seed():
    def evaluate_run(strength, seed):
        return penalties.Metrics(-max(strength, 2), -strength, strength, attacked_score=seed)

    result = penalties.tune_and_evaluate(evaluate_run, (1, 2, 3), seed_count=5)
    assert result.strength == 2
    assert len({run.attacked_score for run in result.runs} - {penalties.TUNING_SEED}) == 5
    assert [penalties.format_strength(s, (1, 2, 3)) for s in (1, 2, 3)] == ["1*", "2", "3*"]


def test_label_noise_changes_only_training_and_validation_labels():
    clean, noisy = (load_task(Task("wine", is_noisy), seed=1) for is_noisy in (False, True))
    changed = {
        f"{name}.{field}"
        for name, before, after in zip(DataSplits._fields, clean, noisy, strict=True)
        for field in Split._fields
        if not torch.equal(getattr(before, field), getattr(after, field))
    }
    assert changed == {"train.y", "validation.y"}
    samples = torch.cat([split.x for split in clean])
    assert len(samples.unique(dim=0)) == len(samples) == 178


def test_attack_and_score_match_closed_forms_for_linear_regression():
    model, split = nn.Linear(5, 1), Split(torch.randn(9, 5), torch.randn(9, 1))
    residuals = (model(split.x) - split.y)[:, 0].detach()
    expected = (residuals.abs() + 0.3 * model.weight.norm()).square()
    torch.testing.assert_close(penalties.compute_attacked_errors(model, split, 0.3), expected)
    expected_score = 100 * r2_score(split.y, model(split.x).detach())
    assert penalties.compute_score(residuals.square(), split.y) == pytest.approx(
        expected_score, rel=1e-5
    )


def test_attack_matches_closed_form_for_linear_classifier():
    model, x, y = nn.Linear(5, 2), torch.randn(40, 5), torch.randint(2, (40,))
    margins = model(x).diff()[:, 0] * (2 * y - 1) - 0.3 * model.weight.diff(dim=0).norm()
    errors = penalties.compute_attacked_errors(model, Split(x, y), 0.3)
    torch.testing.assert_close(errors, -margins)
    assert penalties.compute_score(errors, y) == pytest.approx(2.5 * (margins > 0).sum().item())


@pytest.mark.parametrize("kind", penalties.PENALTY_KINDS)
def test_training_with_a_penalty_lowers_it(data, kind):
    def compute_trained_penalty(method):
        strength = penalties.SEARCH_GRIDS[kind][-1]
        model = penalties.train_model(data.train, method, strength, seed=1, step_count=15)
        return ineq.penalty(model, *data.train, f=nn.CrossEntropyLoss(), kind=kind)

    assert compute_trained_penalty(kind) < compute_trained_penalty("none")


def test_complexity_of_linear_map_equals_squared_frobenius_norm():
    layer = nn.Linear(5, 3)
    expected = layer.weight.square().sum().item()
    actual = compute_geometric_complexity(layer, torch.randn(4, 5))
    assert actual == pytest.approx(expected)


def test_orthogonal_weights_have_norm_one():
    norms = initial_norms.compute_weight_norms("orthogonal", 16, seed=1)
    assert norms == pytest.approx([1] * 3, rel=1e-5)


def test_penalty_ratio_matches_ineq_penalty(data):
    model = ineq.MLP(WIDTHS)
    parameter_penalty, input_penalty = (
        ineq.penalty(model, *data.train, f=nn.CrossEntropyLoss(), kind=kind).item()
        for kind in ("parameter", "input")
    )
    ratio = drift.compute_metrics(model, data.train)["parameter / input penalty"]
    assert ratio == pytest.approx(parameter_penalty / input_penalty, rel=1e-4)


@pytest.mark.parametrize("lr", [0.06, 0.5])
def test_learning_rates_are_compared_at_exactly_equal_loss(data, lr):
    losses, model = (1.5, 1.49, 0.5), ineq.MLP(WIDTHS, init="he")
    models = learning_rate.iter_models_at_losses(losses, model, data.train, lr)
    actual_losses = [
        learning_rate.compute_training_loss(snapshot, data.train) for snapshot in models
    ]
    assert actual_losses == pytest.approx(losses, rel=1e-4)


def test_energy_is_nan_if_target_loss_is_not_reached(data, monkeypatch):
    monkeypatch.setattr(learning_rate, "MAX_STEPS", 2)
    (checkpoint,) = learning_rate.measure_at_losses(data, None, 0.03, 1, [0.01])
    assert math.isnan(checkpoint.energy)


def test_batch_penalty_matches_one_large_step_to_second_order():
    """Halving the learning rate divides the error by 4 without the penalty, and by 8 with it."""
    split = Split(torch.randn(20, 3).double(), torch.randint(2, (20,)))

    def train_parameters(config, step_count):
        torch.manual_seed(0)
        model = ineq.MLP([3, 4, 2], "tanh").double()
        steps = iter_sgd_steps(model, split, config.lr, batch_penalty=config.penalty_weight)
        next(itertools.islice(steps, step_count, None))
        return nn.utils.parameters_to_vector(model.parameters()).detach()

    def compute_error(large_lr, is_imitating):
        small_config = imitation.SgdConfig(large_lr / 5, large_lr if is_imitating else large_lr / 5)
        return (
            (
                train_parameters(small_config, 5)
                - train_parameters(imitation.SgdConfig(large_lr, large_lr), 1)
            )
            .norm()
            .item()
        )

    assert compute_error(0.02, False) / compute_error(0.01, False) == pytest.approx(4, rel=0.05)
    assert compute_error(0.02, True) / compute_error(0.01, True) == pytest.approx(8, rel=0.05)


def test_equal_flow_time_gives_equal_loss_decrease(data):
    before = learning_rate.compute_training_loss(imitation.init_model(1), data.train)
    slow, fast = (
        imitation.train_to_flow_time(data, imitation.SgdConfig(r, r), 1, 2)[0] for r in (0.025, 0.1)
    )
    assert before > slow
    assert before - slow == pytest.approx(before - fast, rel=0.05)


def test_circuit_figure_is_900_pixels_wide_and_under_60_kb(tmp_path):
    circuit_figure.main(["--out", str(tmp_path)])
    assert imread(tmp_path / "circuit.png").shape[1] == 900
    assert (tmp_path / "circuit.png").stat().st_size < 60_000


def test_arc_length_of_parabola_matches_closed_form():
    expected = math.sqrt(5) + math.asinh(2) / 2
    assert arc_length.compute_arc_length(arc_length.GRID, arc_length.GRID**2) == pytest.approx(
        expected
    )


def test_spline_interpolates_points_with_zero_curvature_at_endpoints():
    points = arc_length.sample_points(1)
    curve = arc_length.compute_natural_spline(points)
    torch.testing.assert_close(curve[::200].float(), points.y)
    curvature = curve.diff(2, dim=0).abs()
    assert curvature[[0, -1]].max() < 0.02 * curvature.max()
