//! What the bodies of many tests need.

use std::fmt::Debug;
use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::{panic, thread};

use anyhow::{Result, bail, ensure};

/// Runs `body` on `count` new threads at once, each with its index, and returns the first error.
pub fn on_threads(count: usize, body: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    // The others may wait for ever for a thread that has failed, so it reports at once.
    let body = |index| body(index).inspect_err(|error| eprintln!("thread {index}: {error:?}"));
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || body(index))).collect();
        threads.into_iter().try_for_each(|it| it.join().unwrap_or_else(|p| panic::resume_unwind(p)))
    })
}

/// Compares two slices that may be too long to print, and names the first difference.
pub fn same<T: PartialEq + Debug>(found: &[T], expected: &[T]) -> Result<()> {
    ensure!(found.len() == expected.len(), "{} elements, not {}", found.len(), expected.len());
    if found != expected
        && let Some(at) = found.iter().zip(expected).position(|(a, b)| a != b)
    {
        bail!("element {at} of {} is {:?}, not {:?}", found.len(), found[at], expected[at]);
    }
    Ok(())
}

/// Runs a future on this thread, which polls it only when it has been woken.
pub fn block_on<F: Future>(future: F) -> F::Output {
    struct Wakes(mpsc::Sender<()>);

    impl Wake for Wakes {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }

    let ((wakes, woken), mut future) = (mpsc::channel(), pin!(future));
    let waker = Waker::from(Arc::new(Wakes(wakes)));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => woken.recv().expect("the waker is still here"),
        }
    }
}
