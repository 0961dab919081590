"""Declare, parse and validate the options of `ineq check`."""

import ast
import math
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from ineq.errors import IneqError

_MAX_RANDOM_ELEMENTS = 2**28


class ConstantKind(StrEnum):
    published = "published"
    layerwise = "layerwise"
    circuit = "circuit"
    optimal = "optimal"


def _make_option(panel: str, flag: str, metavar: str, text: str, **kwargs: Any) -> Any:
    return typer.Option(
        flag, metavar=metavar, help=text, rich_help_panel=panel, show_default=False, **kwargs
    )


@dataclass(frozen=True)
class Options:
    """The parsed options. typer derives the command line from this constructor's signature."""

    model: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL",
            help="file.py:name or package.module:name of a module, class or factory.",
            show_default=False,
        ),
    ] = None
    arguments: Annotated[
        list[str] | None,
        _make_option("Model", "--arg", "NAME=VALUE", "A keyword argument for MODEL. Repeatable."),
    ] = None
    weights: Annotated[
        Path | None,
        _make_option("Model", "--weights", "PATH", "A checkpoint file, shard index or directory."),
    ] = None
    weights_key: Annotated[
        str | None,
        _make_option("Model", "--weights-key", "KEY", "The entry or key prefix in --weights."),
    ] = None
    widths: Annotated[
        str | None, _make_option("Without MODEL", "--widths", "N,N,...", "Build a random MLP.")
    ] = None
    activation: Annotated[
        str | None,
        _make_option("Without MODEL", "--activation", "NAME,...", "Hidden layers: relu, gelu, ..."),
    ] = None
    output_activation: Annotated[
        str | None,
        _make_option("Without MODEL", "--output-activation", "NAME", "After the last layer."),
    ] = None
    layers: Annotated[
        str | None,
        _make_option("Without MODEL", "--layers", "NAME,...", "The layer order in --weights."),
    ] = None
    data: Annotated[
        Path | None,
        _make_option("Data", "--data", "FILE", ".npy, .npz, .pt or .safetensors. Default: random."),
    ] = None
    x_key: Annotated[
        str | None, _make_option("Data", "--x-key", "KEY", "Key of the inputs. Default: x.")
    ] = None
    targets: Annotated[
        Path | None, _make_option("Data", "--targets", "FILE", "The targets, if not in --data.")
    ] = None
    y_key: Annotated[
        str | None, _make_option("Data", "--y-key", "KEY", "Key of the targets. Default: y.")
    ] = None
    divide_by: Annotated[
        float | None,
        _make_option("Data", "--divide-by", "NUMBER", "Scale the inputs: 255 for pixels."),
    ] = None
    samples: Annotated[
        int | None,
        _make_option("Data", "--samples", "N", "The first N. Default: all, or 256 random.", min=1),
    ] = None
    input_shape: Annotated[
        str | None,
        _make_option("Data", "--input-shape", "N,N,...", "The shape of a random sample."),
    ] = None
    seed: Annotated[
        int, _make_option("Data", "--seed", "N", "For random weights and inputs. Default: 0.")
    ] = 0
    f: Annotated[
        str | None,
        _make_option("Check", "--f", "NAME", "A loss such as cross_entropy, or file.py:name."),
    ] = None
    at: Annotated[
        list[str] | None,
        _make_option("Check", "--at", "NAME", "Use this submodule's output as x. Repeatable."),
    ] = None
    constant: Annotated[
        ConstantKind,
        _make_option(
            "Check", "--constant", "NAME", "published (default), layerwise, circuit, optimal."
        ),
    ] = ConstantKind.published
    assume_chain: Annotated[
        bool, _make_option("Check", "--assume-chain", " ", "Include every layer, even if bypassed.")
    ] = False
    device: Annotated[
        str, _make_option("Check", "--device", "NAME", "cpu (default), cuda, ...")
    ] = "cpu"
    float64: Annotated[
        bool, _make_option("Check", "--float64", " ", "Run the model in double precision.")
    ] = False
    json: Annotated[
        bool, _make_option("Output", "--json", " ", "Print the per-sample results as JSON.")
    ] = False
    plot: Annotated[
        Path | None,
        _make_option("Output", "--plot", "FILE", "Plot the report: .png, .pdf or .svg."),
    ] = None
    traceback: Annotated[
        bool, _make_option("Output", "--traceback", " ", "Print the traceback of an error.")
    ] = False


