! One-sided calls through mpi_f08. Whoever serves them, they must not be split between the two.
program bindings
  use mpi_f08
  implicit none
  integer, asynchronous :: memory(2), back
  integer :: rank, ranks, right
  integer(MPI_ADDRESS_KIND), parameter :: bytes = 8, first = 0
  type(MPI_Win) :: win
  type(MPI_Request) :: request

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks)
  right = modulo(rank + 1, ranks)
  memory = -1
  call MPI_Win_create(memory, bytes, 4, MPI_INFO_NULL, MPI_COMM_WORLD, win)
  call MPI_Win_fence(0, win)
  call MPI_Put(rank, 1, MPI_INTEGER, right, first, 1, MPI_INTEGER, win)
  call MPI_Win_fence(MPI_MODE_NOSUCCEED, win)
  if (memory(1) /= modulo(rank - 1, ranks)) error stop "put"
  call MPI_Win_lock_all(0, win)
  call MPI_Rget(back, 1, MPI_INTEGER, right, first, 1, MPI_INTEGER, win, request)
  call MPI_Wait(request, MPI_STATUS_IGNORE)
  if (back /= rank) error stop "get"
  call MPI_Win_unlock_all(win)
  call MPI_Win_free(win)
  call MPI_Finalize()
end program bindings
