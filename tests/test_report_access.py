"""Indexing, concatenation, data frames and text output of a report."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ineq
from tests import language_models, oracle, solver_overrides
from tests.model_cases import CASES, REPRESENTATIVE_NAMES, Net, build_case
from tests.oracle import assert_close
from tests.report_helpers import assert_reports_equal, make_report

CONSTANTS = ["published", "layerwise", "circuit", "optimal"]


@pytest.mark.parametrize("constant", CONSTANTS)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.covering(name=REPRESENTATIVE_NAMES)
def test_layer_rows_are_unique_and_sum_to_both_sides(name, constant):
    case = build_case(name)
    report = ineq.check(case.model, case.make_inputs(), f=case.f, constant=constant)
    frame = report.to_frame(by="layer")
    assert not frame.duplicated(["sample", "layer"]).any()
    sums = frame.groupby("sample").sum(numeric_only=True)
    assert_close(
        sums["rhs"].tolist(),
        oracle.compute_per_sample(case.model, case.make_inputs(), f=case.f).rhs,
    )
    if constant != "optimal":
        assert_close(sums["lhs"].tolist(), report.lhs)
    assert_reports_equal(ineq.Report.concat([report[:2], report[2], report[[3, 4, 5]]]), report)
    if report.advice:
        suggested_report = ineq.check(
            case.model, case.make_inputs(), f=case.f, constant=report.advice
        )
        assert suggested_report.holds and (suggested_report.constant > report.constant).any()


def test_frames_match_report_fields():
    report = make_report("plain")
    frame = report.to_frame()
    assert frame.index.name == "sample" and frame["unresolved"].dtype == bool
    for name in "lhs", "rhs", "tightness", "constant", "input_grad_sq", "input_grad_bound":
        assert_close(frame[name].tolist(), getattr(report, name))
    row = report.to_frame("layer").set_index(["sample", "layer"]).loc[4, "2"]
    assert row["jacobian_norm"] == report.layer("2").jacobian_norm[4]
    assert row["weight_norm"] == report.layers[1].weight_norm
    assert report.summary("layer")["2/rhs_mean"] == report.layers[1].rhs.mean()


def test_layer_summary_has_weight_norms_and_medians():
    model, x = ineq.MLP([4, 6, 3], "tanh").double(), torch.randn(8, 4).double()
    summary = ineq.check(model, x).summary(by="layer")
    expected = oracle.compute_per_sample(model, x, layers=True)
    assert all(type(value) is float for value in summary.values())
    for name, layer in zip("02", expected.layers, strict=True):
        gain_sq = (layer.weight_norm * layer.jacobian_norm) ** 2
        lhs = (1 + layer.input_norm**2) * expected.input_grad_sq / gain_sq
        rhs = expected.by_parameter[f"{name}.weight"] + expected.by_parameter[f"{name}.bias"]
        assert_close(summary[f"{name}/weight_norm"], layer.weight_norm[0])
        columns = {"input_norm": layer.input_norm, "jacobian_norm": layer.jacobian_norm}
        for field, values in (columns | {"lhs": lhs, "rhs": rhs, "tightness": lhs / rhs}).items():
            assert_close(summary[f"{name}/{field}_median"], values.quantile(0.5))


@pytest.mark.parametrize("constant", CONSTANTS[:3])
@pytest.mark.parametrize("name", ["layer_norm", "tied_weights", "routed_experts"])
@pytest.mark.covering
def test_layer_summary_equals_printed_table(name, constant):
    case = build_case(name)
    report = ineq.check(case.model, case.make_inputs(), f=case.f, constant=constant)
    summary, lines = report.summary(by="layer"), str(report).split("\n\n")[1].splitlines()[1:]
    for row_name, line in zip(report.rows_by_name, lines, strict=True):
        pattern = rf"{re.escape(row_name)}/(weight_norm|\w+_median)"
        actual = [f"{value:.3g}" for key, value in summary.items() if re.fullmatch(pattern, key)]
        assert actual == [cell for cell in re.split(r" {2,}", line)[1:] if cell != "-"]


def test_input_gradient_of_one_affine_layer_equals_its_bound():
    layer, x = nn.Linear(3, 1).double(), torch.randn(5, 3)
    assert_close(ineq.check(layer, x).input_grad_bound, layer.weight.detach().norm())
    assert make_report("skip_over_everything").input_grad_bound.isinf().all()


@pytest.mark.parametrize(
    "index", [-1, np.int64(5), [5], torch.tensor(5), slice(5, 9), torch.arange(6) == 5]
)
def test_indexing_equals_single_sample_report(index):
    case = build_case("layer_norm")
    single_sample_report = ineq.check(case.model, case.make_inputs()[5:], f=case.f)
    indexed_report = make_report("layer_norm")[index]
    assert str(indexed_report) == str(single_sample_report) and "Medians" not in str(indexed_report)
    assert f"the bound allows {indexed_report.input_grad_bound.item():.3g}" in str(indexed_report)


def test_verdict_is_recomputed_after_indexing_and_concat():
    model = Net(lambda m, x: m.a(x) + (x > 0) * x, a=nn.Linear(1, 1))
    model.a.weight.data.fill_(1)
    report = ineq.check(model, torch.tensor([[1.0], [-1.0]]), assume_chain=True)
    assert [sample.verdict for sample in report] == ["violated", "holds"]
    assert ineq.Report.concat([report[1], report[0]]).verdict == "violated"


@pytest.mark.parametrize(
    ("access", "message"),
    [
        (lambda report: report[6], "6 samples"),
        (lambda report: report["0"], r"report.layer\(name\)"),
        (lambda report: report[:0], "no sample"),
        (lambda report: report.layer("3"), "no layer '3'.*'4'"),
        (lambda report: report.to_frame("row"), "by='row'"),
        (lambda report: ineq.Report.concat([]), "one or more"),
        (lambda report: report.concat([report, make_report("plain", constant="optimal")]), "same"),
    ],
)
def test_invalid_access_is_rejected(access, message):
    with pytest.raises(ineq.IneqError, match=message):
        access(make_report("plain"))


def build_expert_model(is_stacked):
    def forward(m, x):
        h = x.new_zeros(len(x), 3)
        for i in range(3):
            is_routed = x[:, :3].argmax(1) == i
            if is_routed.any():
                h[is_routed] = (
                    F.linear(x[is_routed], m.stack[i]) if is_stacked else m.experts[i](x[is_routed])
                )
        return m.out(h.tanh())

    attributes = {
        "stack": torch.randn(3, 3, 4),
        "experts": nn.ModuleList(nn.Linear(4, 3) for _ in range(3)),
    }
    return Net(forward, out=nn.Linear(3, 2), **attributes).double()


def parse_rhs_column(report):
    header, *lines = str(report).split("\n\n")[1].splitlines()
    end = header.index("right") + len("right")
    return {re.split(r" \*|  ", line)[0]: line[:end].split()[-1] for line in lines}


def test_parameter_shared_by_several_calls_is_counted_once():
    model, x = build_expert_model(is_stacked=True), torch.randn(30, 4).double()
    column = parse_rhs_column(ineq.check(model, x)[7])
    total = sum(float(cell) for cell in column.values() if cell != "-")
    assert_close(total, oracle.compute_per_sample(model, x[7:8]).rhs[0], 1e-2)


def test_routed_layer_median_uses_only_routed_samples():
    model, x = build_expert_model(is_stacked=False), torch.randn(31, 4).double()
    routed_x = x[x[:, :3].argmax(1) == 1]
    expected = oracle.compute_per_sample(
        Net(lambda m, x: m.out(m.a(x).tanh()), a=model.experts[1], out=model.out), routed_x
    )
    median = (expected.by_parameter["a.weight"] + expected.by_parameter["a.bias"]).quantile(0.5)
    assert parse_rhs_column(ineq.check(model, x))["experts.1"] == f"{median:.3g}"


def test_concat_accepts_batches_with_different_layers():
    model, x = build_expert_model(is_stacked=False), torch.eye(4).double()[[0, 0, 1, 2]]
    concatenated = ineq.Report.concat(ineq.check(model, part) for part in x.split(2))
    assert_close(concatenated.layer("experts.2").rhs, ineq.check(model, x).layer("experts.2").rhs)


@pytest.mark.parametrize("constant", ["published", "circuit"])
@pytest.mark.covering(constant=["published"])
def test_transformer_report_has_at_most_30_lines(constant, monkeypatch):
    monkeypatch.setitem(language_models._SIZES, "num_hidden_layers", 16)
    model, batch = language_models.build_model("bert"), language_models.make_batch("bert", [3, 4])
    report = ineq.check(
        model, batch, f=lambda out: out.loss, at="bert.embeddings", constant=constant
    )
    assert len(report.layers) > 90 and len(str(report).splitlines()) <= 30


def test_suggested_constant_is_never_rejected():
    model = Net(lambda m, x: m.a(x).flip(-1) + x[..., :1], a=nn.Linear(2, 100))
    for token_count, advice in (1, "optimal"), (11, None):
        x = torch.randn(3, token_count, 2)
        for constant in "published", "circuit":
            assert ineq.check(model, x, f=torch.sum, constant=constant).advice == advice


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 1e-5), (torch.float64, 1e-9)])
@pytest.mark.parametrize("method", ["cheapest", "iterative"])
@pytest.mark.covering
def test_jacobian_norms_match_svd(name, dtype, rtol, method):
    case, float64_case = build_case(name, dtype), build_case(name)
    blocks = (
        oracle.compute_output_jacobians(float64_case.model, float64_case.make_inputs(), i)[0]
        for i in range(6)
    )
    expected = torch.stack([torch.linalg.matrix_norm(block, 2) for block in blocks])
    with solver_overrides.override_options(method=method):
        assert_close(ineq.jacobian_norms(case.model, case.make_inputs()), expected, rtol)


def test_jacobian_norms_match_svd_for_wide_output_and_saturated_layers():
    model, x = ineq.MLP([30, 20, 20_000], "tanh"), torch.randn(3, 30)
    model[0].bias.data += 8
    first, last = (layer.weight.detach().double() for layer in model[::2])
    slopes = (x.double() @ first.T + model[0].bias.detach()).cosh() ** -2
    expected = torch.linalg.matrix_norm(last @ (slopes[:, :, None] * first), 2)
    assert_close(ineq.jacobian_norms(model, x), expected, 1e-5)


def test_concat_rejects_reports_with_and_without_f():
    model, x = ineq.MLP([4, 5, 3]), torch.randn(6, 4)
    reports = [ineq.check(model, x), ineq.check(model, x, f=torch.sum)]
    assert [report.has_f for report in reports] == [False, True]
    with pytest.raises(ineq.IneqError, match="with an f and without"):
        ineq.Report.concat(ineq.Report.from_dict(report.to_dict()) for report in reports)


def test_reversed_slice_reverses_the_samples():
    report = ineq.check(ineq.MLP([4, 5, 3]), torch.randn(6, 4))
    assert torch.equal(report[::-1].lhs, report.lhs.flip(0))


def test_layer_frame_has_its_columns_when_there_is_no_layer():
    frame = ineq.check(torch.nn.Tanh(), torch.randn(6, 4)).to_frame(by="layer")
    assert {"sample", "layer", "lhs", "rhs", "tightness"} <= {*frame.columns}
