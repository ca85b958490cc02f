"""The ds4 command."""

from collections.abc import Sequence

from ds4.cli import cache, doctor
from ds4.cli.console import one_line_errors
from ds4.cli.options import new_parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = new_parser("ds4", "Look after a ds4 installation.")
    # Each command adds a parser, and sets `run` to a function of the parsed arguments.
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    cache.add_command(commands)
    doctor.add_command(commands)
    arguments = parser.parse_args(argv)
    with one_line_errors(parser.prog):
        arguments.run(arguments)


if __name__ == "__main__":
    main()
