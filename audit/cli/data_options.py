"""The options that say how `--data` is read. None means not given, so that audit.toml can fill it in."""

from typing import Annotated

from typer import Option

_PANEL = "Reading the data"

Split = Annotated[
    str | None, Option(metavar="NAME", help="Use only this split or folder. Default: all.", rich_help_panel=_PANEL)
]
Every = Annotated[
    float | None, Option(metavar="SECONDS", help="Between a video's frames. Default: 1.", rich_help_panel=_PANEL)
]
Radiometric = Annotated[
    str | None,
    Option(metavar="sensor|preview", help="Of a FLIR or DJI JPEG. Default: sensor.", rich_help_panel=_PANEL),
]
Channel = Annotated[
    str | None,
    Option(metavar="N|colour", help="The thermal channel or video stream, from 1.", rich_help_panel=_PANEL),
]
ByteOrder = Annotated[
    str | None, Option(metavar="stored|swapped", help="Of 16-bit files that look swapped.", rich_help_panel=_PANEL)
]
NoData = Annotated[
    float | None, Option(metavar="VALUE", help="A value that is no part of the scene.", rich_help_panel=_PANEL)
]
