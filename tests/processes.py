import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = str(Path(__file__).resolve().parents[1])


def python(*arguments, timeout=900, **environment):
    [done] = together([environment], *arguments, timeout=timeout)
    return done


def together(environments, *arguments, timeout=900):
    """Python processes side by side, one for each environment. None outlives the call."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    # A strategy that ran in this process has left these, and Lightning would then wait for another launcher's ranks.
    inherited = {name: value for name, value in os.environ.items() if not name.endswith(("RANK", "WORLD_SIZE"))}
    processes, logs = [], []
    try:
        for index, environment in enumerate(environments):
            logs.append([Path(f"process-{index}.{name}").resolve() for name in ("out", "err")])
            with logs[-1][0].open("w") as out, logs[-1][1].open("w") as err:
                settings = {**inherited, "PYTHONPATH": ROOT, **common, **environment}
                processes.append(
                    subprocess.Popen([sys.executable, *map(str, arguments)], env=settings, stdout=out, stderr=err)
                )
        for process in processes:
            process.wait(timeout)
    finally:
        for process in processes:
            process.kill()
    return [
        subprocess.CompletedProcess(arguments, process.returncode, *(log.read_text() for log in own))
        for process, own in zip(processes, logs, strict=True)
    ]
