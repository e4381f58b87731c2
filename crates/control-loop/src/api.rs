//! Typed requests that go straight to the API server, for tools, tests and plain informers.

use std::marker::PhantomData;

use flyball_api::{ApiError, ErrorReason, Kind, Meta, ObjectKey, proto};
use flyball_client::{Backoff, Client, decode};

use crate::{Verb, Write};

const MAX_CONFLICTS: u32 = 10;

/// A typed client for the objects of one kind in one namespace.
///
/// A controller has no need of it: it reads its [`Snapshot`](crate::Snapshot) and writes through its
/// [`Plan`](crate::Plan). These writes are not fenced by any election.
///
/// ```no_run
/// # use flyball_control_loop::{kinds::Deployment, *};
/// # async fn scale() -> Result<(), Box<dyn std::error::Error>> {
/// let deployments = Api::<Deployment>::new(&connect()?, "shop");
/// for deployment in deployments.list("tier=web").await? {
///     deployments.update(&deployment.metadata.name, |it| it.spec.replicas = Some(3)).await?;
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Api<K> {
    client: Client,
    namespace: String,
    kind: PhantomData<K>,
}

impl<K: Kind + PartialEq> Api<K> {
    /// A cluster-wide kind ignores `namespace`. With an empty one, [`list`](Self::list) spans them all.
    pub fn new(client: &Client, namespace: &str) -> Self {
        let namespace = if K::resource().is_namespaced() { namespace } else { "" };
        Self { client: client.clone(), namespace: namespace.into(), kind: PhantomData }
    }

    /// The object, if it exists.
    pub async fn get(&self, name: &str) -> Result<Option<K>, ApiError> {
        self.client.find(&ObjectKey::new(&self.namespace, name)).await
    }

    /// The objects that match a label selector, which may be empty. One that does not decode as a `K` is
    /// logged and left out.
    pub async fn list(&self, labels: &str) -> Result<Vec<K>, ApiError> {
        let selection = proto::Selection::all(K::resource()).namespace(&self.namespace).labels(labels);
        let read = |object: &proto::Object| {
            K::decode(&object.json).inspect_err(|error| crate::informer::log_unreadable(object, error)).ok()
        };
        Ok(self.client.list_all(selection).await?.iter().filter_map(read).collect())
    }

    /// Creates the object in this namespace, and returns it as it was stored.
    pub async fn create(&self, mut object: K) -> Result<K, ApiError> {
        object.meta_mut().namespace = self.namespace.as_str().into();
        self.store(Write::create(&object)).await
    }

    /// Reads the object, patches in what `edit` changes, and returns it as it was stored. If somebody
    /// else writes in between, this starts over, up to ten times.
    pub async fn update(&self, name: &str, edit: impl FnMut(&mut K)) -> Result<K, ApiError> {
        self.edit(name, "", edit).await
    }

    /// Like [`update`](Self::update), through the `status` subresource.
    pub async fn update_status(&self, name: &str, edit: impl FnMut(&mut K)) -> Result<K, ApiError> {
        self.edit(name, "status", edit).await
    }

    /// Deletes the object, which its finalizers may hold for a while. Its dependents follow.
    pub async fn delete(&self, name: &str) -> Result<(), ApiError> {
        let meta = Meta::named(&ObjectKey::new(&self.namespace, name));
        let write = Write::new(K::resource(), &meta, Verb::Delete(Default::default()));
        let write = write.propagating(proto::deletion::Propagation::Background);
        write.send(&self.client, Default::default()).await.map(drop)
    }

    async fn edit(
        &self,
        name: &str,
        subresource: &'static str,
        mut edit: impl FnMut(&mut K),
    ) -> Result<K, ApiError> {
        let mut conflicts = 0;
        loop {
            let seen = self.get(name).await?.ok_or_else(|| ApiError::not_found(&K::resource().id, name))?;
            let Some(write) = Write::update(&seen, &mut edit) else { return Ok(seen) };
            match self.store(write.through(subresource)).await {
                Err(error) if error.reason == ErrorReason::Conflict && conflicts < MAX_CONFLICTS => {
                    tokio::time::sleep(Backoff::RECONNECT.after(conflicts)).await;
                    conflicts += 1;
                }
                outcome => return outcome,
            }
        }
    }

    async fn store(&self, write: Write) -> Result<K, ApiError> {
        let stored = write.send(&self.client, Default::default()).await?.object;
        decode(&stored.ok_or_else(|| ApiError::internal("the server did not return the object"))?)
    }
}
