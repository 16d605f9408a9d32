"""Each test has a real server. The variable EMBARCADERO names the command to run."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import pytest

from embarcadero import Log


class Server:
    def __init__(self, root: Path) -> None:
        self.dir = root / "log"
        self.address = "127.0.0.1:0"
        self._output = root / "output"
        self.start()

    def start(self) -> None:
        command = [os.environ.get("EMBARCADERO", "embarcadero"), "serve", "--dir", str(self.dir)]
        command += ["--listen", self.address, "--set", "region.size=16MiB"]
        with self._output.open("w") as output:
            self.process = subprocess.Popen(command, stderr=output)
        while "serving" not in (said := self._output.read_text()):
            assert self.process.poll() is None, said
            time.sleep(0.01)
        self.address = re.findall(r"listening on (\S+)", said)[0]

    def stop(self) -> None:
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        self.process.wait()


@pytest.fixture
def server(tmp_path: Path) -> Iterator[Server]:
    running = Server(tmp_path)
    yield running
    running.stop()


@pytest.fixture(params=["attach", "connect"])
def log(request: pytest.FixtureRequest, server: Server) -> Log:
    return Log.attach(server.dir) if request.param == "attach" else Log.connect(server.address)
