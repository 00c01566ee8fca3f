//! Every workload gives the right answer, on both transports and both flavours of window.

use serde_json::json;

use crate::{Job, column, number};

const SIZED: &str = "put-rate get-rate acc-rate put-lat get-lat notify-lat lock-put fence pscw";
const THREADED: &str = "put-rate get-rate acc-rate put-lat get-lat fadd-lat cas-lat";
const PROGRAMS: &str = "gups hash-table halo halo-notify";
const ALLOCATED: [(&str, &str); 2] = [("shm", "allocate"), ("tcp", "allocate")];

#[track_caller]
fn assert_verified(args: &str, results: usize) {
    assert_verified_on(
        args,
        results,
        &[("shm", "allocate"), ("shm", "create"), ("tcp", "allocate")],
    );
}

#[track_caller]
fn assert_verified_on(args: &str, results: usize, settings: &[(&str, &str)]) {
    for &(transport, window) in settings {
        let job = Job::bench(&format!("{args} --window {window} --seconds 0.006"));
        let rows = job.over(transport).json();
        assert_eq!(rows.len(), results, "{args}");
        for row in &rows {
            let seen = json!([row["verified"], row["transport"], row["window"]]);
            assert_eq!(seen, json!([true, transport, window]), "{row}");
            assert!(number(row, "ns_per_op") > 0.0, "{row}");
        }
    }
}

#[test]
fn the_summary_verifies_every_workload_that_the_help_lists() {
    assert_verified_on("", 30, &ALLOCATED);
    assert_verified_on("", 21, &[("shm", "create")]);
    let (help, rows) = (Job::bench("--help").stdout(), Job::bench("--seconds 0.001").json());
    let (_, listed) = help.split_once("Possible values:").unwrap();
    let names = listed.lines().skip(1).map_while(|line| line.trim().strip_prefix("- "));
    let names: Vec<_> = names.map(|line| line.split_once(':').unwrap().0).collect();
    let mut ran: Vec<_> = rows.iter().map(|row| row["workload"].as_str().unwrap()).collect();
    ran.dedup();
    assert_eq!(ran, names);
}

#[test]
fn medium_and_large_transfers_verify() {
    assert_verified(&format!("{SIZED} busy-target --size 4104,300K"), 20);
}

#[test]
fn sizes_that_are_no_whole_words_verify() {
    assert_verified("put-rate get-rate notify-lat --size 1,13", 6);
}

#[test]
fn each_of_several_threads_verifies_its_lane() {
    assert_verified(&format!("{THREADED} --size 8 --threads 3"), 7);
}

#[test]
fn ranks_beyond_the_pair_stand_by() {
    assert_verified(&format!("{SIZED} busy-target fadd-lat win-create --size 8 -n 3"), 12);
}

#[test]
fn programs_verify_on_any_number_of_ranks_and_threads() {
    for ranks in [3, 4] {
        assert_verified(&format!("{PROGRAMS} --size 208 --threads 1,3 -n {ranks}"), 8);
    }
    let rows = Job::bench(&format!("{PROGRAMS} --size 64 --threads 2 -n 1 --seconds 0.006")).json();
    assert_eq!(column(&rows, "verified"), json!([true, true, true, true]));
}

#[test]
fn irregular_programs_and_collectives_verify_on_any_number_of_ranks() {
    assert_verified_on("histogram index-gather --size 208 --threads 1,3 -n 3", 4, &ALLOCATED);
    assert_verified_on("bfs kmer matmul --size 2,131 -n 3", 6, &ALLOCATED);
    assert_verified_on("all-reduce all-to-all broadcast --size 8,200K -n 3", 6, &ALLOCATED);
    let (_, refusal) = Job::bench("kmer --window create").exits_with(2);
    assert!(refusal.contains("kmer has no window of the program's own"), "{refusal}");
}

#[test]
fn a_forced_path_is_the_one_reported() {
    for path in ["batched", "native"] {
        let job = Job::bench("put-rate get-lat --size 8 --seconds 0.006").env("OSC_PATH", path);
        assert_eq!(column(&job.json(), "path"), json!([path, path]));
    }
}

#[test]
fn atomics_and_layouts_are_reported_as_batched_where_puts_are_native() {
    let paths = |args: &str| {
        let job = Job::bench(args).words("--seconds 0.006").env("OSC_PATH", "native");
        column(&job.json(), "path")
    };
    assert_eq!(paths("acc-rate fadd-lat cas-lat gups halo --size 8"), json!(vec!["batched"; 5]));
    assert_eq!(paths("hash-table halo --size 64 -n 4"), json!(vec!["native+batched"; 2]));
}

#[test]
fn under_a_launcher_it_uses_the_launchers_ranks_and_prints_once() {
    let rows = Job::mpirun(3, "gups --size 4K --seconds 0.006").json();
    assert_eq!([column(&rows, "ranks"), column(&rows, "verified")], [json!([3]), json!([true])]);
}
