"""SMTP and HTTP servers on loopback that record the notifications they accept."""

import email
import email.policy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult
from support import find_free_port

SECRET = "hunter2-s3cret"


class Webhook:
    """Responds to each POST with `status`, and blocks while `responses_enabled` is cleared."""

    def __init__(self):
        self.status = 200
        self.request_count = 0
        self.accepted = []  # the JSON bodies of requests that got status 200
        self.responses_enabled = threading.Event()
        self.responses_enabled.set()
        webhook = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                webhook.request_count += 1
                webhook.responses_enabled.wait()
                if (status := webhook.status) == 200:
                    webhook.accepted.append(body)
                self.send_response(status)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.port = self._server.server_port
        self.url = f"json://me:{SECRET}@127.0.0.1:{self.port}/{SECRET}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.responses_enabled.set()
        self._server.shutdown()
        self._server.server_close()


class Mailbox:
    """Accepts mail only from clients that authenticate with the password `SECRET`."""

    def __init__(self):
        self.accepted = []
        port = find_free_port()
        addresses = "from=daemon@example.org&to=engineer@example.org"
        self.url = f"mailto://me:{SECRET}@127.0.0.1:{port}?{addresses}"
        self._server = Controller(
            self,
            "127.0.0.1",
            port,
            server_hostname="localhost",
            authenticator=lambda *arguments: AuthResult(
                success=arguments[-1].password == SECRET.encode(), handled=False
            ),
            auth_require_tls=False,
        )
        self._server.start()

    async def handle_DATA(self, server, session, envelope):
        if not session.authenticated:
            return "530 Log in first"
        self.accepted.append(
            email.message_from_bytes(envelope.content, policy=email.policy.default)
        )
        return "250 OK"

    def close(self):
        self._server.stop()
