//! A connection to a cluster, and the calls on untyped objects that several commands make.

use anyhow::{Result, bail};
use flyball_api::{
    ApiError, ErrorReason, ObjectKey, Resource,
    proto::{GetRequest, Selection, Target, WatchRequest, change, watch_response::Part},
};
use flyball_client::Client;
use serde_json::Value;

use crate::Catalog;

pub struct Session {
    pub client: Client,
    pub catalog: Catalog,
    /// For the objects that name no namespace.
    pub namespace: String,
    /// Whether the user has asked for `namespace`, in which case a manifest may not name another.
    pub is_namespace_explicit: bool,
}

impl Session {
    /// Runs discovery. `explicit_namespace` is the user's `--namespace`, and `default_namespace` the kubeconfig's.
    pub async fn open(
        client: Client,
        explicit_namespace: Option<String>,
        default_namespace: Option<String>,
    ) -> Result<Self, ApiError> {
        let catalog = Catalog(client.discover(Default::default()).await?.resources);
        let is_namespace_explicit = explicit_namespace.is_some();
        let namespace = explicit_namespace.or(default_namespace).filter(|name| !name.is_empty());
        Ok(Self { client, catalog, namespace: namespace.unwrap_or("default".into()), is_namespace_explicit })
    }

    /// The key of `name`, in the session's namespace if the resource has namespaces.
    pub fn key(&self, resource: &Resource, name: &str) -> ObjectKey {
        ObjectKey::new(if resource.is_namespaced() { self.namespace.as_str() } else { "" }, name)
    }

    pub async fn find(&self, resource: &Resource, key: &ObjectKey) -> Result<Option<Value>> {
        let request = GetRequest { target: Some(Target::new(resource, key)), ..Default::default() };
        match self.client.get(request).await {
            Ok(object) => Ok(Some(serde_json::from_str(&object.json)?)),
            Err(error) if error.reason == ErrorReason::NotFound => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Watches one object, which is `None` while it is absent, until it satisfies `is_done`.
    pub async fn wait_for(
        &self,
        resource: &Resource,
        key: &ObjectKey,
        is_done: impl Fn(Option<&Value>) -> bool,
    ) -> Result<()> {
        let name = key.name.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
        let selection =
            Selection::all(resource).namespace(&key.namespace).fields(format!("metadata.name={name}"));
        let mut stream =
            self.client.watch(WatchRequest { selections: vec![selection], ..Default::default() }).await?;
        let mut current = None;
        while let Some(message) = stream.message().await.map_err(ApiError::from)? {
            if let Some(latest) = message.changes.last() {
                let object = latest.object.as_ref().filter(|_| latest.r#type() != change::Type::Deleted);
                current = object.map(|object| serde_json::from_str(&object.json)).transpose()?;
            }
            if message.part() != Part::Snapshot && is_done(current.as_ref()) {
                return Ok(());
            }
        }
        bail!("the API server ended the watch")
    }
}
