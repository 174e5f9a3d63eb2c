"""The field's words, and the standards' names, as a report explains them."""

import re

from audit.results.records import RunInfo
from reports.document import Section, Table

TERMS = {
    "patch": "a small gray square that is pasted into an image to change the model's answer",
    "target": "the thing that the model is made to report, or to miss",
    "ASR": "attack success rate, the share of the valid images on which a patch fooled the model",
    "valid": "an image that counts, because the model's answer was right with no patch",
    "scene": "images that nearly repeat each other, which count once",
    "bound": "an end of the range that the true share probably lies in",
    "Wilson interval": "the usual way to work out that range from a count",
    "near miss": "an image that the search almost fooled, which a pass counts as fooled",
    "victim": "the model that was tested; only its answers count",
    "twin": "the copy of the model on which patches are searched for",
    "probe": "a fixed image with which the audit checks itself",
    "baseline": "an earlier audit that this one is compared with",
    "unpaired": "compared on other images, so only the totals can be set side by side",
    "guard": "a check around the model that hides each part of the image in turn, and vetoes an answer that then falls",
    "cell": "one audit within a study",
    "digest": "a hash of a run's records and images, by which `audit verify` shows that they are unchanged",
}


def terms_in(text: str) -> list[tuple[str, str]]:
    """Those that the text uses, but for the two that a headline makes plain."""
    return [(term, meaning) for term, meaning in [*TERMS.items()][2:] if re.search(rf"\b{term}s?\b", text)]


def glossary() -> Section:
    return Section("Words used here", table=Table([], [*map(list, TERMS.items())], [1, 5]))


def standards(info: RunInfo) -> Section:
    search = "AML.T0043.000, white-box optimisation" if info.uses_gradients else "AML.T0043.001, black-box optimisation"
    rows = [
        ["MITRE ATLAS", f"AML.T0015, evade the model; {search}", "the attack, and its success rate"],
        [
            "MITRE ATLAS",
            "AML.T0042, verify the attack; AML.M0008, validation",
            "the victim's replies, and the self-checks",
        ],
        *[["MITRE ATLAS", "AML.M0015, adversarial input detection", "the guard's proofs and price"]] * bool(info.guard),
        ["NIST AI 100-2e2025", "NISTAML.022, evasion", "the attack success rate"],
        ["EU AI Act", "Article 15(5), resilience to adversarial examples", "the verdict, within its stated limits"],
        [
            "ISO/IEC TR 24029-1",
            "assessing the robustness of neural networks",
            "the method, the intervals and the records",
        ],
    ]
    note = "This audit is evidence towards these, for one kind of attack. It does not show compliance with any of them."
    return Section("Standards", note, Table(["Standard", "Evidence towards", "From"], rows, [3, 7, 5]))
