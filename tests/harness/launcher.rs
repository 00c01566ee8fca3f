//! The launchers, and how each is kept on loopback.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use crate::variables;

/// Runs the command after it in a network namespace that has loopback only.
const ISOLATE: [&str; 7] =
    ["unshare", "--map-root-user", "--net", "sh", "-c", r#"ip link set lo up && exec "$@""#, "sh"];

const SYSTEM_OPEN_MPI: &str = "/usr/bin/mpirun.openmpi";

static CAN_ISOLATE: LazyLock<bool> =
    LazyLock::new(|| command(ISOLATE).arg("true").output().is_ok_and(|run| run.status.success()));

static SYSTEM_OPEN_MPI_IS_4: LazyLock<bool> = LazyLock::new(|| {
    let version = command([SYSTEM_OPEN_MPI, "--version"]).output();
    version.is_ok_and(|run| String::from_utf8_lossy(&run.stdout).contains(") 4."))
});

/// What starts the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launcher {
    /// The system's Open MPI, over PMIx.
    OpenMpi,
    /// conda-forge's Open MPI 5, over PMIx.
    OpenMpi5,
    /// The system's MPICH, over PMI-1.
    Mpich,
    /// conda-forge's MPICH 5, over PMI-1.
    Mpich5,
    /// `srun --mpi=pmix`, on the cluster that `ci/launchers` starts.
    SlurmPmix,
    /// `srun --mpi=pmi2`, likewise.
    SlurmPmi2,
    /// [`osc_core::Spawner`], the one launcher that lets the others go on when a rank dies.
    Spawner,
    /// Nothing: the job's one rank is an ordinary process.
    None,
}

impl Launcher {
    /// Whether this machine has it. `ci/test` installs those from conda-forge only if it can.
    pub fn is_installed(self) -> bool {
        self.program().is_none_or(|program| program.exists())
    }

    pub(crate) fn by_default() -> Self {
        match variables::get::<String>(variables::LAUNCHER).as_deref() {
            None | Some("openmpi") => Self::OpenMpi,
            Some("openmpi5") => Self::OpenMpi5,
            Some("mpich") => Self::Mpich,
            Some("mpich5") => Self::Mpich5,
            Some("spawner") => Self::Spawner,
            Some(other) => panic!(
                "{}={other} is none of openmpi, openmpi5, mpich, mpich5 and spawner",
                variables::LAUNCHER
            ),
        }
    }

    fn program(self) -> Option<PathBuf> {
        let peers = variables::get("OSC_PEERS_DIR")
            .unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache/osc-peers"));
        match self {
            Self::OpenMpi => Some(SYSTEM_OPEN_MPI.into()),
            Self::OpenMpi5 => Some(peers.join("ompi5/bin/mpirun")),
            Self::Mpich => Some("/usr/bin/mpiexec.mpich".into()),
            Self::Mpich5 => Some(peers.join("mpich5/bin/mpiexec")),
            Self::SlurmPmix | Self::SlurmPmi2 => Some("/usr/bin/srun".into()),
            Self::Spawner | Self::None => None,
        }
    }

    /// The command, up to the program of the ranks, if the launcher is a program.
    pub(crate) fn mpirun(self, ranks: usize) -> Option<Command> {
        let program = self.program()?;
        assert!(program.exists(), "{} is missing: ci/test installs it", program.display());
        let options = match self {
            Self::Mpich | Self::Mpich5 => Some(["-iface", "lo"]),
            Self::SlurmPmix => Some(["--mpi", "pmix"]),
            Self::SlurmPmi2 => Some(["--mpi", "pmi2"]),
            _ => None,
        };
        if let Some(options) = options {
            // Without that cluster, `srun` would find whichever one this machine belongs to.
            let is_safe = options[0] != "--mpi" || env::var_os("OSC_HOSTS_DIR").is_some();
            assert!(is_safe, "this test runs only under ci/launchers");
            let mut command = Command::new(program);
            command.args(options).args(["-n", &ranks.to_string()]);
            return Some(command);
        }

        // Open MPI 5 refuses loopback on a machine that has another interface.
        let is_version_4 = self == Self::OpenMpi && *SYSTEM_OPEN_MPI_IS_4;
        let isolate = if !is_version_4 && *CAN_ISOLATE { &ISOLATE[..] } else { &[] };
        let mut command = command(isolate.iter().map(OsString::from).chain([program.into()]));
        if is_version_4 {
            // As variables, so that a job's own arguments override them.
            command.env("OMPI_MCA_oob_tcp_if_include", "lo");
            command.env("OMPI_MCA_odls_base_sigkill_timeout", "0");
        }
        command.env("OMPI_MCA_btl_tcp_if_include", "lo");
        command.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
        command.args(["-n", &ranks.to_string()]);
        Some(command)
    }
}

/// The command that a program and its arguments make.
pub(crate) fn command(words: impl IntoIterator<Item: Into<OsString>>) -> Command {
    let mut words = words.into_iter().map(Into::into);
    let mut command = Command::new(words.next().expect("a command has a program"));
    command.args(words);
    command
}
