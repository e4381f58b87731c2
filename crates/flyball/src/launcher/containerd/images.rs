//! Images that reach the local cluster without a registry.

use std::{
    env,
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use ring::digest::{SHA256, digest};
use serde_json::json;
use tokio::process::Command;

use super::{DAEMON, find, output_of, socket};
use crate::{
    launcher::{DEFAULT_FOLDER, Folder, Process},
    terminal,
};

pub const SANDBOX: &str = "localhost/flyball/sandbox:1";
/// To try things out with.
const SHELL: &str = "localhost/flyball/busybox:1";
/// The shell also reaps the orphans of a pod that shares its processes.
const PAUSE_SCRIPT: &str = "while true; do sleep 2147483647 & wait; done";

#[derive(clap::Args)]
pub struct Load {
    /// An OCI archive, or what `docker save` writes; `-` reads standard input
    archive: PathBuf,

    /// The state folder
    #[arg(long, default_value = DEFAULT_FOLDER)]
    dir: PathBuf,
}

impl Load {
    pub async fn run(self) -> Result<()> {
        let folder = Folder::at(&self.dir)?;
        let is_up = Process::find(&folder, DAEMON).await?.is_some();
        ensure!(is_up, "no cluster with --runtime cri is up in {folder}");
        let said = import(&self.archive).await?;
        ensure!(!said.is_empty(), "the archive names no image: save it by its name, not by its id");
        said.lines().try_for_each(terminal::say)
    }
}

/// Makes images of the machine's busybox, as an archive in the format of `docker save`.
pub async fn load_own_images() -> Result<()> {
    let work = tempfile::tempdir()?;
    let path = |name: &str| work.path().join(name);
    lay_out_busybox(&path("root")).await?;
    pack(&path("root"), &path("layer.tar"), &["."]).await?;
    let hash = digest(&SHA256, &fs::read(path("layer.tar"))?);
    let layer = format!("sha256:{:02x}", hash.as_ref().iter().format(""));
    let mut manifest = Vec::new();
    for (name, file, command) in
        [(SANDBOX, "sandbox", json!(["sh", "-c", PAUSE_SCRIPT])), (SHELL, "shell", json!(["sh"]))]
    {
        let config = json!({
            "architecture": env::consts::ARCH.replace("x86_64", "amd64").replace("aarch64", "arm64"),
            "os": "linux",
            "config": {"Env": ["PATH=/bin"], "Cmd": command},
            "rootfs": {"type": "layers", "diff_ids": [layer]},
        });
        fs::write(path(file), config.to_string())?;
        manifest.push(json!({"Config": file, "RepoTags": [name], "Layers": ["layer.tar"]}));
    }
    fs::write(path("manifest.json"), json!(manifest).to_string())?;
    pack(work.path(), &path("images.tar"), &["manifest.json", "sandbox", "shell", "layer.tar"]).await?;
    import(&path("images.tar")).await.map(drop).context("cannot load the sandbox image")
}

async fn lay_out_busybox(root: &Path) -> Result<()> {
    for (folder, mode) in [("", 0o755), ("bin", 0o755), ("etc", 0o755), ("tmp", 0o1777)] {
        fs::create_dir_all(root.join(folder))?;
        fs::set_permissions(root.join(folder), Permissions::from_mode(mode))?;
    }
    let busybox = find("busybox").context("busybox is not on PATH")?;
    fs::copy(&busybox, root.join("bin/busybox"))?;
    let applets =
        output_of(Command::new(busybox).arg("chroot").arg(root).args(["/bin/busybox", "--list"])).await;
    let applets = applets.context("busybox does not run without libraries: install busybox-static")?;
    let mut applets = applets.lines().filter(|&applet| applet != "busybox");
    Ok(applets.try_for_each(|applet| symlink("busybox", root.join("bin").join(applet)))?)
}

/// The same files always make the same bytes, and so the same image.
async fn pack(folder: &Path, archive: &Path, names: &[&str]) -> Result<()> {
    let mut tar = Command::new("tar");
    tar.current_dir(folder)
        .args(["--sort=name", "--mtime=@0", "--create", "--file"])
        .arg(archive)
        .args(names);
    output_of(&mut tar).await.map(drop)
}

async fn import(archive: &Path) -> Result<String> {
    let mut ctr = Command::new("ctr");
    ctr.arg("--address").arg(socket()).args(["--namespace", "k8s.io", "images", "import", "--"]).arg(archive);
    output_of(&mut ctr).await
}
