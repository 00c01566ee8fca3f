//! A raw request as a future, which the progress thread wakes.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Wake, Waker};

use anyhow::Result;
use osc_core::raw::{Flavor, Operation, Request, Shape, Window};
use osc_core::{ErrorKind, Path, World};
use osc_tests::{Job, Launcher, Transport, on_threads};

use crate::{pause, sleep_until};

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

fn poll(request: &mut Request, wakes: &Arc<Wakes>) -> Poll<osc_core::Result<()>> {
    Pin::new(request).poll(&mut Context::from_waker(&Waker::from(wakes.clone())))
}

/// Stays out of the library until `wakes` has been woken, and polls once more.
fn finish(request: &mut Request, wakes: &Arc<Wakes>) -> Result<osc_core::Result<()>> {
    sleep_until(|| Ok(wakes.0.load(SeqCst) != 0))?;
    let Poll::Ready(outcome) = poll(request, wakes) else { panic!("it was woken too soon") };
    assert_eq!(wakes.0.load(SeqCst), 1);
    Ok(outcome)
}

/// A window in which every byte is 7.
fn sevens(world: &World) -> Result<Arc<Window>> {
    // SAFETY: nothing is lent, and nobody else uses the memory before the barrier.
    let window = unsafe {
        let window = world.window().raw(Flavor::Allocate(8), 1)?;
        window.memory(world.rank())?.unwrap().write_bytes(7, 8);
        window
    };
    Ok(world.barrier().map(|()| window)?)
}

fn get(window: &Window, into: &mut [u8; 8]) -> Result<Request> {
    // SAFETY: every caller ends the request before it uses or drops the buffer.
    Ok(unsafe { window.request(Operation::get(into.as_mut_ptr()), Shape::Contiguous(8), 1, 0) }?)
}

#[test]
fn only_the_latest_waker_is_woken_and_only_when_the_batch_is_complete() {
    Job::new(2).transports([Transport::Shm, Transport::Tcp]).paths([Path::Batched]).run(|world| {
        let window = sevens(world)?;
        if world.rank() == 1 {
            world.barrier()?;
            return Ok(window.post(&[0]).and_then(|()| window.wait())?);
        }
        window.start(&[1])?;
        on_threads(1, |_| {
            let (mut into, [earlier, latest]) = ([0; 8], [(); 2].map(|()| Arc::<Wakes>::default()));
            let mut request = get(&window, &mut into)?;
            assert!(
                poll(&mut request, &earlier).is_pending()
                    && poll(&mut request, &latest).is_pending()
            );
            pause();
            assert_eq!(latest.0.load(SeqCst), 0);
            world.barrier()?;
            finish(&mut request, &latest)??;
            assert_eq!((into, earlier.0.load(SeqCst)), ([7; 8], 0));
            Ok(())
        })?;
        Ok(window.complete()?)
    });
}

#[test]
fn a_request_of_ucx_wakes_its_task() {
    Job::new(2).transports([Transport::Tcp]).paths([Path::Native]).run(|world| {
        let (window, mut woken) = (sevens(world)?, 0);
        window.lock_all()?;
        // The reply may come before the first poll.
        while world.rank() == 0 && woken < 20 {
            let (mut into, wakes) = ([0; 8], Arc::default());
            let mut request = get(&window, &mut into)?;
            if poll(&mut request, &wakes).is_pending() {
                finish(&mut request, &wakes)??;
                woken += 1;
            }
            assert_eq!(into, [7; 8]);
        }
        Ok(window.unlock_all()?)
    });
}

#[test]
fn the_failure_of_the_job_wakes_a_task_with_the_error() {
    let body = || {
        let world = World::init()?;
        let (window, mut into, wakes) = (sevens(&world)?, [0; 8], Arc::default());
        if world.rank() == 1 {
            // It leaves without a post, and without finalizing.
            return Ok(world.barrier()?);
        }
        window.start(&[1])?;
        let mut request = get(&window, &mut into)?;
        assert!(poll(&mut request, &wakes).is_pending());
        let _may_fail_already = world.barrier();
        assert_eq!(finish(&mut request, &wakes)?.unwrap_err().kind(), ErrorKind::PeerFailed);
        Ok(())
    };
    let job = Job::new(2).launcher(Launcher::Spawner).paths([Path::Batched]);
    job.launch(body, |outcome| assert!(outcome.ranks[0].finished));
}
