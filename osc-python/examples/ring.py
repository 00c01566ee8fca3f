"""Each rank puts to the next one and draws a ticket. Run it as `mpirun -n 4 python ring.py`."""

import sys

import numpy as np
import osc_rma

with osc_rma.World() as world:
    window = world.allocate(5, np.int64)
    with window.lock_all():
        window.put([world.rank] * 4, (world.rank + 1) % world.size)
        [ticket] = window.get_accumulate("sum", [1], target=0, offset=4)
    world.barrier()

    drawn = np.empty(1, np.int64)
    with window.lock(0, exclusive=False):
        window.get(drawn, target=0, offset=4)
    assert ticket < drawn[0]
    sys.stdout.write(f"rank {world.rank} has {window.array[:4].tolist()}, and {drawn[0]} tickets are drawn\n")
    window.free()
