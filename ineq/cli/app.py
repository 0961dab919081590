"""The typer application and its commands."""

import gc
import inspect
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ineq.cli import EXIT_ERROR, EXIT_STATUS_BY_VERDICT
from ineq.cli.options import Options, parse_names, parse_sizes
from ineq.errors import IneqError

_EXAMPLES = """Examples:

ineq check --widths 784,256,10 --activation relu

ineq check nets.py:build --weights model.pt --data test.npz --f cross_entropy

ineq check --weights model.safetensors --activation gelu --data x.npy --json"""

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


class _StrictCommand(TyperCommand):
    """Rejects repeated and empty options, which the default parser silently accepts."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, passed_options = self.make_parser(ctx).parse_args(list(args))
        for option in passed_options:
            flag = option.opts[0]
            if passed_options.count(option) > 1 and not option.multiple:
                ctx.fail(f"{flag} is passed more than once. Pass it only once.")
            value = values.get(option.name or "")
            if "" in (value if isinstance(value, list) else [value]):
                ctx.fail(f"{flag} is empty. Pass a value, or remove the option.")
        return super().parse_args(ctx, args)


@app.callback()
def ineq() -> None:
    """Check the bound between a network's input and parameter gradients."""


def check(context: typer.Context, **kwargs: Any) -> None:
    """Measure both sides of C * |df/dx|^2 <= |df/dparameters|^2 on every sample.

    Exit status: 0 holds, 1 violated, 2 error, 3 vacuous.
    """
    # Importing torch creates many long-lived objects. Scanning them slows startup and exit.
    gc.disable()
    try:
        from ineq.cli.run import run_check
    finally:
        gc.freeze()
        gc.enable()
    context.obj.append(run_check(Options(**kwargs)))


_context = inspect.signature(check).parameters["context"]
_parameters = [_context, *inspect.signature(Options).parameters.values()]
check.__signature__ = inspect.Signature(_parameters)  # type: ignore[attr-defined]
check.__annotations__ = {parameter.name: parameter.annotation for parameter in _parameters}
app.command(cls=_StrictCommand, epilog=_EXAMPLES, no_args_is_help=True)(check)


@app.command(
    cls=_StrictCommand,
    epilog="Example: ineq prove --widths 2,3,1 --activation tanh",
    no_args_is_help=True,
)
def prove(
    context: typer.Context,
    widths: Annotated[str, typer.Option(metavar="N,N,...", help="Input, hidden layers, output.")],
    activation: Annotated[
        str, typer.Option(metavar="NAME,...", help="One name, or one per hidden layer.")
    ] = "relu",
    no_bias: Annotated[bool, typer.Option("--no-bias", help="The layers have no biases.")] = False,
    latex: Annotated[bool, typer.Option("--latex", help="Print a LaTeX document.")] = False,
) -> None:
    """Derive the bound in components for a small MLP, and check each step in sympy.

    Exit status: 0 proved, 1 a step failed, 2 error.
    """
    try:
        import ineq.proofs as proofs

        names = parse_names(activation)
        derivation = proofs.prove(
            parse_sizes("--widths", widths), names if names[1:] else names[0], bias=not no_bias
        )
    except IneqError as error:  # `terminal.print_error` would import torch.
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(EXIT_ERROR) from error
    typer.echo(derivation.to_latex() if latex else derivation)
    context.obj.append(EXIT_STATUS_BY_VERDICT["holds" if derivation.holds else "violated"])
