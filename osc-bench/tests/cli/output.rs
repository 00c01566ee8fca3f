//! Sweeps, formats, plots and progress.

use std::fs;

use serde_json::json;

use crate::{BENCH, Job, column, number};

#[test]
fn without_a_size_it_sweeps_8_bytes_to_4_mib() {
    let sizes: Vec<_> = (3..=22).map(|shift| 1 << shift).collect();
    assert_eq!(column(&Job::bench("put-lat --seconds 0.001").json(), "size"), json!(sizes));
}

#[test]
fn the_figures_of_a_result_agree_with_each_other() {
    let rows = Job::bench("put-lat put-rate --size 4K --seconds 0.03").json();
    for row in &rows {
        let [min, ns, max] = ["min_ns", "ns_per_op", "max_ns"].map(|key| number(row, key));
        assert!(min <= ns && ns <= max, "{row}");
        assert!((number(row, "mops_per_s") * ns / 1e3 - 1.0).abs() < 1e-3, "{row}");
        assert!((number(row, "mb_per_s") * ns / 4096e3 - 1.0).abs() < 1e-3, "{row}");
    }
    let [p50, p99] = ["p50_ns", "p99_ns"].map(|key| number(&rows[0], key));
    assert!(0.0 < p50 && p50 <= p99, "{}", rows[0]);
    assert!(rows[1]["p50_ns"].is_null(), "overlapped puts have no latency: {}", rows[1]);
}

#[test]
fn csv_has_one_header_and_the_fields_of_json() {
    const ARGS: &str = "get-lat --size 8,1MiB --seconds 0.001";
    let csv = Job::bench(ARGS).words("--format csv").stdout();
    let mut lines: Vec<Vec<_>> = csv.lines().map(|line| line.split(',').collect()).collect();
    assert!(lines.len() == 3 && lines.iter().all(|line| line.len() == lines[0].len()), "{csv}");
    assert_eq!(lines[2][..3], ["get-lat", "1048576", "1"]);
    lines[0].sort_unstable();
    let rows = Job::bench(ARGS).json();
    assert_eq!(rows[0].as_object().unwrap().keys().collect::<Vec<_>>(), lines[0]);
}

#[test]
fn the_table_lines_up_and_nothing_else_is_printed() {
    let (out, err) = Job::bench("put-rate busy-target --size 8,4K --seconds 0.001").exits_with(0);
    let lines: Vec<_> = out.lines().collect();
    assert!(lines.len() == 5 && lines.iter().all(|line| line.len() == lines[0].len()), "{out}");
    assert!(lines[0].contains("ns/op") && lines[2].contains("4 KiB"), "{out}");
    assert_eq!(err, "");
}

#[test]
fn a_terminal_shows_progress() {
    let command = format!("'{BENCH}' put-lat --size 8,16,32 --seconds 0.01");
    let job = Job::of("script").words("--quiet --return --command").arg(command).arg("/dev/null");
    let screen = job.env("TERM", "xterm").stdout();
    assert!(screen.contains("0/3  put-lat of 8 B"), "{screen}");
}

/// The lines of the plot that `args` draws, on which each piece of text stands alone.
fn plot(name: &str, args: &str) -> Vec<String> {
    let path = format!("{}/{name}.svg", env!("CARGO_TARGET_TMPDIR"));
    fs::write(&path, "an older plot").unwrap();
    Job::bench(args).words("--seconds 0.001 --plot").arg(&path).stdout();
    let svg = fs::read_to_string(path).unwrap();
    assert!(svg.starts_with("<svg") && svg.trim_end().ends_with("</svg>"), "{svg}");
    svg.lines().map(str::to_owned).collect()
}

#[test]
fn a_sweep_plots_latency_bandwidth_and_rate() {
    let svg = plot("sweep", "put-rate get-lat --size 8,1K,64K");
    for text in ["Latency", "Bandwidth", "Rate", "put-rate", "get-lat", "get-lat, 8 B"] {
        assert!(svg.iter().any(|line| line == text), "no {text}");
    }
    let points = svg.iter().filter(|line| line.starts_with("<circle")).count();
    assert_eq!(points, 2 * (3 + 3 + 4), "two workloads: 3 sizes twice, and 4 thread counts");
}

#[test]
fn one_size_plots_only_the_rate() {
    let svg = plot("threads", "fadd-lat --threads 1,2,3");
    assert!(svg.iter().any(|line| line == "Rate") && svg.iter().all(|line| line != "Latency"));
}
