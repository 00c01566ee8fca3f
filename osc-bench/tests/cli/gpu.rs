//! `--memory`, on the stand-in drivers. Only the checks of the data mean anything there.

use crate::Job;

#[cfg(feature = "device")]
#[path = "../../../tests/device/stand_ins.rs"]
mod stand_ins;

#[test]
#[cfg(feature = "device")]
fn every_workload_that_takes_gpu_memory_moves_the_right_data() {
    stand_ins::build(concat!(env!("CARGO_MANIFEST_DIR"), "/..").as_ref());
    for (memory, transport) in [("cuda", "shm"), ("rocm", "tcp")] {
        let job = Job::bench("--seconds 0.001 --memory").arg(memory).over(transport);
        let rows = job.env("LD_LIBRARY_PATH", stand_ins::folder(memory).to_str().unwrap()).json();
        assert_eq!(rows.len(), 13);
        assert!(rows.iter().all(|row| row["memory"] == memory && row["verified"] == true));
    }
}

#[test]
fn gpu_memory_is_refused_where_it_cannot_be_used() {
    for (args, cause) in [
        ("fence --memory cuda", "fence runs on host memory, but --memory is cuda"),
        ("put-lat --memory rocm --window create", "--window is for host memory"),
    ] {
        let cause = if cfg!(feature = "device") { cause } else { "--features device" };
        let (out, err) = Job::bench(args).exits_with(2);
        assert!(out.is_empty() && err.contains(cause), "{args}: {out}{err}");
    }
}
