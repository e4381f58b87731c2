//! The subcommands that read a backup.

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use flyball_api::{Revision, kinds::Node};
use flyball_credentials::files;
use flyball_daemon::flags::RestoreArgs;
use flyball_store::{Existing, RestoreError};
use jiff::Timestamp;
use serde_json::json;
use tracing::info;

use crate::{
    Stored,
    backup::{Backup, Header},
    encryption::{Keyring, is_secret},
    layout,
    pki::{ENCRYPTION_KEYS, Pki},
    registry::NODES,
    revocation::{Revocation, Revocations},
    storage::StoreOptions,
};

#[derive(Debug, clap::Args)]
pub struct Inspect {
    /// A file from `flyball backup`
    file: PathBuf,
}

impl Inspect {
    pub fn run(self) -> anyhow::Result<()> {
        let Backup { header: Header { taken, revision, service_range, keys }, entries } = load(&self.file)?;
        let objects = entries.iter().filter_map(|(key, value)| Some((layout::parse_object(key)?, value)));
        let nodes = objects.clone().filter(|((resource, _), _)| *resource == NODES);
        let runtime = nodes.clone().find_map(|((_, key), value)| {
            Stored::decode(&NODES, key, value.clone(), Revision::ZERO)
                .ok()?
                .labels
                .get(Node::RUNTIME_LABEL)
                .cloned()
        });
        let summary = json!({
            "taken": format!("{taken:.0}"),
            "revision": revision,
            "objects": objects.count(),
            "nodes": nodes.count(),
            "runtime": runtime,
            "serviceRange": service_range,
            "holdsEncryptionKeys": keys.encryption.is_some(),
        });
        Ok(writeln!(std::io::stdout(), "{summary:#}")?)
    }
}

#[derive(Debug, clap::Args)]
pub struct Restore {
    #[command(flatten)]
    args: RestoreArgs,

    /// The folder for the cluster's keys
    #[arg(long, env = "FLYBALL_PKI_DIR", value_name = "DIR")]
    pki_dir: PathBuf,

    #[command(flatten)]
    store: StoreOptions,
}

impl Restore {
    /// Nothing is touched until the whole backup is known to be readable. The keys go last, since the store
    /// may still refuse, and no server starts on the new data without them.
    pub async fn run(self) -> anyhow::Result<()> {
        let mut backup = load(&self.args.file)?;
        self.check_encryption(&mut backup)?;
        let (keys, service_range) = (backup.header.keys.clone(), backup.header.service_range);
        ensure!(
            self.args.force || !keys.clash_with(&self.pki_dir)?,
            "{:?} holds other keys than the backup; --force replaces them, and the data",
            self.pki_dir
        );
        let revoked = backup.entries.iter().filter(|(key, _)| key.starts_with(layout::REVOCATIONS));
        let revocations: Revocations =
            revoked.map(|(_, value)| Revocation::decode(value)).collect::<Result<_, _>>()?;
        files::create_folder(&self.pki_dir)?;
        let existing = if self.args.force { Existing::Replace } else { Existing::Refuse };
        let revision =
            match self.store.location()?.restore(backup.into_image(Timestamp::now()), existing).await {
                Err(error @ RestoreError::Occupied { .. }) => bail!("{error}; --force replaces it"),
                outcome => outcome?,
            };
        keys.write(&self.pki_dir)?;
        Pki::open(&self.pki_dir)?.save_revocations(&revocations)?;
        info!(revision, %service_range, "restored");
        Ok(())
    }

    /// Leaves `backup` with keys that open all its Secrets.
    fn check_encryption(&self, backup: &mut Backup) -> anyhow::Result<()> {
        let (text, source) = match &self.args.encryption_keys {
            Some(file) => (&*backup.header.keys.encryption.insert(files::read(file)?), file),
            None => {
                let missing =
                    || format!("the backup has no {ENCRYPTION_KEYS}; name one with --encryption-keys");
                (backup.header.keys.encryption.as_ref().with_context(missing)?, &self.args.file)
            }
        };
        let keyring = Keyring::parse(text, source)?;
        let mut secrets = backup.entries.iter().filter(|(key, _)| is_secret(key));
        Ok(secrets.try_for_each(|(key, value)| keyring.decrypt(key, value).map(drop))?)
    }
}

fn load(file: &Path) -> anyhow::Result<Backup> {
    Backup::load(file).with_context(|| format!("cannot use {file:?}"))
}
