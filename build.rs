//! Hands the version and the folder of the UCX that `osc-ucx-sys` found to the tests and examples.

use std::env;

use anyhow::{Context, Result};

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let version = env::var("DEP_UCP_VERSION").context("osc-ucx-sys reported no UCX version")?;
    println!("cargo::rustc-env=OSC_UCX_VERSION={version}");
    if let Ok(dir) = env::var("DEP_UCP_RPATH") {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{dir}");
    }
    Ok(())
}
