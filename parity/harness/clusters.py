"""Throw-away control planes with no nodes, from the programs on PATH."""

import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Each of these launchers takes `up` and `down`, with the flags of `flyball`.
FLYBALL = ["flyball"]
KUBERNETES = [sys.executable, str(Path(__file__).parents[1] / "run_kubernetes.py")]

LOG_LINES_SHOWN = 40


@contextmanager
def running(launcher: list[str], *flags: str) -> Iterator[Path]:
    """Starts a cluster, and gives its kubeconfig. The cluster is stopped however the block ends."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as home:
        try:
            launch(launcher, "up", Path(home), *flags)
            yield Path(home, "kubeconfig")
        finally:
            launch(launcher, "down", Path(home))


def launch(launcher: list[str], action: str, home: Path, *flags: str) -> None:
    no_nodes = ["--port=0", "--nodes=0"] if action == "up" else []
    command = [*launcher, action, f"--dir={home}", *no_nodes, *flags]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def log_tail(log: Path) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:])
