"""What can be registered, and for how long it is kept."""

import array
import gc
import mmap
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import osc_rma
import pytest


class OnlyDlpack:
    """An array without the buffer protocol."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __dlpack__(self, **options: Any) -> Any:
        return self.inner.__dlpack__(**options)


class OldDlpack:
    """The same, from before DLPack had versions."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __dlpack__(self) -> Any:
        return self.inner.__dlpack__()


@pytest.fixture
def agent() -> Iterator[osc_rma.Agent]:
    with osc_rma.Agent() as agent:
        yield agent


def fill(agent: osc_rma.Agent, memory: object, size: int) -> None:
    """Have a transfer set each of its `size` bytes to 1."""
    with agent.register(memory) as region, agent.register(bytes([1] * size)) as ones:
        assert region.size == size
        agent.open(region.token()).write(ones, 0, 0, size).wait()


def test_buffers_are_written_in_place(agent: osc_rma.Agent) -> None:
    kinds: list[Any] = [bytearray(16), array.array("i", [0] * 4), mmap.mmap(-1, 16), np.zeros((2, 4), np.float16)]
    for memory in [*kinds, np.zeros(2, [("Offset", "i8")])]:
        fill(agent, memory, 16)
        assert bytes(memory) == bytes([1] * 16)


@pytest.mark.parametrize("wrap", [OnlyDlpack, OldDlpack])
def test_dlpack_is_written_in_place(agent: osc_rma.Agent, wrap: Any) -> None:
    memory = np.zeros((3, 2), np.uint16)
    fill(agent, wrap(memory[1:]), 8)
    assert memory.tolist() == [[0, 0], [257, 257], [257, 257]]


def test_torch_tensors_are_written_in_place(agent: osc_rma.Agent) -> None:
    torch = pytest.importorskip("torch")
    tensor = torch.zeros(3, 4, dtype=torch.bfloat16)
    fill(agent, tensor[1:], 16)
    assert tensor.view(torch.uint8).sum(1).tolist() == [0, 8, 8]
    with pytest.raises(osc_rma.ArgumentError, match="the Tensor is not C-contiguous"):
        agent.register(tensor.T)


def test_what_cannot_be_used_in_place_is_refused_by_name(agent: osc_rma.Agent) -> None:
    for memory, words in [
        (np.zeros((4, 4))[:, :2], "the ndarray is not C-contiguous"),
        (OnlyDlpack(np.zeros(4)[::2]), "the OnlyDlpack is not C-contiguous"),
        (np.array([None]), "the ndarray holds Python objects"),
        ([1, 2], "the list has neither the buffer protocol nor DLPack"),
    ]:
        with pytest.raises(osc_rma.ArgumentError, match=words):
            agent.register(memory)


def test_memory_that_cannot_be_written_is_read_only(agent: osc_rma.Agent) -> None:
    frozen = np.frombuffer(bytes(8))
    for region in [*map(agent.register, [bytes(8), OnlyDlpack(frozen)]), agent.register(bytearray(8), read_only=True)]:
        remote = agent.open(region.token())
        assert region.read_only and remote.read_only
        for start in (remote.write, remote.read):
            with pytest.raises(osc_rma.ReadOnlyError):
                start(region, 0, 0, 1)


@pytest.mark.parametrize("wrap", [lambda it: it, OnlyDlpack])
def test_an_array_lives_until_it_is_revoked_or_its_agent_closed(agent: osc_rma.Agent, wrap: Any) -> None:
    arrays = [np.zeros(1), np.zeros(1)]
    first, second = map(weakref.ref, arrays)
    region = agent.register(wrap(arrays[0]))
    token = agent.register(wrap(arrays[1])).token()
    del arrays
    gc.collect()
    agent.open(token).write(region, 0, 0, 8).wait()
    region.revoke()
    assert (first() is None, second() is None) == (True, False)
    agent.close()
    assert second() is None
