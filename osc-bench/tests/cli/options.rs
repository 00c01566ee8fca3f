//! Bad input is refused with its cause, before any result.

use crate::Job;

#[test]
fn a_bad_command_line_is_refused_with_its_cause() {
    for (args, cause) in [
        ("put-rat", "similar value exists: 'put-rate'"),
        ("put-rate --sise 8", "unexpected argument '--sise'"),
        ("put-rate --size 4X", "such as 8, 4K or 1MiB"),
        ("put-rate --size 0", "from 1 B to 1 GiB, not 0 B"),
        ("put-rate --size 2G", "from 1 B to 1 GiB, not 2 GiB"),
        ("acc-rate --size 12", "a multiple of 8, not 12"),
        ("fadd-lat --size 16", "only a --size of 8 B, not 16 B"),
        ("hash-table --size 64 --threads 4", "from 128 B"),
        ("put-rate --threads 0", "0 is not in 1..=1024"),
        ("fence --threads 2", "fence runs on one thread, but --threads is 2"),
        ("put-rate --window mine", "allocate, create"),
        ("put-rate --format xml", "table, csv, json"),
        ("put-rate --seconds nan", "a number of seconds"),
        ("put-rate -n 0", "0 is not in 1..=4096"),
        ("put-rate --plot out.png", "must end in .svg"),
        ("fence --size 8 --plot out.svg", "several sizes or several thread counts"),
        ("--size 8", "<WORKLOAD>"),
        ("--window create info", "do not go with info"),
    ] {
        let (out, err) = Job::bench(args).exits_with(2);
        assert!(out.is_empty() && err.contains(cause), "{args}: {out}{err}");
    }
}

#[track_caller]
fn assert_refused_once(job: Job, cause: &str) {
    let (out, err) = job.exits_with(1);
    assert!(out.is_empty() && err.matches(cause).count() == 1, "{out}{err}");
}

#[test]
fn a_job_of_the_wrong_size_is_refused_once() {
    assert_refused_once(Job::bench("put-lat -n 1"), "put-lat needs 2 ranks, not 1");
    assert_refused_once(Job::mpirun(2, "gups -n 3"), "3 ranks, but the launcher started 2");
}

#[test]
fn a_plot_that_cannot_be_written_is_refused_before_the_sweep() {
    let path = format!("{}/no-such-folder/plot.svg", env!("CARGO_TARGET_TMPDIR"));
    let job = Job::bench("put-rate --plot").arg(&path);
    assert_refused_once(job, &format!("cannot write the plot to {path}"));
}

#[test]
fn a_bad_setting_of_the_library_fails_the_job_with_its_message() {
    let (_, err) = Job::bench("put-lat --size 8").env("OSC_PATH", "scenic").exits_with(1);
    assert!(err.contains("OSC_PATH") && err.contains("batched"), "{err}");
}
