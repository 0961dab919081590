"""Test five claims about the inequality and training. Each prints its tables and saves a figure."""

from collections.abc import Sequence

from examples.claims import arc_length, drift, imitation, initial_norms, learning_rate
from examples.common import make_argument_parser

CLAIMS = {"a": initial_norms, "b": drift, "c": learning_rate, "d": arc_length, "e": imitation}


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=CLAIMS, default=CLAIMS, help="claims to test")
    arguments = parser.parse_args(argv)
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    seeds = range(1, 3 if arguments.quick else 6)
    for letter in arguments.only:
        print(f"Claim {letter}. {CLAIMS[letter].__doc__}\n")
        figure = CLAIMS[letter].run_experiment(seeds, arguments.quick)
        figure.savefig(arguments.output_directory / f"claim_{letter}.png", dpi=72)


if __name__ == "__main__":
    main()
