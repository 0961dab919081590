"""Build the report of a model case, and compare two reports."""

import dataclasses

import torch

import ineq
from tests.model_cases import build_case


def make_report(name, **options):
    case = build_case(name)
    return ineq.check(case.model, case.make_inputs(), f=case.f, **options)


def assert_reports_equal(actual, expected):
    for field in dataclasses.fields(actual):
        actual_value, expected_value = getattr(actual, field.name), getattr(expected, field.name)
        if field.name == "layers":
            for pair in zip(actual_value, expected_value, strict=True):
                assert_reports_equal(*pair)
        elif isinstance(actual_value, dict):
            torch.testing.assert_close(actual_value, expected_value, rtol=0, atol=0)
        elif isinstance(actual_value, torch.Tensor):
            assert (
                actual_value.dtype
                == expected_value.dtype
                == (torch.bool if field.name == "unresolved" else torch.float64)
            )
            assert not actual_value.requires_grad
            assert torch.equal(actual_value, expected_value)
        else:
            assert actual_value == expected_value
