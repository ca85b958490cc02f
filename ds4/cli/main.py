"""The ds4 command."""

import sys
from collections.abc import Sequence

from ds4.cli.chat import command as chat
from ds4.cli.commands import cache, doctor, models, pull, service
from ds4.cli.console import as_command
from ds4.cli.options import new_parser


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = new_parser("ds4", "Chat with a model, or answer one prompt and exit.")
    parser.usage = "ds4 [-p TEXT | --prompt-file FILE] [flags]\n       ds4 COMMAND [flags]"
    # Each command adds a parser, and sets `run` to a function of the parsed arguments.
    commands = parser.add_subparsers(
        title="commands", metavar="COMMAND", dest="command", prog=parser.prog
    )
    for module in (pull, models, service, cache, doctor):
        module.add_command(commands)
    chat.add_flags(parser)
    arguments = parser.parse_args(argv)
    # Flags before a command would be silently overwritten by that command's defaults.
    if arguments.command and arguments.command != argv[0]:
        parser.error(f"flags go after the command: ds4 {arguments.command} ...")
    with as_command(parser.prog):
        arguments.run(arguments)


if __name__ == "__main__":
    main()
