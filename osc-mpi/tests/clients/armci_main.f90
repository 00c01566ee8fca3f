! ARMCI under a Fortran main program, whose MPI_Init and MPI_Finalize go straight to PMPI.
program armci_main
  use mpi
  implicit none
  interface
    subroutine exercise_armci() bind(c)
    end subroutine exercise_armci
  end interface
  integer :: code

  call MPI_Init(code)
  call exercise_armci()
  call MPI_Finalize(code)
end program armci_main
