import io
import subprocess
import sys
from collections import OrderedDict
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from matplotlib.colors import to_hex
from torch import nn

import ineq
from ineq import plot
from tests import model_cases

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
EXHAUSTIVE = pytest.mark.exhaustive


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def make_report(batch_size=8, **options):
    return ineq.check(ineq.MLP([4, 6, 3], "tanh"), torch.randn(batch_size, 4), **options)


def make_case_report(name, **options):
    case = model_cases.build_case(name)
    return ineq.check(case.model, case.make_inputs(), **options)


def make_violated_report():
    """Check a layer that is called twice, so that rhs is 0 at x = 0."""
    layer = nn.Linear(1, 1)
    layer.load_state_dict({"weight": -torch.ones(1, 1), "bias": torch.zeros(1)})
    x = torch.tensor([[0.0], [0.3], [5.0]])
    return ineq.check(nn.Sequential(layer, layer), x, assume_chain=True)


def make_extreme_report():
    sides = torch.tensor([0, 5e-324, 1e-199, 1, 1e199, 1e308], dtype=torch.float64)
    return replace(make_report(6), lhs=sides, rhs=sides, input_grad_sq=sides)


@dataclass(frozen=True, eq=False)
class CircuitLayer(ineq.Layer):
    resistance: torch.Tensor | None = None


def make_circuit_report():
    """Layer "in" has lhs > rhs and one infinite resistance. Layer "up" has zero resistance."""
    ones, resistance = torch.ones(3).double(), torch.tensor([2, 5, np.inf]).double()
    sides = {"input_norm": ones, "weight_grad_sq": ones}
    layers = (
        CircuitLayer("in", **sides, weight_term=3 * ones, resistance=resistance),
        CircuitLayer("up", "a skip shorts it", **sides, weight_term=0 * ones, resistance=0 * ones),
    )
    return replace(make_report(3), layers=layers, constant_name="circuit")


def make_mostly_excluded_report():
    """Return a report with 70 layers, of which only the first and the last have terms."""
    report = make_report()
    first_layer, last_layer = report.layers
    excluded_fields = {
        "weight_term": 0 * report.lhs,
        "bias_term": None,
        "excluded": "a path bypasses it",
    }
    excluded_layers = [
        replace(first_layer, name=f"block.{i}", **excluded_fields) for i in range(68)
    ]
    return replace(report, layers=(first_layer, *excluded_layers, last_layer))


REPORT_FACTORIES = {
    "circuit": make_circuit_report,
    "mostly excluded": make_mostly_excluded_report,
    "one sample": lambda: make_report(1),
    "60,000 samples": lambda: make_report(60_000),
    "100 layers": lambda: ineq.check(ineq.MLP([3] * 101, "tanh"), torch.randn(2, 3)),
    "no affine layer": lambda: ineq.check(nn.PReLU(), torch.randn(5, 3)),
    "layerwise, excluded": lambda: make_case_report("residual_blocks", constant="layerwise"),
    "optimal": lambda: make_report(constant="optimal"),
    "vacuous": lambda: make_case_report("skip_over_everything"),
    "all zero": lambda: make_report(f=lambda u: 0 * u[:, 0]),
    "violated": make_violated_report,
    "float64 limits": make_extreme_report,
}


def get_points(axes, label):
    (artist,) = (a for a in axes.get_children() if str(a.get_label()).startswith(label))
    return np.asarray(artist.get_xydata() if artist in axes.lines else artist.get_offsets())


def get_curves(axes):
    return [line for line in axes.lines if line.get_marker() != "None"]


def get_ticks(axis):
    labels = [label.get_text() for label in axis.get_ticklabels()]
    return dict(zip(labels, axis.get_ticklocs(), strict=True))


def assert_in_view(axes, points):
    for values, limits in zip(points.T, (axes.get_xlim(), axes.get_ylim()), strict=True):
        values = values[~np.isnan(values)]
        assert ((min(limits) <= values) & (values <= max(limits))).all()


def render_without_layout(figure):
    """The constrained layout is most of the rendering time."""
    figure.set_layout_engine("none")
    figure.draw_without_rendering()


