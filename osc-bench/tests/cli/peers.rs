//! The scripts in `peers/`, and through them the C programs.

use crate::{BENCH, Job};

fn script(name: &str, words: &str) -> Job {
    let path = format!("{}/peers/{name}", env!("CARGO_MANIFEST_DIR"));
    Job::of(&path).words(words).arg("--bench").arg(BENCH)
}

/// The cells of a Markdown table's rows, below its header.
fn rows(markdown: &str) -> Vec<Vec<&str>> {
    let lines = markdown.lines().filter(|line| line.starts_with('|')).skip(2);
    lines.map(|line| line.trim_matches('|').split('|').map(str::trim).collect()).collect()
}

#[test]
fn compare_times_osc_and_each_c_program() {
    let cells = "tcp/fence/ shm/gups/ shm/hash-table/ shm/halo/ shm/halo-notify/";
    let table = script("compare", &format!("--quick --seconds 0.01 {cells}")).stdout();
    let rows = rows(&table);
    let workloads: Vec<_> = rows.iter().map(|row| row[1]).collect();
    assert_eq!(workloads, ["fence", "gups", "hash-table", "halo", "halo-notify"]);
    let floor = rows[0][10].replace(',', "").parse::<f64>().expect(&table);
    assert!(floor > 0.0, "{table}");
    for row in rows {
        let figure = |at: usize| row[at].replace([',', 'x'], "").parse::<f64>().expect(&table);
        let (osc, mpi, speed_up) = (figure(5), figure(6), figure(8));
        assert!((speed_up * osc / mpi - 1.0).abs() < 0.02, "{table}");
    }
}

#[test]
#[ignore = "it takes a minute"]
fn every_method_of_the_irregular_programs_in_c_gives_the_right_answer() {
    let cells = "shm/histogram/ shm/index-gather/ shm/bfs/ shm/kmer/ shm/matmul/ shm/all-reduce/8/ shm/all-to-all/8/ shm/broadcast/8/";
    let (table, times) =
        script("compare", &format!("--quick --verbose --seconds 0.01 {cells}")).exits_with(0);
    assert!(rows(&table).len() == 8 && !table.contains("none finished"), "{table}");
    assert!(!times.contains("wrong") && !times.contains("failed"), "{times}");
}

#[test]
fn the_scripts_refuse_a_filter_that_matches_nothing() {
    for (name, cause) in [("compare", "no cell of targets.csv"), ("scaling", "no table nothing")] {
        let (_, err) = script(name, "nothing").exits_with(2);
        assert!(err.contains(cause), "{err}");
    }
}
