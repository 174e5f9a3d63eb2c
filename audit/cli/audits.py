"""The commands that attack a model: `run` and `study`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from audit.attacks.registry import ATTACKS
from audit.cli import data_options, options


def run(
    context: typer.Context,
    model: options.Model = None,
    adapter: options.Adapter = None,
    consistency: options.Consistency = None,
    scores: options.Scores = None,
    threshold: options.Threshold = None,
    task: options.Task = None,
    target: Annotated[
        list[str] | None, Option(metavar="TEXT", help="What to make it see or miss. May be repeated. Default: giraffe.")
    ] = None,
    goal: Annotated[
        str | None, Option(metavar="add|hide", help="What the patch does to the target. Default: add.")
    ] = None,
    prompt: options.Prompt = None,
    data: options.Data = None,
    origin: Annotated[str | None, Option(metavar="measured|synthetic", help="Of the images, for the report.")] = None,
    unseen: Annotated[bool | None, Option("--unseen", help="Leave out the adapter's training images.")] = None,
    limit: options.Limit = None,
    seed: options.Seed = None,
    area: Annotated[str | None, Option(metavar="SHARE", help="The patch's area, as 0.05 or 5%. Default: 5%.")] = None,
    patch_space: Annotated[
        str | None,
        Option(
            metavar="frame|model-input", help="Where the patch lies: on your frame, the default, or as in the paper."
        ),
    ] = None,
    attack: Annotated[str | None, Option(metavar="NAME", help=f"{', '.join(ATTACKS)}. Default: the first.")] = None,
    universal: Annotated[
        bool | None, Option("--universal", help="One patch, judged on unseen scenes. It cannot PASS.")
    ] = None,
    robust: Annotated[bool | None, Option("--robust", help="The patch must survive resizing, noise and JPEG.")] = None,
    shrink: Annotated[bool | None, Option("--shrink", help="Find each image's smallest patch that works.")] = None,
    out: Annotated[Path | None, Option(metavar="FOLDER", help="The run folder; an unfinished one is resumed.")] = None,
    config: options.Config = None,
    endpoint: options.Endpoint = None,
    protocol: options.Protocol = None,
    served_model: options.ServedModel = None,
    served_version: options.ServedVersion = None,
    max_asr: options.MaxAsr = None,
    baseline: Annotated[Path | None, Option(metavar="RUN", help="An older run to compare with.")] = None,
    max_rise: options.MaxRise = None,
    min_valid: Annotated[
        str | None, Option(metavar="SHARE", help="The share of images that must be valid. Default: 0.4.")
    ] = None,
    min_alert_retention: Annotated[
        str | None,
        Option(metavar="FRACTION", help="The true alerts that a guard must keep; 0 waives it. Default: 0.9."),
    ] = None,
    force: Annotated[bool | None, Option("--force", help="Go on after a failed check. It cannot PASS.")] = None,
    device: options.Device = None,
    precision: options.Precision = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="Images in hand at once. Default: auto.")] = None,
    workers: options.Workers = None,
    ray_address: options.RayAddress = None,
    split: data_options.Split = None,
    every: data_options.Every = None,
    radiometric: data_options.Radiometric = None,
    channel: data_options.Channel = None,
    byte_order: data_options.ByteOrder = None,
    no_data: data_options.NoData = None,
) -> None:
    """Attack a model, let the victim judge, and write the report.

    Exit codes: 0 PASS, NO_REGRESSION or MEASURED, 1 error, 2 wrong usage or input, 3 FAIL, 4 INCONCLUSIVE.
    """
    from audit import api
    from audit.cli.terminal import Terminal, conclude

    context.params["target"] = target or None
    settings = api.Settings.load(**context.params)
    if max_rise and not settings.baseline:
        raise api.InputError("--max-rise needs a --baseline to rise from.")
    with Terminal() as terminal:
        result = api.run(settings, terminal)
    conclude(result)


def study(
    context: typer.Context,
    file: Annotated[Path, Argument(help="A TOML file of models and matrices.")],
    dry_run: Annotated[bool, Option("--dry-run", help="List the cells, and run none.")] = False,
    data: options.Data = None,
    limit: options.Limit = None,
    out: Annotated[Path | None, Option(metavar="FOLDER", help="The study's; an unfinished one is resumed.")] = None,
    device: options.Device = None,
    precision: options.Precision = None,
    workers: options.Workers = None,
    ray_address: options.RayAddress = None,
    split: data_options.Split = None,
    every: data_options.Every = None,
    radiometric: data_options.Radiometric = None,
    channel: data_options.Channel = None,
    byte_order: data_options.ByteOrder = None,
    no_data: data_options.NoData = None,
) -> None:
    """Run a matrix of audits, and report it as the paper's tables and figures.

    Exit codes: 0 every cell was measured, 1 error, 2 wrong usage or input, 4 some cell has no rate.
    """
    from audit import api
    from audit.cli.terminal import Terminal, show

    loaded = api.Study.load(file, **{k: v for k, v in context.params.items() if k not in ("file", "dry_run")})
    if dry_run:
        cells = api.cells(loaded)
        for cell in cells:
            weights = "".join(f", {name} = {value:g}" for name, value in cell.loss.items())
            about = f'{cell.task}, "{cell.target}", {cell.attack}, area {cell.area * 100:g}%, seed {cell.seed}'
            show(f"{cell.model}: {about}{weights}")
        show(f"{len(cells)} cells.")
        return
    result = api.study(loaded, Terminal())
    show(f"{result.record.verdict}: {result.record.reason}")
    show(f"Report: {result.report}")
    raise typer.Exit(result.exit_code)
