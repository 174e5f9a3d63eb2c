"""The command `check`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from audit.cli import data_options, options

if TYPE_CHECKING:
    from audit.pipeline.survey import Survey


def check(
    context: typer.Context,
    model: options.Model = None,
    adapter: options.Adapter = None,
    consistency: options.Consistency = None,
    scores: options.Scores = None,
    threshold: options.Threshold = None,
    task: options.Task = None,
    target: options.Target = None,
    goal: Annotated[str | None, Option(metavar="add|hide", help="What a patch does to the target.")] = None,
    prompt: options.Prompt = None,
    data: options.Data = None,
    limit: options.Limit = None,
    seed: options.Seed = None,
    out: Annotated[Path | None, Option(metavar="FOLDER", help="For the contact sheet. Default: a dated one.")] = None,
    config: options.Config = None,
    endpoint: options.Endpoint = None,
    protocol: options.Protocol = None,
    served_model: options.ServedModel = None,
    served_version: options.ServedVersion = None,
    device: options.Device = None,
    precision: options.Precision = None,
    split: data_options.Split = None,
    every: data_options.Every = None,
    radiometric: data_options.Radiometric = None,
    channel: data_options.Channel = None,
    byte_order: data_options.ByteOrder = None,
    no_data: data_options.NoData = None,
) -> None:
    """Check that data and an endpoint can be audited with this twin, and say what to fix.

    With only --data, it says what it finds there and writes a contact sheet of the frames.

    With only --endpoint, it lists what is served and prints the settings that it can infer.

    Exit codes: 0 all checks passed, 1 error, 2 wrong usage or input, 4 a check failed.
    """
    from audit import api
    from audit.cli.terminal import Terminal, show
    from audit.config.files import read_settings
    from audit.results.verdict import EXIT_CODES

    given = {name: value for name, value in context.params.items() if name != "out"}
    values = read_settings(config, api.Settings.model_fields, given)
    if "data" in values and not {"model", "endpoint"} & values.keys():
        found_data = _survey(show, out, given)
        raise typer.Exit(EXIT_CODES["INCONCLUSIVE"] if found_data.unusable else 0)
    if out and "data" not in values:
        raise api.InputError("--out is for the contact sheet of --data.")
    inferred = {}
    if values.get("endpoint") not in (None, "local") and not values.get("ray_address"):
        found = api.discover(**given)
        # With a model, stdout holds the checks alone.
        for line in found.toml.splitlines():
            (Terminal().say if "model" in values else show)(line)
        if found.lacking:
            raise api.InputError(found.lacking)
        inferred = found.settings
    settings = api.Settings.load(**given | inferred)
    if settings.data:
        _survey(Terminal().say, out, given | inferred)
    checks = api.check(settings, Terminal())
    for each in checks:
        show(f"{each.outcome:7} {each.name}: {each.detail}")
    raise typer.Exit(EXIT_CODES["INCONCLUSIVE"] if any(each.failed for each in checks) else 0)


def _survey(say: Callable[[str], None], out: Path | None, given: dict[str, Any]) -> Survey:
    from audit.api.data import check_data
    from audit.errors import InputError

    found = check_data(out=out, **given)
    for line in found.lines:
        say(line)
    if not found.contact_sheet:
        raise InputError("None of these images can be used.")
    say(f"Contact sheet: {found.contact_sheet}")
    return found