def validate_options(options: Options) -> None:
    """Reject missing or invalid options, and options that would have no effect."""
    o = options
    if not (o.model or o.weights or o.widths):
        raise IneqError(
            "No model is specified. Pass MODEL (nets.py:build), a state dict with --weights and "
            "--activation, or --widths 784,256,10 for a random MLP."
        )
    is_layer_sum = o.constant in ("published", "layerwise")
    is_inferred_mlp = o.weights and not o.model
    for flag, value, is_used, condition in (
        ("--widths", o.widths, not (o.model or o.weights), "without MODEL and --weights"),
        ("--activation", o.activation, not o.model, "without MODEL"),
        ("--output-activation", o.output_activation, not o.model, "without MODEL"),
        ("--layers", o.layers, is_inferred_mlp, "with --weights and without MODEL"),
        ("--arg", o.arguments or None, o.model, "with MODEL"),
        ("--weights-key", o.weights_key, o.weights, "with --weights"),
        ("--x-key", o.x_key, o.data, "with --data"),
        ("--divide-by", o.divide_by, o.data, "with --data"),
        ("--targets", o.targets, o.data and o.f, "with --data and --f"),
        ("--y-key", o.y_key, o.data and o.f, "with --data and --f"),
        ("--input-shape", o.input_shape, o.model and not o.data, "with MODEL and without --data"),
        ("--assume-chain", o.assume_chain or None, is_layer_sum, "to published and layerwise"),
    ):
        if value is not None and not is_used:
            raise IneqError(f"{flag} applies only {condition}. Remove it, or change the others.")
    if o.model and not (o.data or o.input_shape):
        raise IneqError(
            f"No inputs are specified for {o.model}. Pass --data FILE, or the shape of a random "
            "sample, such as --input-shape 1,28,28."
        )
    for name in o.at or []:
        if o.at and o.at.count(name) > 1:
            raise IneqError(f"--at lists {name!r} more than once. Pass it only once.")
    if o.divide_by is not None and not 0 < o.divide_by < math.inf:
        raise IneqError(f"--divide-by is {o.divide_by}. Pass a positive number, such as 255.")


def parse_names(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def parse_sizes(flag: str, text: str) -> list[int]:
    if not all(part.isdecimal() and int(part) for part in parse_names(text)):
        raise IneqError(f"{flag} is {text!r}. Pass comma-separated positive integers.")
    return [int(part) for part in parse_names(text)]


def check_random_element_count(flags: str, count: int) -> None:
    """Reject an excessive element `count`, so that a typo cannot exhaust memory."""
    if count > _MAX_RANDOM_ELEMENTS:
        raise IneqError(
            f"{flags} would generate {count:,} random values, and the limit is "
            f"{_MAX_RANDOM_ELEMENTS:,}. Choose smaller sizes."
        )


def parse_kwargs(pairs: list[str]) -> dict[str, Any]:
    """Parse NAME=VALUE `pairs`. A value that is not a Python literal is kept as a string."""
    kwargs: dict[str, Any] = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not (equals and name.isidentifier()):
            raise IneqError(f"--arg is {pair!r}. Write it as NAME=VALUE, such as hidden=256.")
        if name in kwargs:
            raise IneqError(f"--arg sets {name} more than once. Pass it only once.")
        if text in ("true", "false", "none", "null"):  # As strings, these would all be truthy.
            raise IneqError(f"--arg {pair} is ambiguous. Write True, False or None, or quote it.")
        try:
            kwargs[name] = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            kwargs[name] = text
    return kwargs
