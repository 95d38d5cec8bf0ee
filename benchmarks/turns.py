"""Lets contestants take turns, each in a process of its own, so that noise hits all alike. Linux only."""

import re
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Tasks = dict[str, Callable[[], Any]]


def serve(start: Callable[[], Tasks]) -> None:
    """Call it after the imports. It answers each line, a task and a count, with the median seconds."""
    print("ready", flush=True)
    tasks: Tasks = {}
    for line in sys.stdin:
        task, count = line.split()
        seconds = []
        for _ in range(int(count)):
            began = time.perf_counter()
            tasks = tasks or start()
            tasks[task]()
            seconds.append(time.perf_counter() - began)
        print(statistics.median(seconds), flush=True)


class Contestant:
    """Runs a script that calls `serve`, and its first step."""

    def __init__(self, script: str, *arguments: object) -> None:
        command = [sys.executable, str(Path(__file__).with_name(script)), *map(str, arguments)]
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed by close)
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, text=True, bufsize=1
        )
        self._reply()
        self._baseline = self._peak = self._private_mib()
        self.first = self.ask("step", watch=True)
        self.steps: list[float] = []

    def _status_mib(self, field: str) -> float:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return sum(int(kib) for kib in re.findall(rf"{field}:\s+(\d+)", status)) / 1024

    def _private_mib(self) -> float:
        return self._status_mib("RssAnon")

    def peak_resident_mib(self) -> float:
        """All told: libraries and mapped files too."""
        return self._status_mib("VmHWM")

    def _reply(self) -> str:
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            sys.exit(f"{self._process.args!r} failed:\n{self._log.read()}")
        return line

    def ask(self, task: str, count: int = 1, *, watch: bool = False) -> float:
        """Watching samples the memory every 2 ms, which takes a little time from the task."""
        assert self._process.stdout is not None
        print(task, count, file=self._process.stdin)
        while watch:
            watch = not select.select([self._process.stdout], [], [], 0.002)[0]
            self._peak = max(self._peak, self._private_mib())
        return float(self._reply())

    def forget_peak(self) -> None:
        self._peak = self._baseline

    def added_mib(self) -> float:
        return self._peak - self._baseline

    def step(self) -> float:
        return statistics.median(self.steps)

    def close(self) -> None:
        self._process.communicate()
        self._log.close()
