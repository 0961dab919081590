"""Serialization, text output and immutability of `Report`."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from torch import nn

import ineq
from tests.model_cases import CASES, REPRESENTATIVE_NAMES, Net
from tests.oracle import assert_close
from tests.report_helpers import assert_reports_equal, make_report


def make_infinite_violation_report():
    layer = nn.Linear(1, 1)
    layer.weight.data.fill_(-1)
    layer.bias.data.zero_()
    return ineq.check(nn.Sequential(layer, layer), torch.zeros(1, 1), assume_chain=True)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("constant", ["published", "layerwise", "circuit", "optimal"])
@pytest.mark.covering(name=REPRESENTATIVE_NAMES)
def test_every_report_prints_and_round_trips_through_strict_json(name, constant):
    report = make_report(name, constant=constant)
    assert_reports_equal(
        ineq.Report.from_dict(json.loads(json.dumps(report.to_dict(), allow_nan=False))), report
    )
    assert str(report).isascii() and str(report).lower().startswith(report.verdict)
    assert "nan" not in str(report)


def test_infinite_tightness_round_trips_through_strict_json():
    report = make_infinite_violation_report()
    assert report.tightness.isinf().all()
    assert_reports_equal(
        ineq.Report.from_dict(json.loads(json.dumps(report.to_dict(), allow_nan=False))), report
    )
    assert str(report).startswith(
        "Violated on 1 of 1 samples. The left side is positive, the right 0"
    )


def test_stored_format_1_report_loads_completely():
    stored = json.loads((Path(__file__).parent / "data" / "report_format_1.json").read_text())
    default_fields = {
        "unresolved": [False] * len(stored["lhs"]),
        "other_grad_sq": None,
        "advice": None,
    }
    default_fields["has_f"] = None
    layers = [layer | {"resistance": None, "own_grad_sq": None} for layer in stored["layers"]]
    report = ineq.Report.from_dict(stored)
    assert report.to_dict() == stored | default_fields | {"layers": layers}
    assert all(layer["name"] in str(report[0]) for layer in layers)
    assert len(ineq.Report.concat([report, report]).to_frame("layer")) == 2 * len(layers) * len(
        report.lhs
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "format 2"),
        ({"rhs": [1.0]}, "rhs has 1 values for 6"),
        ({"layers": [{}]}, "KeyError"),
        ({"verdict": "fine"}, "'fine'"),
    ],
)
def test_corrupt_data_is_rejected(change, message):
    with pytest.raises(ineq.IneqError, match=message):
        ineq.Report.from_dict(make_report("plain").to_dict() | change)


def test_text_starts_with_verdict_and_tightness_and_explains_exclusions():
    report = make_report("residual_blocks")
    first_line, *other_lines = str(report).splitlines()
    assert first_line.startswith("Holds on all 6 samples")
    assert f"{100 * report.tightness.max():.3g}%" in first_line
    assert [line.split()[0] for line in other_lines if line[:1].isdigit()] == [
        "0",
        "2.0",
        "3.0",
        "4",
    ]
    assert "2.0, 3.0: a path from x to f bypasses it" in str(report)
    assert 'constant="circuit"' in str(report)
    assert "constant=" not in str(make_report("plain"))


def test_layer_names_are_escaped():
    name = "<b>x\x1b[2J"
    model = Net(lambda m, x: getattr(m, name)(x), **{name: nn.Linear(2, 2)})
    report = ineq.check(model, torch.ones(1, 2))
    assert "<b>x\\x1b[2J" in str(report) and "\x1b" not in str(report)
    assert "&lt;b&gt;x" in report._repr_html_() and "<b>" not in report._repr_html_()


def test_summary_is_flat_dict_of_floats():
    report = make_report("plain")
    summary = report.summary()
    assert all(type(value) is float for value in summary.values())
    assert_close(summary["tightness_median"], report.tightness.quantile(0.5))
    assert_close(summary["rhs_mean"], sum(report.rhs.tolist()) / 6)


def test_report_is_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        make_report("plain").verdict = "violated"
