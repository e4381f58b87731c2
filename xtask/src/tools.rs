//! The outside programs and the Python packages that tests and benchmarks need. Each is installed under
//! `target/` on first use.

use std::{
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::{repository, run};

/// Kubernetes' control plane.
pub const KUBERNETES: &[&str] = &["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];

/// Returns a folder that has these programs, in the versions that `install-tools` names.
pub fn install(programs: &[&str]) -> Result<PathBuf> {
    let folder = repository().join("target/tools");
    run(Command::new(repository().join("xtask/install-tools")).arg(&folder).args(programs))?;
    Ok(folder.join("bin"))
}

/// A value for `PATH` that has these folders ahead of the usual ones.
pub fn search_path(folders: &[PathBuf]) -> Result<OsString> {
    let usual = env::var_os("PATH").unwrap_or_default();
    Ok(env::join_paths(folders.iter().cloned().chain(env::split_paths(&usual)))?)
}

/// The interpreter of a virtual environment that has the pinned packages, and can import from `parity/`.
pub fn python() -> Result<Command> {
    let (environment, wanted) =
        (repository().join("target/python"), repository().join("xtask/requirements.txt"));
    let (python, installed) = (environment.join("bin/python"), environment.join("requirements.txt"));
    if fs::read(&installed).ok() != Some(fs::read(&wanted)?) {
        run(Command::new("python3").args(["-m", "venv", "--clear"]).arg(&environment))?;
        run(Command::new(&python).args(["-m", "pip", "install", "--quiet", "--requirement"]).arg(&wanted))?;
        fs::copy(wanted, installed)?;
    }
    let mut command = Command::new(python);
    command.env("PYTHONPATH", repository().join("parity")).env("PYTHONDONTWRITEBYTECODE", "1");
    Ok(command)
}

/// A Python script of the repository, which finds the programs of these folders on `PATH`.
pub fn python_script(script: impl AsRef<Path>, folders: &[PathBuf]) -> Result<Command> {
    let mut command = python()?;
    command.arg(repository().join(script)).env("PATH", search_path(folders)?);
    Ok(command)
}
