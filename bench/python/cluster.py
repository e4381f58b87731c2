"""A control plane under measurement, behind a launcher that takes the flags of `flyball up` and `down`."""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import Api
from harness.clusters import launch, log_tail
from run_kubernetes import is_alive

# CPU is read this long after the work, so that deferred events and status writes count.
SETTLE_SECONDS = 5


class Cluster:
    def __init__(self, launcher: list[str], home: Path, percent: int) -> None:
        self._launcher, self._home, self._percent = launcher, home, percent
        self._killed: set[int] = set()
        self.figures: dict[str, float] = {}
        self.stopped = threading.Event()
        self._changing = threading.Lock()
        threading.Thread(target=self._stop_after_a_death, daemon=True).start()

    def up(self, managers: int = 1) -> None:
        """Starts whichever daemons are not running."""
        self._launch("up", f"--managers={managers}")
        self.api = self.new_session()

    def down(self) -> None:
        self.stopped.set()
        self._launch("down")

    def scaled(self, count: int) -> int:
        """This run's share of a step's repetitions or seconds."""
        return math.ceil(count * self._percent / 100)

    def new_session(self, namespace: str = "default") -> Api:
        return Api(self._home / "kubeconfig", namespace)

    def kill(self, pattern: str) -> None:
        for pid in filter(is_alive, self._daemons(pattern).values()):
            self._killed.add(pid)
            os.kill(pid, signal.SIGKILL)

    def check(self) -> None:
        """Fails if a daemon has died unasked, since the figures would then be too good."""
        for name, pid in self._daemons().items():
            if not is_alive(pid):
                sys.exit(f"{name} has died. Its log ends:\n{log_tail(self._home / f'logs/{name}.log')}")

    def cpu_seconds(self) -> float:
        self.check()
        return sum(map(cpu_seconds, self._daemons().values()))

    def memory_mib(self) -> float:
        self.check()
        return sum(map(proportional_mib, self._daemons().values()))

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        began, driver = time.monotonic(), time.process_time()
        yield
        took, driver = time.monotonic() - began, time.process_time() - driver
        self.check()
        self.figures[f"{name}_s"] = took
        print(f"  {name}: {took:.2f} s, with {driver:.2f} s of CPU in this driver", file=sys.stderr)

    @contextmanager
    def metered(self, name: str) -> Iterator[None]:
        before = self.cpu_seconds()
        yield
        time.sleep(self.scaled(SETTLE_SECONDS))
        self.figures[f"{name}_cpu_s"] = spent = self.cpu_seconds() - before
        print(f"  {name}: {spent:.2f} s of CPU", file=sys.stderr)

    def _stop_after_a_death(self) -> None:
        """Once a daemon has died, ends the rest too, so that no wait for its work goes on for ever."""
        while not self.stopped.wait(1):
            with self._changing:
                dead = {pid for pid in self._daemons().values() if not is_alive(pid)}
                if dead - self._killed:
                    self.kill("*")

    def _daemons(self, pattern: str = "*") -> dict[str, int]:
        pids = {file.stem: int(file.read_text()) for file in (self._home / "pids").glob(f"{pattern}.pid")}
        return {name: pid for name, pid in pids.items() if pid not in self._killed}

    def _launch(self, action: str, *flags: str) -> None:
        with self._changing:
            launch(self._launcher, action, self._home, *flags)


def cpu_seconds(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # The id of the process's CPU clock.


def proportional_mib(pid: int) -> float:
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return int(rollup.split("\nPss:")[1].split()[0]) / 1024
