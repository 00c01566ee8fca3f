//! A program's own bootstrap may garble what it carries, and UCX must never see that.

use std::sync::{Barrier, Mutex};
use std::thread;

use osc_core::{Bootstrap, Error, ErrorKind, World};
use osc_tests::{Job, Launcher, Outcome, on_threads};

use crate::verdicts::{assert_says, error_of, mortal_job};

/// Changes the values of one exchange, given those of the one before.
type Garble = fn(&mut Vec<Vec<u8>>, &[Vec<u8>]);

/// One of two ranks that are threads of this process.
struct Faulty {
    rank: usize,
    table: &'static (Mutex<Vec<Vec<u8>>>, Barrier),
    earlier: Vec<Vec<u8>>,
    garble: Garble,
}

impl Bootstrap for Faulty {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        2
    }

    /// The second exchange is the one with addresses.
    fn all_gather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        let (values, barrier) = self.table;
        values.lock().unwrap()[self.rank] = mine.to_vec();
        barrier.wait();
        let mut all = values.lock().unwrap().clone();
        barrier.wait();
        match &self.earlier[..] {
            [] => self.earlier = all.clone(),
            earlier => (self.garble)(&mut all, earlier),
        }
        Ok(all)
    }
}

#[test]
fn addresses_that_are_cut_short_altered_or_out_of_order_are_an_error() {
    let garbles: [Garble; 6] = [
        |all, _| _ = all[1].pop(),
        |all, _| all[1].truncate(3),
        |all, _| *all[1].last_mut().unwrap() ^= 1,
        |all, _| all.swap(0, 1),
        |all, _| all[1] = all[0].clone(),
        |all, earlier| all[1] = earlier[1].clone(),
    ];
    let body = || {
        garbles.into_iter().try_for_each(|garble| {
            let table = &*Box::leak(Box::new((Mutex::new(vec![Vec::new(); 2]), Barrier::new(2))));
            on_threads(2, |rank| {
                let bootstrap = Faulty { rank, table, earlier: Vec::new(), garble };
                let error = error_of(World::builder().bootstrap(bootstrap).init());
                assert_says(&error, ErrorKind::Launcher, "cut short, altered or out of order");
                Ok(())
            })
        })
    };
    let job = Job::new(1).launcher(Launcher::None).env("OSC_RANKS_PER_NODE", "1");
    job.env("OSC_PEER_TIMEOUT", "2").launch(body, Outcome::assert_success);
}

#[test]
fn worlds_that_two_threads_start_at_once_are_both_whole() {
    let body = || {
        for _ in 0..10 {
            let start = |_| thread::spawn(World::init);
            let worlds = [0, 1].map(start).map(|thread| thread.join().unwrap());
            // Which thread has which differs from rank to rank, so each world finds out for itself.
            let worlds = Mutex::new(Vec::from(worlds));
            on_threads(2, |_| {
                let world = worlds.lock().unwrap().pop().unwrap()?;
                assert_eq!(world.all_gather(&[world.rank()])?, [0, 1]);
                Ok(world.finalize().map_err(Error::from)?)
            })?;
        }
        Ok(())
    };
    mortal_job(2).launch(body, Outcome::assert_success);
}
