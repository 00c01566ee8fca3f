//! What the tests expect of errors and of a job's end.

use std::time::Duration;

use osc_core::{Error, ErrorKind, Path};
use osc_tests::{Job, Launcher, Outcome, Transport};

/// How soon every survivor must know of a death.
pub fn soon() -> Duration {
    Duration::from_secs(5) * osc_tests::time_scale()
}

/// A job under the one launcher that lets the survivors of a death go on.
pub fn mortal_job(ranks: usize) -> Job {
    Job::new(ranks).launcher(Launcher::Spawner).time_limit(Duration::from_secs(30))
}

/// The same over TCP with a node for each rank, so that only the network tells of a death.
pub fn scattered_job(ranks: usize) -> Job {
    mortal_job(ranks).transports([Transport::Tcp]).env("OSC_RANKS_PER_NODE", "1")
}

/// A job on one node, and one whose ranks share none.
pub fn near_and_far(ranks: usize) -> [Job; 2] {
    [mortal_job(ranks), scattered_job(ranks)]
}

/// The paths on which a stopped target holds operations up. An RDMA device would answer for it.
pub fn paths_that_need_the_target() -> Vec<Path> {
    let native = osc_tests::verbs().is_none().then_some(Path::Native);
    [Path::Batched].into_iter().chain(native).collect()
}

/// The error that `result` must be.
#[track_caller]
pub fn error_of<T>(result: Result<T, impl Into<Error>>) -> Error {
    result.map(drop).map_err(Into::into).expect_err("the call succeeded")
}

#[track_caller]
pub fn assert_says(error: &Error, kind: ErrorKind, words: &str) {
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?} lacks {words:?}");
}

/// Checks that `error` says that `rank` did `what`.
#[track_caller]
pub fn assert_blames(error: &Error, rank: usize, what: &str) {
    assert_says(error, ErrorKind::PeerFailed, &format!("rank {rank} {what}"));
    assert_eq!(error.failed_rank(), Some(rank));
}

/// Checks that the job failed, and that all but `victim` finished and then exited by themselves.
#[track_caller]
pub fn assert_survived(outcome: &Outcome, victim: usize) {
    assert!(!outcome.status.success(), "the job counts as a success");
    for (number, rank) in outcome.ranks.iter().enumerate().filter(|rank| rank.0 != victim) {
        assert!(rank.finished, "rank {number} did not finish");
        assert!(rank.status.is_some_and(|it| it.code().is_some()), "rank {number} crashed");
    }
}

/// Checks that the job succeeded, and that neither the library nor UCX printed anything.
#[track_caller]
pub fn assert_quiet_success(outcome: &Outcome) {
    outcome.assert_success();
    assert_eq!(outcome.stdout() + &outcome.stderr(), "");
}
