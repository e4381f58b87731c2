//! `flyball apply`: writes manifests, once every one has passed a dry run.

use anyhow::{Context, Result, ensure};
use flyball_manifests::{
    Manifest, Session,
    apply::{
        Applied, Batch, DEFAULT_FIELD_MANAGER, Options,
        exports::{self, Notice},
    },
};

use crate::{connection::SessionArgs, files::FileArgs, terminal};

#[derive(clap::Args)]
#[command(mut_arg("paths", |paths| paths.required(true)))]
pub struct Apply {
    #[command(flatten)]
    args: ApplyArgs,
}

/// The flags that `apply` and `plan` share.
#[derive(clap::Args)]
pub struct ApplyArgs {
    #[command(flatten)]
    pub files: FileArgs,

    /// Take over fields that another client has set
    #[arg(long)]
    force_conflicts: bool,

    /// The client to apply as, such as `kubectl` for `kubectl apply --server-side`
    #[arg(long, value_name = "NAME", default_value = DEFAULT_FIELD_MANAGER)]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    field_manager: String,

    #[command(flatten)]
    pub session: SessionArgs,
}

impl Apply {
    pub async fn run(self) -> Result<()> {
        let (session, manifests) = self.args.load().await?;
        let batch = Batch::new(session, manifests, self.args.options());
        let dry_runs = batch.manifests.iter().zip(batch.check_all().await);
        let refusals =
            dry_runs.filter_map(|(manifest, result)| result.with_context(|| manifest.to_string()).err());
        ensure!(refusals.inspect(terminal::report).count() == 0, "nothing was applied");

        let mut failed = 0;
        for manifest in &batch.manifests {
            let mut warnings = Vec::new();
            let result = batch.write(manifest, &mut warnings).await;
            warnings.iter().for_each(terminal::warn);
            let verb = match result {
                Ok(Applied::Created) => "created",
                Ok(Applied::Configured) => "configured",
                Ok(Applied::Unchanged) => "unchanged",
                Err(error) => {
                    terminal::report(&error.context(manifest.to_string()));
                    failed += 1;
                    continue;
                }
            };
            let (resource, key) = batch.locate(manifest)?;
            terminal::say(format_args!("{} {verb}", resource.kubectl_name(&key.name)))?;
        }
        ensure!(failed == 0, "{failed} of {} objects could not be applied", batch.manifests.len());
        Ok(())
    }
}

impl ApplyArgs {
    /// Reads the manifests, connects, and adapts the objects that were exported from another cluster.
    pub async fn load(&self) -> Result<(Session, Vec<Manifest>)> {
        let manifests = if self.files.paths.is_empty() { Vec::new() } else { self.files.read()? };
        let session = self.session.open().await?;
        let (manifests, notices) = exports::adapt(&session, manifests).await?;
        for notice in notices {
            match notice {
                Notice::LeftOut(line) => terminal::remark(line),
                Notice::Warning(line) => terminal::warn(line),
            }
        }
        Ok((session, manifests))
    }

    pub fn options(&self) -> Options {
        Options { field_manager: self.field_manager.clone(), force_conflicts: self.force_conflicts }
    }
}
