"""Servers on the loopback that take alerts, as a webhook and as a mail server."""

import email
import email.policy
import http.server
import json
import socketserver
import threading


class _Served:
    def __enter__(self):
        self.got, self.port = [], self.server_address[1]
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Post(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body, status = self.rfile.read(int(self.headers["Content-Length"])), self.server.status
        if self.server.barred and self.server.barred in body:
            status = 400
        if status == 200:
            self.server.got.append(json.loads(body))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(self.server.answer)

    def log_message(self, *_):
        pass


class Webhook(_Served, http.server.ThreadingHTTPServer):
    status, answer = 200, b"ok"
    barred = b""  # a request that holds this is rejected

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Post)

    @property
    def url(self):
        return f"json://127.0.0.1:{self.port}/hunter2"


class _Smtp(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 here\r\n")
        for line in self.rfile:
            if line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                letter = b"".join(iter(self.rfile.readline, b".\r\n"))
                self.server.got.append(email.message_from_bytes(letter, policy=email.policy.default))
            self.wfile.write(b"250 ok\r\n")


class MailServer(_Served, socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Smtp)

    @property
    def url(self):
        return f"mailto://127.0.0.1:{self.port}?smtp=127.0.0.1&from=gpu@example.org&to=ops@example.org"
