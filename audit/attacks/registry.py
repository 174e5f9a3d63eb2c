"""The attacks by name, with what each can do. Reading it needs no torch."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from audit.errors import InputError

if TYPE_CHECKING:
    from audit.attacks.base import Attack, AttackContext
    from audit.config.settings import Settings


@dataclass(frozen=True)
class AttackSpec:
    attack: str
    """module:Class of its `Attack`."""
    work: tuple[float, float] = (0, 0)
    """Roughly, in exact updates: for an image that is easily fooled, and for one that resists."""
    uses_gradients: bool = False
    """It follows the twin's gradients. No other attack can show that a model is robust."""
    uses_loss_weights: bool = False
    """It follows the paper's loss, so [loss] applies."""
    needs_scores: bool = False
    """It follows the victim's scores, so a victim that gives only text will not do."""
    has_warm_start: bool = False
    """A run calls its `warm_start` once, and stores the patch."""
    learns_universal: bool = False
    """It has `learn_universal`."""
    shrinks: bool = False
    """It can go on from a success to smaller patches."""
    batches: bool = False
    """It works on several images at once."""
    tunes_twin: bool = False
    """It takes a twin in bf16 where that is quicker, and may lay out its weights. Other attacks get another twin."""

    def build(self, context: AttackContext) -> Attack:
        return resolve_name(self.attack)(context)


PUBLISHED = "infrapatch"
ATTACKS = {
    "infrapatch-fast": AttackSpec(
        "audit.attacks.fast.attack:FastAttack",
        (0.2, 340),
        uses_gradients=True,
        has_warm_start=True,
        learns_universal=True,
        shrinks=True,
        batches=True,
        tunes_twin=True,
    ),
    PUBLISHED: AttackSpec(
        "audit.attacks.recipe:InfraPatch", (50, 340), uses_gradients=True, uses_loss_weights=True, batches=True
    ),
    "random-location": AttackSpec(
        "audit.attacks.controls:RandomLocation", (50, 300), uses_gradients=True, uses_loss_weights=True, batches=True
    ),
    "random-gray": AttackSpec("audit.attacks.controls:RandomGray"),
    "center-gray": AttackSpec("audit.attacks.controls:CentreGray"),
    "hcb": AttackSpec("audit.attacks.structured.attacks:Hcb", (50, 150), needs_scores=True),
    "advib": AttackSpec("audit.attacks.structured.attacks:AdvIb", (50, 550), needs_scores=True),
    "advic": AttackSpec("audit.attacks.structured.attacks:AdvIc", (25, 250), needs_scores=True),
}


def attack_named(name: str) -> AttackSpec:
    if name not in ATTACKS:
        raise InputError(f"Unknown attack {name!r}. The attacks are: {', '.join(ATTACKS)}.")
    return ATTACKS[name]


def attack_for(settings: Settings) -> AttackSpec:
    """The settings' attack. Raises `InputError` if it cannot do what they ask."""
    asked = {
        "uses_loss_weights": settings.loss.changed and "[loss]",
        "learns_universal": settings.universal and "--universal",
        "shrinks": settings.shrink and "--shrink",
    }
    spec = attack_named(settings.attack)
    for ability, option in asked.items():
        if option and not getattr(spec, ability):
            able = " and ".join(name for name, other in ATTACKS.items() if getattr(other, ability))
            raise InputError(f"{option} does not apply to {settings.attack}. It is for {able}.")
    return spec
