"""Patches of ineq's internals, which force a code path or inject a mutation."""

from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import torch

from ineq.analysis import circuit, plan
from ineq.analysis.terms import UncheckedClassifier
from ineq.execution import chunking, driver, inequality, quantities, resistors
from ineq.linalg import lanczos, network
from ineq.op_rules.rule import Kind
from tests import solver_overrides


def _wrap_function(module, name, wrapper):
    """Redirect calls of `module.name` to `wrapper(original, ...)`."""
    original = getattr(module, name)
    return patch.object(module, name, lambda *a, **k: wrapper(original, *a, **k))


def force_solver_method(method):
    """Force `method`, since small models would always use the exact solver."""
    return solver_overrides.override_options(method=method) if method else nullcontext()


def force_chunk_size(size):
    choose_size, fits = _make_constant(size), _make_constant(False)
    return patch.multiple(chunking, choose_chunk_size=choose_size, fits_in_one_chunk=fits)


def _make_constant(value):
    return lambda *_, **__: value


@contextmanager
def spy_on_lanczos():
    """Yield a mock whose `call_count` is the number of Lanczos runs."""
    with patch.object(
        lanczos, "estimate_top_eigenvalues", wraps=lanczos.estimate_top_eigenvalues
    ) as spy:
        yield spy


def _wrap_contributions(wrapper):
    """Redirect the computation of each layer's contribution to `wrapper(original, ...)`."""

    def measure_layers(original, context, compute):
        return original(context, compute and partial(wrapper, compute))

    return _wrap_function(quantities, "measure_layers", measure_layers)


def drop_bias_contribution():
    def compute(original, *arguments):
        contributions = original(*arguments)
        return contributions._replace(bias=0 * contributions.bias)

    return _wrap_contributions(compute)


def use_frobenius_norm():
    def norms_sq(_, matrices, *__):
        yield from ()  # A solver is a generator.
        return [matrix.double().square().sum() for matrix in matrices]

    return _wrap_function(inequality, "compute_matrix_norms_sq", norms_sq)


def rotate_layer_input_norms():
    return _wrap_contributions(lambda original, context, h_sq: original(context, h_sq.roll(1, 0)))


def truncate_lanczos():
    def estimate_eigenvalues(original, operator, start, tolerance, _max_steps, *rest, **options):
        estimates, unconverged = yield from original(
            operator, start, tolerance, 3, *rest, **options
        )
        return estimates, unconverged[:0]

    return _wrap_function(lanczos, "estimate_top_eigenvalues", estimate_eigenvalues)


def include_bypassed_layers():
    def get_plan(original, graph, options):
        return original(graph, options._replace(classifier=UncheckedClassifier))

    return _wrap_function(driver, "get_plan", get_plan)


def scale_constant(factor):
    def compute(original, *arguments):
        contributions = original(*arguments)
        return contributions._replace(
            weight=factor * contributions.weight, bias=factor * contributions.bias
        )

    return _wrap_contributions(compute)


def scale_first_weight_norm_sq(factor):
    def norms_sq(original, *arguments):
        values = yield from original(*arguments)
        return [value * (1 if i else factor) for i, value in enumerate(values)]

    return _wrap_function(inequality, "compute_matrix_norms_sq", norms_sq)


def sum_parallel_resistances():
    def compute_dissipation(original, endpoints, resistances):
        dissipations = original(endpoints, resistances)
        all_conduct = dissipations.all() and (resistances < torch.inf).all()
        return resistances.clone() if all_conduct else dissipations

    return _wrap_function(network, "compute_dissipation", compute_dissipation)


def use_mean_eigenvalue():
    def compute_eigenvalue(original, context, call, get_delta):
        value, needs_float64 = original(context, call, get_delta)
        uses = context.dataflow.get_direct_uses(call.weight.names[0])
        inputs = [context.get_formula(use).input for use, _ in uses]
        rows = torch.cat([h.reshape(context.batch_size, -1, h.shape[-1]) for h in inputs], 1)
        mean = rows.double().square().sum(2).mean(1) + (call.bias.call_count > 1)
        return mean.where(value > 0, 0), needs_float64

    return _wrap_function(resistors, "_compute_shared_min_eigenvalue", compute_eigenvalue)


@contextmanager
def treat_layer_norm_as_elementwise():
    """Patch only the search for the merge node. The Jacobians of LayerNorm stay correct."""
    uncached = patch("ineq.execution.context.build_plan", plan.build_plan.__wrapped__)
    kinds = *circuit._ELEMENTWISE, Kind.NORMALIZATION
    with uncached, patch.object(circuit, "_ELEMENTWISE", kinds):
        yield
