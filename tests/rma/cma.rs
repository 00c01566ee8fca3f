//! Long puts to a program's own memory on the same node, of which each side has the kernel copy half.

use std::cell::Cell;

use anyhow::{Result, bail, ensure};
use osc_core::World;
use osc_tests::{Arena, Flavor, Job, on_threads, same};

use crate::{pattern, pause, with_stats};

const SHORTEST: usize = 128 << 10;
/// Either side of the least that is shared, and of the most that one round trip covers.
const LENGTHS: [usize; 8] = [
    SHORTEST - 1,
    SHORTEST,
    SHORTEST + 1,
    (2 << 20) - 1,
    2 << 20,
    (2 << 20) + 1,
    (2 << 20) + SHORTEST + 1,
    (5 << 20) + 3,
];
const LONGEST: usize = LENGTHS[LENGTHS.len() - 1];

/// Makes the kernel refuse this process any copy to or from another.
fn forbid_copies() -> Result<()> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, jt, k| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, 2, libc::SYS_process_vm_readv as u32),
        step(BPF_JMP | BPF_JEQ, 1, libc::SYS_process_vm_writev as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        step(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let (mode, all_threads) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: the filter outlives the call, and only makes two system calls fail.
    let installed = unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize) == 0
            && libc::syscall(libc::SYS_seccomp, mode, all_threads, &raw const filter) == 0
    };
    ensure!(installed, "no seccomp filter: {}", std::io::Error::last_os_error());
    Ok(())
}

/// Rank 0 puts each length while rank 1 waits. `counts` gets the batches and kernel copies it took.
fn put_each_length(world: &World, counts: impl Fn(usize, u64, u64)) -> Result<()> {
    Arena::<u8>::each(world, [Flavor::Create], LONGEST + 2, |window| {
        let (epoch, mut expected) = (window.lock_all()?, vec![0; LONGEST + 2]);
        for len in LENGTHS {
            expected[1..=len].iter_mut().zip(len..).for_each(|(byte, n)| *byte = (n % 251) as u8);
            if world.rank() == 0 {
                // A put's buffer is free on return, so spoiling it must do no harm.
                let (mut data, before) = (expected[1..=len].to_vec(), world.stats().unwrap());
                pause();
                epoch.put(&data, 1, 1)?;
                data.fill(0xff);
                epoch.flush(1)?;
                let after = world.stats().unwrap();
                counts(
                    len,
                    after.batches - before.batches,
                    after.kernel_copies - before.kernel_copies,
                );
                std::hint::black_box(data);
            }
            world.barrier()?;
            if world.rank() == 1 {
                same(&window.contents()?, &expected)?;
            }
            world.barrier()?;
        }
        Ok(())
    })
}

/// Repeats until a put has found its target waiting, and so has taken `copies` and one batch.
fn put_until_shared(world: &World, copies: u64) -> Result<()> {
    let shared = Cell::new(false);
    for _ in 0..20 {
        put_each_length(world, |len, batches, copied| {
            shared.set(shared.get() || (len <= 2 << 20 && (batches, copied) == (1, copies)));
        })?;
        if world.all_gather(&[u8::from(shared.get())])?[0] == 1 {
            return Ok(());
        }
    }
    bail!("no put was shared: does this system allow process_vm_writev?")
}

#[test]
fn a_put_of_any_length_arrives_whole_and_is_done_with_its_buffer() {
    with_stats(Job::new(2), |world| put_until_shared(world, 1));
}

#[test]
fn the_origin_copies_both_halves_if_the_target_may_not() {
    with_stats(Job::new(2), |world| {
        if world.rank() == 1 {
            forbid_copies()?;
        }
        put_until_shared(world, 2)
    });
}

#[test]
fn a_put_goes_by_message_if_its_origin_may_not_copy() {
    for forbidden in [&[0][..], &[0, 1]] {
        with_stats(Job::new(2), |world| {
            if forbidden.contains(&world.rank()) {
                forbid_copies()?;
            }
            put_each_length(world, |_, batches, copies| assert!(batches > 1 && copies == 0))
        });
    }
}

#[test]
fn threads_of_all_ranks_share_puts_with_each_other_at_once() {
    const THREADS: usize = 3;
    const LEN: usize = 40_001;
    Job::new(3).run(|world| {
        let (rank, lanes) = (world.rank(), world.size() * THREADS);
        Arena::<u64>::each(world, [Flavor::Create], lanes * LEN, |window| {
            let epoch = window.lock_all()?;
            for round in 0..10 {
                on_threads(THREADS, |thread| {
                    let lane = rank * THREADS + thread;
                    let data = pattern(round * lanes + lane, LEN);
                    Ok((0..world.size()).try_for_each(|to| epoch.put(&data, to, lane * LEN))?)
                })?;
                epoch.flush_all()?;
                world.barrier()?;
                let expected = (0..lanes).flat_map(|lane| pattern(round * lanes + lane, LEN));
                same(&window.contents()?, &Vec::from_iter(expected))?;
                world.barrier()?;
            }
            Ok(())
        })
    });
}
