"""Which version of a served model is audited, where the settings do not say."""

import re
from collections.abc import Sequence
from typing import Any

from audit.errors import InputError, VictimDown, VictimError
from audit.victims.kserve.client import KServe, read_index


def loaded_versions(server: KServe, name: str, metadata: dict[str, Any]) -> list[str]:
    """Those that answer. "" stands for a model that has no version."""
    # MLServer's metadata lists the versions of libraries, if any, and its index those on disk, loaded or not.
    indexed = [entry["version"] for entry in read_index(server) or () if entry["name"] == name]
    stated = dict.fromkeys(indexed or map(str, metadata.get("versions") or ()))
    return [version for version in stated if _answers(server, name, version)]


def newest(name: str, versions: Sequence[str]) -> str:
    """The highest of versions such as 9 and 10, or v1.9 and v1.10. Raises `InputError` if they have no order."""
    if not versions or "" in versions:
        return ""
    if len({re.sub(r"\d+(\.\d+)*", "0", version) for version in versions}) > 1:
        raise InputError(f"{name!r} has the versions {', '.join(sorted(versions))}. Choose one with --served-version.")
    return max(versions, key=lambda version: [*map(int, re.findall(r"\d+", version))])


def _answers(server: KServe, name: str, version: str) -> bool:
    try:
        server.metadata(name, version)
    except VictimDown:
        raise
    except VictimError:
        return False
    return True
