"""Property tests as a user would write them. Run with `pytest examples/property_test.py`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ineq
from ineq.testing import assert_bound_holds, inputs, mlps, scalar_functions

# A first call into torch can take longer than Hypothesis's default deadline of 200 ms.
no_deadline = settings(deadline=None)


class Classifier(nn.Module):
    """Your model. Adding a skip around `hidden`, or tying its weight, makes the first test fail."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(1, 2, 3)
        self.hidden = nn.Linear(32, 32)
        self.head = nn.Linear(32, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.stem(images).flatten(1).relu()
        return self.head(self.hidden(features).tanh())


torch.manual_seed(0)
classifier = Classifier()
images = inputs(classifier, like=torch.zeros(1, 1, 6, 6), min_value=0, max_value=1)


@no_deadline
@given(images, scalar_functions(classifier))
def test_every_layer_of_the_classifier_counts(x, f):
    assert_bound_holds(classifier, x, f=f, require_all_layers=True)


@no_deadline
@given(images)
def test_classifier_is_insensitive_to_its_input(x):
    assert_bound_holds(classifier, x, max_lipschitz=1)


class Standardize(nn.Module):
    """Per-image standardisation. Its gain is 1 / std, which only `eps` bounds on a blank image."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return nn.functional.layer_norm(images, images.shape[1:], eps=1e-5)


standardized_classifier = nn.Sequential(Standardize(), classifier)


# A batch from `torch.rand` passes. Hypothesis finds a nearly constant image, and shrinks the batch
# to that one sample. Run pytest with `--runxfail` to see the message and the replay script.
@pytest.mark.xfail(raises=AssertionError, strict=True)
@no_deadline
@given(images)
def test_standardized_classifier_is_insensitive_to_its_input(x):
    assert_bound_holds(standardized_classifier, x, max_lipschitz=1)


def prune_weights_(model: nn.Module, threshold: float) -> None:
    """Your code, which should work on any model."""
    for parameter in model.parameters():
        parameter.data[parameter.abs() < threshold] = 0


@no_deadline
@given(mlps(skips=True, ties=True, norms=True), st.data())
def test_pruning_keeps_the_bound_and_repeats_exactly(model, data):
    prune_weights_(model, threshold=0.05)
    x, f = data.draw(inputs(model)), data.draw(scalar_functions(model))
    report = assert_bound_holds(model, x, f=f)
    prune_weights_(model, threshold=0.05)
    assert torch.equal(ineq.check(model, x, f=f).lhs, report.lhs)
