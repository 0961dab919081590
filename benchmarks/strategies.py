"""Time drawing a model and a batch, against drawing each element with Hypothesis's arrays."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch import nn

from benchmarks.timing import BenchmarkResult, time_interleaved
from ineq.testing import inputs, mlps

EXAMPLE_COUNT = 50
SAMPLE_COUNT = 4
ModelAndBatch = tuple[nn.Module, torch.Tensor]


def make_ineq_strategy(depth: int, width: int) -> st.SearchStrategy[ModelAndBatch]:
    shape = {"min_depth": depth, "max_depth": depth, "min_width": width, "max_width": width}
    return _draw_model_and_batch(
        mlps(**shape, activations="relu", biases="normal", dtypes=torch.float32)
    )


@st.composite
def _draw_model_and_batch(
    draw: st.DrawFn, models: st.SearchStrategy[nn.Sequential]
) -> ModelAndBatch:
    model = draw(models)
    return model, draw(inputs(model, min_samples=SAMPLE_COUNT, max_samples=SAMPLE_COUNT))


@st.composite
def draw_elementwise(draw: st.DrawFn, depth: int, width: int) -> ModelAndBatch:
    def draw_tensor(*shape: int) -> torch.Tensor:
        # Without `fill=nothing()` most elements of an array would share one value.
        elements = st.floats(-10, 10, width=32)
        return torch.from_numpy(
            draw(arrays(np.float32, shape, elements=elements, fill=st.nothing()))
        )

    layers: list[nn.Module] = []
    for in_features, out_features in pairwise([width] * (depth + 1)):
        linear = nn.Linear(in_features, out_features)
        linear.weight.data, linear.bias.data = (
            draw_tensor(out_features, in_features),
            draw_tensor(out_features),
        )
        layers += linear, nn.ReLU()
    return nn.Sequential(*layers[:-1]), draw_tensor(SAMPLE_COUNT, width)


def _make_draw_loop(strategy: st.SearchStrategy[ModelAndBatch]) -> Callable[[], None]:
    @settings(
        max_examples=EXAMPLE_COUNT,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def draw_only(_: ModelAndBatch) -> None:
        pass

    return draw_only


def iter_results() -> Iterator[BenchmarkResult]:
    # With elementwise draws, much larger models exceed Hypothesis's example size limit.
    for depth, width in (2, 4), (3, 8), (4, 12):
        ineq_seconds, baseline_seconds = time_interleaved(
            _make_draw_loop(make_ineq_strategy(depth, width)),
            _make_draw_loop(draw_elementwise(depth, width)),
        )
        yield BenchmarkResult(
            f"Draw {EXAMPLE_COUNT} models of {depth} layers of width {width}, each with a batch",
            "hypothesis.extra.numpy arrays, elementwise",
            ineq_seconds,
            baseline_seconds,
        )
