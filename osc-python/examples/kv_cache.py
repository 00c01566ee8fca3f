"""A producer hands the pages of a KV cache to consumers, one of which is killed and restarted.

A consumer sends the producer its token and the pages that it wants a request in. The producer writes
them with a notification, and a request whose consumer has died goes to that one's successor.
"""

import multiprocessing
from multiprocessing.connection import Connection

import numpy as np
import numpy.typing as npt
import osc_rma

LAYERS, PAGES, PAGE_VALUES = 8, 384, 2048
PAGE_BYTES = 2 * PAGE_VALUES
REQUESTS, REQUEST_PAGES = 24, 16


def new_cache() -> npt.NDArray[np.float16]:
    return np.zeros((LAYERS, PAGES, PAGE_VALUES), np.float16)


def offsets(pages: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
    """Return where each layer has these pages."""
    return ((np.arange(LAYERS)[:, None] * PAGES + pages) * PAGE_BYTES).ravel()


def consume(pipe: Connection) -> None:
    cache = new_cache()
    with osc_rma.Agent() as agent:
        token = agent.register(cache).token()
        while True:
            pages = np.random.default_rng().permutation(PAGES)[:REQUEST_PAGES]
            pipe.send((token, pages))
            [note] = agent.notifications()
            assert (cache[:, pages] == int(note.payload) + 1).all()


class Consumer:
    """The producer's end of one."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, other = context.Pipe()
        self.process = context.Process(target=consume, args=(other,), daemon=True)
        self.process.start()
        other.close()
        self.token, self.pages = self.pipe.recv()

    def hand_over(
        self, agent: osc_rma.Agent, cache: osc_rma.Region, request: int, pages: npt.NDArray[np.int64]
    ) -> None:
        remote = agent.open(self.token, confirm=False)
        remote.write(cache, offsets(pages), offsets(self.pages), PAGE_BYTES, notify=b"%d" % request).wait()
        self.token, self.pages = self.pipe.recv()


def produce() -> None:
    cache, consumers = new_cache(), [Consumer() for _ in range(3)]
    with osc_rma.Agent() as agent, agent.register(cache, read_only=True) as region:
        for request, pages in enumerate(np.random.default_rng().permutation(PAGES).reshape(REQUESTS, -1)):
            cache[:, pages] = request + 1
            turn = request % len(consumers)
            if request == REQUESTS // 2:
                consumers[turn].process.kill()
                consumers[turn].process.join()
            try:
                consumers[turn].hand_over(agent, region, request, pages)
            except osc_rma.PeerError as error:
                print(f"request {request}: {error}")
                consumers[turn] = Consumer()
                consumers[turn].hand_over(agent, region, request, pages)
    print(f"all {REQUESTS} requests were served")


if __name__ == "__main__":
    produce()
