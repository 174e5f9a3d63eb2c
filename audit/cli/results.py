"""The commands on finished runs: `report`, `compare`, `replay` and `verify`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from audit.cli import options


def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Finished run folders, or one study's.")],
    out: Annotated[
        Path | None, Option(metavar="FOLDER", help="Default: the run's own, or a dated one for several.")
    ] = None,
) -> None:
    """Render the HTML, PDF, JUnit and CSV reports again, for one run or several."""
    from audit import api
    from audit.cli.terminal import show

    show(f"Report: {api.report(runs, out)}")


def compare(old: Path, new: Path, max_rise: options.MaxRise = None, out: options.Out = None) -> None:
    """Compare two runs image by image.

    Exit codes: 0 NO_REGRESSION, 1 error, 2 wrong usage or input, 3 FAIL, 4 INCONCLUSIVE.
    """
    from audit import api
    from audit.cli.terminal import conclude

    conclude(api.compare(old, new, out, max_rise))


def replay(
    context: typer.Context,
    run: Path,
    endpoint: Annotated[
        str | None, Option(metavar="URL", help="grpc[s]://HOST:PORT or http[s]://HOST:PORT. Default: the run's own.")
    ] = None,
    protocol: options.Protocol = None,
    served_model: options.ServedModel = None,
    served_version: options.ServedVersion = None,
    max_asr: options.MaxAsr = None,
    config: options.Config = None,
    out: options.Out = None,
) -> None:
    """Send a run's stored images to an endpoint again, with no twin. It can FAIL, and never PASS.

    Exit codes: 0 MEASURED, 1 error, 2 wrong usage or input, 3 FAIL, 4 INCONCLUSIVE.
    """
    from audit import api
    from audit.cli.terminal import conclude

    conclude(api.replay(**context.params))


def verify(
    run: Path,
    digest: Annotated[str | None, typer.Option(metavar="HEX", help="The digest in a signed report.")] = None,
) -> None:
    """Recompute a run folder's hashes, patch limits, task rules, counts and verdict.

    Exit codes: 0 it holds together, 1 it does not, 2 wrong usage or input.
    """
    from audit import api
    from audit.cli.terminal import show

    result = api.verify(run, digest)
    for problem in result.problems:
        show(problem)
    show(f"{result.folder} {'does not hold' if result.problems else 'holds'} together. Digest: {result.digest}")
    raise typer.Exit(bool(result.problems))
