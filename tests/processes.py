"""Run Python in child processes, alone or as the ranks of one job."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = str(Path(__file__).resolve().parents[1])


def python(*arguments, timeout=900, **environment):
    """Run Python with these arguments and additional environment variables, and return the finished process."""
    [finished] = together([environment], *arguments, timeout=timeout)
    return finished


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def together(environments, *arguments, timeout=900):
    """Run Python processes side by side, one for each environment, and return them finished.

    They share an address for `torch.distributed`, and none outlives the call.
    """
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    # A strategy that ran in this process has left these, and Lightning would then wait for another launcher's ranks.
    inherited = {name: value for name, value in os.environ.items() if not name.endswith(("RANK", "WORLD_SIZE"))}
    command = [sys.executable, *map(str, arguments)]

    processes = []
    logs = []
    try:
        for index, environment in enumerate(environments):
            stdout_path = Path(f"process-{index}.out").resolve()
            stderr_path = Path(f"process-{index}.err").resolve()
            logs.append((stdout_path, stderr_path))
            variables = {**inherited, "PYTHONPATH": ROOT, **rendezvous, **environment}
            with stdout_path.open("w") as stdout, stderr_path.open("w") as stderr:
                processes.append(subprocess.Popen(command, env=variables, stdout=stdout, stderr=stderr))
        for process in processes:
            process.wait(timeout)
    finally:
        for process in processes:
            process.kill()

    return [
        subprocess.CompletedProcess(arguments, process.returncode, stdout_path.read_text(), stderr_path.read_text())
        for process, (stdout_path, stderr_path) in zip(processes, logs, strict=True)
    ]
