//! The build script of the control plane's daemons, whose idle memory is mostly their own file. It has the
//! linker make that smaller, in each way that this machine's linker and C library support.

use std::{env, error::Error, fs, path::PathBuf, process::Command};

/// Folds identical functions, and packs the table that the loader reads at every start.
const SIZE_FLAGS: [&str; 2] = ["-Wl,--icf=all", "-Wl,-z,pack-relative-relocs"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../daemon/link.rs");
    if env::var("PROFILE")? != "release" || env::var("HOST")? != env::var("TARGET")? {
        return Ok(());
    }
    let trial = PathBuf::from(env::var("OUT_DIR")?).join("trial");
    let source = trial.with_extension("rs");
    fs::write(&source, "fn main() {}")?;
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS")?;
    let linker = env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}"));
    for flag in SIZE_FLAGS {
        let mut rustc = Command::new(env::var("RUSTC")?);
        rustc.args(flags.split_terminator('\x1f')).args(&linker).arg(format!("-Clink-arg={flag}"));
        let is_linked = rustc.arg(&source).arg("-o").arg(&trial).output()?.status.success();
        if is_linked && Command::new(&trial).output()?.status.success() {
            println!("cargo::rustc-link-arg-bins={flag}");
        }
    }
    Ok(())
}
