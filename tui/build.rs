//! Builds the PyTorch probe, a shared library, for `src/probe.rs` to embed.
//!
//! Stable Cargo cannot depend on another package's shared library, so this runs Cargo again.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() {
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("Cargo sets {name}"));
    let (target, out) = (variable("TARGET"), PathBuf::from(variable("OUT_DIR")));
    let workspace = Path::new(&variable("CARGO_MANIFEST_DIR")).join("..");
    // Beside the profiles' folders, so that Clippy and the tests share one probe.
    let builds = out.ancestors().nth(4).unwrap_or(&out).join("probe-build");

    let profile = if variable("PROFILE") == "debug" { "probe-dev" } else { "probe" };

    let mut cargo = Command::new(variable("CARGO"));
    cargo.args(["build", "--package=dltop-pytorch", "--profile", profile, "--target", &target]);
    cargo.arg("--target-dir").arg(&builds).current_dir(&workspace);
    // The outer build's flags and linter are not meant for a library that is loaded into Python.
    for name in ["CARGO_ENCODED_RUSTFLAGS", "RUSTFLAGS", "RUSTC_WORKSPACE_WRAPPER", "CLIPPY_ARGS"] {
        cargo.env_remove(name);
    }
    cargo.env("CARGO_BUILD_BUILD_DIR", &builds);
    assert!(cargo.status().expect("Cargo runs").success(), "the PyTorch probe did not build");

    let extension = if target.contains("apple") { "dylib" } else { "so" };
    let library =
        builds.join(target).join(profile).join("libdltop_pytorch").with_extension(extension);
    println!("cargo::rustc-env=DLTOP_PROBE={}", library.display());
    let rule = fs::read_to_string(library.with_extension("d")).expect("Cargo lists the sources");
    let sources = rule.split_once(": ").map_or("", |(_, sources)| sources).replace("\\ ", "\0");
    for source in sources.split_whitespace() {
        println!("cargo::rerun-if-changed={}", source.replace('\0', " "));
    }
    for manifest in [
        "Cargo.toml",
        "Cargo.lock",
        "profiler/cpython/Cargo.toml",
        "profiler/pytorch/Cargo.toml",
        "profiler/pytorch/core/Cargo.toml",
    ] {
        println!("cargo::rerun-if-changed={}", workspace.join(manifest).display());
    }
}
