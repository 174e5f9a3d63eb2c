"""HTTP to the named endpoint, and to nowhere else: no proxy from the environment, and no redirect."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2

from audit.config.endpoint import EndpointSettings
from audit.errors import VictimError
from audit.victims.transport.link import (
    CONNECT_SECONDS,
    Link,
    NotOffered,
    Refused,
    TimedOut,
    TooLarge,
    Transient,
    Unauthenticated,
)

LONGEST_REPLY = 32 * 2**20
MAX_ERROR_BYTES = 2**14
"""The part of an error response's body that is redacted and logged."""
_TRANSIENT_STATUSES = (408, 429, 502, 503, 504)


class HttpLink(Link):
    def __init__(self, settings: EndpointSettings) -> None:
        super().__init__(settings)
        credentials, self._address = self.credentials, str(settings.endpoint).rstrip("/")
        headers = {"accept-encoding": "identity"} | credentials.headers
        self._client = httpx2.Client(headers=headers, verify=credentials.tls_context(), trust_env=False)

    def send(
        self, path: str, content: bytes | None = None, headers: Mapping[str, str] | None = None, brief: bool = False
    ) -> tuple[bytes, Mapping[str, str]]:
        """A POST of `content`, or a GET without it, which is always `brief`. Returns the reply's body and headers."""
        return self.call(lambda deadline: self._exchange(path, content, headers, deadline), brief or content is None)

    def json(self, path: str, request: object = None, brief: bool = False) -> Any:
        content = None if request is None else json.dumps(request).encode()
        body, _ = self.send(path, content, {"content-type": "application/json"}, brief)
        try:
            return json.loads(body)
        except ValueError:
            raise VictimError(f"{self.url}{path} did not answer in JSON.") from None

    def close(self) -> None:
        self._client.close()

    def _exchange(
        self, path: str, content: bytes | None, headers: Mapping[str, str] | None, deadline: float
    ) -> tuple[bytes, Mapping[str, str]]:
        give_up, body = time.monotonic() + deadline, bytearray()
        method, timeout = "GET" if content is None else "POST", httpx2.Timeout(deadline, connect=CONNECT_SECONDS)
        try:
            with self._client.stream(
                method, self._address + path, content=content, headers=headers, timeout=timeout
            ) as reply:
                for chunk in reply.iter_bytes():
                    body += chunk
                    # The library's timeout is for each read, so a reply that drips would never meet it.
                    if time.monotonic() > give_up:
                        raise httpx2.ReadTimeout("")
                    if len(body) > LONGEST_REPLY:
                        raise VictimError(f"the reply is longer than {LONGEST_REPLY // 2**20} MB")
        except httpx2.TimeoutException:
            raise TimedOut(f"no reply within {deadline:g} s") from None
        except httpx2.HTTPError as error:
            is_refusal = "[SSL" in str(error) and "EOF" not in str(error)
            raise (VictimError if is_refusal else Transient)(str(error) or "the connection broke") from None
        if reply.is_success:
            return bytes(body), reply.headers
        message = f"HTTP {reply.status_code} {body[:MAX_ERROR_BYTES].decode(errors='replace')}"
        if reply.status_code in _TRANSIENT_STATUSES:
            raise Transient(message, _seconds(reply.headers.get("retry-after", "")))
        if reply.status_code in (401, 403):
            raise (Unauthenticated if reply.status_code == 401 else Refused)(message)
        if reply.status_code in (404, 405, 500):
            raise NotOffered(message)
        # Triton gives 400 for a request over --http-max-input-size.
        raise (TooLarge if reply.status_code == 413 or "http-max-input-size" in message else VictimError)(message)


def _seconds(retry_after: str) -> float:
    with suppress(ValueError):
        return int(retry_after)
    with suppress(ValueError):
        return max(parsedate_to_datetime(retry_after).timestamp() - time.time(), 0)
    return 0
