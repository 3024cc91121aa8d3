"""The command line: parse, call, print. Results go to standard output and everything else to standard error."""

import logging
import os
import signal
import sys
from typing import Annotated, NoReturn

import typer

from pentode import __version__
from pentode.cli.bench import bench
from pentode.cli.classify import classify
from pentode.cli.doctor import doctor
from pentode.cli.encode import encode
from pentode.cli.examples import HELP, epilog
from pentode.cli.generate import generate
from pentode.cli.inspect import inspect
from pentode.cli.quantize import quantize
from pentode.cli.rank import rank
from pentode.cli.score import score
from pentode.cli.serve import serve
from pentode.core.errors import PentodeError, first_line

# Rich's help cuts long flags short, and shows a type beside each switch.
app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (generate, score, rank, classify, encode, serve, quantize, inspect, bench, doctor):
    summary, examples = HELP[command.__name__]
    app.command(short_help=summary, epilog=epilog(examples))(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"pentode {__version__}")
        raise typer.Exit


@app.callback(epilog=epilog([HELP["generate"][1][0], "COMMAND --help"]))
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Run T5, BART, Marian, NLLB, mBART and Pegasus models on fused CPU and GPU kernels."""


def main() -> NoReturn:
    to_stderr = logging.StreamHandler()
    to_stderr.setFormatter(logging.Formatter("pentode: %(message)s"))
    logging.getLogger("pentode").addHandler(to_stderr)
    # As an exception, so that a file being written is removed.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        status = app(args=sys.argv[1:] or ["--help"], prog_name="pentode", standalone_mode=False)
        sys.stdout.flush()
    except PentodeError as error:
        _fail(str(error))
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except BrokenPipeError:
        _discard_output()
        sys.exit(1)
    except OSError as error:
        _discard_output()
        _fail(str(error))
    except Exception as error:
        if hasattr(error, "format_message"):  # the parser's errors, whose base class is not public in every Typer
            _fail(f"{error.format_message()} (see --help)")
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            _fail(f"out of memory: try --quant, fewer beams or shorter texts ({first_line(error)})")
        raise
    finally:
        signal.signal(signal.SIGTERM, before)
    sys.exit(status or 0)


def _discard_output() -> None:
    """Or Python tries to write it again as it exits, and complains."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(message: str) -> NoReturn:
    print("pentode: error:", *message.splitlines(), file=sys.stderr)
    sys.exit(2)
