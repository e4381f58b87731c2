"""Runs one workload on Kubernetes and then on Flyball, and prints the ratios. See docs/performance.md."""

import argparse
import json
import signal
import sys
import tempfile
from pathlib import Path

import workload
from cluster import Cluster
from harness.clusters import FLYBALL, KUBERNETES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, required=True)
    parser.add_argument("--percent", type=int, required=True)
    parser.add_argument("--alone", action="store_true")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    if args.json and not args.json.parent.is_dir():
        sys.exit(f"cannot write {args.json}: its folder does not exist")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    theirs = {} if args.alone else measure("Kubernetes", KUBERNETES, args.pods, args.percent)
    ours = measure("Flyball", FLYBALL, args.pods, args.percent)

    print(f"{'figure':24}{'kubernetes':>12}{'flyball':>12}{'times better':>14}")
    for name, figure in ours.items():
        reference = f"{theirs[name]:.2f}" if theirs else "-"
        ratio = f"{theirs[name] / figure:.2f}" if theirs and figure else "-"
        print(f"{name:24}{reference:>12}{figure:12.2f}{ratio:>14}")
    if args.json:
        args.json.write_text(json.dumps({"kubernetes": theirs, "flyball": ours}, indent=2) + "\n")


def measure(title: str, launcher: list[str], pods: int, percent: int) -> dict[str, float]:
    print(f"{title}:", file=sys.stderr)
    # /tmp may be in memory, where a flush is free.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:
        cluster = Cluster(launcher, Path(home), percent)
        try:
            workload.run(cluster, pods)
        except Exception:
            cluster.check()
            raise
        finally:
            cluster.down()
    return cluster.figures


if __name__ == "__main__":
    main()
