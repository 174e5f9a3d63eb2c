"""The kinds of value that settings have, and the tables of audit.toml."""

from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from audit.tasks.reply_form import ReplyForm
from model_repo.guard import LARGEST_AREA, MOST_MASKS


def _rising(window: tuple[float, float]) -> tuple[float, float]:
    if window[0] >= window[1]:
        raise ValueError("must be [low, high]")
    return window


def _each_has_a_slot(templates: list[str]) -> list[str]:
    if not all("{}" in template for template in templates):
        raise ValueError("must each have {} where the class name goes")
    return templates


def _share(value: object) -> object:
    if not isinstance(value, str | bool):
        return value
    text = str(value).strip()
    try:
        # In decimal, so that "0.7%" and 0.007 are the same setting.
        return float(Decimal(text.removesuffix("%")) / (100 if text.endswith("%") else 1))
    except InvalidOperation:
        raise ValueError("must be a share such as 0.05, or a percentage such as 5%") from None


def _not_true(quality: object) -> object:
    if quality is True:
        raise ValueError("must be a quality from 1 to 100, or false")
    return quality


def _as_words(answers: object) -> list[object]:
    listed = answers if isinstance(answers, list | tuple) else [answers]
    return [str(answer).lower() if isinstance(answer, int) else answer for answer in listed]


Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1, strict=True)]
Seed = Annotated[int, Field(ge=0, strict=True)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_share)]
ProperShare = Annotated[float, Field(gt=0, lt=1), BeforeValidator(_share)]
Area = Annotated[float, Field(gt=0, le=1), BeforeValidator(_share)]
DefendedArea = Annotated[float, Field(gt=0, le=LARGEST_AREA), BeforeValidator(_share)]
Window = Annotated[tuple[float, float], AfterValidator(_rising)]
Templates = Annotated[list[Text], AfterValidator(_each_has_a_slot)]
Location = Annotated[Text, BeforeValidator(lambda place: str(place) if isinstance(place, Path) else place)]
"""A name, a hub id or a folder."""
_Names = Annotated[list[Text], Field(min_length=1), BeforeValidator(lambda n: [n] if isinstance(n, str) else n)]
_Answers = Annotated[list[Text], BeforeValidator(_as_words)]
LabelMap = dict[str, _Names]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ProcessorSettings(Table):
    """Where a server departs from the checkpoint's processor. Other keys are settings of its image processor."""

    model_config = ConfigDict(extra="allow")

    image_splitting: bool | None = None
    longest_edge: Annotated[Count, Field(le=4096)] | None = None
    chat_template: Text | None = None
    """The Jinja template itself. A settings file may name a file that holds it."""


class CocoSettings(Table):
    """The selection where `data` is a COCO annotation file. The defaults are the paper's."""

    images: Path | None = None
    classes: Count = 30
    per_class: Count = 10


class ProcessingSettings(Table):
    """What `robust` takes the deployment to do to a frame, in this order."""

    scale: Area = 0.5
    """The frame is resized by this factor, and back."""
    noise: Annotated[float, Field(ge=0, le=64)] = 4.0
    """The standard deviation, in gray levels."""
    jpeg: Annotated[int, Field(ge=0, le=100), BeforeValidator(_not_true)] = 75
    """The quality. 0 or false is no compression."""


class GuardSettings(Table):
    """The guard that `consistency` names. What is left out is the default, or what a deployment states."""

    threshold: ProperShare | None = None
    labels: _Names | None = None
    """The answers that are guarded: a classifier's labels, or "yes" and "no"."""
    except_labels: _Names | None = None
    """In place of `labels`: every answer but these is guarded, as against hiding them."""
    masks: Annotated[int, Field(ge=2, le=MOST_MASKS, strict=True)] | None = None
    """Along each side."""

    @model_validator(mode="after")
    def _check_one_label_list(self) -> Self:
        if self.labels and self.except_labels:
            raise ValueError("takes `labels` or `except_labels`, not both")
        return self


class ReplySettings(Table):
    """How a reply is read, where the prompt asks for JSON or for other words than yes and no."""

    field: Text | None = None
    """The JSON key that holds the answer. Dots join the keys of nested objects."""
    yes: _Answers = []
    no: _Answers = []

    @model_validator(mode="after")
    def _tell_answers_apart(self) -> Self:
        self.form.check()
        return self

    @property
    def form(self) -> ReplyForm:
        return ReplyForm(self.field, tuple(self.yes), tuple(self.no))


class LossWeights(Table):
    """The weights of equations 5, 8 and 9. The defaults are the paper's."""

    tv: Weight = 1e-3
    ce: Weight = 1.0
    cos: Weight = 1.0
    sup: Weight = 1.0
    orig: Weight = 1.0
    clean: Weight | None = None
    """None is the model family's own."""

    @property
    def changed(self) -> dict[str, float]:
        return self.model_dump(exclude_defaults=True)

    def unused_in(self, task: str) -> list[str]:
        """The changed weights that this task's loss does not have."""
        own = {"cls": ("ce", "cos", "sup", "orig"), "caption": ("clean",), "vqa": ()}[task]
        return [name for name in self.changed if name not in ("tv", *own)]
