//! The thread of each further receive worker, which `OSC_RECEIVE_WORKERS` asks for.
//!
//! It only serves its worker: it polls while messages come, and then sleeps on the descriptor.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::Runtime;
use super::pace::SPIN;
use super::progress_thread::TICK;
use super::worker::{Armed, Worker};
use crate::Result;
use crate::sys::thread::{self, Descriptors};

/// The longest sleep, in case a transport fails to report an event.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

pub(super) fn start_all(runtime: &Arc<Runtime>) -> Result<()> {
    // Teardown joins them under this lock, and no thread may start after that.
    let mut threads = runtime.shutdown.receive_threads.lock();
    for number in (1..runtime.settings.receive_workers).take_while(|_| !runtime.health.is_ending())
    {
        let runtime = runtime.clone();
        let body =
            move || _ = runtime.workers.receivers().nth(number).map(|it| serve(&runtime, it));
        threads.push(thread::spawn(&format!("osc-receive-{number}"), body)?);
    }
    Ok(())
}

fn serve(runtime: &Runtime, worker: &Worker) {
    let (mut descriptors, mut last_work) = (Descriptors::default(), Instant::now());
    while !runtime.health.is_ending() {
        let armed = match worker.poll() {
            true => Armed::Active,
            false if last_work.elapsed() < SPIN => {
                std::thread::yield_now();
                continue;
            }
            false => worker.drain_and_arm(),
        };
        match armed {
            Armed::Active => last_work = Instant::now(),
            Armed::Later => std::thread::yield_now(),
            Armed::On(events) => {
                descriptors.clear();
                descriptors.add(&events);
                descriptors.add(&[runtime.health.ending.as_raw_fd()]);
                let must_tick = worker.is_busy() || runtime.progress.lacks_events.load(Relaxed);
                descriptors.sleep(if must_tick { TICK } else { LONGEST_SLEEP });
            }
        }
    }
}
