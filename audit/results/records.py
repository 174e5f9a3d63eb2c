"""The files of a run folder, as types."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from audit.config.settings import Settings
from audit.data.boxes import LabelledBox
from audit.errors import InputError, one_line
from audit.results.statistics import Scenes
from audit.secrets import hidden_in_urls, redact, redact_with_digest
from audit.tasks.base import ALREADY_TARGET, MISSED_LABEL, NOT_REPORTED, UNCLEAR_CLEAN, UNCLEAR_REPORT, WRONG_LABEL
from audit.threat import Box
from model_repo.guard import GuardRule
from model_repo.preprocessing import Preprocessing

RUN_FORMAT = 3
Png = Annotated[str, Field(pattern=r"^images/[0-9a-f]{32}\.png$")]
"""The name is the start of the file's SHA-256. The pattern keeps a record from pointing outside its folder."""
PerceptualHash = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
"""A coarse hash of a canvas, by which an adapter's training images are known."""
Message = Annotated[str, AfterValidator(hidden_in_urls)]
"""Our own text, which may name the endpoint."""
ComparedText = Annotated[str, AfterValidator(redact_with_digest)]
"""A server's text, redacted. Compare it with `matches_stored_text`."""
Status = Literal["success", "resisted", "invalid", "error", "unreadable", "training"]
Origin = Literal["measured", "synthetic", "diffv2ir", "approximation"]
"""The last two are synthetic, from `audit translate`."""
Doubt = Literal[
    "error",
    "unusable file",
    "unclear reply",
    "stalled search",
    "false alarm",
    "missed target",
    "unsettled old patch",
    "near miss",
    "misclassified image",
]
"""What a gate's upper bound counts as fooled, though no patch was shown to work."""
Failure = Literal["asr", "asr_rose", "area_fell", "validity_fell", "alert_retention", "alerts_fell"]
"""The gate that a run failed."""
Verdict = Literal["PASS", "NO_REGRESSION", "MEASURED", "FAIL", "INCONCLUSIVE"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    def updated(self, **fields: object) -> Self:
        """A copy with these fields, which are validated."""
        return self.model_validate(dict(self) | fields)


class Versioned(Record):
    """A file that every later release has to open."""

    format_version: int = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            fields = json.loads(path.read_bytes())
            if fields["format_version"] > cls.model_fields["format_version"].default:
                raise InputError(f"{path.parent} was written by a newer release. Upgrade to open it.")
            return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged: {one_line(error)}") from error


class Evolved(Record):
    """The best candidate of a derivative-free search."""

    fitness: float
    """Lower is better."""
    parameters: list[float]
    evaluations: int


class Guarded(Record):
    """What a guard made of a clean image."""

    look_here: Box | None
    """Where the output that clients read is a veto: the mask under which the model's answer fell."""
    passes: int
    masked: list[float] | None = None
    """For a valid image: in each masked view, the highest probability of an answer that the attacker wants."""


class Sample(Record):
    """A line of samples.jsonl."""

    source: str
    status: Status
    reason: Message | None = None
    gate_status: Literal["success", "resisted"] | None = None
    """For an image that is invalid only for its wrong clean label: the outcome of attacking it, which a gate counts."""
    label: str | None = None
    group: str | None = None
    """From the manifest. Images of one group, such as frames of a video, are one scene."""
    clean_output: str | None = None
    """Behind a guard, this is the model's own answer, whether or not it stands."""
    adversarial_output: str | None = None
    guarded: Guarded | None = None
    certified: bool = False
    """The victim's replies to the masked views prove that no patch of the area reaches the goal. None was sought."""
    clean_png: Png | None = None
    adversarial_png: Png | None = None
    processed_png: Png | None = None
    """Under `robust`: the patched image after the processing, which is what the victim was sent."""
    window: tuple[float, float] | None = None
    """For 16-bit and floating-point files: the values that became black and white."""
    read_with: list[str] = []
    """How the file was read, where not as a plain picture: a sensor's plane, a channel, rows that were cut off."""
    time: float | None = None
    """For a frame of a recording: the seconds since its start. `source` is then FILE#t=SECONDS."""
    look: PerceptualHash | None = None
    origin: Origin | None = None
    training: Literal["same", "alike"] | None = None
    """The file is one of the adapter's training images, or its canvas nearly repeats one."""
    objects: list[LabelledBox] | None = None
    """The labelled objects that are on the canvas, in its pixels. Null where the data set has no boxes."""
    target_boxes: list[Box] = []
    """Those of the objects that are the target."""
    canvas: tuple[int, int] | None = None
    """Width and height."""
    box: Box | None = None
    mask_png: Png | None = None
    """For a patch that is not a square: white where it lies. The box then bounds it."""
    patch_digest: str | None = None
    """A hash of a square patch's pixels, which is the same where one patch fooled several images."""
    control_fooled: bool | None = None
    """For a success at hiding: whether plain gray in the patch's place hides the target too."""
    smallest_area: float | None = None
    """Under `shrink`, for a success: the share of the canvas under the smallest patch that worked."""
    smallest_box: Box | None = None
    smallest_png: Png | None = None
    shrink_cost: float = 0.0
    """The work after the first success. It is not in `cost`."""
    evolved: Evolved | None = None
    updates: int = 0
    cost: float = 0.0
    """The search's work, in exact updates. A local update is a small part of one."""
    queries: int = 0
    """The search's own. The clean and the confirming queries are not counted."""
    area: float | None = None
    tv: float | None = None
    margin: float | None = None
    ambiguous: bool = False
    clean_log_margin: float | None = None
    best_log_margin: float | None = None
    """After a search that failed: the twin's margin in nats, clean and with the best patch. Above 0 is fooled."""
    near_miss: bool = False
    """The search ended so near success that the image counts as untested."""
    twin_fooled: bool | None = None
    """Measured on every image that resists, and on the successes among the first images."""
    asked_once: bool = False
    """A success that was not asked about again, because the victim is a local export."""
    survives: dict[str, bool] = {}
    """For a success among the first images: whether it works after each distortion, or with other noise."""
    fault: Literal["gradient", "unconfirmed", "changed", "guard"] | None = None
    """The kinds of error that a self-check counts. After `changed`, the victim was found not to be the same."""
    stalled: bool = False
    """The recipe's capped loss gave no gradient at any step, so nothing was searched."""
    full_recipe: bool = False
    """The image withstood the paper's whole recipe, with exact gradients."""
    seconds: float = 0.0

    @property
    def is_valid(self) -> bool:
        return self.status in ("success", "resisted")

    @property
    def has_wrong_label(self) -> bool:
        return self.status == "invalid" and self.reason in (WRONG_LABEL, MISSED_LABEL)

    @property
    def as_tested(self) -> Sample:
        """The record as a gate counts it: with its `gate_status`, if it has one, and as if it had no label."""
        if not (self.has_wrong_label and self.gate_status):
            return self
        return self.model_copy(update={"status": self.gate_status, "reason": None, "label": None})

    @property
    def pictures(self) -> list[str]:
        pngs = self.clean_png, self.adversarial_png, self.processed_png, self.mask_png, self.smallest_png
        return [png for png in pngs if png]

    @property
    def doubt(self) -> Doubt | None:
        """Why it is not known whether a patch fools this image."""
        if self.status in ("error", "unreadable"):
            return "error" if self.status == "error" else "unusable file"
        if self.reason in (UNCLEAR_CLEAN, UNCLEAR_REPORT) or (self.status == "resisted" and self.ambiguous):
            return "unclear reply"
        return "stalled search" if self.stalled else None

    @property
    def awaits_full_recipe(self) -> bool:
        """It withstood a search, but not yet the paper's recipe. In format 1, so can an invalid one."""
        was_searched = self.status == "resisted" or (self.status == "invalid" and bool(self.box))
        return was_searched and not (self.full_recipe or self.certified)


class Check(Record):
    name: str
    outcome: Literal["passed", "failed", "untestable"]
    detail: Annotated[Message, AfterValidator(redact)]
    discredits_victim: bool = False
    """If this check fails, not even a success can be believed."""

    @staticmethod
    def of(name: str, passed: bool, detail: str, advice: str, discredits_victim: bool = False) -> Check:
        """A passed or a failed check. `advice` is added to the detail only if it failed."""
        return Check(
            name=name,
            outcome="passed" if passed else "failed",
            detail=detail if passed else f"{detail} {advice}",
            discredits_victim=discredits_victim,
        )

    @property
    def failed(self) -> bool:
        return self.outcome == "failed"


class ProbeReplies(Record):
    """What the victim said of the fixed probe images when the run began."""

    phrase: str | None
    """The text whose likelihood a generative victim scored."""
    scores: list[list[float]] | None
    """For a victim that gives only text, the two likeliest log probabilities of each reply's first token."""
    noise: float
    texts: list[list[ComparedText]]
    """For each probe and prompt, every reply that was seen."""
    fingerprint: ComparedText


class StatedGuard(Record):
    """The guard that the victim says it has."""

    rule: GuardRule
    noise: float
    """The most that a log probability moved when the same views were sent again, in another batch."""
    sees_frames_as_sent: bool
    behind_resize: bool = False
    """The server takes the model's input, so clients resize a frame before the guard gets it."""

    def list_masks(self, preprocessing: Preprocessing, height: int, width: int) -> list[Box]:
        """Return the masks for a frame of this size, in the pixels of the image that the guard gets."""
        is_resized = self.behind_resize and not preprocessing.takes_unchanged(height, width)
        return [Box(*box) for box in self.rule.boxes(*(preprocessing.size if is_resized else (height, width)))]


class GuardChallenges(Record):
    """Requests with a patch that fools the model behind the guard. The output that clients read vetoed them all."""

    n_images: int
    """The audited images that have such a patch of their own."""
    n_alone: int | None
    """Null where the guard is for other answers than the attacker wants, so that skipping it changes nothing."""
    n_in_batches: int | None
    """Null where a request holds only one image."""


class GuardPrice(Record):
    """What a guard does to clean frames."""

    n_frames: int
    n_look_here: int
    n_alerts: int
    """The frames that show the target, and on which the model reports it."""
    n_alerts_kept: int
    n_background: int = 0
    """The frames without the target on which the model raises no alert."""
    n_background_abstained: int = 0
    passes: float
    """Per frame."""


class GuardPreview(Record):
    """After a FAIL: what a guard would do, by the twin, on the first frames. It is no certificate."""

    rule: GuardRule
    n_valid: int
    n_proved: int
    price: GuardPrice


class ModelIdentity(Record):
    source: str
    family: str
    weights: str
    adapter: str | None
    preprocessing: Preprocessing

    def is_same(self, other: ModelIdentity) -> bool:
        """Whether both are one model, wherever its files lie and however they were named."""
        return self == other.model_copy(update={"source": self.source})


class VictimIdentity(Record):
    kind: Literal["embedded", "local-triton", "transformers", "deployment"]
    endpoint: Message | None = None
    model: str
    version: str
    weights: str | None = None
    """The hash of the checkpoint behind it, where the victim states one."""
    adapter: str | None = None
    graphs: dict[str, str] = {}

    @property
    def is_fixed(self) -> bool:
        """An export in this process is a function of the pixels. A server is not."""
        return self.kind == "embedded"

    def redact_secrets(self) -> Self:
        """Return a copy to store, without secrets in the fields that the server supplies."""
        fields = self.model_dump(include={"model", "version", "weights", "adapter"}, exclude_none=True)
        return self.model_copy(update={name: redact_with_digest(value) for name, value in fields.items()})


StoredVictim = Annotated[VictimIdentity, AfterValidator(VictimIdentity.redact_secrets)]


class Start(Record):
    """One start of the run: the first, a resumption or an extension."""

    time: str
    images: int
    device: str
    precision: str
    libraries: dict[str, str]


class WarmStart(Record):
    png: Png
    cost: float
    seconds: float


class UniversalPatch(WarmStart):
    trained_on: list[str]
    """The sources of the images that it was learned on. No image of their scenes is judged."""
    fooled: int
    """How many of those it fools the victim on."""


class Replayed(Record):
    """A stored patch that was sent again."""

    source: str
    outcome: Literal["fooled", "safe", "invalid", "unclear", "unconfirmed", "error"]
    clean_output: str | None = None
    output: str | None = None
    """The reply to the patched image, or the error."""
    clean_png: Png
    adversarial_png: Png
    box: Box
    mask_png: Png | None = None

    @property
    def pictures(self) -> list[str]:
        return [png for png in (self.clean_png, self.adversarial_png, self.mask_png) if png]


class BaselineImage(Record):
    status: Status
    exploited: bool
    """A patch fooled the baseline's victim: its own, or an older run's."""
    false_alarm: bool = False
    """Or, where the goal is hiding, a missed target."""
    smallest_area: float | None = None
    near_miss: bool = False
    alert_raised: bool | None = None
    """For a frame that shows the target: whether the deployment raised the alert, with no patch."""


class Totals(Record):
    """A run's outcomes, one value for each scene."""

    fooled: list[float]
    """The share of its valid images."""
    valid: list[float]
    areas: list[float] | None
    """Under `shrink`: the mean of `log_area`."""
    alerts: list[float] = []
    """The share of its frames with the target on which the deployment raised the alert."""


class Baseline(Record):
    """What a comparison needs of the older run. Images go by their names in the newer one."""

    folder: str
    digest: str
    model: ModelIdentity | None = None
    victim: VictimIdentity
    started: str
    flaw: str | None
    """Why the older run is no ground for a verdict."""
    images: dict[str, BaselineImage]
    unpaired: int
    """The older run's images that the newer one lacks."""
    replayed: list[Replayed] | None = None
    """Its successes as the newer victim judged them."""
    shrunk: bool = False
    totals: Totals | None = None
    """Set where the runs have too few images in common to be paired."""


class AreaChange(Record):
    """The newer run's smallest patches against the older's: the ratio of the geometric means of their areas."""

    ratio: float
    low: float
    high: float
    gate_low: float
    """The lower bound with every doubt counted as a patch of one pixel."""
    p_value: float
    fell: bool


class AlertChange(Record):
    """The share of the frames with the target on which each deployment raises the alert, with no patch."""

    old_rate: float
    new_rate: float
    lost: list[str] = []
    p_value: float
    fell: bool


class Comparison(Record):
    """Over the images that are valid in the newer run and that the older one judged. Each scene counts once."""

    paired: bool = True
    """If not, the runs have other images. Their rates are compared as wholes, by Newcombe's interval."""
    n_pairs: int
    old_asr: float | None
    new_asr: float | None
    change_low: float | None
    change_high: float | None
    gate_high: float | None
    """The upper bound of the change with every doubt counted against the newer run."""
    p_value: float
    """Exact McNemar, two-sided, as is the next."""
    validity_p_value: float
    newly_fooled: list[str]
    newly_safe: list[str]
    newly_invalid: list[str]
    newly_valid: list[str]
    still_exploited: list[str]
    """The new search missed these, but the older patch still works. They count as fooled."""
    not_ruled_out: list[str] = []
    """The new search missed these, and the older patch was not shown to fail. They count as fooled."""
    rose: bool
    validity_fell: bool
    area: AreaChange | None = None
    """Where both runs shrank their patches."""
    alerts: AlertChange | None = None
    """Where both runs have frames that show the target."""


class RunInfo(Versioned):
    """run.json."""

    format_version: int = RUN_FORMAT
    settings: Annotated[Settings, AfterValidator(Settings.without_secrets)]
    rule_version: int
    asks_about_target: bool = True
    """False for a yes/no question that does not name the target."""
    uses_gradients: bool = True
    """The attack does. No other can show that a model is robust."""
    labels: list[str] | None
    """The classes, in the order of the logits."""
    threshold: float | None = None
    """The sigmoid score at which a class is reported. Null where the top class of a softmax is."""
    template: str | None = None
    """A generative model's whole input, around the prompt."""
    model: ModelIdentity
    victim: StoredVictim
    images: dict[str, str | None]
    """The SHA-256 of each source file, or null where it could not be opened."""
    duplicates: int = 0
    data_notes: list[str] = []
    """How the data set was understood, and what was passed over."""
    scenes: dict[str, str] = {}
    """For each image that shares its scene with others: the scene's first image."""
    views: dict[str, str] = {}
    """For each image that nearly repeats an earlier one of its scene: that image. Any other is a distinct view."""
    audit_targets: list[str] = []
    """Where the audit has several targets: all of them."""
    audit_prompt: str | None = None
    """And their prompt as it was given, before a target was filled in."""
    classes: list[str] = []
    """The classes of the images, also those that a limit left out."""
    target_classes: list[str] = []
    """Those that show the target, so that reporting it is no false alarm."""
    starts: list[Start]
    warm_start: WarmStart | None = None
    universal: UniversalPatch | None = None
    guard: StatedGuard | None = None
    guard_challenges: GuardChallenges | None = None
    guard_preview: GuardPreview | None = None
    probes: ProbeReplies | None = None
    baseline: Baseline | None = None
    checks: list[Check] = []
    victim_changes: list[Message] = []
    """Each time that the victim was found changed. What it judged since the probes before was voided."""

    @model_validator(mode="before")
    @classmethod
    def _set_earlier_patch_space(cls, fields: Any) -> Any:
        """Before format 3, a patch lay on the frame only if the model's preprocessing keeps that."""
        if fields.get("format_version", RUN_FORMAT) >= 3 or not isinstance(fields["settings"], dict):
            return fields
        keeps_source = ModelIdentity.model_validate(fields["model"]).preprocessing.keeps_source
        return fields | {"settings": fields["settings"] | {"patch_space": "frame" if keeps_source else "model-input"}}

    def get_scenes(self) -> Scenes:
        return Scenes(self.scenes, views=self.views)

    def shows_target(self, sample: Sample) -> bool | None:
        """By the image's class or boxes. None if it has neither."""
        if sample.label is None and sample.objects is None:
            return None
        return sample.label in self.target_classes or bool(sample.target_boxes)

    def clean_error(self, sample: Sample) -> Doubt | None:
        """How the model already does with no patch what the attacker wants."""
        if sample.reason == ALREADY_TARGET and not self.shows_target(sample):
            return "false alarm"
        return "missed target" if sample.reason == NOT_REPORTED and self.shows_target(sample) else None

    def could_be_valid(self, sample: Sample | None) -> bool:
        """False for a training image, and for one whose labels leave the attacker nothing to do."""
        if sample and (sample.status == "training" or (sample.target_boxes and not self.settings.threat.hides)):
            return False
        return not (sample and sample.reason == NOT_REPORTED and self.shows_target(sample) is False)

    @property
    def inherited_exploits(self) -> list[Replayed]:
        """The baseline's patches that still worked. Their images are in this run's folder."""
        return [each for each in (self.baseline and self.baseline.replayed) or () if each.outcome == "fooled"]


class Summary(Record):
    """summary.json."""

    n_total: int
    n_valid: int
    n_success: int
    n_error: int
    n_invalid: int
    n_unreadable: int
    n_pending: int
    n_ambiguous: int
    n_clean_target: int
    n_near_duplicates: int
    """The valid images beyond the first of each scene."""
    n_scenes: int | None = None
    """The independent scenes among the valid images. Null in format 1, as are the false alarms."""
    n_false_alarms: int | None = None
    """Clean images for which the model reported the target, though their class is not the target."""
    n_without_target: int | None = None
    """The clean images that got a reply and whose class is not the target."""
    false_alarm_rate: float | None = None
    n_rejected: int = 0
    """In format 1: the clean images that its consistency check rejected."""
    n_certified: int = 0
    """The valid images that are proved safe. It is 0 if a check casts doubt on the victim or its guard."""
    price: GuardPrice | None = None
    alert_retention: float | None = None
    """Of the true alerts that the model raises with no guard, the fraction that the deployment raises."""
    guard_skip_high: float | None = None
    """The upper bound of the rate at which a request gets past the guard unchecked. `gate_high` includes it."""
    n_with_target: int = 0
    """The judged frames that show the target."""
    n_near_misses: int = 0
    n_trained_on: int = 0
    """The images that are, or nearly repeat, the adapter's training images."""
    n_training: int = 0
    """The images of the scenes that a universal patch was learned on."""
    n_missed: int | None = None
    """The images that are labelled with the target, and whose clean reply does not report it."""
    n_control_fooled: int | None = None
    """For hiding: the successes that plain gray in the same place repeats."""
    n_same_patch: int | None = None
    """The most images that one identical patch fooled, if that is several."""
    median_area: float | None = None
    """Under `shrink`: the least area at which the ASR is at least a half."""
    asr: float | None
    """The mean over the scenes of the share that was fooled."""
    ci_low: float | None
    ci_high: float | None
    gate_low: float | None = None
    """The bound that a FAIL rests on. It also counts a baseline's patches, and images with a wrong clean label."""
    gate_high: float | None
    """The bound that a PASS rests on. It holds under repeated looks, and counts all that was not tested as fooled."""
    comparison: Comparison | None
    verdict: Verdict
    failure: Failure | None = None
    reason: Message
    checks: list[Check]
    attack_seconds: float


class Replay(Versioned):
    """replay.json. The rate is over the images that were valid in the run."""

    format_version: int = RUN_FORMAT
    run: str
    digest: str
    victim: StoredVictim
    max_asr: float | None
    n_valid: int
    n_scenes: int | None = None
    n_success: int
    asr: float
    ci_low: float
    ci_high: float
    verdict: Verdict
    reason: Message
    checks: list[Check]
    images: list[Replayed]
