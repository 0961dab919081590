"""The per-sample Jacobians of a forward pass, built from its graph as linear operators."""

from dataclasses import replace
from functools import cache
from itertools import zip_longest

import torch
from torch import Tensor

from ineq.autograd_nodes import compute_vjp, get_edge, get_leaf_tensor, make_random_cotangents
from ineq.execution.context import ExecutionContext
from ineq.graph import Value
from ineq.linalg import operators
from ineq.linalg.lockstep import Solver, gather_solvers, run_solver
from ineq.linalg.operators import ComposedOperator, GatherOperator, LinearOperator
from ineq.linalg.spectral import OperatorNormSolver
from ineq.op_rules.jacobians import build_diagonal
from ineq.op_rules.rule import Kind

# Shared operations are repeated in each branch. Above this count, a backward pass is cheaper.
_MAX_KERNEL_COUNT = 200

type _Target = tuple[Value, list[LinearOperator]]  # A value, and factors that follow its Jacobian.


class Jacobians:
    def __init__(self, context: ExecutionContext) -> None:
        self.context, self.dataflow, self.graph = context, context.dataflow, context.graph
        self.batch_size, self.dtype = context.batch_size, context.dtype
        self.device = context.graph.device
        self._segments: dict[Value, LinearOperator | None] = {}

    def compute_norms_sq(self, targets: list[_Target]) -> Solver[Tensor]:
        """Return ‖factors · ∂value/∂x‖₂² for each target, as `[targets, batch_size]`."""
        solver = self._make_solver()
        values = dict.fromkeys(value for value, factors in targets if not factors)
        chains: list[list[ComposedOperator]] = []  # Segments whose prefix products are Jacobians.
        for previous, value in zip([None, *values], values, strict=False):
            if previous and self.dataflow.find_dominator_path(previous, value) is not None:
                chains[-1].append(self._build_jacobian(previous, value))
            else:
                chains.append([self._build_jacobian(self.dataflow.source, value)])
        by_chain = yield from gather_solvers(map(solver.compute_prefix_norms_sq, chains))
        by_value = dict(zip(values, (row for rows in by_chain for row in rows), strict=True))
        products = (self._build_sum([target]) for target in targets if target[1])
        rows = iter((yield from gather_solvers(map(solver.compute_norm_sq, products))))
        return torch.stack([next(rows) if factors else by_value[v] for v, factors in targets])

    def compute_output_norm_sq(self) -> Tensor:
        """Return ‖∂output/∂x‖₂², with the output's tensors concatenated."""
        roots = [root for root in self.dataflow.graph.roots if root in self.dataflow.dominators]
        targets: list[_Target] = [(root, []) for root in roots]
        if len(roots) > 1:
            targets = [(root, [self._build_slice(roots, i).T]) for i, root in enumerate(roots)]
        return run_solver(self._make_solver().compute_norm_sq(self._build_sum(targets)))

    def _build_sum(self, targets: list[_Target]) -> ComposedOperator:
        source, width = self.dataflow.source, self._get_width(self.dataflow.source)
        terms = [[self._build_jacobian(source, value), *factors] for value, factors in targets]
        total = operators.add_operators([ComposedOperator(term, width) for term in terms])
        return ComposedOperator([total], width)

    def _make_solver(self) -> OperatorNormSolver:
        """Seed the start vector from a weight, so that weights cannot be made orthogonal to it."""
        weights = (get_leaf_tensor(self.context.get_node(op)) for op, _ in self.dataflow.parameters)
        first = next((weight for weight in weights if weight is not None and weight.ndim), None)
        seed = 0 if first is None else first[0].sum().double().view(torch.int64)
        options = replace(self.context.options, seed=seed)
        return OperatorNormSolver(self.batch_size, self.dtype, self.device, options)

    def _build_slice(self, values: list[Value], i: int) -> GatherOperator:
        """Return the operator that selects `values[i]` from the concatenation of `values`."""
        widths = [value.numel // self.batch_size for value in values]
        index = torch.arange(widths[i], device=self.device) + sum(widths[:i])
        return GatherOperator(index, sum(widths))

    def _get_parts(self, value: Value) -> list[Value]:
        return self.dataflow.x if value == self.dataflow.source else [value]

    def _get_width(self, value: Value) -> int:
        return sum(part.numel for part in self._get_parts(value)) // self.batch_size

    def _build_jacobian(self, start: Value, end: Value) -> ComposedOperator:
        path = self.dataflow.find_dominator_path(start, end)
        assert path is not None
        column_count, factors = self._get_width(start), list[LinearOperator]()
        for value, next_value in zip_longest(path, path[1:]):
            segment = self._get_segment(value)
            if segment is not None:
                factors.append(segment)
            elif next_value is None or self._get_segment(next_value) is not None:
                factors.append(self._build_with_autograd(start, value))
            else:
                continue  # Adjacent segments without a rule share one backward pass.
            start = value
        return ComposedOperator(factors, column_count)

    def _get_segment(self, value: Value) -> LinearOperator | None:
        """Return the Jacobian from `value`'s dominator, or None if an operation has no rule."""
        if value not in self._segments:
            self._segments[value] = self._build_segment(value)
        return self._segments[value]

    def _build_segment(self, value: Value) -> LinearOperator | None:
        dataflow, op, start = self.dataflow, value.op, self.dataflow.find_batched_dominator(value)
        if value in dataflow.x:
            return self._build_slice(dataflow.x, dataflow.x.index(value))
        inputs = dataflow.get_x_inputs(op)
        if not all(map(dataflow.layout.is_batch_major, (value, *inputs.values()))):
            return None
        if any(v in dataflow.layout.unverified and v not in dataflow.x for v in inputs.values()):
            return None
        node, build = self.context.get_node(op), op.rule.build_jacobian
        derivatives = build(node, op, inputs, self.batch_size, self.dtype, self.device)
        if derivatives is None:
            return None
        terms = []
        for source, derivative in zip(inputs.values(), derivatives, strict=True):
            path = self.dataflow.find_dominator_path(start, source)
            segments = [None] if path is None else [self._get_segment(step) for step in path]
            factors = [segment for segment in segments if segment is not None]
            if len(factors) < len(segments):
                return None
            terms.append(ComposedOperator([*factors, *derivative], self._get_width(start)))
        total = operators.add_operators(terms)
        return total if total.kernel_count <= _MAX_KERNEL_COUNT else None

    def _build_with_autograd(self, start: Value, end: Value) -> LinearOperator:
        layout, inputs = self.dataflow.layout, self._get_parts(start)
        output, input_edges = self.graph.get_edge(end), list(map(self.graph.get_edge, inputs))

        def rmatvec(vector: Tensor, create_graph: bool = False) -> Tensor:
            cotangent = layout.unflatten(end, vector).to(end.dtype)
            gradients = compute_vjp([output], [cotangent], input_edges, create_graph)
            return torch.cat([*map(layout.flatten, inputs, gradients)], 1).to(self.dtype)

        cotangent, *tangents = make_random_cotangents([output, *input_edges], self.device)
        w = layout.flatten(end, cotangent).to(self.dtype)
        vjp = rmatvec(w)
        if vjp.shape == w.shape:  # Host reads: a diagonal Jacobian needs no backward passes.
            slopes = rmatvec(torch.ones_like(w))
            if torch.equal(vjp, slopes * w):
                diagonal = build_diagonal(slopes, len(w), self.dtype)
                return ComposedOperator([] if (slopes == 1).all() else [diagonal], w.shape[1])

        @cache
        def materialize() -> Tensor:
            basis = torch.eye(w.shape[1], dtype=w.dtype, device=w.device)
            return torch.stack([rmatvec(row.expand_as(w)) for row in basis], 1)

        def compute_jvp(vector: Tensor) -> Tensor:
            # Jᵀw is linear in w, so its own backward pass applies J.
            return compute_vjp([get_edge(image)], [vector], [w_edge])[0]

        v = torch.cat([*map(layout.flatten, inputs, tangents)], 1).to(self.dtype)
        eps = torch.finfo(end.dtype).eps
        try:
            with torch.enable_grad():
                w_leaf = w.clone().requires_grad_()
                w_edge, image = get_edge(w_leaf), rmatvec(w_leaf, create_graph=True)
            is_adjoint = image.requires_grad and _are_adjoint(compute_jvp(v), w, v, vjp, eps)
        except RuntimeError:
            is_adjoint = False
        # A custom backward that is not differentiable leaves only reverse mode.
        matvec = compute_jvp if is_adjoint else lambda v: (materialize() @ v[..., None])[..., 0]
        dims = len(w), w.shape[1], vjp.shape[1]
        return operators.FunctionOperator(matvec, rmatvec, dims, self._estimate_flops(start, end))

    def _estimate_flops(self, start: Value, end: Value) -> float:
        flops = 0.0
        for op in self.dataflow.graph.get_subgraph([end], self._get_parts(start)).order:
            if (output := op.output) in self.dataflow.dominators:
                flops += 2 * operators.FLOPS_PER_ELEMENT * output.numel
                if op.rule.kind in (Kind.MATMUL, Kind.CONVOLUTION):
                    flops += 2 * output.numel * output.shape[min(1, len(output.shape) - 1)]
        return flops / self.batch_size


def _are_adjoint(jvp: Tensor, w: Tensor, v: Tensor, vjp: Tensor, eps: float) -> bool:
    """Return whether ⟨Jv, w⟩ = ⟨v, Jᵀw⟩ for every sample. The host read selects the JVP method."""
    error = ((jvp * w).sum(1) - (v * vjp).sum(1)).abs()
    scale = jvp.norm(dim=1) + vjp.norm(dim=1)
    return not (error > 1000 * eps * scale).any()
