//! The output that programs read. A release may add fields at the end, and changes none of these.

use serde_json::Value;

use crate::Job;

/// Each command, and its fields in order with the type of each: text, number or boolean.
const RECORDS: [(&str, &str); 5] = [
    (
        "put-lat --size 8 --seconds 0.006",
        "workload:t size:n threads:n ranks:n window:t memory:t transport:t path:t ns_per_op:n \
         min_ns:n max_ns:n spread_percent:n p50_ns:n p99_ns:n ops_per_sample:n mops_per_s:n \
         mb_per_s:n verified:b",
    ),
    ("info", "ucx:t launcher:t transports:t peer:n transport:t allocate_path:t create_path:t"),
    ("idle --seconds 0.01", "state:t ranks:n transport:t cpu_percent:n"),
    ("startup", "ranks:n init_ms:n finalize_ms:n"),
    ("memory", "ranks:n threads:n transport:t path:t pairs:n rss_mib:n pss_mib:n"),
];

#[test]
fn json_and_csv_keep_the_released_fields() {
    for (command, fields) in RECORDS {
        let fields: Vec<_> = fields.split(' ').filter_map(|it| it.split_once(':')).collect();
        let row = &Job::bench(command).json()[0];
        for &(name, kind) in &fields {
            let found = match row[name] {
                Value::String(_) => "t",
                Value::Number(_) => "n",
                Value::Bool(_) => "b",
                _ => "none",
            };
            assert_eq!(found, kind, "the type of {name} in {row}");
        }
        let csv = Job::bench(command).words("--format csv").stdout();
        let header = csv.lines().next().unwrap().split(',').take(fields.len());
        assert!(header.eq(fields.iter().map(|field| field.0)), "{csv}");
    }
}

#[test]
fn the_line_of_statistics_keeps_the_released_fields() {
    const COUNTS: &str =
        "workers direct batched native batches kernel_copies thread_lookups hatch_batches";
    let (_, lines) = Job::bench("info -n 1").env("OSC_STATS", "1").exits_with(0);
    let line = lines.strip_prefix("osc: rank=0 transports=self/").expect(&lines);
    let mut fields = line.split_whitespace().skip(1).map(|it| it.split_once('=').expect(line));
    for name in COUNTS.split(' ') {
        let found = fields.next().map(|(name, value)| (name, value.parse::<u64>().is_ok()));
        assert_eq!(found, Some((name, true)), "{line}");
    }
    assert_eq!(lines.lines().count(), 1);
}
