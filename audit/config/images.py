"""The settings that say which images are used, and how they are read."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator

from audit.config.tables import CocoSettings, Count, Positive, Seed, Table, Text, Window


def _channel(value: object) -> object:
    if str(value) in ("colour", "color"):
        return "colour"
    if not str(value).isdecimal() or not int(str(value)):
        raise ValueError("must be a channel's number, counted from 1, or colour")
    return int(str(value))


class PixelSettings(Table):
    """How a file's values become a frame. Where one is None, a file that leaves it in doubt is refused."""

    window: Window | None = None
    radiometric: Literal["sensor", "preview"] | None = None
    channel: Annotated[int | Literal["colour"], BeforeValidator(_channel)] | None = None
    byte_order: Literal["stored", "swapped"] | None = None
    no_data: float | None = None


class ImageSettings(PixelSettings):
    data: Path | None = None
    coco: CocoSettings = CocoSettings()
    split: Text | None = None
    every: Positive | None = None
    limit: Count | None = None
    seed: Seed = 0

    @property
    def pixels(self) -> PixelSettings:
        return PixelSettings(**{name: getattr(self, name) for name in PixelSettings.model_fields})
