"""A loopback HTTP server that passes requests to HAPI, unless a test's rule answers first."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import NamedTuple

import httpx


class Call(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def writes(self):
        """The URLs that a transaction writes."""
        bundle = json.loads(self.body) if self.body.startswith(b"{") else {}
        return (
            [entry["request"]["url"] for entry in bundle["entry"]]
            if bundle.get("type") == "transaction"
            else []
        )

    @property
    def has_results(self):
        return any(url.startswith("RiskAssessment/") for url in self.writes)


HANG_UP = object()


def refusal(status, text="no", **headers):
    issue = {"severity": "error", "code": "processing", "diagnostics": text}
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return httpx.Response(
        status, json={"resourceType": "OperationOutcome", "issue": [issue]}, headers=headers
    )


class Relay:
    """`rule(call)` gives an httpx.Response, HANG_UP, or None to pass the call on."""

    def __init__(self, upstream=None, tls=None):
        self.calls, self.rule = [], lambda call: None
        self._upstream = upstream and upstream.removesuffix("/fhir")
        self._http = httpx.Client(timeout=120, verify=False)  # plain HTTP: no need to load authorities
        relay = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                call = Call(self.command, self.path, {k.lower(): v for k, v in self.headers.items()}, body)
                relay.calls.append(call)
                reply = relay.rule(call) or relay.forward(call)
                if reply is not HANG_UP:
                    self.send_response(reply.status_code)
                    for name in "Content-Type", "Retry-After", "Location":
                        if name in reply.headers:
                            self.send_header(name, reply.headers[name])
                    self.end_headers()
                    self.wfile.write(reply.content)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}/fhir"

    def forward(self, call):
        headers = {name: value for name, value in call.headers.items() if name != "content-length"}
        return self._http.request(call.method, self._upstream + call.path, headers=headers, content=call.body)

    def __enter__(self):
        Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self._http.close()
