"""The `audit` command, and the one place where a failure becomes a line and an exit code."""

import gc
import io
import logging
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from audit.cli.adapters import adapt, translate
from audit.cli.audits import run, study
from audit.cli.check import check
from audit.cli.exports import export, models, serve
from audit.cli.heartbeat import heartbeat
from audit.cli.results import compare, replay, report, verify
from audit.errors import AuditError
from audit.log import FORMAT, PROGRESS
from audit.text import printable

app = typer.Typer(
    help="Measure how often a small grayscale patch fools a served infrared vision-language model."
    " For authorised audits of your own models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _log_to_stderr(verbose: bool) -> None:
    if verbose:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(FORMAT))
        # The terminal shows these already.
        handler.addFilter(lambda record: record.name != PROGRESS)
        logger = logging.getLogger("audit")
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.DEBUG)


Verbose = Annotated[
    bool, typer.Option("-v", "--verbose", help="Log each step to stderr.", callback=_log_to_stderr, expose_value=False)
]


_verbosity = typer.Typer(add_completion=False)


@app.callback()
@_verbosity.command()
def _before_any_command(verbose: Verbose = False) -> None:
    pass


class _Command(TyperCommand):
    """Takes the option of `audit` itself too, so that `audit run -v` works as `audit -v run` does."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params += typer.main.get_command(_verbosity).params

    def invoke(self, ctx: Any) -> Any:
        with heartbeat.beating():
            return super().invoke(ctx)


for command in (run, check, study, report, compare, replay, verify, export, serve, translate, adapt, models):
    app.command(cls=_Command)(command)


def main() -> None:
    # A scheduler's stop must clean up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # torch and transformers import millions of objects that stay alive. Searching them for garbage takes seconds.
    gc.set_threshold(100_000)
    try:
        app(prog_name="audit")
    except (AuditError, OSError) as error:
        print("Error:", printable(str(error)), file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, AuditError) else AuditError.exit_code)
