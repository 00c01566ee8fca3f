"""Fixtures: an agent on each transport, and a peer in a process of its own."""

import multiprocessing
import os
import signal
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import osc_rma
import pytest

SIZE = 8 << 20


def serve(pipe: Connection) -> None:
    """Expose bytes that count up, and answer each request with the next notification and those bytes."""
    with osc_rma.Agent() as agent:
        memory = np.arange(SIZE).astype(np.uint8)
        pipe.send(agent.register(memory).token())
        while count := pipe.recv():
            [note] = agent.notifications()
            pipe.send((note.sender, note.payload, memory[:count]))


class Peer:
    """A process that runs `serve`."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, other = context.Pipe()
        self.process = context.Process(target=serve, args=(other,), daemon=True)
        self.process.start()
        other.close()
        self.token: bytes = self.pipe.recv()

    def stop(self) -> None:
        """Return once all its threads have stopped."""
        assert self.process.pid
        os.kill(self.process.pid, signal.SIGSTOP)
        while not all(") T " in stat.read_text() for stat in Path(f"/proc/{self.process.pid}/task").glob("*/stat")):
            time.sleep(0.001)

    def resume(self) -> None:
        assert self.process.pid
        os.kill(self.process.pid, signal.SIGCONT)

    def kill(self) -> None:
        self.process.kill()
        self.process.join()


@pytest.fixture(autouse=True)
def loopback(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")


@pytest.fixture(params=["shm", "tcp"])
def transport(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> str:
    if request.param == "tcp":
        monkeypatch.setenv("UCX_TLS", "tcp,self")
    return str(request.param)


@pytest.fixture
def agent(transport: str) -> Iterator[osc_rma.Agent]:
    with osc_rma.Agent() as agent:
        yield agent


@pytest.fixture
def peer(transport: str) -> Iterator[Peer]:
    peer = Peer()
    yield peer
    peer.kill()
