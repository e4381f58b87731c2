//! A copy of the cluster's revocations, beside its keys.
//!
//! The store may be put back to an earlier state, and a revocation must not be undone by that: a server commits
//! those of the copy as it starts. The copy also lets credentials be issued while no server runs.

use std::path::PathBuf;

use anyhow::Context;
use flyball_credentials::{files, join_token::short_id};

use super::Pki;
use crate::revocation::{Revocation, Revocations};

impl Pki {
    pub fn revocations(&self) -> anyhow::Result<Revocations> {
        let file = self.revocations_file();
        let Some(text) = files::find(&file)? else { return Ok(Revocations::default()) };
        let list: Vec<Revocation> = serde_json::from_str(&text).with_context(|| {
            format!(
                "{file:?} is damaged; copy it from another API server, or delete it to go by the store alone"
            )
        })?;
        Ok(list.into_iter().collect())
    }

    /// Returns once the copy holds these too.
    pub fn save_revocations(&self, revocations: &Revocations) -> anyhow::Result<()> {
        let known = self.revocations()?;
        let all: Revocations = known.iter().chain(revocations.iter()).cloned().collect();
        if all != known {
            files::replace(&self.revocations_file(), &encode(&all))?;
        }
        Ok(())
    }

    /// The name and text of the copy, for a replica's folder of keys.
    pub fn copy_of(&self, revocations: &Revocations) -> Option<(String, String)> {
        revocations.iter().next().map(|_| (self.revocations_file_name(), encode(revocations)))
    }

    fn revocations_file(&self) -> PathBuf {
        self.folder.join(self.revocations_file_name())
    }

    /// After the authority, since a restore or a join may give the folder to another cluster.
    fn revocations_file_name(&self) -> String {
        format!("revoked.{}.json", short_id(&self.root))
    }
}

fn encode(revocations: &Revocations) -> String {
    let list: Vec<_> = revocations.iter().collect();
    serde_json::to_string_pretty(&list).expect("a revocation is plain data") + "\n"
}
