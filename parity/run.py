"""Runs the scenarios for `cargo xtask parity`:    run.py CLUSTER [PYTEST_ARGUMENT...]

CLUSTER is a key of CLUSTERS, or the absolute path of a running cluster's kubeconfig.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.clusters import FLYBALL, KUBERNETES, log_tail, running

CLUSTERS: dict[str, tuple[list[str], list[str]]] = {
    "sled": (FLYBALL, []),
    "etcd": (FLYBALL, ["--store=etcd", "--apiservers=3"]),
    "kubernetes": (KUBERNETES, ["--sign-certificates"]),
}
TESTS_FAILED = 1


def main(cluster: str, *arguments: str) -> int:
    if cluster not in CLUSTERS:
        return pytest(Path(cluster), arguments)
    launcher, flags = CLUSTERS[cluster]
    with running(launcher, *flags) as kubeconfig:
        status = pytest(kubeconfig, arguments)
        if status == TESTS_FAILED:
            print_logs(kubeconfig.with_name("logs"))
        return status


def pytest(kubeconfig: Path, arguments: tuple[str, ...]) -> int:
    # An interrupted pytest leaves its temporary files, which hold credentials.
    with tempfile.TemporaryDirectory() as scratch:
        return subprocess.call(
            [sys.executable, "-m", "pytest", *arguments],
            cwd=Path(__file__).with_name("scenarios"),
            env=os.environ | {"KUBECONFIG": str(kubeconfig), "TMPDIR": scratch},
        )


def print_logs(folder: Path) -> None:
    """Prints the end of each log, since the folder goes with the cluster."""
    for log in sorted(folder.glob("*.log")):
        print(f"---- {log.name}\n{log_tail(log)}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
