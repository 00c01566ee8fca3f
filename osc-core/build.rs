//! Passes on where UCX is, if the dynamic loader would not find it: to this crate's tests as an
//! rpath, and to dependents' build scripts as `DEP_OSC_RPATH`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if let Ok(dir) = std::env::var("DEP_UCP_RPATH") {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{dir}");
        println!("cargo::metadata=rpath={dir}");
    }
}
