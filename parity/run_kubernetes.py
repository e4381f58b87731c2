"""Runs Kubernetes' control plane and one etcd from PATH, on loopback, as `flyball up` and `down` run Flyball.

`up` starts whatever is not running. The folder then holds kubeconfig, pids/NAME.pid and logs/NAME.log.
This imports only the standard library, since the comparison counts its time toward Kubernetes' start.
"""

import argparse
import json
import os
import secrets
import signal
import socket
import ssl
import subprocess
import sys
import time
import urllib.request
from dataclasses import asdict, dataclass
from pathlib import Path

# Client-side rate limits would otherwise decide every time that is measured.
NO_RATE_LIMITS = {"kube-api-qps": 5000, "kube-api-burst": 10000}


@dataclass
class Settings:
    api_port: int
    etcd_port: int
    etcd_peer_port: int
    token: str

    @property
    def server(self) -> str:
        return f"https://127.0.0.1:{self.api_port}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="cargo xtask kubernetes", description=__doc__)
    parser.add_argument("action", choices=["up", "down"])
    parser.add_argument("--dir", type=Path, required=True)
    parser.add_argument("--managers", type=int, default=1, help="replicas of the controller manager")
    parser.add_argument("--sign-certificates", action="store_true", help="run the built-in signers too")
    parser.add_argument("--nodes", type=int, choices=[0], help="there are none")
    parser.add_argument("--port", type=int, choices=[0], help="any free one")
    args = parser.parse_args()
    if args.action == "up":
        up(args.dir.resolve(), args.managers, args.sign_certificates)
    else:
        down(args.dir.resolve())


def up(home: Path, managers: int, signs_certificates: bool) -> None:
    settings = provision(home)
    etcd, etcd_peer = (f"http://127.0.0.1:{port}" for port in (settings.etcd_port, settings.etcd_peer_port))
    key, certificate = home / "tls.key", home / "tls.crt"
    etcd_flags = {
        "data-dir": home / "etcd",
        "listen-client-urls": etcd,
        "advertise-client-urls": etcd,
        "listen-peer-urls": etcd_peer,
        "initial-advertise-peer-urls": etcd_peer,
        "initial-cluster": f"default={etcd_peer}",
    }
    server_flags = {
        "etcd-servers": etcd,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": settings.api_port,
        "endpoint-reconciler-type": "none",
        "tls-cert-file": certificate,
        "tls-private-key-file": key,
        "token-auth-file": home / "tokens.csv",
        "authorization-mode": "Node,RBAC",
        "allow-privileged": "true",
        "service-cluster-ip-range": "10.96.0.0/16",
        "service-account-issuer": "https://kubernetes.default.svc",
        "service-account-key-file": certificate,
        "service-account-signing-key-file": key,
    }
    client_flags = {"kubeconfig": home / "kubeconfig", "secure-port": 0, **NO_RATE_LIMITS}
    manager_flags = client_flags | {"root-ca-file": certificate, "service-account-private-key-file": key}
    if signs_certificates:
        server_flags |= {"client-ca-file": certificate}
        manager_flags |= {"cluster-signing-cert-file": certificate, "cluster-signing-key-file": key}

    start(home, "etcd-0", "etcd", etcd_flags)
    start(home, "apiserver-0", "kube-apiserver", server_flags)
    await_ready(home, settings)
    for index in range(managers):
        start(home, f"controller-manager-{index}", "kube-controller-manager", manager_flags)
    start(home, "scheduler-0", "kube-scheduler", client_flags)


def down(home: Path) -> None:
    pid_files = list((home / "pids").glob("*.pid"))
    for pid_file in filter(is_running, pid_files):
        os.kill(int(pid_file.read_text()), signal.SIGKILL)
    while any(map(is_running, pid_files)):
        time.sleep(0.02)
    for pid_file in pid_files:
        pid_file.unlink()


def provision(home: Path) -> Settings:
    """Chooses ports and makes credentials, the first time."""
    saved = home / "settings.json"
    if saved.exists():
        return Settings(**json.loads(saved.read_text()))
    os.umask(0o077)  # The folder holds the administrator's token.
    for folder in ("pids", "logs"):
        (home / folder).mkdir(parents=True, exist_ok=True)
    settings = Settings(free_port(), free_port(), free_port(), secrets.token_hex(16))
    make_certificate = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365"
        " -subj /CN=kubernetes -addext subjectAltName=IP:127.0.0.1 -keyout tls.key -out tls.crt"
    )
    subprocess.run(make_certificate.split(), cwd=home, check=True, capture_output=True)
    (home / "tokens.csv").write_text(f"{settings.token},admin,admin,system:masters\n")
    cluster = {"server": settings.server, "certificate-authority": str(home / "tls.crt")}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "kubernetes",
        "contexts": [{"name": "kubernetes", "context": {"cluster": "kubernetes", "user": "admin"}}],
        "clusters": [{"name": "kubernetes", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": settings.token}}],
    }
    (home / "kubeconfig").write_text(json.dumps(kubeconfig))
    saved.write_text(json.dumps(asdict(settings)))
    return settings


def start(home: Path, name: str, program: str, flags: dict[str, object]) -> None:
    pid_file = home / f"pids/{name}.pid"
    if is_running(pid_file):
        return
    command = [program, *(f"--{flag}={value}" for flag, value in flags.items())]
    with open(home / f"logs/{name}.log", "ab") as log:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    pid_file.write_text(str(child.pid))


def await_ready(home: Path, settings: Settings) -> None:
    headers = {"Authorization": f"Bearer {settings.token}"}
    request = urllib.request.Request(f"{settings.server}/readyz", headers=headers)
    tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=home / "tls.crt"))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        try:
            opener.open(request, timeout=2)
            return
        except OSError:
            time.sleep(0.05)
    log = (home / "logs/apiserver-0.log").read_text(errors="replace").splitlines()
    sys.exit("\n".join(["kube-apiserver did not become ready. Its log ends:", *log[-20:]]))


def is_running(pid_file: Path) -> bool:
    return pid_file.exists() and is_alive(int(pid_file.read_text()))


def is_alive(pid: int) -> bool:
    try:
        stat = Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False
    return stat.rpartition(")")[2].split()[0] != "Z"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


if __name__ == "__main__":
    main()
