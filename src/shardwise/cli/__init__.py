"""The `shardwise` command.

A subcommand is a module of this package, named in `COMMANDS`. Its docstring is its help, and it has two functions:
`add_arguments(parser)`, and `run(args)`, which returns the exit status or None. It raises `UsageError` for a mistake.
"""

import argparse
import importlib
import importlib.metadata
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from shardwise.cli.launch import first_to_fail
from shardwise.cli.usage import UsageError
from shardwise.errors import ShardingError

COMMANDS: list[str] = [  # one a line
    "train",
    "checkpoint",
    "plan",
]

# Their messages say all there is to say. Anything else is a bug, and keeps its traceback.
_EXPECTED = (UsageError, ShardingError, OSError, ModuleNotFoundError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    try:
        args = _parser().parse_args(argv, argparse.Namespace(argv=argv))
        return args.run(args) or 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if first_to_fail(error):
            message = f"shardwise: error: {error}\n" if isinstance(error, _EXPECTED) else traceback.format_exc()
            print(message, end="", file=sys.stderr, flush=True)
        return 2 if isinstance(error, UsageError) else 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="shardwise", description="Fully sharded data parallel training for PyTorch.")
    parser.add_argument("--version", action="version", version=f"shardwise {_version()}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"shardwise.cli.{name}")
        description = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _version() -> str:
    try:
        return importlib.metadata.version("shardwise")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
