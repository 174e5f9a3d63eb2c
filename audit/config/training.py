"""The settings of `audit adapt` and `audit translate`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from audit.config.images import ImageSettings
from audit.config.settings import Loadable
from audit.config.tables import Count, DefendedArea, LabelMap, Location, Positive, ProperShare, Templates, Text

_FOR_DIFFV2IR = ("checkpoint", "captioner", "segmenter", "steps", "resolution")


class AdaptSettings(ImageSettings, Loadable):
    model: Location
    data: Path
    out: Path
    held_out: Path | None = None
    held_out_share: ProperShare = 0.2

    label_map: LabelMap = {}
    new_head: bool = False
    templates: Templates = []
    prompt: Text | None = None
    system_prompt: Text | None = None

    rank: Annotated[Count, Field(le=512)] = 8
    epochs: Count = 3
    batch_size: Count = 8
    learning_rate: Positive | None = None
    patch_area: DefendedArea | None = None
    consistency: DefendedArea | None = None


class TranslateSettings(ImageSettings, Loadable):
    data: Path
    out: Path
    target: Text | None = None
    method: Literal["diffv2ir", "approximation"] = "diffv2ir"
    checkpoint: Path | None = None
    captioner: Location = "Salesforce/blip-image-captioning-base"
    segmenter: Location = "facebook/sam-vit-base"
    steps: Annotated[Count, Field(le=1000)] = 100
    resolution: Annotated[Count, Field(ge=64, le=1024)] = 512

    @model_validator(mode="after")
    def _fit_the_method(self) -> Self:
        if self.method != "diffv2ir" and (unused := self.model_fields_set.intersection(_FOR_DIFFV2IR)):
            raise ValueError(f"{min(unused)} does not apply to --method {self.method}")
        return self
