"""Times lists of scattered pieces from Python: osc-rma beside NIXL and Mooncake.

    python osc-bench/peers/transfer.py [REPEATS]

It needs osc-rma, nixl-cu12 and mooncake-transfer-engine-non-cuda, and prints a Markdown table. A time
runs from index arrays to the data's arrival, while the owner's program sleeps.
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Offsets: TypeAlias = npt.NDArray[np.int64]
Memory: TypeAlias = npt.NDArray[np.uint8]
Write = Callable[[Offsets, Offsets, int], None]
# What a peer needs to reach the memory, and a function that connects to such a peer.
Engine = tuple[Any, Callable[[Any], Write]]

# The pieces, the bytes in each, and the speed-up that we aim at.
LISTS = [(1, 256, 2), (10_000, 256, 15), (10_000, 4096, 4), (1000, 64 << 10, 2), (16, 4 << 20, 1.1)]
TRIALS = 5


def osc(memory: Memory) -> Engine:
    import osc_rma

    agent = osc_rma.Agent()
    region = agent.register(memory)

    def connect(token: bytes) -> Write:
        remote = agent.open(token)

        def write(here: Offsets, there: Offsets, size: int) -> None:
            remote.write(region, here, there, size).wait()

        return write

    return region.token(), connect


def nixl(memory: Memory) -> Engine:
    import nixl_cu12

    own = memory.ctypes.data
    agent = nixl_cu12.nixl_agent(str(os.getpid()), nixl_cu12.nixl_agent_config(backends=["UCX"]))
    agent.register_memory([(own, memory.nbytes, 0, "")], "DRAM")

    def connect(contact: tuple[bytes, int]) -> Write:
        peer = agent.add_remote_agent(contact[0])

        def write(here: Offsets, there: Offsets, size: int) -> None:
            tables = np.zeros((2, len(here), 3), np.uint64)
            tables[0, :, 0], tables[1, :, 0], tables[:, :, 1] = here + own, there + contact[1], size
            handle = agent.initialize_xfer("WRITE", *(agent.get_xfer_descs(it, "DRAM") for it in tables), peer)
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            handle.release()

        return write

    return (agent.get_agent_metadata(), own), connect


def mooncake(memory: Memory) -> Engine:
    from mooncake.engine import TransferEngine

    own, engine = memory.ctypes.data, TransferEngine()
    engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
    engine.register_memory(own, memory.nbytes)

    def connect(contact: tuple[str, int]) -> Write:
        def write(here: Offsets, there: Offsets, size: int) -> None:
            # Its TCP transport takes no list of thousands.
            sources, targets = (here + own).tolist(), (there + contact[1]).tolist()
            for part in (slice(first, first + 512) for first in range(0, len(here), 512)):
                engine.batch_transfer_sync_write(contact[0], sources[part], targets[part], [size] * len(here[part]))

        return write

    return (f"127.0.0.1:{engine.get_rpc_port()}", own), connect


ENGINES = {"osc": osc, "NIXL": nixl, "Mooncake": mooncake}


def start(name: str) -> tuple[Memory, Engine]:
    memory = np.full(max(2 * count * size for count, size, _ in LISTS), 0, np.uint8)
    return memory, ENGINES[name](memory)


def own(name: str, pipe: Connection) -> None:
    """Say, after each list, whether it has set its pieces and nothing else."""
    memory, engine = start(name)
    pipe.send(engine[0])
    for count, size, _ in LISTS:
        value, slots = pipe.recv(), memory[: 2 * count * size].reshape(count, 2, size)
        is_right = (slots[:, 0] == value).all() and not slots[:, 1].any()
        memory[:] = 0
        pipe.send(is_right)
    os._exit(0)


def measure(name: str) -> None:
    """Print each list's median in milliseconds."""
    context = multiprocessing.get_context("spawn")
    pipe, other = context.Pipe()
    context.Process(target=own, args=(name, other), daemon=True).start()
    other.close()
    memory, (_, connect) = start(name)
    write, medians = connect(pipe.recv()), []
    for value, (count, size, _) in enumerate(LISTS, 1):
        memory[:], times = value, []
        here, there = (2 * size * np.random.default_rng(seed).permutation(count) for seed in (1, 2))
        for _ in range(1 + TRIALS):
            began = time.perf_counter()
            write(here, there, size)
            times.append(1000 * (time.perf_counter() - began))
        pipe.send(value)
        if not pipe.recv():
            sys.exit(f"{name} wrote the wrong bytes")
        medians.append(statistics.median(times[1:]))
    print("\nms", *medians, flush=True)
    os._exit(0)


def run(name: str, transport: str) -> list[float]:
    """Measure in a network namespace that has only loopback."""
    isolate = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    settings = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"} if transport == "tcp" else {}
    command = [*isolate, sys.executable, __file__, name]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=300, check=False)
    if "\nms " not in done.stdout:
        sys.exit(f"{name} failed over {transport}:\n{done.stderr}")
    return [float(word) for word in done.stdout.partition("\nms ")[2].splitlines()[0].split()]


def main(repeats: int) -> None:
    print("| transport | pieces | bytes | osc, ms | NIXL, ms | Mooncake, ms | speed-up | aim |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for transport, names in [("shm", ["osc", "NIXL"]), ("tcp", list(ENGINES))]:
        medians = np.median([[run(name, transport) for name in names] for _ in range(repeats)], axis=0)
        for (count, size, aim), times in zip(LISTS, medians.T, strict=True):
            cells, gain = [*(f"{it:.3g}" for it in times), "-"][: len(ENGINES)], min(times[1:]) / times[0]
            verdict = f"{gain:.3g}x | {aim}x{' (short)' if gain < aim else ''}"
            print(f"| {transport} | {count:,} | {size:,} | {' | '.join(cells)} | {verdict} |", flush=True)


if __name__ == "__main__":
    argument = sys.argv[1] if sys.argv[1:] else "3"
    if argument in ENGINES:
        measure(argument)
    main(int(argument))
