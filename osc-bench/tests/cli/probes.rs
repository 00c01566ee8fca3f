//! info, idle, startup and memory.

use serde_json::json;

use crate::{Job, column, number};

#[test]
fn info_names_the_version_the_launcher_and_the_path_to_each_peer() {
    let rows = Job::bench("info -n 3").json();
    assert_eq!(column(&rows, "transport"), json!(["self", "shm", "shm"]));
    assert_eq!(column(&rows, "allocate_path"), json!(["direct", "direct", "direct"]));
    assert_eq!(rows[0]["ucx"], osc_core::ucx_version());

    let launched = Job::mpirun(2, "info").over("tcp").json();
    assert_eq!(column(&launched, "transport"), json!(["self", "tcp"]));
    assert_eq!(launched[1]["allocate_path"], "batched");
    assert_ne!(launched[0]["launcher"], rows[0]["launcher"]);

    let table = Job::bench("info").over("tcp").stdout();
    let transports = table.lines().find(|line| line.starts_with("transports"));
    assert!(table.contains(&osc_core::ucx_version()), "{table}");
    assert!(transports.is_some_and(|line| line.contains("tcp")), "{table}");
}

#[test]
fn idle_measures_a_sleeping_and_a_waiting_rank() {
    let rows = Job::bench("idle --seconds 0.05").json();
    assert_eq!(column(&rows, "state"), json!(["sleeping", "barrier"]));
    assert!(rows.iter().all(|row| number(row, "cpu_percent") > 0.0), "{rows:?}");
}

#[test]
fn startup_times_init_and_finalize() {
    let rows = Job::bench("startup").json();
    assert_eq!(rows.len(), 1);
    assert!(number(&rows[0], "init_ms") > 0.0 && number(&rows[0], "finalize_ms") > 0.0);
}

#[test]
fn memory_is_reported_for_no_peer_one_and_all() {
    let rows = Job::bench("memory -n 4 --threads 2").over("tcp").json();
    assert_eq!(column(&rows, "pairs"), json!([0, 2, 6]));
    let [before, after] = [0, 2].map(|stage| number(&rows[stage], "rss_mib"));
    assert!(0.0 < before && before < after, "{rows:?}");
}
