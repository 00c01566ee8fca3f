//! Finds UCX, through `UCX_DIR` or else pkg-config, and generates the bindings from its headers.
//!
//! Dependents' build scripts get `DEP_UCP_VERSION` and, where the dynamic loader would not find
//! this UCX by itself, `DEP_UCP_RPATH`.

use std::path::{Path, PathBuf};
use std::{env, fs, os};

use anyhow::{Context, Result, anyhow, ensure};

const OLDEST: (u32, u32) = (1, 13);
const LIBRARIES: [&str; 3] = ["ucp", "ucs", "ucm"];
const HEADERS: &str =
    "#include <ucp/api/ucp.h>\n#include <ucm/api/ucm.h>\n#include <ucs/debug/debug.h>";
const INSTALL_UCX: &str = "install the package libucx-dev (Debian, Ubuntu), ucx-devel (Fedora, \
    RHEL) or ucx (conda-forge), or set UCX_DIR to the prefix that holds include/ucp and lib/libucp.so";

struct Installation {
    include: PathBuf,
    lib: PathBuf,
}

fn main() -> Result<()> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let ucx = find()?;
    let (major, minor) = version(&ucx.include)?;
    ensure!(
        (major, minor) >= OLDEST,
        "UCX {major}.{minor} in {} is older than {}.{}: {INSTALL_UCX}",
        ucx.lib.display(),
        OLDEST.0,
        OLDEST.1
    );
    println!("cargo::metadata=version={major}.{minor}");
    link(&ucx.lib, &out)?;
    generate(&ucx.include, &out)
}

fn find() -> Result<Installation> {
    println!("cargo::rerun-if-env-changed=UCX_DIR");
    if let Some(prefix) = env::var_os("UCX_DIR").filter(|dir| !dir.is_empty()).map(PathBuf::from) {
        let mut folders = ["lib", "lib64"].into_iter().map(|lib| prefix.join(lib));
        let lib = folders.find(|lib| lib.join("libucp.so").exists()).with_context(|| {
            format!("UCX_DIR={} has no lib/libucp.so: {INSTALL_UCX}", prefix.display())
        })?;
        return Ok(Installation { include: prefix.join("include"), lib });
    }
    let variable = |name| {
        pkg_config::get_variable("ucx", name).map(PathBuf::from).map_err(|error| match error {
            pkg_config::Error::Command { .. } => {
                anyhow!("pkg-config did not run: install the package pkg-config, or set UCX_DIR")
            }
            _ => anyhow!("pkg-config does not know UCX: {INSTALL_UCX}"),
        })
    };
    Ok(Installation { include: variable("includedir")?, lib: variable("libdir")? })
}

fn version(include: &Path) -> Result<(u32, u32)> {
    let path = include.join("ucp/api/ucp_version.h");
    println!("cargo::rerun-if-changed={}", path.display());
    let header = fs::read_to_string(&path)
        .with_context(|| format!("cannot read {}: {INSTALL_UCX}", path.display()))?;
    let number = |name: &str| {
        let value = header.lines().find_map(|line| line.strip_prefix(&format!("#define {name}")));
        value
            .and_then(|value| value.trim().parse().ok())
            .with_context(|| format!("{} does not define {name}", path.display()))
    };
    Ok((number("UCP_API_MAJOR")?, number("UCP_API_MINOR")?))
}

fn link(lib: &Path, out: &Path) -> Result<()> {
    for name in LIBRARIES {
        println!("cargo::rustc-link-lib={name}");
    }
    if ["/usr/lib", "/usr/lib64", "/lib", "/lib64"].iter().any(|system| lib.starts_with(system)) {
        return Ok(());
    }
    // Search a folder of links instead of the prefix: the prefix may hold other libraries that
    // would shadow the system's, and `cargo run` tells the loader about folders under target/.
    let links = out.join("lib");
    if links.exists() {
        fs::remove_dir_all(&links)?;
    }
    fs::create_dir(&links)?;
    for entry in fs::read_dir(lib)? {
        let name = entry?.file_name();
        // Each of UCX's libraries looks for the others, and for its modules, beside its own link.
        let parts = ["libucp.", "libucs.", "libuct.", "libucm.", "ucx"];
        if parts.iter().any(|part| name.to_string_lossy().starts_with(part)) {
            os::unix::fs::symlink(lib.join(&name), links.join(&name))?;
        }
    }
    println!("cargo::rustc-link-search=native={}", links.display());
    println!("cargo::rustc-link-arg=-Wl,-rpath,{}", lib.display());
    println!("cargo::metadata=rpath={}", lib.display());
    Ok(())
}

fn generate(include: &Path, out: &Path) -> Result<()> {
    println!("cargo::rerun-if-env-changed=LIBCLANG_PATH");
    clang_sys::load().map_err(|why| {
        anyhow!(
            "libclang is needed to read UCX's headers: install the package libclang-dev (Debian, \
             Ubuntu) or clang-devel (Fedora, RHEL), or set LIBCLANG_PATH ({why})"
        )
    })?;
    bindgen::builder()
        .header_contents("ucx.h", HEADERS)
        .clang_arg(format!("-I{}", include.display()))
        .allowlist_item("(ucp|UCP)_.*|ucs_status_string|ucs_debug_disable_signal|ucm_vm_munmap")
        // UCX returns values that its enums do not name, so none may become a Rust enum.
        .default_enum_style(bindgen::EnumVariation::NewType { is_bitfield: true, is_global: false })
        .use_core()
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .generate()
        .context("bindgen could not read UCX's headers")?
        .write_to_file(out.join("ucp.rs"))?;
    Ok(())
}
