//! `flyball delete`: asks for every deletion, then waits until the objects are gone.

use anyhow::{Context, Result, bail, ensure};
use flyball_api::{
    ErrorReason, ObjectKey, Resource,
    proto::{DeleteRequest, Deletion, Target, deletion::Propagation},
};
use flyball_manifests::{Session, Targets};
use serde_json::Value;

use crate::{connection::SessionArgs, files::FileArgs, terminal};

#[derive(clap::Args)]
pub struct Delete {
    /// TYPE NAME... or TYPE/NAME...
    #[arg(value_name = "OBJECT", required_unless_present = "paths", conflicts_with = "paths")]
    words: Vec<String>,

    #[command(flatten)]
    files: FileArgs,

    /// Count an object that does not exist as deleted
    #[arg(long)]
    ignore_not_found: bool,

    /// Return without waiting for grace periods and finalizers
    #[arg(long)]
    no_wait: bool,

    #[command(flatten)]
    session: SessionArgs,
}

impl Delete {
    pub async fn run(self) -> Result<()> {
        let session = self.session.open().await?;
        let objects = self.objects(&session)?;
        let (mut leaving, mut failed) = (Vec::new(), 0);
        for (resource, key) in &objects {
            let request = DeleteRequest {
                target: Some(Target::new(resource, key)),
                deletion: Some(Deletion {
                    propagation: Propagation::Background.into(),
                    ..Default::default()
                }),
                options: None,
            };
            match session.client.delete(request).await {
                Ok(reply) => {
                    terminal::say(format_args!("{} deleted", resource.kubectl_name(&key.name)))?;
                    leaving.extend(reply.object.filter(|_| !self.no_wait).map(|last| (resource, key, last)));
                }
                Err(error) if error.reason == ErrorReason::NotFound && self.ignore_not_found => {}
                Err(error) => {
                    terminal::report(&error.into());
                    failed += 1;
                }
            }
        }
        for (resource, key, last) in leaving {
            let last: Value = serde_json::from_str(&last.json)?;
            let is_another = |object: &Value| object["metadata"]["uid"] != last["metadata"]["uid"];
            match session.wait_for(resource, key, |object| object.is_none_or(is_another)).await {
                // The object's own definition may have been deleted with it.
                Err(_) if session.find(resource, key).await?.is_none() => {}
                outcome => outcome?,
            }
        }
        ensure!(failed == 0, "{failed} of {} objects could not be deleted", objects.len());
        Ok(())
    }

    fn objects(&self, session: &Session) -> Result<Vec<(Resource, ObjectKey)>> {
        if self.words.is_empty() {
            // Last first, so that a namespace or a definition does not take the others with it.
            let manifests = self.files.read()?.into_iter().rev();
            return manifests.map(|it| it.locate(session).with_context(|| it.to_string())).collect();
        }
        let Targets::Named(named) = session.catalog.targets(&self.words)? else {
            bail!("name the objects to delete, as in `flyball delete pod web`");
        };
        Ok(named.iter().map(|(resource, name)| (resource.clone(), session.key(resource, name))).collect())
    }
}
