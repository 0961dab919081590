"""Assemble the model, data and f from the options, and record the assumptions as notes."""

from dataclasses import dataclass
from difflib import get_close_matches

from torch import Tensor

from ineq.api.entry_point import api_entry_point
from ineq.capture.loss_function import Function
from ineq.cli import data, losses
from ineq.cli.data import DataArray, DataFile
from ineq.cli.model import LoadedModel, load_model
from ineq.cli.options import Options
from ineq.cli.terminal import format_names
from ineq.errors import IneqError
from ineq.execution.driver import measure
from ineq.execution.measurement import Measurement
from ineq.execution.quantities import CONSTANTS
from ineq.options import SolverOptions


@dataclass(frozen=True)
class CheckTask:
    options: Options
    model: LoadedModel
    x: Tensor
    y: Tensor | None
    f: Function | None
    notes: dict[str, list[str]]  # Sentences by heading, printed before the report.

    @api_entry_point
    def measure_samples(self, samples: slice, progress: bool) -> Measurement:
        return measure(
            self.model.module,
            _convert_inputs(self.x[samples], self.options, self.model),
            None if self.y is None else self.y[samples],
            self.f,
            CONSTANTS[self.options.constant.value],
            SolverOptions(),
            at=self.options.at,
            assume_chain=self.options.assume_chain,
            progress=progress,
            first_index=samples.start,
        )


def prepare_task(options: Options) -> CheckTask:
    notes: dict[str, list[str]] = {"Model": [], "Weights": [], "Data": [], "f": []}
    model = load_model(options, notes["Model"], notes["Weights"])
    if options.at:
        _check_submodule_names(options.at, model)
        notes["Model"].append(f"x is the output of {format_names(options.at)}.")
    file = DataFile(options.data) if options.data else None
    inputs = file.read_array("x", options.x_key) if file else None
    if inputs:
        x = data.prepare_inputs(inputs, options, model, notes["Data"])
    else:
        x = data.generate_inputs(options, model, notes["Data"])
    f = losses.resolve_function(options.f, model) if options.f else None
    y = None
    if options.f and f and (options.targets or options.y_key or losses.requires_targets(f)):
        targets = _read_targets(options, file, inputs)
        y = losses.prepare_targets(options.f, targets, _convert_inputs(x[0], options, model), model)
        notes["f"].append(f"{options.f}, with the targets from {targets.source}.")
    else:
        notes["f"].append(f"{options.f}." if f else "Each output, with both sides summed (no --f).")
        if file and (key := file.find_default_key("y")):
            notes["f"].append(f"{key!r} in {file.path} is not used.")
    return CheckTask(options, model, x, y, f, notes)


def _check_submodule_names(names: list[str], model: LoadedModel) -> None:
    valid = [name for name, _ in model.module.named_modules(remove_duplicate=False) if name]
    for name in names:
        if name not in valid:
            similar = [v for v in valid if v.endswith(f".{name}")] or get_close_matches(name, valid)
            raise IneqError(
                f"--at {name} is not a submodule. Pass a name from model.named_modules(), such as "
                f"{format_names(similar or valid)}."
            )


def _read_targets(options: Options, file: DataFile | None, inputs: DataArray | None) -> DataArray:
    if file is None or inputs is None:
        raise IneqError(
            f"--f {options.f} requires targets, and random inputs have none. Pass --data, or "
            "remove --f to measure the model outputs."
        )
    if options.targets:
        targets = DataFile(options.targets).read_array("y", options.y_key)
    else:
        targets = file.read_array("y", options.y_key, allow_sole_array=False)
    if len(targets.values) != len(inputs.values):
        raise IneqError(
            f"{inputs.source} has {len(inputs.values):,} samples, but {targets.source} has shape "
            f"{list(targets.values.shape)}. Save one target per sample along dimension 0."
        )
    return DataArray(targets.values[: options.samples], targets.source)


def _convert_inputs(x: Tensor, options: Options, model: LoadedModel) -> Tensor:
    if options.divide_by is None:  # Ids are often saved as uint16, which `nn.Embedding` rejects.
        return x if x.is_floating_point() else x.long()
    return x.to(model.dtype, copy=True).div_(options.divide_by)
