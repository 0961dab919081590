"""`Report`, the result of `check`: indexing, concatenation, export and serialization."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from ineq.errors import IneqError, MissingExtraError, SampleIndexError
from ineq.pytree import map_tensors
from ineq.report.data import ROUNDING, TERM_ROUNDING, Layer, ReportData, Verdict
from ineq.report.formatting import compute_median, format_html, format_text, get_cells

if TYPE_CHECKING:
    import pandas

FORMAT = 1
# Reports serialized by earlier releases may lack these fields.
_OPTIONAL_FIELDS = {"unresolved", "other_grad_sq", "advice", "resistance", "own_grad_sq", "has_f"}
_SAMPLE_COLUMNS = "lhs", "rhs", "tightness", "constant", "input_grad_sq", "input_grad_bound"


@dataclass(frozen=True, eq=False, repr=False)
class Report(ReportData):
    """Both sides of C·‖∇ₓf‖² ≤ ‖∇_θ f‖² for every sample."""

    __repr__ = format_text
    _repr_html_ = format_html

    @property
    def holds(self) -> bool:
        return self.verdict == "holds"

    def __bool__(self) -> bool:
        """Return `holds`, so that `assert ineq.check(...)` can fail."""
        return self.holds

    def __getitem__(self, index: Any) -> "Report":
        """Select samples by an integer, a slice, a list of integers or a boolean mask."""
        numpy_index = index.cpu().numpy() if isinstance(index, Tensor) else index
        try:
            indices = torch.as_tensor(np.arange(len(self.lhs))[numpy_index].flatten())
        except IndexError as error:
            raise SampleIndexError(
                f"Index {index!r} is invalid for {len(self.lhs):,} samples. Pass an integer, a "
                "slice, a list of integers or a boolean mask. For a layer, use report.layer(name)."
            ) from error
        if not len(indices):
            raise SampleIndexError("The index selects no sample. A report requires at least one.")
        subset = map_tensors(lambda values: values[indices], self)
        if subset.unresolved.all():
            return replace(subset, verdict="vacuous")
        exceeds_bound = (subset.resolved_tightness > 1 + ROUNDING).any() or any(
            (ratios > 1 + TERM_ROUNDING).any() for _, ratios in subset.iter_term_ratios()
        )
        excludes_violations = self.verdict == "violated" and not exceeds_bound
        return replace(subset, verdict="holds") if excludes_violations else subset

    def layer(self, name: str) -> Layer:
        """Return the layer called `name`. The second call of a module is named "name#2"."""
        if name not in (layers := self.layers_by_name):
            matches = get_close_matches(str(name), layers, n=5, cutoff=0) or "none"
            raise IneqError(f"The report has no layer {name!r}. Closest matches: {matches}.")
        return layers[name]

    @classmethod
    def concat(cls, reports: Iterable["Report"]) -> "Report":
        """Concatenate the samples of `reports` on one model. Per-sample values are unchanged."""
        reports = list(reports)
        are_reports = all(isinstance(report, Report) for report in reports)
        if not are_reports or len({(r.constant_name, r.assume_chain) for r in reports}) != 1:
            raise IneqError(
                "Report.concat requires one or more reports, all with the same constant= and "
                "assume_chain=. Check every batch with the same options."
            )
        if {True, False} <= {report.has_f for report in reports}:
            raise IneqError("Report.concat got reports with an f and without one. Use the same f.")

        def concat_field(name: str, values: list[Any]) -> Any:
            """Fill a missing additive value with 0. Any other missing tensor gives None."""
            present = [value for value in values if value is not None]
            if not present or (name == "weight_norm" and min(present) < (1 - 1e-4) * max(present)):
                return None
            if not isinstance(present[0], Tensor):
                return present[0]
            if len(present) < len(values) and not name.endswith(("_sq", "_term", "resistance")):
                return None
            pairs = zip(values, reports, strict=True)
            return torch.cat([torch.zeros_like(r.lhs) if v is None else v for v, r in pairs])

        def concat_fields(records: list[Any], **overrides: Any) -> dict[str, Any]:
            names = (field.name for field in fields(records[0]) if field.name not in overrides)
            columns = {name: [getattr(record, name) for record in records] for name in names}
            return overrides | {name: concat_field(name, v) for name, v in columns.items()}

        layer_maps = [report.layers_by_name for report in reports]
        layers = tuple(
            Layer(**concat_fields([m.get(name, Layer(name)) for m in layer_maps], name=name))
            for name in dict.fromkeys(chain(*layer_maps))
        )
        norm_maps: Any = [report.other_grad_sq for report in reports]
        other_sq = None
        if None not in norm_maps:
            keys = dict.fromkeys(chain(*norm_maps))
            other_sq = {key: concat_field("_sq", [m.get(key) for m in norm_maps]) for key in keys}
        verdict = min((r.verdict for r in reports), key=("violated", "holds", "vacuous").index)
        return cls(**concat_fields(reports, verdict=verdict, layers=layers, other_grad_sq=other_sq))

    def summary(self, by: Literal["sample", "layer"] = "sample") -> dict[str, float]:
        """Return the means over the samples and the range of tightness as a flat dict for logging.

        `by="layer"` adds the means of each row, as in "fc1/lhs_mean", and the values of the printed
        table, as in "fc1/weight_norm" and "fc1/lhs_median".
        """
        tightness = self.resolved_tightness
        series = {name: getattr(self, name) for name in ("lhs", "rhs", "constant", "input_grad_sq")}
        series["tightness"] = tightness
        printed_values = {}
        if _is_by_layer(by):
            for name, row in self._build_layer_table().items():
                series |= {f"{name}/{k}": v for k, v in row.items() if isinstance(v, Tensor)}
            for name, layer in self.rows_by_name.items():
                for field, value in get_cells(layer).items():
                    if isinstance(value, Tensor):
                        printed_values[f"{name}/{field}_median"] = compute_median(value)
                    else:
                        printed_values[f"{name}/{field}"] = float(value)
        return {
            "holds": float(self.holds),
            "samples": float(len(self.lhs)),
            **{f"{name}_mean": values.mean().item() for name, values in series.items()},
            "tightness_min": tightness.min().item(),
            "tightness_median": compute_median(tightness),
            "tightness_max": tightness.max().item(),
            **printed_values,
        }

    def to_frame(self, by: Literal["sample", "layer"] = "sample") -> "pandas.DataFrame":
        """Return one row per sample or, with `by="layer"`, per sample and row of the report."""
        try:
            import pandas
        except ImportError as error:
            raise MissingExtraError("Report.to_frame", "pandas") from error
        if not _is_by_layer(by):
            data = {name: getattr(self, name).numpy() for name in (*_SAMPLE_COLUMNS, "unresolved")}
            return pandas.DataFrame(data).rename_axis("sample")
        table = self._build_layer_table()
        sample_indices, row_indices = np.indices((len(self.lhs), len(table))).reshape(2, -1)

        def build_column(name: str) -> Any:
            cells = [row.get(name) for row in table.values()]
            if name == "excluded":
                return pandas.Index(cells).take(row_indices)
            block = np.empty((len(self.lhs), len(table)))
            for index, cell in enumerate(cells):  # NumPy converts None to NaN.
                block[:, index] = cell.numpy() if isinstance(cell, Tensor) else cell
            return block.ravel()

        keys = {"sample": sample_indices, "layer": pandas.Index(table).take(row_indices)}
        names = dict.fromkeys(chain(("lhs", "rhs", "tightness", "excluded"), *table.values()))
        return pandas.DataFrame(keys | {name: build_column(name) for name in names}, copy=False)

    def _build_layer_table(self) -> dict[str, dict[str, Any]]:
        table = {}
        for name, row in self.rows_by_name.items():
            cells = {"lhs": row.lhs, "rhs": row.own_grad_sq, "tightness": row.tightness}
            cells |= {k: v for k, v in vars(row).items() if k not in ("name", "own_grad_sq")}
            table[name] = {key: value for key, value in cells.items() if value is not None}
        return table

    def to_dict(self) -> dict[str, Any]:
        """Return every field as strict JSON data. An infinite value is the string "Infinity"."""
        return {"format": FORMAT, "holds": self.holds, **_encode_value(self)}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Report":
        version = data.get("format") if isinstance(data, dict) else None
        if version != FORMAT:
            raise IneqError(
                f"`data` has format {version!r}, and this version of ineq reads format {FORMAT}. "
                "Pass the result of Report.to_dict(), or upgrade ineq to read a newer format."
            )
        try:
            sample_count = len(data["lhs"])
            layers = [Layer(**_decode_fields(Layer, item, sample_count)) for item in data["layers"]]
            if data["verdict"] not in get_args(Verdict):
                raise ValueError(f"verdict is {data['verdict']!r}")
            return cls(**_decode_fields(cls, {**data, "layers": tuple(layers)}, sample_count))
        except (KeyError, TypeError, ValueError) as error:
            raise IneqError(
                f"`data` is not a valid report ({type(error).__name__}: {error}). "
                "Pass the result of Report.to_dict() unchanged."
            ) from error


def _is_by_layer(by: str) -> bool:
    if by not in ("sample", "layer"):
        raise IneqError(f"by={by!r} is unknown. Choose 'sample' or 'layer'.")
    return by == "layer"


def _encode_value(value: Any) -> Any:
    if isinstance(value, Report | Layer):
        return {field.name: _encode_value(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {name: _encode_value(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [_encode_value(item) for item in value]
    if isinstance(value, Tensor):
        return value.tolist() if value.isfinite().all() else _encode_value(value.tolist())
    return "Infinity" if value == math.inf else value


def _decode_fields(cls: type, data: dict[str, Any], sample_count: int) -> dict[str, Any]:
    def decode_tensor(name: str, numbers: list[Any]) -> Tensor:
        if len(numbers) != sample_count:
            raise ValueError(f"{name} has {len(numbers)} values for {sample_count} samples")
        return torch.tensor([float(number) for number in numbers], dtype=torch.float64)

    values = {}
    for field in fields(cls):
        if field.name in _OPTIONAL_FIELDS and field.name not in data:
            continue
        value = data[field.name]
        if field.type is Tensor or (field.type == Tensor | None and value is not None):
            value = decode_tensor(field.name, value)
        elif field.name == "other_grad_sq" and value is not None:
            value = {name: decode_tensor(name, numbers) for name, numbers in dict(value).items()}
        values[field.name] = value
    return values
