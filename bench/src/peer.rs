//! The one copy of Kubernetes and etcd that every benchmark measures against.

use std::{env, ffi::OsString, path::PathBuf, process::Command};

use anyhow::{Result, ensure};

const PROGRAMS: [&str; 7] = [
    "etcd",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kubelet",
    "kube-proxy",
    "kubectl",
];

/// A value for `PATH` that finds those programs first, in `chosen` or else in a copy under `target/`.
pub fn search_path(chosen: Option<PathBuf>) -> Result<OsString> {
    let folder = chosen.map_or_else(install, Ok)?;
    for program in PROGRAMS {
        ensure!(folder.join(program).is_file(), "{} has no {program}", folder.display());
    }
    let usual = env::var_os("PATH").unwrap_or_default();
    Ok(env::join_paths([folder].into_iter().chain(env::split_paths(&usual)))?)
}

fn install() -> Result<PathBuf> {
    let prefix = xtask::repository().join("target/kubernetes");
    xtask::run(Command::new(xtask::repository().join("bench/install-kubernetes")).arg(&prefix))?;
    Ok(prefix.join("bin"))
}
