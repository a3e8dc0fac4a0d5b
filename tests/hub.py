"""Serve a stand-in for the Hugging Face Hub on loopback, for the real `huggingface_hub` client to talk to."""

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


def _path_in_repository(url_path, marker):
    """Return what follows the marker and the revision, such as `a.json` in `/me/rows/resolve/main/a.json`."""
    revision_and_path = url_path.partition(marker)[2]
    return revision_and_path.partition("/")[2]


class Handler(BaseHTTPRequestHandler):
    """Answers the requests that download from and upload to one repository, whose files are `server.files`."""

    def log_message(self, *arguments):
        pass

    def reply(self, body, status=200, **headers):
        """Send bytes as they are, or anything else as JSON. An underscore in a header's name becomes a hyphen."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        """Answer a query about paths, or a step of an upload: creating the repository, announcing files, committing."""
        hub = self.server
        path = urlparse(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "/paths-info/" in path:
            return self.reply([entry for entry in self.listing() if entry["path"] in unquote(body.decode())])
        if path == "/api/validate-yaml":
            return self.reply({})

        if self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self.reply({"error": "Invalid token"}, 401)
        if path == "/api/repos/create":
            hub.created = json.loads(body)
            return self.reply({"url": f"{hub.url}/{hub.created['organization']}/{hub.created['name']}"})
        if "/preupload/" in path:
            announced = json.loads(body)["files"]
            files = [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in announced]
            return self.reply({"files": files})

        # What remains is a commit, with one operation on each line.
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del hub.files[line["value"]["path"]]
        return self.reply({"commitUrl": f"{hub.url}/me/tuned/commit/{COMMIT}", "commitOid": COMMIT})

    def listing(self):
        """Return an entry for each file, as the Hub lists a repository's tree."""
        return [
            {"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in self.server.files.items()
        ]

    def do_GET(self):
        """Answer with a file, the list of files or the repository's description."""
        path = unquote(urlparse(self.path).path)
        files = self.server.files
        name = _path_in_repository(path, "/resolve/")
        if name in files:
            return self.reply(files[name], ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"')

        if path.startswith("/api/"):
            if "/tree/" not in path:
                siblings = [{"rfilename": name} for name in files]
                return self.reply({"id": "me/rows", "sha": COMMIT, "siblings": siblings})
            if not _path_in_repository(path, "/tree/"):
                return self.reply(self.listing())
        return self.reply({"error": "Not found"}, 404, X_Error_Code="EntryNotFound")

    do_HEAD = do_GET


@contextmanager
def serving(files=None):
    """Run the stand-in with these files, by name, and yield the server, which has `url`, `token` and `files`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        hub.token = "generated-for-this-test"
        hub.files = dict(files or {})
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()


def run_against(hub, *arguments, token=None):
    """Run `lit-ft` against the stand-in, and return the finished process.

    It needs a process of its own, because the client reads its endpoint when it is imported.
    """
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
