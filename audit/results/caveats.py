"""What a verdict leaves out, and what stands between it and a signature. Page one has both."""

from collections.abc import Sequence

from audit.results.records import RunInfo, Sample, Summary
from audit.text import counted


def list_signing_obstacles(info: RunInfo, summary: Summary) -> list[str]:
    """Return the reasons not to sign for a deployment that hold even where the verdict is a pass."""
    obstacles = []
    if info.settings.threat.patch_space == "model-input":
        height, width = info.model.preprocessing.size
        subject = (
            "The patch, its area and the certificates are" if summary.n_certified else "The patch and its area are"
        )
        obstacles.append(
            f"{subject} for the resized image only ({width} x {height}, --patch-space model-input, the paper's"
            " protocol), and not for your frames."
        )
    if info.victim.kind != "deployment":
        obstacles.append("The judge was a local copy of the model. What you serve may behave differently.")
    if info.guard and not info.settings.min_alert_retention:
        obstacles.append("The gate on alert retention was waived, so the guard may lose any number of true alerts.")
    return obstacles


def list_caveats(info: RunInfo, samples: Sequence[Sample], summary: Summary) -> list[str]:
    """Return the signing obstacles, and then what the verdict does not cover."""
    target, hides = info.settings.target, info.settings.threat.hides
    untested = f'report "{target}" falsely (--goal add)' if hides else f'miss "{target}" (--goal hide)'
    caveats = [*list_signing_obstacles(info, summary), f"Not tested: whether a patch can make the model {untested}."]
    if hides and summary.n_certified:
        on_target = any(sample.certified and sample.target_boxes for sample in samples)
        caveats.append(
            "The proof leaves out a patch that touches the target's box. " * on_target
            + 'A patch can still turn the alert into a "look here": it is proved only not to become another answer.'
        )
    if summary.n_missed:
        caveats.append(f'With no patch, the model misses "{target}" on {counted(summary.n_missed, "labelled image")}.')
    return caveats
