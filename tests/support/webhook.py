"""A webhook on loopback, and a real notification block of Prefect's that posts to it."""

import http.server
import json
import threading

from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.settings import PREFECT_API_URL, temporary_settings


class Webhook:
    def __init__(self):
        self.received, self.status, webhook = [], 200, self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                if webhook.status == 200:
                    webhook.received.append(message)
                self.send_response(webhook.status)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def save_block(self, api_url, name):
        block = CustomWebhookNotificationBlock(
            name=name,
            url=f"http://127.0.0.1:{self._server.server_port}/hooks/{{{{token}}}}",
            json_data={"subject": "{{subject}}", "body": "{{body}}"},
            secrets={"token": "s3cret"},
        )
        with temporary_settings({PREFECT_API_URL: api_url}):
            block.save(name, overwrite=True)
        return f"custom-webhook/{name}"

    def news(self):
        """The messages since the last call."""
        messages, self.received = self.received, []
        return messages

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
