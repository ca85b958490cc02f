"""A command line, parsed as the commands parse theirs."""

from ds4.cli.configuration import Configuration
from ds4.cli.options import add_prompt_options, add_settings, new_parser
from ds4.cli.server_options import add_server_options


def configured(*words):
    parser = new_parser("test", "")
    for add in (add_settings, add_prompt_options, add_server_options):
        add(parser)
    return Configuration(parser.parse_args(list(map(str, words))))
