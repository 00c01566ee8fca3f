"""Transfers with a peer, and waiting for them."""

import asyncio
import os
import signal
import threading
from typing import Any

import numpy as np
import osc_rma
import pytest
from conftest import SIZE, Peer


def test_a_write_arrives_before_its_notification(agent: osc_rma.Agent, peer: Peer, transport: str) -> None:
    remote = agent.open(peer.token)
    assert (remote.size, remote.read_only, remote.transport) == (SIZE, False, transport)
    region = agent.register(np.array([50, 51, 52], np.uint8))
    peer.pipe.send(5)
    assert remote.write(region, np.array([2, 0]), [0, 3], (1, 2), notify=b"request 7").wait(timeout=60) is None
    sender, payload, memory = peer.pipe.recv()
    assert (sender, payload, list(memory)) == (agent.id, b"request 7", [52, 1, 2, 50, 51])
    assert agent.notifications(timeout=0.01) == []


def test_a_list_may_be_of_any_integers(agent: osc_rma.Agent, peer: Peer) -> None:
    remote, memory = agent.open(peer.token), bytearray(3)
    forms: list[Any] = [[7, 5, 3], range(7, 2, -2), np.arange(9)[7:2:-2], np.array([7, 5, 3], ">i8")]
    for form in forms + [np.array([7, 5, 3], kind) for kind in (np.uint8, np.int32, np.uint64)]:
        memory[:] = bytes(3)
        with agent.register(memory) as region:
            remote.read(region, [0, 1, 2], form, np.int16(1)).wait()
            remote.read(region, [], [], 1).wait()
        assert list(memory) == [7, 5, 3]


def test_a_bad_argument_is_named(agent: osc_rma.Agent) -> None:
    region = agent.register(bytearray(8))
    remote = agent.open(region.token())
    cases: list[tuple[Any, type[Exception], str]] = [
        (([0, 1], [0, 1, 2], 1), ValueError, "local_offsets has 2 entries, but remote_offsets 3"),
        ((0, [0, -1], 1), IndexError, "remote_offsets has -1 at place 1"),
        ((0, [0, 8], 1), osc_rma.RangeError, "piece 1, of 1 bytes at 8, is outside the remote region of 8"),
        ((0, 0, 1.5), osc_rma.ArgumentError, "sizes holds float64"),
        ((0, 0, 1 << 70), osc_rma.ArgumentError, "sizes holds object"),
        (([[0]], 0, 1), osc_rma.ArgumentError, "local_offsets has 2 dimensions"),
    ]
    for arguments, kind, words in cases:
        with pytest.raises(kind, match=words):
            remote.write(region, *arguments)
    with pytest.raises(osc_rma.ArgumentError, match="time-out cannot be -1"):
        agent.notifications(timeout=-1)
    with pytest.raises(osc_rma.TokenError, match="cut short"):
        agent.open(region.token()[:-1])
    region.revoke()
    with pytest.raises(osc_rma.TokenError, match="revoked"):
        remote.confirm().wait()
    agent.close()
    with pytest.raises(osc_rma.ClosedError):
        remote.confirm()


def test_atomics_give_the_old_word(agent: osc_rma.Agent) -> None:
    words = np.zeros(2, np.int64)
    remote = agent.open(agent.register(words).token())
    assert [remote.fetch_op("sum", -5, 8).wait() for _ in range(2)] == [0, -5]
    assert [remote.compare_swap(0, new, 0, size=4).wait() for new in (3, 4)] == [0, 3]
    assert list(words) == [3, -10]
    with pytest.raises(osc_rma.ArgumentError, match="does not fit"):
        remote.fetch_op("max", 1 << 40, 0, size=4)


def test_a_transfer_that_times_out_can_be_cancelled(agent: osc_rma.Agent, peer: Peer) -> None:
    remote, memory = agent.open(peer.token), np.zeros(SIZE, np.uint8)
    peer.stop()
    transfer = remote.read(agent.register(memory), 0, 0, SIZE)
    with pytest.raises(TimeoutError):
        transfer.wait(timeout=0.1)
    assert not transfer.done() and transfer.cancel()
    peer.resume()
    remote.confirm().wait()
    assert not memory.any()
    with pytest.raises(osc_rma.Cancelled):
        transfer.wait()


def test_a_dead_peer_raises(agent: osc_rma.Agent, peer: Peer) -> None:
    remote = agent.open(peer.token)
    peer.kill()
    with pytest.raises(osc_rma.PeerError, match=f"agent {remote.owner:016x}"):
        remote.confirm().wait()


def test_other_threads_run_during_a_wait_and_ctrl_c_ends_it(agent: osc_rma.Agent, peer: Peer) -> None:
    remote = agent.open(peer.token)
    peer.stop()
    transfer = remote.confirm()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    for wait in (transfer.wait, agent.notifications, lambda: agent.open(peer.token)):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            wait()
    peer.resume()
    transfer.wait()


def test_tasks_await_transfers_and_notifications(agent: osc_rma.Agent, peer: Peer) -> None:
    remote, memory = agent.open(peer.token), np.zeros(200, np.uint8)
    region = agent.register(memory)

    async def main() -> None:
        peer.stop()
        reads = asyncio.gather(*(remote.read(region, at, at + 1, 1) for at in range(200)))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(agent.next_notification(), 0.05)
        assert not reads.done()
        peer.resume()
        await reads
        note = asyncio.create_task(agent.next_notification())
        await asyncio.sleep(0)
        await agent.open(region.token(), confirm=False).write(region, [], [], [], notify=b"own")
        assert (await note).payload == b"own"
        peer.kill()
        with pytest.raises(osc_rma.PeerError):
            await remote.confirm()

    asyncio.run(main())
    assert list(memory) == list(range(1, 201))
