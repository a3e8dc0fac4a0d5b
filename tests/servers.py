"""Start a model server on loopback, and send it requests."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

START_SECONDS = 120


@contextmanager
def serving(command, health_path="/health", **environment):
    """Run a server on a free port, and yield a function that posts JSON to it, and the server's environment.

    `{port}` in the command or in a value of `environment` stands for the port.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def post(path, body=None):
        sent = body and json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", sent, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            return json.load(response)

    def is_up():
        with suppress(OSError):
            post(health_path)
            return True
        return False

    def with_port(word):
        return str(word).replace("{port}", str(port))

    environment = os.environ | {name: with_port(value) for name, value in environment.items()}
    server = subprocess.Popen(list(map(with_port, command)), env=environment)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not is_up():
            assert server.poll() is None and time.monotonic() < deadline, f"{command[0]} did not start"
            time.sleep(0.2)
        yield post, environment
    finally:
        server.terminate()
        server.wait()
