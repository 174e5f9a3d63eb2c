"""Finding which API an endpoint speaks, or else why it cannot be used."""

from contextlib import closing, suppress
from pkgutil import resolve_name
from urllib.parse import urlsplit

from audit.config.endpoint import PROTOCOLS, EndpointSettings
from audit.errors import InputError, VictimDown, VictimError
from audit.victims.discovery.catalog import Catalog
from audit.victims.transport.link import Refused

_OTHER_SCHEME = {"http": "grpc", "https": "grpcs", "grpc": "http", "grpcs": "https"}
_CAUSES = {
    "refused": "Nothing listens there. Check the port, and that the server is up.",
    "no reply within": "Check the host and the port.",
    "wrong_version_number": "The server does not use TLS on this port.",
}
"""Advice, by words in the error."""


def open_catalog(settings: EndpointSettings, name: str | None) -> Catalog:
    """The catalog of the API that the endpoint speaks, already read. `name` is a likely model's.

    Raises `InputError` with the cause: the port, the scheme, the key or the protocol.
    """
    stated = PROTOCOLS[settings.protocol].catalog if settings.states_protocol else None
    kinds, faults = _kinds(settings), list[VictimError]()
    for kind in sorted(kinds, key=lambda kind: kind != stated):
        try:
            catalog = _read(kind, settings, name)
        except VictimError as error:
            faults.append(error)
            if isinstance(error, VictimDown) or (stated and isinstance(error, Refused)):
                break
            continue
        if stated in (None, kind):
            return catalog
        with closing(catalog):
            raise InputError(
                f"{catalog.url} speaks {catalog.api}, not --protocol {settings.protocol}. Leave --protocol out."
                f" {catalog.sentence()}"
            )
    refusal = next((fault for fault in faults if isinstance(fault, Refused)), None)
    if stated and not refusal and not isinstance(faults[0], VictimDown) and PROTOCOLS[settings.protocol].uses_hub_names:
        # A chat API need not list its models.
        return resolve_name(stated)(settings)
    advice = "" if refusal else _advice(settings, faults[0])
    raise InputError(f"Cannot reach the model at {str(refusal or faults[0]).rstrip('.')}. {advice}".strip())


def _kinds(settings: EndpointSettings) -> list[str]:
    is_grpc = str(settings.endpoint).startswith("grpc")
    return [*dict.fromkeys(p.catalog for p in PROTOCOLS.values() if p.catalog and (p.speaks_grpc or not is_grpc))]


def _read(kind: str, settings: EndpointSettings, name: str | None) -> Catalog:
    catalog: Catalog = resolve_name(kind)(settings)
    try:
        catalog.read(name)
    except BaseException:
        catalog.close()
        raise
    return catalog


def _advice(settings: EndpointSettings, fault: VictimError) -> str:
    cause = str(fault).lower()
    if known := next((advice for words, advice in _CAUSES.items() if words in cause), None):
        return known
    if "certificate" in cause:
        return "Check AUDIT_CA_CERT and AUDIT_CLIENT_CERT."
    # A server's HTTP and gRPC ports lie side by side, and are easily mixed up.
    parts = urlsplit(str(settings.endpoint))
    other = settings.model_copy(update={"endpoint": f"{_OTHER_SCHEME[parts.scheme]}://{parts.netloc}", "retries": 0})
    for kind in _kinds(other):
        with suppress(VictimError), closing(_read(kind, other, None)) as catalog:
            return f"This port speaks {catalog.api} another way: give --endpoint {other.endpoint}."
    if isinstance(fault, VictimDown):
        return "Check that the server is ready, and whether it uses TLS."
    return (
        "Neither KServe v2 nor a list of chat models was found there. Check the port, and the path: it ends before /v2,"
        " or before /chat/completions. A chat API with no list needs --protocol openai."
    )
