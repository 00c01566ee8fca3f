//! Ranks whose launcher is killed get an error, and end.

use std::os::unix::process::parent_id;
use std::{env, fs};

use osc_core::{ErrorKind, World};
use osc_tests::{Launcher, rank};

use crate::process::{Process, meet};
use crate::verdicts::{assert_says, error_of, mortal_job, soon};

#[test]
fn ranks_outlive_their_launcher_only_to_get_an_error() {
    let launchers = [Launcher::OpenMpi, Launcher::OpenMpi5, Launcher::Mpich];
    for launcher in launchers.into_iter().filter(|launcher| launcher.is_installed()) {
        // The job's own folder goes when its launcher does.
        let folder = tempfile::tempdir().unwrap();
        let body = || {
            let world = World::init()?;
            let window = world.allocate::<u8>(1)?;
            meet("ready", 2);
            if rank() == 0 {
                Process::with_id(parent_id()).kill();
            }
            let error = error_of(window.wait_notify(0, 1, Some(2 * soon())));
            assert_says(&error, ErrorKind::Launcher, "has gone");
            let verdicts = std::path::PathBuf::from(env::var("VERDICTS")?);
            Ok(fs::write(verdicts.join(rank().to_string()), "")?)
        };
        let job = mortal_job(2).launcher(launcher).env("VERDICTS", folder.path());
        job.launch(body, |outcome| {
            outcome.ranks.iter().for_each(|rank| Process::with_id(rank.pid.unwrap()).wait());
            assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2, "the ranks with the error");
        });
    }
}
