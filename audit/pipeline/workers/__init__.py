"""Workers on Ray. They share no disk with the run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

LOOPBACK_SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
"""At 0, on every system, a Ray that is started here listens on loopback alone. Ray reads it on import."""


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Sets these variables for the length of the block."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


with environment(**{LOOPBACK_SWITCH: "0"}):
    import ray  # noqa: F401
