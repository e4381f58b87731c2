"""images.py PREFIX DEBIAN_ROOT STORE

Writes stand-ins for the suite's images into the storage of docker-registry.
Each has the path and tag that the suite asks for. The rig's containerd sends every pull to this registry.
"""

import hashlib
import io
import json
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

PREFIX, DEBIAN, STORE = map(Path, sys.argv[1:])
BIN, SOURCE, REGISTRY = PREFIX / "bin", PREFIX / "source/test/images", STORE / "docker/registry/v2"
Descriptor = dict[str, str | int]


@dataclass
class Link:
    target: str


def write(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)


def blob(kind: str, content: bytes) -> Descriptor:
    digest = hashlib.sha256(content).hexdigest()
    write(REGISTRY / f"blobs/sha256/{digest[:2]}/{digest}/data", content)
    return {
        "mediaType": f"application/vnd.oci.image.{kind}",
        "digest": f"sha256:{digest}",
        "size": len(content),
    }


def layer(entries: dict[str, Path | Link | str | None], mode: int = 0o755) -> Descriptor:
    """An entry is a copy of a file or tree, a link, a text, or (None) a folder that all may write."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, entry in entries.items():
            info = tarfile.TarInfo(name)
            if isinstance(entry, Path) and entry.is_dir():
                archive.add(entry, name)
            elif isinstance(entry, Link):
                info.type, info.linkname = tarfile.SYMTYPE, entry.target
                archive.addfile(info)
            elif entry is None:
                info.type, info.mode = tarfile.DIRTYPE, 0o1777
                archive.addfile(info)
            else:
                content = entry.read_bytes() if isinstance(entry, Path) else entry.encode()
                info.size, info.mode = len(content), mode
                archive.addfile(info, io.BytesIO(content))
    return blob("layer.v1.tar", buffer.getvalue())


def image(reference: str, layers: list[Descriptor], **settings: object) -> None:
    name, tag = reference.split(":")
    # The label gives each image an id of its own.
    settings |= {"Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"], "Labels": {"image": reference}}
    rootfs = {"type": "layers", "diff_ids": [each["digest"] for each in layers]}
    config = {"architecture": "amd64", "os": "linux", "config": settings, "rootfs": rootfs}
    stored = blob("config.v1+json", json.dumps(config).encode())
    body = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": stored,
        "layers": layers,
    }
    manifest = blob("manifest.v1+json", json.dumps(body).encode())
    links = {f"_layers/sha256/{str(each['digest'])[7:]}": each for each in [stored, *layers]}
    links[f"_manifests/revisions/sha256/{str(manifest['digest'])[7:]}"] = links[
        f"_manifests/tags/{tag}/current"
    ] = manifest
    for folder, target in links.items():
        write(REGISTRY / "repositories" / name / folder / "link", str(target["digest"]).encode())


def web_server(root: str, page: str) -> Descriptor:
    http = f"http {{ access_log off; server {{ root {root}; }} }}"
    settings = f"daemon off; master_process off; pid /tmp/pid; events {{}} {http}"
    return layer({"etc/nginx/nginx.conf": settings, f"{root[1:]}/index.html": page, "var/lib/nginx": None})


applets = subprocess.check_output(["/bin/busybox", "--list"], text=True).split()
busybox = [
    layer(
        {f"bin/{applet}": Link("busybox") for applet in applets}
        | {
            "bin/busybox": Path("/bin/busybox"),
            "tmp": None,
            "etc/passwd": "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n",
            "etc/group": "root:x:0:\nnogroup:x:65534:\n",
        }
    )
]
# Debian's busybox prefers its own applets to PATH, so the shell must be another.
debian = [
    *busybox,
    layer({".": DEBIAN}),
    layer({"bin/sh": Link("dash"), "bin/nc": Link("nc.openbsd"), "tmp": None}),
]
agnhost = [
    *debian,
    layer(
        {
            "agnhost": BIN / "agnhost",
            "agnhost-2": Link("agnhost"),
            "uploads": None,
            **{f"localhost.{end}": SOURCE / f"agnhost/porter/localhost.{end}" for end in ("crt", "key")},
        }
    ),
]
httpd = [*debian, web_server("/usr/local/apache2/htdocs", "<html><body><h1>It works!</h1></body></html>\n")]
nginx = [*debian, web_server("/usr/share/nginx/html", "<h1>Welcome to nginx!</h1>\n")]
E2E = "kubernetes-e2e-test-images"

image("pause:3.2", [layer({"pause": BIN / "pause"})], Entrypoint=["/pause"])
image("etcd:3.4.13-0", [*debian, layer({"usr/local/bin/etcd": Link("/usr/bin/etcd")})])
image("e2e-test-images/agnhost:2.21", agnhost, Entrypoint=["/agnhost"], Cmd=["pause"])
for tag in ("1.29", "latest"):
    image(f"library/busybox:{tag}", busybox, Cmd=["sh"])
for tag in ("2.4.38-alpine", "2.4.39-alpine"):
    image(f"library/httpd:{tag}", httpd, Cmd=["nginx"])
for tag in ("1.14-alpine", "1.15-alpine"):
    image(f"library/nginx:{tag}", nginx, Cmd=["nginx"])
for pet in ("kitten", "nautilus"):
    page = layer({file.name: file for file in (SOURCE / pet / "html").iterdir()})
    image(f"{E2E}/{pet}:1.0", [*agnhost, page], Entrypoint=["/agnhost"], Cmd=["test-webserver"])
image(f"{E2E}/jessie-dnsutils:1.0", debian, Cmd=["bash"])
image(f"{E2E}/nonewprivs:1.0", [*busybox, layer({"bin/nnp": BIN / "nonewprivs"}, mode=0o6755)], Cmd=["nnp"])
image(f"{E2E}/nonroot:1.0", busybox, Cmd=["sh"], User="1234")
# Built from 1.20, it would otherwise watch a beta API that is gone.
image(
    f"{E2E}/sample-apiserver:1.17",
    [*busybox, layer({"sample-apiserver": BIN / "sample-apiserver"})],
    Entrypoint=["/sample-apiserver", "--feature-gates=APIPriorityAndFairness=false"],
)
