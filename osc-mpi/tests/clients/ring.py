"""mpi4py's windows, operations and requests, on a ring of ranks."""

from array import array

from mpi4py import MPI


def main() -> None:
    world = MPI.COMM_WORLD
    rank, size = world.rank, world.size
    left, right = (rank - 1) % size, (rank + 1) % size

    memory = array("d", [0.0] * 8)
    window = MPI.Win.Create(memory, memory.itemsize, comm=world)
    column = MPI.DOUBLE.Create_vector(4, 1, 2).Commit()
    window.Fence()
    window.Put(array("d", [rank + 1.0] * 4), right, (0, 1, column))
    window.Accumulate(array("d", [1.0]), 0, (1, 1, MPI.DOUBLE), MPI.SUM)
    window.Fence()
    assert list(memory[::2]) == [left + 1.0] * 4
    assert memory[1] == (size if rank == 0 else 0)

    back = array("d", [0.0])
    window.Lock(right, MPI.LOCK_SHARED)
    window.Rget(back, right, (6, 1, MPI.DOUBLE)).Wait()
    window.Unlock(right)
    assert back[0] == rank + 1.0

    try:
        window.Unlock(right)
    except MPI.Exception as error:
        assert error.Get_error_class() == MPI.ERR_RMA_SYNC
    else:
        raise AssertionError("a second unlock succeeded")
    column.Free()
    window.Free()

    counter = MPI.Win.Allocate(8, 8, comm=world)
    ticket = array("q", [0])
    counter.Lock_all()
    counter.Fetch_and_op(array("q", [1]), ticket, 0)
    counter.Unlock_all()
    assert sorted(world.allgather(ticket[0])) == list(range(size))
    counter.Free()


if __name__ == "__main__":
    main()
