"""What every call to an endpoint gets: credentials, a turn within the rate limit, and retries."""

import ipaddress
import os
import re
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import tenacity

from audit.config.endpoint import EndpointSettings
from audit.errors import InputError, VictimDown, VictimError, one_line
from audit.log import get_logger
from audit.secrets import HEADER_PREFIX, TOKEN_VARIABLE, header_variables, register_secrets

log = get_logger(__name__)
CONNECT_SECONDS = 10.0
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 120.0


@dataclass(frozen=True)
class Credentials:
    headers: dict[str, str] = field(repr=False)
    authority: str | None
    certificate: str | None
    key: str | None

    def tls_context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.authority)
        except OSError as error:
            raise InputError(f"Cannot load AUDIT_CA_CERT: {one_line(error)}") from error
        try:
            if self.certificate:
                context.load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            raise InputError(f"Cannot load AUDIT_CLIENT_CERT and an unencrypted key: {one_line(error)}") from error
        return context


def credentials_for(settings: EndpointSettings) -> Credentials:
    settings.check_secrets_given()
    register_secrets(settings.secrets())
    headers: dict[str, str] = {}
    for variable, value in header_variables().items():
        # gRPC takes only lower-case names.
        name = variable.removeprefix(HEADER_PREFIX).lower().replace("_", "-")
        if not (value.isascii() and value.isprintable() and re.fullmatch(r"[a-z0-9.-]+", name)):
            raise InputError(f"{variable} has characters that a header cannot carry.")
        headers |= {"authorization": f"Bearer {value}"} if variable == TOKEN_VARIABLE else {name: value}
    parts, url = urlsplit(str(settings.endpoint)), settings.without_secrets().endpoint
    if headers and not (parts.scheme.endswith("s") or settings.trusted_network or is_loopback(parts.hostname or "")):
        raise InputError(
            f"AUDIT_TOKEN or a header would cross the network to {url} unencrypted. Use https:// or grpcs://,"
            " or set `trusted_network = true` in the settings file."
        )
    authority, certificate, key = (
        os.environ.get(f"AUDIT_{n}") or None for n in ("CA_CERT", "CLIENT_CERT", "CLIENT_KEY")
    )
    if key and not certificate:
        raise InputError("AUDIT_CLIENT_KEY needs AUDIT_CLIENT_CERT.")
    return Credentials(headers, authority, certificate, key)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class Transient(VictimError):
    """A fault that may be gone on the next try."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class TimedOut(Transient):
    """The deadline passed. The server may still be computing, so it is tried only once more."""


class TooLarge(VictimError):
    """The request is over a limit of the server, or of a proxy before it."""


class NotOffered(VictimError):
    """The server has no such route, or cannot serve it."""


class Refused(VictimError):
    """The server does not let these credentials make this call. It may allow others."""


class Unauthenticated(Refused):
    """The server wants credentials, or other ones."""


class Link:
    def __init__(self, settings: EndpointSettings) -> None:
        self.url = str(settings.without_secrets().endpoint).rstrip("/")
        """For messages. A secret in its path is hidden."""
        self.credentials = credentials_for(settings)
        self._settings = settings
        self._lock, self._next_request = threading.Lock(), 0.0
        self._has_answered = False

    def call[T](self, exchange: Callable[[float], T], brief: bool = False) -> T:
        """Returns `exchange(deadline in seconds)`, with retries. A `brief` call, for metadata, has a short deadline."""
        settings = self._settings
        deadline = min(settings.timeout, CONNECT_SECONDS) if brief else settings.timeout

        def gives_up(state: tenacity.RetryCallState) -> bool:
            fault = _fault(state)
            # An endpoint that has never answered is more likely mistyped than restarting.
            patient = (self._has_answered or fault.retry_after) and not isinstance(fault, TimedOut)
            is_mute = isinstance(fault, TimedOut) and brief and not self._has_answered
            retries = settings.retries if patient else min(settings.retries, 0 if is_mute else 1)
            return state.attempt_number > retries or fault.retry_after > LONGEST_PAUSE

        backoff = tenacity.wait_exponential(multiplier=FIRST_PAUSE, max=LONGEST_PAUSE)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Transient),
            wait=lambda state: max(backoff(state), _fault(state).retry_after),
            stop=gives_up,
            before=lambda _: self._wait_for_rate_limit(),
            before_sleep=lambda state: log.info("Trying %s again after: %s", self.url, _fault(state)),
            reraise=True,
        )
        try:
            result = retrying(exchange, deadline)
        except VictimError as error:
            kind = VictimDown if isinstance(error, Transient) else type(error)
            cause = " ".join(str(error).split())
            advice = self._key_advice() if isinstance(error, Refused) else ""
            raise kind(f"{self.url}: {cause[:300]}{advice}") from None
        self._has_answered = True
        return result

    def _key_advice(self) -> str:
        if variables := header_variables():
            return f". The server does not accept the key in {' and '.join(variables)}"
        return f". The server wants a key: set {TOKEN_VARIABLE}, or a header such as {HEADER_PREFIX}X_API_KEY"

    def _wait_for_rate_limit(self) -> None:
        with self._lock:
            now = time.monotonic()
            turn = max(now, self._next_request)
            self._next_request = turn + 1 / self._settings.requests_per_second
        time.sleep(turn - now)


def _fault(state: tenacity.RetryCallState) -> Transient:
    fault = state.outcome and state.outcome.exception()
    assert isinstance(fault, Transient)
    return fault
