//! The programs in `examples/`.

use osc_tests::{Job, Launcher, Transport};

fn run(job: Job, main: fn() -> anyhow::Result<()>, expected: &str) {
    job.launch(main, |outcome| {
        outcome.assert_success();
        assert!(outcome.stdout().contains(expected));
    });
}

fn on_two_nodes() -> Job {
    Job::new(4).transports([Transport::Mixed])
}

#[path = "../../examples/bfs.rs"]
mod bfs;
#[path = "../../examples/fence.rs"]
mod fence;
#[path = "../../examples/hello.rs"]
mod hello;
#[path = "../../examples/histogram.rs"]
mod histogram;
#[path = "../../examples/lock.rs"]
mod lock;
#[path = "../../examples/notify.rs"]
mod notify;
#[path = "../../examples/post_start.rs"]
mod post_start;
#[path = "../../examples/requests.rs"]
mod requests;
#[path = "../../examples/spawn.rs"]
mod spawn;
#[path = "../../examples/threads.rs"]
mod threads;
#[path = "../../examples/tokio.rs"]
mod tokio;

#[test]
fn the_examples_print_the_right_results_under_a_launcher() {
    run(on_two_nodes(), fence::main, "the heat is still 100.000");
    run(on_two_nodes(), lock::main, "the log has 4 entries: [0, 1, 4, 9]");
    run(on_two_nodes(), notify::main, "the token made 400 hops");
    run(on_two_nodes(), post_start::main, "rank 0 has the value of rank 1");
    run(on_two_nodes(), requests::main, "the blocks add up to 6000");
    run(on_two_nodes(), threads::main, "the histogram counts 16000 samples");
}

#[test]
fn the_examples_of_irregular_programs_do_too() {
    run(on_two_nodes(), histogram::main, "rank 3 sees 400000 samples in all");
    run(on_two_nodes(), bfs::main, "40000 vertices are within 398 steps");
    run(on_two_nodes(), tokio::main, "the squares add up to 332833500");
}

#[test]
fn an_example_spawns_its_own_ranks() {
    run(Job::new(1).launcher(Launcher::None), spawn::main, "4 ranks drew the tickets [0, 1, 2, 3]");
}

#[test]
fn the_first_example_of_the_readme_runs_under_a_launcher() {
    let (_summary, code) = include_str!("../../examples/hello.rs").split_once("\n\n").unwrap();
    let code = code.replace("/// Runs on every rank.\npub fn main", "fn main");
    let first = include_str!("../../README.md").split("```rust\n").nth(1).unwrap();
    assert!(first.starts_with(&format!("{code}```")), "README.md differs from examples/hello.rs");
    run(on_two_nodes(), || Ok(hello::main()?), "of 4 drew ticket 3");
}
