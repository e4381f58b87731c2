//! Deletes an aggregated server's objects along with their namespace, which does not wait for that.

use std::collections::BTreeSet;

use flyball_api::{ApiError, ObjectKey, SmolStr, names};
use http::{Method, StatusCode};
use tracing::warn;

use super::Available;
use crate::{
    Cache, ChangeKind, Progress, Selection, User, Watch, WatchStart,
    json::{items, text},
    registry::NAMESPACES,
};

/// The namespaces that have been deleted, and that one server has yet to clear.
pub struct DeletedNamespaces<'a> {
    cache: &'a Cache,
    changes: Watch,
    pending: BTreeSet<SmolStr>,
}

impl<'a> DeletedNamespaces<'a> {
    pub async fn watch(cache: &'a Cache) -> Result<Self, ApiError> {
        let changes = cache.watch(vec![Selection::all(NAMESPACES)], WatchStart::Now, Progress::Never).await?;
        let all = cache.select(&Selection::all(NAMESPACES));
        let pending = all.iter().filter(|it| it.is_deleting()).map(|it| it.key().name.clone()).collect();
        Ok(Self { cache, changes, pending })
    }

    /// Returns once there is another. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Result<(), ApiError> {
        let known = self.pending.len();
        while self.pending.len() == known {
            let Some(batch) = self.changes.next().await.transpose()? else {
                return std::future::pending().await;
            };
            let ending =
                batch.changes.iter().filter(|it| it.kind == ChangeKind::Deleted || it.object.is_deleting());
            self.pending.extend(ending.map(|change| change.object.key().name.clone()));
        }
        Ok(())
    }

    /// Returns whether none is left.
    pub async fn clear(&mut self, server: &Available, api_version: &str) -> bool {
        while let Some(namespace) = self.pending.first() {
            // One that has been made again may have new objects.
            let current = self.cache.get(&NAMESPACES, &ObjectKey::cluster_wide(namespace.clone()));
            if current.is_none_or(|current| current.is_deleting())
                && let Err(error) = delete_all(server, api_version, namespace).await
            {
                warn!(%namespace, api_version, error = format!("{error:#}"), "cannot clear a deleted namespace for now");
                return false;
            }
            self.pending.pop_first();
        }
        true
    }
}

async fn delete_all(server: &Available, api_version: &str, namespace: &str) -> anyhow::Result<()> {
    for resource in &server.resources {
        let plural = text(&resource["name"]);
        let is_deletable = items(&resource["verbs"]).iter().any(|verb| verb == "deletecollection");
        if is_deletable && resource["namespaced"] == true && names::dns_subdomain(plural).is_ok() {
            let path = format!("/apis/{api_version}/namespaces/{namespace}/{plural}");
            let status = server.client.exchange(&User::system(), Method::DELETE, &path).await?.status();
            let is_done = status.is_success()
                || [StatusCode::NOT_FOUND, StatusCode::METHOD_NOT_ALLOWED].contains(&status);
            anyhow::ensure!(is_done, "it answered {status} for {plural}");
        }
    }
    Ok(())
}
