//! `flyball backup` and `flyball restore`. The API server's program makes and reads the file.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use flyball_api::{ApiError, proto::BackupRequest};
use flyball_credentials::files::AtomicFile;
use flyball_daemon::flags::RestoreArgs;
use serde::Deserialize;

use crate::{
    connection::ClusterArgs,
    launcher::{self, DEFAULT_FOLDER, Folder, Overrides, arguments},
    machine::Machine,
    terminal,
};

#[derive(clap::Args)]
pub struct Backup {
    /// The file to write. Whoever can read it controls the cluster
    file: PathBuf,

    /// Replace the file if it exists
    #[arg(long)]
    force: bool,

    /// Leave out the keys to the Secrets, which a restore will then need
    #[arg(long)]
    without_encryption_keys: bool,

    #[command(flatten)]
    cluster: ClusterArgs,
}

impl Backup {
    pub async fn run(self) -> Result<()> {
        let file = self.file.display();
        if let Ok(existing) = self.file.symlink_metadata() {
            ensure!(existing.is_file(), "{file} is not a regular file");
            ensure!(self.force, "{file} exists; choose another name, or replace it with --force");
        }
        let (_, client) = self.cluster.connect()?;
        let request = BackupRequest { without_encryption_keys: self.without_encryption_keys };
        let download = async {
            let mut chunks = client.cluster().backup(request).await.map_err(ApiError::from)?.into_inner();
            let (mut draft, mut bytes) = (AtomicFile::new(&self.file)?, 0);
            while let Some(chunk) = chunks.message().await.map_err(ApiError::from)? {
                draft.append(&chunk.data)?;
                bytes += chunk.data.len();
            }
            anyhow::Ok((draft, bytes))
        };
        let (draft, bytes) =
            launcher::unless_interrupted(download).await.context("cannot take the backup")?;
        if self.force { draft.replace() } else { draft.create() }?;
        terminal::say(format_args!("Saved the cluster and its keys in {file} ({bytes} bytes)."))
    }
}

#[derive(clap::Args)]
pub struct Restore {
    #[command(flatten)]
    args: RestoreArgs,

    /// The state folder of a local cluster [default: .flyball, unless only an installed cluster is here]
    #[arg(long)]
    dir: Option<PathBuf>,

    /// Restore the cluster that `flyball init` installed under this folder, usually /
    #[arg(long, value_name = "DIR", conflicts_with_all = ["dir", "Overrides"])]
    root: Option<PathBuf>,

    #[command(
        flatten,
        next_help_heading = "For a local cluster, as for `up`, but by default as in the backup"
    )]
    overrides: Overrides,
}

impl Restore {
    pub async fn run(self) -> Result<()> {
        let RestoreArgs { file, force, encryption_keys } = &self.args;
        let backup = BackupFile::check(file, encryption_keys.as_deref(), *force).await?;
        let machine = match (&self.root, &self.dir) {
            (Some(root), _) => Some(Machine::at(root)?),
            (None, None) if self.overrides == Overrides::default() => {
                Machine::installed_unless_local_cluster()
            }
            _ => None,
        };
        let next = match machine {
            Some(machine) => {
                machine.restore(&backup).await.map(|()| "`systemctl start flyball.target`".to_owned())?
            }
            None => {
                let folder = Folder::at(self.dir.as_deref().unwrap_or(DEFAULT_FOLDER.as_ref()))?;
                launcher::restore(&folder, self.overrides, &backup).await?;
                format!("`flyball up --dir {folder}`")
            }
        };
        let Summary { objects, taken, .. } = &backup.summary;
        terminal::say(format_args!(
            "Restored {objects} objects, as they were at {taken}. {next} starts the cluster."
        ))
    }
}

/// A backup whose integrity has been checked.
pub struct BackupFile {
    pub summary: Summary,
    /// For `flyball-apiserver`, except for those that say where the keys and the data should go.
    pub arguments: Vec<OsString>,
}

/// What `flyball-apiserver inspect` prints.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    taken: String,
    objects: usize,
    pub nodes: usize,
    pub runtime: Option<String>,
    pub service_range: String,
    holds_encryption_keys: bool,
}

impl BackupFile {
    pub async fn check(file: &Path, encryption_keys: Option<&Path>, may_replace: bool) -> Result<Self> {
        // So that no name can pass for a flag.
        let file = std::path::absolute(file).with_context(|| format!("cannot use {file:?}"))?;
        let summary: Summary =
            serde_json::from_str(&launcher::apiserver(arguments!["inspect", &file], []).await?)?;
        let mut arguments = arguments!["restore", &file];
        match encryption_keys {
            Some(keys) => arguments.extend(arguments!["--encryption-keys", std::path::absolute(keys)?]),
            None if summary.holds_encryption_keys => {}
            None => bail!(
                "{} was taken without the encryption keys; name their file with --encryption-keys",
                file.display()
            ),
        }
        arguments.extend(may_replace.then(|| OsString::from("--force")));
        Ok(Self { summary, arguments })
    }
}
