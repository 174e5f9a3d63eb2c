"""What runs inside Triton, and inside the embedded victim. It needs no torch and no other package of ours.

Every export carries a copy of this package, so it must work on numpy 1.26 and Python 3.10.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class RequestError(ValueError):
    """The request, not the model, is at fault."""
