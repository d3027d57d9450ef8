"""A server with an HTTP port, and a client for it."""

import json
import re
from contextlib import contextmanager
from urllib.parse import quote

import httpx
from relay_kit import serve


class Web(httpx.Client):
    def __init__(self, server):
        url = f"http://{server.http_address}"
        super().__init__(base_url=url, trust_env=False, timeout=120, verify=False)
        self.server = server

    def ok(self, route, **body):
        reply = self.post(route, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def find(self, id_, **query):
        return self.get(f"/v1/decisions/{quote(id_)}", params=query).raise_for_status().json()

    def refusal(self, route, body):
        """The status, and the field that the reason begins with."""
        content = body if isinstance(body, bytes) else json.dumps(body)
        reply = self.post(route, content=content, headers={"Content-Type": "application/json"})
        return reply.status_code, re.match("[^: ]*", reply.json().get("detail", ""))[0]


@contextmanager
def serve_http(*spaces, **options):
    usual = {"http_address": "127.0.0.1:0", "default_reward": 0.0}
    with serve(*spaces, **usual | options) as server, Web(server) as web:
        yield web
