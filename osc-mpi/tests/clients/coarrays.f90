! Coarray puts, gets, atomics and critical sections, on a ring of images.
program coarrays
  use, intrinsic :: iso_fortran_env, only: atomic_int_kind
  implicit none
  integer :: grid(4, 6)[*], total[*], me, images, left, right, row(6), seen
  integer(atomic_int_kind) :: tickets[*]
  real, allocatable :: long(:)[:]

  me = this_image()
  images = num_images()
  left = modulo(me - 2, images) + 1
  right = modulo(me, images) + 1
  allocate (long(10000)[*])
  grid = 0
  total = 0
  call atomic_define(tickets, 0)
  sync all

  grid(2, :)[right] = me
  long(:)[right] = real(me)
  call atomic_add(tickets[1], me)
  critical
    total[1] = total[1] + me
  end critical
  sync all

  row = grid(2, :)[right]
  call atomic_ref(seen, tickets[1])
  if (any(grid(2, :) /= left) .or. sum(grid) /= 6 * left) error stop "strided put"
  if (any(row /= me)) error stop "strided get"
  if (any(nint(long) /= left)) error stop "long put"
  if (seen /= images * (images + 1) / 2) error stop "atomics"
  if (total[1] /= seen) error stop "critical section"
  sync all
end program coarrays
