//! Deletes an aggregated server's objects along with their namespace, which does not wait for that.

use std::collections::BTreeSet;

use flyball_api::{ObjectKey, SmolStr, names};
use http::{Method, StatusCode};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::warn;

use super::Available;
use crate::{
    Cache, User,
    json::{items, text},
    registry::NAMESPACES,
};

/// For a server that stays away for a long time.
const MAX_PENDING: usize = 10_000;

/// The namespaces that have been deleted, and that one server has yet to clear.
#[derive(Default)]
pub struct DeletedNamespaces {
    pending: Mutex<BTreeSet<SmolStr>>,
    pub added: Notify,
}

impl DeletedNamespaces {
    pub fn add(&self, namespace: &SmolStr) {
        let mut pending = self.pending.lock();
        if pending.len() < MAX_PENDING && pending.insert(namespace.clone()) {
            self.added.notify_one();
        }
    }

    /// Returns whether none is left. Cancelling it loses nothing.
    pub async fn clear(&self, cache: &Cache, server: &Available, api_version: &str) -> bool {
        let first = || self.pending.lock().first().cloned();
        while let Some(namespace) = first() {
            // One that has been made again may have new objects.
            let current = cache.get(&NAMESPACES, &ObjectKey::cluster_wide(namespace.clone()));
            if current.is_none_or(|current| current.is_deleting())
                && let Err(error) = delete_all(server, api_version, &namespace).await
            {
                warn!(%namespace, api_version, error = format!("{error:#}"), "cannot clear a deleted namespace for now");
                return false;
            }
            self.pending.lock().remove(&namespace);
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
