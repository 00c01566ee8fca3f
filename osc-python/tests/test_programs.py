"""Whole programs: the examples, the manual's, and one that exits amid a transfer."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent
MPIRUN = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", "3"]


def output(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout


def test_the_kv_cache_reaches_every_consumer_though_one_is_killed(transport: str) -> None:
    assert output(sys.executable, PACKAGE / "examples/kv_cache.py").endswith("all 24 requests were served\n")


def test_a_window_works_under_mpirun(transport: str) -> None:
    lines = output(*MPIRUN, sys.executable, PACKAGE / "examples/ring.py").splitlines()
    assert sorted(lines) == [f"rank {rank} has {[(rank - 1) % 3] * 4}, and 3 tickets are drawn" for rank in range(3)]


def test_an_exception_on_one_rank_ends_the_others_barrier() -> None:
    program = """
import osc_rma
try:
    with osc_rma.World() as world:
        world.rank and world.barrier()
        raise KeyError
except (KeyError, osc_rma.PeerError) as error:
    print(repr(error), flush=True)
    __import__("time").sleep(3)
"""
    done = subprocess.run([*MPIRUN, sys.executable, "-c", program], capture_output=True, timeout=100, check=False)
    assert done.stdout.count(b"PeerError('rank 0 left without finalizing')") == 2


@pytest.mark.parametrize("page", ["README.md", "../README.md", "../docs/agents.md"])
def test_the_manual_runs(page: str) -> None:
    blocks = re.findall(r"```python\n(.*?)```", (PACKAGE / page).read_text(), re.DOTALL)
    assert blocks
    output(sys.executable, "-c", "\n".join(blocks))


def test_the_interpreter_may_end_amid_a_transfer(transport: str) -> None:
    program = """
import numpy, osc_rma
agent = osc_rma.Agent()
one, other = (agent.register(numpy.ones(1 << 23)) for _ in range(2))
agent.open(other.token()).write(one, [0] * 100, 0, one.size)
"""
    assert output(sys.executable, "-c", program) == ""
