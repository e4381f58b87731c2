"""A control plane under measurement, behind a launcher that takes the flags of `flyball up` and `down`."""

import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import processes
from api import Api

# CPU is read this long after the work, so that deferred events and status writes count.
AFTERMATH_SECONDS = 5


class Cluster:
    def __init__(self, launcher: list[str], home: Path, percent: int) -> None:
        self._launcher, self._home, self._percent = launcher, home, percent
        self._killed: set[int] = set()
        self.figures: dict[str, float] = {}
        self.stopped = threading.Event()
        self._changing = threading.Lock()
        threading.Thread(target=self._guard, daemon=True).start()

    def up(self, managers: int = 1) -> None:
        """Starts whichever daemons are not running."""
        self._launch("up", "--port", "0", "--nodes", "0", "--managers", str(managers))
        self.api = self.new_session()

    def down(self) -> None:
        self.stopped.set()
        self._launch("down")

    def scaled(self, count: int) -> int:
        """This run's share of a step's repetitions or seconds."""
        return math.ceil(count * self._percent / 100)

    def new_session(self) -> Api:
        return Api(self._home / "kubeconfig")

    def kill(self, pattern: str) -> None:
        for pid in filter(processes.is_alive, self._daemons(pattern).values()):
            self._killed.add(pid)
            os.kill(pid, signal.SIGKILL)

    def check(self) -> None:
        """A daemon that died unasked would flatter the figures."""
        for name, pid in self._daemons().items():
            if not processes.is_alive(pid):
                log = (self._home / f"logs/{name}.log").read_text(errors="replace").splitlines()
                sys.exit("\n".join([f"{name} has died. Its log ends:", *log[-20:]]))

    def cpu_seconds(self) -> float:
        self.check()
        return sum(map(processes.cpu_seconds, self._daemons().values()))

    def memory_mib(self) -> float:
        self.check()
        return sum(map(processes.proportional_mib, self._daemons().values()))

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
        time.sleep(self.scaled(AFTERMATH_SECONDS))
        self.figures[f"{name}_cpu_s"] = spent = self.cpu_seconds() - before
        print(f"  {name}: {spent:.2f} s of CPU", file=sys.stderr)

    def _guard(self) -> None:
        """Once a daemon has died, ends the rest too, so that no wait for its work goes on for ever."""
        while not self.stopped.wait(1):
            with self._changing:
                dead = {pid for pid in self._daemons().values() if not processes.is_alive(pid)}
                if dead - self._killed:
                    self.kill("*")

    def _daemons(self, pattern: str = "*") -> dict[str, int]:
        pids = {file.stem: int(file.read_text()) for file in (self._home / "pids").glob(f"{pattern}.pid")}
        return {name: pid for name, pid in pids.items() if pid not in self._killed}

    def _launch(self, action: str, *flags: str) -> None:
        command = [*self._launcher, action, "--dir", str(self._home), *flags]
        with self._changing:
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