def assert_figure_is_valid(figure, report, should_render):
    if should_render:
        figure.savefig(io.BytesIO(), dpi=30)
    assert figure.get_suptitle().lower().startswith(report.verdict)
    for axes in figure.axes:
        for line in get_curves(axes):
            assert_in_view(axes, line.get_xydata())


def parametrize_reports(*default_names):
    """Rendering is slow, so by default only the most extreme values are rendered."""
    rendered = [
        pytest.param(name, True, marks=() if name == "float64 limits" else EXHAUSTIVE)
        for name in REPORT_FACTORIES
    ]
    unrendered = [(name, False) for name in default_names]
    return pytest.mark.parametrize(("name", "should_render"), rendered + unrendered)


@parametrize_reports("100 layers", "no affine layer", "optimal", "vacuous")
def test_history_points_are_within_axis_limits(name, should_render):
    report = REPORT_FACTORIES[name]()
    figure = plot.history({"a": [report] * 2, "b": [report]})
    assert_figure_is_valid(figure, report, should_render)


@parametrize_reports(*(name for name in REPORT_FACTORIES if name != "float64 limits"))
def test_report_points_are_within_axis_limits(name, should_render):
    report = REPORT_FACTORIES[name]()
    report_figure = plot.report(report)
    assert_figure_is_valid(report_figure, report, should_render)
    points = np.concatenate(
        [collection.get_offsets() for collection in report_figure.axes[0].collections]
    )
    assert np.isfinite(points).all(1).sum() == len(report.lhs)
    assert_in_view(report_figure.axes[0], points)


def test_report_figure_matches_report_values():
    report = make_report()
    samples, sides, slack = plot.report(report).axes
    np.testing.assert_allclose(get_points(samples, "left").T, [report.rhs, report.lhs])
    for axes, label, field in (
        (sides, "left", "lhs"),
        (sides, "right", "rhs"),
        (slack, "tightness", "tightness"),
        (slack, "weight", "weight_alignment"),
        (slack, "Jacobian", "jacobian_alignment"),
    ):
        medians = [np.median(getattr(layer, field).numpy()) for layer in report.layers]
        np.testing.assert_allclose(get_points(axes, label).T, [medians, [0, 1]])
    assert get_ticks(sides.yaxis) == {"0": 0, "2": 1}
    assert sides.get_ylim() == slack.get_ylim()


@pytest.mark.parametrize(
    ("constant", "last_field"), [("published", "jacobian_norm"), ("layerwise", "product_norm")]
)
def test_history_figure_matches_report_values(constant, last_field):
    reports, steps = [make_report(constant=constant) for _ in range(3)], [0, 10, 50]
    sides, gradient, tightness, *panels, _ = plot.history(iter(reports), torch.tensor(steps)).axes
    for line, key in (
        (sides.lines[0], "rhs_mean"),
        (sides.lines[1], "lhs_mean"),
        (gradient.lines[0], "input_grad_sq_mean"),
        (tightness.lines[1], "tightness_median"),
    ):
        np.testing.assert_allclose(line.get_data(), [steps, [r.summary()[key] for r in reports]])
    fields = "lhs", "rhs", "tightness", "weight_norm", "input_norm", last_field
    for axes, field in zip(panels, fields, strict=True):
        statistic = np.median if field == "tightness" else np.mean
        values = [[getattr(r.layers[t], field) for r in reports] for t in range(2)]
        expected = [[statistic(np.asarray(v)) for v in row] for row in values if row[0] is not None]
        np.testing.assert_allclose([line.get_ydata() for line in get_curves(axes)], expected)


def test_mapping_keys_are_sorted_and_used_as_steps():
    early, late = make_report(), make_report()
    figure = plot.history({50: late, 10: early})
    expected = [[10, 50], [early.rhs.mean(), late.rhs.mean()]]
    np.testing.assert_allclose(figure.axes[0].lines[0].get_data(), expected)
    assert not figure.legends


