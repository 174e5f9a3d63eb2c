"""A server echoes a credential in an error response, in each encoding."""

import base64
import html
import json
import re
import time
from urllib.parse import quote, quote_plus

import pytest

from audit.config.endpoint import EndpointSettings
from audit.errors import VictimError
from audit.log import get_logger, run_log
from audit.victims.transport.http import HttpLink
from tests.support.gateway import gateway

TOKEN = "k9/Q+z= \"w\\'<&>%41/x7"
ENCODINGS = {
    "percent": lambda text: quote(text, safe=""),
    "lower-case percent": lambda text: re.sub("%..", lambda match: match[0].lower(), quote(text, safe="")),
    "form": quote_plus,
    "partial percent": lambda text: quote(text, safe="/+=%"),
    "double percent": lambda text: quote(quote_plus(text)),
    "json": lambda text: json.dumps(text)[1:-1],
    "json with slashes": lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    "json code points": lambda text: "".join(f"\\u{ord(character):04X}" for character in text),
    "repr": lambda text: repr(text)[1:-1],
    "html": html.escape,
    "numeric html": lambda text: "".join(f"&#{ord(character)};" for character in text),
    "repr in json in html": lambda text: html.escape(json.dumps(repr(text)[1:-1])[1:-1]),
    "base64": lambda text: base64.b64encode(text.encode()).decode().rstrip("="),
    "truncated": lambda text: text[:11],
    "truncated percent": lambda text: quote(text[:11], safe=""),
}


def fetch_error(body, log_path, **settings):
    """Return the error for an HTTP 503 with `body`, after checking that the logged retry has the same text."""
    with gateway(None) as server, run_log([]) as log:
        log.write_to(log_path)
        server.intercept = lambda request: request.answer(503, body.encode())
        link = HttpLink(EndpointSettings(endpoint=server.url, retries=1, **settings))
        with pytest.raises(VictimError) as raised:
            link.json("/v2")
        link.close()
    message = str(raised.value).partition("HTTP 503 ")[2]
    assert f"again after: HTTP 503 {message}" in log_path.read_text()
    return message


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_an_encoded_token_is_redacted(encoding, monkeypatch, tmp_path):
    monkeypatch.setenv("AUDIT_TOKEN", TOKEN)
    assert fetch_error(f"bad%20key [{ENCODINGS[encoding](TOKEN)}]", tmp_path / "log") == "bad%20key [***]"


@pytest.mark.parametrize(("body", "expected"), [("got k9%2FQ%2B", "got ***"), ("got k9/Q... here", "got ***... here")])
def test_a_short_prefix_is_redacted_where_the_text_is_truncated(body, expected, monkeypatch, tmp_path):
    monkeypatch.setenv("AUDIT_TOKEN", TOKEN)
    assert fetch_error(body, tmp_path / "log") == expected


def test_a_decoded_basic_credential_is_redacted(monkeypatch, tmp_path):
    monkeypatch.setenv("AUDIT_HEADER_AUTHORIZATION", f"Basic {base64.b64encode(b'ann:p@ss/42').decode()}")
    assert fetch_error("[ann:p@ss/42] [p%40ss%2F42]", tmp_path / "log") == "[***] [***]"


def test_a_non_ascii_secret_of_the_settings_is_redacted(tmp_path):
    key = "clé-\U0001f511-7Zq"
    body = f"[{quote(key)}] {json.dumps(key)} {key.encode()!r}"
    assert fetch_error(body, tmp_path / "log", decoding={"api_key": key}) == "[***] \"***\" b'***'"


@pytest.mark.parametrize("unit", ["\\", "%25", "&amp;", "k9/Q", "..."])
def test_the_time_is_linear_in_the_text(unit, monkeypatch, tmp_path):
    monkeypatch.setenv("AUDIT_TOKEN", TOKEN)
    seconds = []
    with run_log([TOKEN]) as log:
        log.write_to(tmp_path / "log")
        for count in (5_000, 50_000):
            start = time.process_time()
            get_logger("audit.test").info("%s [%s]", unit * count, quote(TOKEN))
            seconds.append(time.process_time() - start)
    assert seconds[1] < 30 * seconds[0]
    assert (tmp_path / "log").read_text().count(" [***]\n") == 2
