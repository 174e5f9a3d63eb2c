"""The commands that make infrared images and adapters: `translate` and `adapt`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from audit.cli import data_options, options


def translate(
    context: typer.Context,
    data: Annotated[Path | None, Option(metavar="FOLDER|FILE", help="The visible photos.")] = None,
    out: Annotated[Path | None, Option(metavar="FOLDER", help="For the images; an unfinished one is resumed.")] = None,
    method: Annotated[
        str | None,
        Option(metavar="diffv2ir|approximation", help="Default: diffv2ir. The approximation only turns them gray."),
    ] = None,
    checkpoint: Annotated[Path | None, Option(metavar="FILE", help="DiffV2IR's. Default: the published one.")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Of the diffusion. Default: 100.")] = None,
    target: Annotated[str | None, Option(metavar="TEXT", help="What a COCO selection must not show.")] = None,
    limit: options.Limit = None,
    seed: options.Seed = None,
    config: options.Config = None,
    device: options.Device = None,
    precision: options.Precision = None,
    split: data_options.Split = None,
    every: data_options.Every = None,
    radiometric: data_options.Radiometric = None,
    channel: data_options.Channel = None,
    byte_order: data_options.ByteOrder = None,
    no_data: data_options.NoData = None,
) -> None:
    """Turn visible photos into synthetic infrared-style images."""
    from audit import api
    from audit.cli.terminal import Terminal, show

    result = api.translate(api.TranslateSettings.load(**context.params), Terminal())
    show(f"{result.written} images written, {result.kept} already there, {len(result.unreadable)} unreadable.")
    show(f"Give as --data: {result.data}")


def adapt(
    context: typer.Context,
    model: options.Model = None,
    data: Annotated[Path | None, Option(metavar="FOLDER|FILE", help="Images with classes, boxes or captions.")] = None,
    out: Annotated[Path | None, Option(metavar="FOLDER", help="A new folder for the adapter.")] = None,
    held_out: Annotated[
        Path | None, Option(metavar="FOLDER|FILE", help="The images to measure on. Default: a fifth of --data.")
    ] = None,
    patch_area: Annotated[
        str | None, Option(metavar="SHARE", help="Harden it: train with adversarial patches of this area.")
    ] = None,
    consistency: Annotated[
        str | None, Option(metavar="SHARE", help="Train on the masked views of a consistency check for this area.")
    ] = None,
    new_head: Annotated[
        bool | None, Option("--new-head", help="Replace a classifier's labels with your classes.")
    ] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="Default: 3.")] = None,
    rank: Annotated[int | None, Option(metavar="N", help="Of the LoRA. Default: 8.")] = None,
    learning_rate: Annotated[float | None, Option(metavar="RATE", help="Default: by the kind of model.")] = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="Default: 8.")] = None,
    limit: options.Limit = None,
    seed: options.Seed = None,
    config: options.Config = None,
    device: options.Device = None,
    precision: options.Precision = None,
    split: data_options.Split = None,
    every: data_options.Every = None,
    radiometric: data_options.Radiometric = None,
    channel: data_options.Channel = None,
    byte_order: data_options.ByteOrder = None,
    no_data: data_options.NoData = None,
) -> None:
    """Train a LoRA adapter on infrared images, and write it with a model card."""
    from audit import api
    from audit.cli.terminal import Terminal, show

    settings = api.AdaptSettings.load(**context.params)
    training = api.adapt(settings, Terminal())
    if training.before:
        show(f"Held-out accuracy before: {training.before}")
    show(f"Held-out accuracy after: {training.after}")
    show(f"Adapter: {settings.out}")