def test_each_run_has_its_steps_values_and_line_style_in_every_panel():
    runs = {
        "_$x^$": {0: make_report(), 5: make_report(), 9: make_report()},
        0.1: {2: make_report(), 40: make_report()},
    }
    figure = plot.history(runs)
    render_without_layout(figure)
    (legend,) = figure.legends
    assert [text.get_text() for text in legend.get_texts()] == ["_$x^$", "0.1"]
    styles = [handle.get_linestyle() for handle in legend.legend_handles]
    assert len(set(styles)) == 2
    for axes in figure.axes[:9]:
        actual = {(line.get_linestyle(), *line.get_xdata()) for line in get_curves(axes)}
        assert actual == {(style, *run) for style, run in zip(styles, runs.values(), strict=True)}
    for line, run in zip(figure.axes[3].lines[2:], runs.values(), strict=True):
        np.testing.assert_allclose(line.get_ydata(), [r.layers[1].lhs.mean() for r in run.values()])


def get_colors(lines):
    return [to_hex(line.get_color()) for line in lines]


@pytest.mark.parametrize("run_count", [2, pytest.param(6, marks=EXHAUSTIVE), 11])
def test_runs_differ_by_color_in_panels_with_one_curve_per_run(run_count):
    report = make_report()
    figure = plot.history({f"run {index}": [report] for index in range(run_count)})
    colors = get_colors(figure.legends[0].legend_handles)
    assert len(set(colors)) == run_count
    sides, gradient, tightness, *layer_panels, _ = figure.axes
    assert get_colors(get_curves(gradient)) == get_colors(get_curves(tightness)) == colors
    assert [to_hex(band.get_facecolor()[0]) for band in tightness.collections] == colors
    for axes in sides, *layer_panels:  # Two sides or two layers, each in one colour.
        first, second = np.reshape(get_colors(get_curves(axes)), (2, run_count))
        assert {*first} == {first[0]} and {*second} == {second[0]} != {first[0]}


def test_runs_with_one_layer_differ_by_color_in_layer_panels():
    models = {"a": nn.Sequential(nn.Linear(4, 2)), "b": nn.Sequential(nn.Tanh(), nn.Linear(4, 2))}
    figure = plot.history({name: [ineq.check(m, torch.randn(5, 4))] for name, m in models.items()})
    colors = get_colors(figure.legends[0].legend_handles)
    assert len(figure.axes) == 9  # There is no colour bar.
    for axes in figure.axes[3:]:
        curves = [line for line in get_curves(axes) if not np.isnan(line.get_ydata()).all()]
        assert get_colors(curves) == colors
        assert axes.get_ylabel() == "layer 0, 1"


def test_steps_iterator_is_reused_for_every_run():
    figure = plot.history(
        {"a": [make_report(), make_report()], "b": [make_report(), make_report()]}, iter([3, 7])
    )
    assert [list(line.get_xdata()) for line in figure.axes[1].lines] == [[3, 7], [3, 7]]


def test_checkpoint_names_become_x_tick_labels():
    pretrained, finetuned = make_report(), make_report()
    figure = plot.history({"pretrained": pretrained, "finetuned": finetuned})
    assert get_ticks(figure.axes[6].xaxis) == {"pretrained": 0, "finetuned": 1}
    expected = [[0, 1], [pretrained.rhs.mean(), finetuned.rhs.mean()]]
    np.testing.assert_allclose(figure.axes[0].lines[0].get_data(), expected)


def test_circuit_plots_resistance_and_allows_layer_tightness_above_one():
    report_figure, history_figure = (
        plot.report(make_circuit_report()),
        plot.history([make_circuit_report()]),
    )
    assert get_points(report_figure.axes[2], "tightness")[0, 0] == 3
    assert "may exceed 1" in report_figure.axes[2].get_xlabel()
    resistance = history_figure.axes[6]
    assert resistance.get_title().startswith("Resistance")
    assert [line.get_ydata()[0] for line in resistance.lines] == [
        5,
        get_ticks(resistance.yaxis)["0"],
    ]
    for figure in report_figure, history_figure:
        assert not figure.findobj(lambda artist: str(artist.get_label()).startswith("violated"))


