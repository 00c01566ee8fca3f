"""Finds the MPI libraries that are installed, and builds the C programs against each."""

from __future__ import annotations

import os
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from jobs import TARGET_DIR

HERE = Path(__file__).resolve().parent
PREFIXES = Path(os.environ.get("OSC_PEERS_DIR", Path.home() / ".cache/osc-peers"))
BOTH = ("shm", "tcp")
COLLECTIVES = ("all-reduce", "all-to-all", "broadcast")


@dataclass(frozen=True)
class Library:
    name: str
    launcher: str
    compiler: tuple[str, ...]
    link: tuple[str, ...] = ()

    @property
    def is_open_mpi(self) -> bool:
        return self.name.startswith("ompi")

    def launch(self, ranks: int) -> list[str]:
        return [self.launcher, "-n", str(ranks), *(["--bind-to", "none"] if self.is_open_mpi else [])]

    def build(self, program: str) -> Path:
        sources = [HERE / f"{program}.c", *([] if program.endswith("_peer") else [HERE / "program.c"])]
        return compiled(TARGET_DIR / "peers" / self.name / program, sources, self.compiler, self.link)


def build_floor() -> Path:
    """The program that uses no library, with all of this processor's instructions as a library would."""
    return compiled(TARGET_DIR / "peers/floor", [HERE / "floor.c"], ("cc", "-march=native"), ())


def compiled(binary: Path, sources: list[Path], compiler: tuple[str, ...], link: tuple[str, ...]) -> Path:
    """`binary`, compiled if it is older than its sources."""
    newest = max(path.stat().st_mtime for path in [*sources, *HERE.glob("*.h")])
    if not binary.exists() or binary.stat().st_mtime < newest:
        binary.parent.mkdir(parents=True, exist_ok=True)
        flags = ["-O3", "-Wall", "-Wextra", "-Werror", "-pthread"]
        subprocess.run([*compiler, *flags, *sources, *link, "-o", binary], check=True)
    return binary


@dataclass(frozen=True)
class Peer:
    """A library with the settings that give it its best chance at some of the cells."""

    name: str
    library: Library
    transports: tuple[str, ...] = BOTH
    env: dict[str, str] = field(default_factory=dict)
    workloads: tuple[str, ...] = ()  # none named: all

    def runs(self, transport: str, workload: str) -> bool:
        return transport in self.transports and (not self.workloads or workload in self.workloads)


def installed() -> list[Library]:
    """Debian's libraries and those of `install-peers`; failing all, the `mpicc` on the path."""
    found = []
    for family, suffix, launcher in (("ompi", "openmpi", "mpirun"), ("mpich", "mpich", "mpiexec")):
        if shutil.which(f"mpicc.{suffix}"):
            found.append(on_path(f"mpicc.{suffix}", f"{launcher}.{suffix}"))
        prefix = PREFIXES / f"{family}5"
        if (prefix / "bin" / launcher).exists() and all(lib.name != prefix.name for lib in found):
            link = (f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-Wl,--allow-shlib-undefined", "-lmpi")
            compiler = ("cc", "-isystem", f"{prefix}/include")
            found.append(Library(prefix.name, str(prefix / "bin" / launcher), compiler, link))
    if not found and shutil.which("mpicc") and shutil.which("mpiexec"):
        found.append(on_path("mpicc", "mpiexec"))
    return found


def on_path(compiler: str, launcher: str) -> Library:
    """Names a library by the family and the major version that its header declares."""
    command = [compiler, "-E", "-dM", "-x", "c", "-"]
    defined = subprocess.run(command, input="#include <mpi.h>", text=True, capture_output=True, check=True)
    macros = {words[1]: words[-1] for words in map(str.split, defined.stdout.splitlines()) if len(words) > 2}
    name = "mpi"
    if "OMPI_MAJOR_VERSION" in macros:
        name = "ompi" + macros["OMPI_MAJOR_VERSION"]
    elif "MPICH_VERSION" in macros:
        name = "mpich" + macros["MPICH_VERSION"].strip('"').split(".")[0]
    return Library(name, launcher, (compiler,))


def peers(library: Library) -> list[Peer]:
    if not library.is_open_mpi:
        progress = {"MPIR_CVAR_ASYNC_PROGRESS": "1"}
        return [Peer(library.name, library), Peer(f"{library.name}/async", library, BOTH, progress, ("busy-target",))]

    def variant(label: str, transports: tuple[str, ...], only: tuple[str, ...] = (), **mca: str) -> Peer:
        env = {f"OMPI_MCA_{key}": value for key, value in mca.items()}
        return Peer(f"{library.name}/{label}", library, transports, env, only)

    ucx = {"osc": "ucx", "opal_common_ucx_tls": "any", "opal_common_ucx_devices": "any"}
    atomic = ("crowd", "fadd-lat", "cas-lat", "gups", "hash-table", "halo-notify", "histogram")
    # osc/rdma is no TCP peer: on one node it uses shared memory whatever the btl.
    variants = [
        variant("ucx", BOTH, (), **ucx),
        variant("ucx-amo", BOTH, atomic, osc_ucx_acc_single_intrinsic="true", **ucx),
        variant("sm", ("shm",), osc="sm"),
        variant("rdma", ("shm",), osc="rdma"),
        variant("rdma-amo", ("shm",), atomic, osc="rdma", osc_rdma_acc_single_intrinsic="true"),
    ]
    if library.name == "ompi4":  # batches small operations; single-threaded only, and gone from Open MPI 5
        variants.append(variant("pt2pt", ("tcp",), osc="pt2pt", pml="ob1", btl="self,tcp", btl_tcp_if_include="lo"))
    else:
        two_sided = (*COLLECTIVES, "histogram", "index-gather", "bfs", "kmer", "matmul")
        sockets = {"pml": "ob1", "btl": "self,tcp", "btl_tcp_if_include": "lo", "coll": "^sm,xhc,han"}
        variants.append(variant("ob1", ("tcp",), two_sided, **ucx, **sockets))
    return variants
