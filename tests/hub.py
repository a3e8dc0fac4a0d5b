"""A stand-in for the Hugging Face Hub on loopback, for the real `huggingface_hub` client to talk to."""

import base64
import hashlib
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

COMMIT = "0" * 40


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        hub, path = self.server, urlparse(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path.endswith("/paths-info/" + COMMIT) or "/paths-info/" in path:
            return self.reply([entry for entry in self.listing() if entry["path"] in unquote(body.decode())])
        if path == "/api/validate-yaml":
            return self.reply({})
        if self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self.reply({"error": "Invalid token"}, 401)
        if path == "/api/repos/create":
            hub.created = json.loads(body)
            return self.reply({"url": f"{hub.url}/{hub.created['organization']}/{hub.created['name']}"})
        if "/preupload/" in path:
            files = [
                {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in json.loads(body)["files"]
            ]
            return self.reply({"files": files})
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        return self.reply({"commitUrl": f"{hub.url}/me/tuned/commit/{COMMIT}", "commitOid": COMMIT})

    def listing(self):
        return [
            {"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in self.server.files.items()
        ]

    def do_GET(self):
        path, files = unquote(urlparse(self.path).path), self.server.files
        name = path.partition("/resolve/")[2].partition("/")[2]
        if name in files:
            return self.reply(files[name], ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"')
        if path.startswith("/api/") and "/tree/" in path and not path.partition("/tree/")[2].partition("/")[2]:
            return self.reply(self.listing())
        if path.startswith("/api/") and "/tree/" not in path:
            return self.reply({"id": "me/rows", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]})
        return self.reply({"error": "Not found"}, 404, X_Error_Code="EntryNotFound")

    do_HEAD = do_GET


@contextmanager
def serving(files=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.url, hub.token, hub.files = (
            f"http://127.0.0.1:{hub.server_port}",
            "generated-for-this-test",
            dict(files or {}),
        )
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()


def run_against(hub, *arguments, token=None):
    """`lit-ft` in a process of its own, because the client reads its endpoint when it is imported."""
    settings = {
        "HF_ENDPOINT": hub.url,
        "HF_TOKEN": token or hub.token,
        "HF_HOME": os.path.abspath("hf"),  # noqa: PTH100
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    }
    command = [sys.executable, "-m", "lit_ft", *map(str, arguments)]
    return subprocess.run(command, env={**os.environ, **settings}, capture_output=True, text=True, timeout=300)