def test_excluded_layers_of_deep_model_share_one_row_and_color():
    report = make_mostly_excluded_report()
    report_figure, history_figure = plot.report(report), plot.history([report])
    assert list(get_ticks(report_figure.axes[1].yaxis)) == ["0", "2", "(68 with no term)"]
    assert list(get_points(report_figure.axes[1], "right, with")[:, 1]) == [2] * 68
    assert list(get_ticks(history_figure.axes[-1].yaxis)) == ["0", "2"]
    left, right = history_figure.axes[3].lines, history_figure.axes[4].lines
    assert (len(left), len(right), len({str(line.get_color()) for line in right})) == (2, 70, 3)
    assert "68 layers with no term" in history_figure.get_supxlabel()


@pytest.mark.parametrize("draw", [plot.report, lambda report: plot.history([report])])
def test_unresolved_samples_do_not_affect_points_or_limits(draw):
    def append_unresolved_sample(record):
        tensors = {name: t for name, t in vars(record).items() if torch.is_tensor(t)}
        outliers = {
            name: t.new_tensor([1e30 if "term" in name else 1e9]) for name, t in tensors.items()
        }
        return replace(
            record, **{name: torch.cat([t, outliers[name]]) for name, t in tensors.items()}
        )

    report = make_report()
    extended_report = replace(
        append_unresolved_sample(report), layers=tuple(map(append_unresolved_sample, report.layers))
    )
    expected, actual = draw(report), draw(extended_report)
    for expected_axes, actual_axes in zip(expected.axes, actual.axes, strict=True):
        np.testing.assert_equal(
            expected_axes.viewLim.get_points(), actual_axes.viewLim.get_points()
        )
        np.testing.assert_equal(
            *([line.get_xydata() for line in a.lines] for a in (expected_axes, actual_axes))
        )
    assert "1 unresolved sample." in actual.get_supxlabel()

    unresolved_figure = draw(replace(report, verdict="vacuous", unresolved=torch.ones(8)))
    render_without_layout(unresolved_figure)
    per_sample_axes = unresolved_figure.axes[:6]  # A weight's norm does not depend on the samples.
    assert all(
        np.isnan(line.get_ydata()).all() for axes in per_sample_axes for line in get_curves(axes)
    )


def test_zero_and_infinity_are_drawn_at_dedicated_ticks():
    report = make_violated_report()
    samples = plot.report(report).axes[0]
    assert len(get_points(samples, "violated")) == (report.lhs > report.rhs).sum() == 2
    assert get_points(samples, "violated")[0, 0] == get_ticks(samples.xaxis)["0"]
    tightness = plot.history([report]).axes[2]
    assert get_points(tightness, "violated")[0, 1] == get_ticks(tightness.yaxis)[r"$\infty$"]


def test_out_of_range_values_are_not_labeled_zero_or_infinity():
    low_label, high_label = list(get_ticks(plot.report(make_extreme_report()).axes[0].xaxis))[-2:]
    assert (low_label, high_label) == ("<1e-200", ">1e+200")


@pytest.mark.parametrize(
    "scale", [1e-90, *(pytest.param(scale, marks=EXHAUSTIVE) for scale in (1e-3, 1, 1e40))]
)
@pytest.mark.parametrize("ratio", [1, 3, 7, 50, 1e9])
def test_log_axis_has_two_to_seven_correctly_labeled_ticks(scale, ratio):
    sides = scale * torch.tensor([1, ratio], dtype=torch.float64)
    ticks_by_label = get_ticks(
        plot.report(replace(make_report(2), lhs=sides, rhs=sides)).axes[0].xaxis
    )
    assert 2 <= len(ticks_by_label) <= 7
    np.testing.assert_allclose(
        [float(label) for label in ticks_by_label], list(ticks_by_label.values())
    )


def test_layer_names_are_literal_text_and_repeated_calls_are_numbered():
    shared = nn.Linear(2, 2)
    modules = {"_a": nn.Linear(2, 2), "$x^$": nn.Linear(2, 2), "b\n": shared, "again": shared}
    report = ineq.check(nn.Sequential(OrderedDict(modules)), torch.randn(4, 2))
    report_figure, history_figure = plot.report(report), plot.history([report])
    for figure, axes in (
        (report_figure, report_figure.axes[1]),
        (history_figure, history_figure.axes[-1]),
    ):
        render_without_layout(figure)  # "$x^$" is invalid mathtext.
        assert list(get_ticks(axes.yaxis)) == ["_a", "$x^$", r"b\n *", r"b\n#2 *"]
    assert len(history_figure.axes[4].lines) == 4


