//! Strided and indexed operations.

use fastrand::Rng;
use osc_core::{ErrorKind, Layout, Op, Request};
use osc_tests::{Arena, Flavor, same, seed};

use crate::{everywhere, mixed, neighbours, pattern, refused};

#[test]
fn an_indexed_accumulate_from_a_non_zero_origin_offset_equals_the_plain_call() {
    everywhere(2).run(|world| {
        Arena::each(world, Flavor::ALL, 20, |window| {
            let ((_, peer), data, fence) = (neighbours(world), pattern(1, 15), window.fence()?);
            let (origin, target) = (Layout::indexed([(5, 4), (9, 6)])?, Layout::contiguous(10));
            fence.accumulate_layout(Op::Sum, &data, &origin, peer, window.at(0), &target)?;
            fence.accumulate(Op::Sum, &data[5..], peer, window.at(10))?;
            fence.end()?;
            same(&window.contents()?, &data[5..].repeat(2))
        })
    });
}

#[test]
fn waiting_for_a_strided_get_finds_its_buffer_filled_without_a_flush() {
    const ROWS: usize = 10_000;
    everywhere(2).run(|world| {
        Arena::each(world, Flavor::ALL, 3 * ROWS, |window| {
            let ((_, peer), epoch) = (neighbours(world), window.lock_all()?);
            epoch.put(&pattern(peer, 3 * ROWS), peer, window.at(0))?;
            epoch.flush(peer)?;
            let (origin, column) = (Layout::strided(ROWS, 1, 2)?, Layout::strided(ROWS, 1, 3)?);
            let request = epoch.request_get_layout(
                vec![0; 2 * ROWS],
                &origin,
                peer,
                window.at(1),
                &column,
            )?;
            let expected: Vec<_> =
                pattern(peer, 3 * ROWS).chunks(3).flat_map(|r| [r[1], 0]).collect();
            same(&request.wait()?, &expected)
        })
    });
}

#[test]
fn one_accumulate_of_131072_irregular_blocks_gives_exact_sums() {
    let (mut rng, mut end) = (Rng::with_seed(seed()), 0);
    let mut block = |_| {
        let block = (end + rng.usize(1..4), rng.usize(1..4));
        end = block.0 + block.1;
        block
    };
    let mut blocks: Vec<_> = (0..131_072).map(&mut block).collect();
    rng.shuffle(&mut blocks);
    let layout = Layout::indexed(blocks.iter().copied()).unwrap();
    let (data, mut expected) = (pattern(0, layout.len()), vec![0; end]);
    let cells = blocks.iter().flat_map(|&(start, len)| start..start + len);
    cells.zip(&data).for_each(|(cell, value)| expected[cell] = 2 * value);
    everywhere(2).run(|world| {
        Arena::each(world, Flavor::ALL, end, |window| {
            let (fence, origin) = (window.fence()?, Layout::contiguous(data.len()));
            fence.accumulate_layout(Op::Sum, &data, &origin, 0, window.at(0), &layout)?;
            fence.end()?;
            if world.rank() == 0 { same(&window.contents()?, &expected) } else { Ok(()) }
        })
    });
}

#[test]
fn a_box_goes_between_arrays_of_different_shapes_and_back() {
    mixed(3).run(|world| {
        Arena::each(world, Flavor::ALL, 20 * 30 * 40, |window| {
            let ((left, right), mut fence) = (neighbours(world), window.fence()?);
            let sheet = Layout::subarray(&[100, 50], &[60, 35], &[7, 11])?;
            let cube = Layout::subarray(&[20, 30, 40], &[10, 14, 15], &[1, 2, 3])?;
            let (data, mut back) = (pattern(world.rank(), 5000), vec![0; 5000]);
            fence.put_layout(&data, &sheet, right, window.at(0), &cube)?;
            fence.next_phase()?;
            fence.get_layout(&mut back, &sheet, right, window.at(0), &cube)?;
            fence.end()?;

            let from = (7..67).flat_map(|row| (11..46).map(move |column| row * 50 + column));
            let lines = (1..11).flat_map(|x| (2..16).map(move |y| (x * 30 + y) * 40));
            let (mut arrived, mut returned) = (vec![0; 20 * 30 * 40], vec![0; 5000]);
            let sent = pattern(left, 5000);
            for (from, to) in from.zip(lines.flat_map(|line| line + 3..line + 18)) {
                (arrived[to], returned[from]) = (sent[from], data[from]);
            }
            same(&window.contents()?, &arrived)?;
            same(&back, &returned)
        })
    });
}

#[test]
fn a_strided_get_accumulate_returns_what_a_scope_put_and_added() {
    everywhere(2).run(|world| {
        Arena::each(world, Flavor::ALL, 6, |window| {
            let ((_, peer), epoch) = (neighbours(world), window.lock_all()?);
            let (row, column) = (Layout::contiguous(3), Layout::strided(3, 1, 2)?);
            epoch.scope(|scope| {
                scope.put_layout(&[1, 2, 3], &row, peer, window.at(0), &column)?;
                scope.accumulate(Op::Sum, &[7], peer, window.at(5))
            })?;
            epoch.flush(peer)?;
            let mut old = [0; 3];
            epoch.get_accumulate_layout(
                Op::Sum,
                &[10; 3],
                &mut old,
                peer,
                window.at(0),
                &column,
            )?;
            same(&old, &[1, 2, 3])?;
            epoch.unlock()?;
            world.barrier()?;
            same(&window.contents()?, &[11, 0, 12, 0, 13, 7])
        })
    });
}

#[test]
fn accumulates_with_layouts_overlap_in_a_scope_and_as_requests() {
    // Several batches each.
    const ROWS: usize = 20_000;
    mixed(3).run(|world| {
        Arena::each(world, Flavor::BASIC, 3 * ROWS, |window| {
            let ((_, peer), epoch, at) = (neighbours(world), window.lock_all()?, window.at(1));
            let (evens, column) = (Layout::strided(ROWS, 1, 2)?, Layout::strided(ROWS, 1, 3)?);
            let (spaced, mut old) = (pattern(0, 2 * ROWS), vec![0; ROWS]);
            let times = |n| Vec::from_iter(spaced.iter().step_by(2).map(|value| n * value));
            epoch.scope(|scope| {
                scope.accumulate_layout(Op::Sum, &spaced, &evens, peer, at, &column)?;
                scope.get_accumulate_layout(Op::Sum, &times(1), &mut old, peer, at, &column)
            })?;
            same(&old, &times(1))?;

            let add =
                |data| epoch.request_accumulate_layout(Op::Sum, data, &evens, peer, at, &column);
            refused(add(times(1)), ErrorKind::Range, "outside a buffer");
            let requests = [
                add(spaced.clone())?,
                epoch.request_get_accumulate_layout(Op::Sum, &times(1), old, peer, at, &column)?,
            ];
            same(&Request::wait_all(requests)?.concat(), &[&spaced[..], &times(3)].concat())?;
            epoch.unlock()?;
            world.barrier()?;
            same(&window.contents()?, &Vec::from_iter(times(4).into_iter().flat_map(|n| [0, n, 0])))
        })
    });
}
