//! The workloads under `lock_all`, on a window in GPU memory. The buffers are there too, except
//! for the one word of a fetching atomic.

use anyhow::{Result, bail};
use osc_core::device::{Backend, Device, DeviceBuffer, DeviceWindow};
use osc_core::{Element, Group, LockAll, Op};

use super::{
    COUNTER, Ground, Lane, Shape, atomic, fill_with_pattern, has_pattern, pieces, run_lanes,
    transfer,
};
use crate::case::{Case, Memory, Workload};
use crate::memory::{Aligned, zeroed};
use crate::outcome::Outcome;
use crate::stopwatch::Timing;

pub fn run(group: &Group, case: &Case) -> Result<Outcome> {
    match case.workload {
        Workload::PutRate | Workload::PutLat | Workload::BusyTarget => put(group, case),
        Workload::GetRate | Workload::GetLat => get(group, case),
        Workload::AccRate => accumulate(group, case),
        Workload::Pieces => write_pieces(group, case),
        Workload::FaddLat | Workload::CasLat => atomic::count::<GpuArena<_>>(group, case),
        other => bail!("{other} runs on host memory"),
    }
}

/// The ranks of a node take its GPUs in turn.
fn device_of(group: &Group, case: &Case) -> Result<Device> {
    let backend = if case.memory == Memory::Cuda { Backend::Cuda } else { Backend::Rocm };
    Ok(Device::new(backend, group.split_by_node()?.rank() % backend.device_count()?)?)
}

struct GpuArena<T> {
    window: DeviceWindow<T>,
    device: Device,
}

impl<T: Element> Ground<T> for GpuArena<T> {
    fn open(group: &Group, case: &Case) -> Result<Self> {
        let device = device_of(group, case)?;
        let len = case.threads * Shape::new::<T>(case).stride;
        Ok(Self { window: group.allocate_device(device, len)?, device })
    }

    fn start(&self, _: usize) -> usize {
        0
    }

    fn lock_all(&self) -> Result<LockAll<'_, T>> {
        Ok(self.window.lock_all()?)
    }

    fn is_notified(&self) -> Result<bool> {
        Ok(self.window.test_notify(COUNTER, 1)?)
    }

    fn to_vec(&self, offset: usize, len: usize) -> Result<Vec<T>> {
        Ok(self.window.memory().slice(offset..offset + len)?.to_vec()?)
    }

    /// Each operation on a GPU's memory chooses between IPC and staging for itself.
    fn close(self) -> Result<String> {
        self.window.free()?;
        Ok("device".into())
    }
}

/// The `len` bytes of the pattern from `offset` on.
fn patterned(offset: usize, len: usize) -> Result<Vec<u8>> {
    let mut bytes = zeroed(len)?;
    fill_with_pattern(&mut bytes, offset);
    Ok(bytes)
}

fn put(group: &Group, case: &Case) -> Result<Outcome> {
    let (shape, arena) = (Shape::new::<u8>(case), GpuArena::open(group, case)?);
    let laps = run_lanes(group, case, &arena, |lane| {
        let &Lane { epoch, target, offset, .. } = lane;
        let round = |buffer: &DeviceBuffer<u8>| {
            epoch.scope(|scope| {
                let mut starts = (0..shape.used()).step_by(shape.len);
                starts.try_for_each(|at| {
                    scope.put(buffer.slice(at..at + shape.len)?, target, offset + at)
                })
            })?;
            Ok(epoch.flush(target)?)
        };
        let mut buffer = DeviceBuffer::zeroed(arena.device, shape.used())?;
        let laps = lane.time(|_| round(&buffer))?;
        buffer.write(0, &patterned(offset, shape.used())?)?;
        round(&buffer).map(|()| laps)
    })?;
    transfer::check_puts(group, case, arena, &laps)
}

fn get(group: &Group, case: &Case) -> Result<Outcome> {
    let (shape, mut arena) = (Shape::new::<u8>(case), GpuArena::open(group, case)?);
    arena.window.with_local(|local| anyhow::Ok(local.write(0, &patterned(0, local.len())?)?))??;
    let lanes = run_lanes(group, case, &arena, |lane| {
        let &Lane { epoch, target, offset, .. } = lane;
        let round = |buffer: &mut DeviceBuffer<u8>| {
            epoch.scope(|scope| {
                (0..shape.used()).step_by(shape.len).try_fold(&mut **buffer, |rest, at| {
                    let (into, rest) = rest.split_at_mut(shape.len)?;
                    scope.get(into, target, offset + at).map(|()| rest)
                })
            })?;
            Ok(epoch.flush(target)?)
        };
        let mut buffer = DeviceBuffer::zeroed(arena.device, shape.used())?;
        let laps = lane.time(|_| round(&mut buffer))?;
        buffer.write(0, &zeroed(shape.used())?)?;
        round(&mut buffer)?;
        Ok((laps, has_pattern(&buffer.to_vec()?, offset)))
    })?;
    let timing = Timing::new(lanes.iter().map(|(laps, _)| laps), shape.batch);
    Ok(Outcome::new(timing, arena.close()?, lanes.iter().all(|&(_, right)| right)))
}

fn accumulate(group: &Group, case: &Case) -> Result<Outcome> {
    let (shape, arena) = (Shape::new::<f64>(case), GpuArena::open(group, case)?);
    let laps = run_lanes(group, case, &arena, |lane| {
        let &Lane { epoch, target, offset, .. } = lane;
        let ones = DeviceBuffer::from_slice(arena.device, &Aligned::filled(1.0, shape.used())?)?;
        lane.time(|_| {
            for at in (0..shape.used()).step_by(shape.len) {
                epoch.accumulate_device(
                    Op::Sum,
                    ones.slice(at..at + shape.len)?,
                    target,
                    offset + at,
                )?;
            }
            Ok(epoch.flush(target)?)
        })
    })?;
    atomic::check_sums(group, case, arena, &laps)
}

fn write_pieces(group: &Group, case: &Case) -> Result<Outcome> {
    let (device, count) = (device_of(group, case)?, ((512 << 20) / case.size).clamp(1, 100_000));
    pieces::run_on(group, case, count, |agent, bytes, time| {
        let region = agent.register_device(DeviceBuffer::from_slice(device, &bytes)?)?;
        time(&region)?;
        Ok(region.revoke().to_vec()?)
    })
}