def test_duplicate_names_in_stored_report_match_numbered_calls():
    report = make_report()
    first, second = report.layers
    stored, new = (
        replace(report, layers=(first, replace(second, name=name))) for name in ("0", "0#2")
    )
    figure = plot.history([stored, new])
    assert list(get_ticks(figure.axes[-1].yaxis)) == ["0", "0#2"]
    assert list(figure.axes[6].lines[1].get_ydata()) == [second.weight_norm] * 2


def test_layer_missing_from_report_is_plotted_as_nan():
    report = make_report()
    first, second = plot.history([replace(report, layers=report.layers[1:]), report]).axes[6].lines
    norms = [layer.weight_norm for layer in report.layers]
    assert {*first.get_ydata()} == {norms[1]}
    np.testing.assert_equal(second.get_ydata(), [np.nan, norms[0]])


def test_figure_is_registered_with_pyplot():
    assert plot.report(make_report()).number in pyplot.get_fignums()


def test_figure_is_closed_under_inline_backend(monkeypatch):
    monkeypatch.setattr(pyplot, "get_backend", lambda: "module://matplotlib_inline.backend_inline")
    file = io.BytesIO()
    plot.report(make_report()).savefig(file, dpi=30)
    assert file.getvalue().startswith(b"\x89PNG")
    assert not pyplot.get_fignums()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: plot.report([r]), "report is a list, not a Report"),
        (lambda r: plot.history(r), "reports is a Report.*ineq.plot.report"),
        (lambda r: plot.history([]), "reports is empty"),
        (lambda r: plot.history([r, r.to_dict()]), r"reports\[1\] is a dict.*from_dict"),
        (
            lambda r: plot.history([r, make_report(constant="optimal")]),
            r"reports\[1\] uses the optimal",
        ),
        (lambda r: plot.history([r, r], steps=[0]), "steps has length 1, but reports has length 2"),
        (lambda r: plot.history([r], steps=100), "steps is not a list of numbers"),
        (lambda r: plot.history([r], steps=["first"]), "steps is not a list of numbers"),
        (lambda r: plot.history([r], steps=[np.nan]), "steps contains nan"),
        (lambda r: plot.history({}), "reports is empty"),
        (lambda r: plot.history({0: r}, steps=[0]), "keys are its steps"),
        (lambda r: plot.history({0: r, "last": r}), r"list\(reports\) is not a list of numbers"),
        (lambda r: plot.history({0: r.to_dict()}), r"reports\[0\].*not a Report.*from_dict"),
        (lambda r: plot.history({"a": [r], "b": []}), r"reports\['b'\] is empty"),
        (lambda r: plot.history({"a": r, "b": [r]}), r"reports\['b'\] is a list, not a Report"),
        (lambda r: plot.history({"a": [r], "b": {5: r}}), "a and b .* incompatible x axes"),
        (
            lambda r: plot.history({"a": [r], "b": [make_circuit_report()]}),
            "Run b uses the circuit",
        ),
    ],
)
def test_invalid_input_raises_without_creating_figure(call, message):
    with pytest.raises(ineq.IneqError, match=message):
        call(make_report())
    assert not pyplot.get_fignums()


def test_missing_matplotlib_error_names_the_extra():
    script = "import sys; sys.modules['matplotlib'] = None; import ineq.plot"
    stderr = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "MissingExtraError: ineq.plot needs the 'plot' extra" in stderr
    assert "direct cause" in stderr


def test_history_refuses_reports_with_and_without_f():
    model, x = ineq.MLP([4, 5, 3]), torch.randn(6, 4)
    with pytest.raises(ineq.IneqError, match="checked with an f"):
        ineq.plot.history([ineq.check(model, x), ineq.check(model, x, f=torch.sum)])
