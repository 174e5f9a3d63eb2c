"""A reverse proxy before the real Triton, for what Triton lacks: HTTPS, tokens, limits and outages."""

import http.client
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append((time.monotonic(), self.path, self.headers))
        with suppress(OSError):
            if not self.server.intercept(self):
                self.forward()

    do_GET = do_POST

    def forward(self):
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.behind)) as link:
            link.request(self.command, self.path, self.body or None, dict(self.headers))
            reply = link.getresponse()
            self.answer(reply.status, reply.read(), {k: v for k, v in reply.getheaders() if k.startswith("Inference")})

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"content-length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)
        return True

    def log_message(self, *_):
        pass


@contextmanager
def gateway(behind, tls=None):
    """Set its `intercept` to a function that returns true for a request that it has answered."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.behind, server.seen, server.intercept = behind, [], lambda request: False
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
