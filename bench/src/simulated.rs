//! A cluster of simulated nodes, with the writes and waits that the benchmarks make on it.

mod waiting;

use std::{path::Path, process::Stdio};

use anyhow::{Result, ensure};
use flyball_api::{
    Kind, ObjectKey,
    kinds::ServiceAccount,
    proto::{CreateRequest, DeleteRequest, PatchRequest, Selection, Target},
};
use flyball_client::Client;
use flyball_tests::{Cluster, Run};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

pub use self::waiting::ready_replicas;
use crate::{objects::NAMESPACE, usage::Usage};

const CONCURRENT_WRITES: usize = 32;

pub struct Simulated {
    pub cluster: Cluster,
    pub client: Client,
}

impl Simulated {
    /// Returns once the cluster can take pods.
    pub async fn up(programs: &Path, managers: u16, nodes: u32) -> Result<Self> {
        // /tmp may be in memory, where a flush is free. Only the first call has anything to change.
        drop(tempfile::env::override_temp_dir(Path::new("/var/tmp")));
        let cluster = Cluster::of(programs);
        let up = format!("up --port 0 --runtime simulated --managers {managers} --nodes {nodes}");
        cluster.flyball(&up).succeeds();
        let this = Self { client: cluster.client(), cluster };
        this.await_total("service accounts", named::<ServiceAccount>("default"), 1, |_| 1).await?;
        Ok(this)
    }

    /// Restarts the agent, and returns once every node is registered.
    pub async fn grow_to(&self, nodes: u32) -> Result<()> {
        let mut up = tokio::process::Command::from(self.cluster.flyball(&format!("up --nodes {nodes}")));
        let status = up.stdout(Stdio::null()).kill_on_drop(true).status().await?;
        ensure!(status.success(), "cannot grow the cluster to {nodes} nodes");
        Ok(())
    }

    pub fn usage(&self) -> Result<Usage> {
        Usage::of(&self.cluster)
    }

    /// The outcome of `work`, or an error that says which daemon died during it.
    pub async fn checking_daemons<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = work.await;
        self.usage().and(outcome)
    }

    pub async fn create<K: Kind>(&self, object: Value) -> Result<()> {
        let request = CreateRequest { target: target::<K>(""), json: object.to_string(), options: None };
        self.client.create(request).await?;
        Ok(())
    }

    pub async fn merge<K: Kind>(&self, name: &str, patch: Value) -> Result<()> {
        let request =
            PatchRequest { target: target::<K>(name), json: patch.to_string(), ..Default::default() };
        self.client.patch(request).await?;
        Ok(())
    }

    pub async fn delete<K: Kind>(&self, name: &str) -> Result<()> {
        self.client.delete(DeleteRequest { target: target::<K>(name), ..Default::default() }).await?;
        Ok(())
    }
}

/// Makes these writes, a few at a time.
pub async fn concurrently(writes: impl Iterator<Item: Future<Output = Result<()>>>) -> Result<()> {
    stream::iter(writes).buffer_unordered(CONCURRENT_WRITES).try_collect().await
}

pub fn all<K: Kind>() -> Selection {
    Selection::all(K::resource()).namespace(NAMESPACE)
}

pub fn named<K: Kind>(name: &str) -> Selection {
    all::<K>().fields(format!("metadata.name={name}"))
}

pub fn target<K: Kind>(name: &str) -> Option<Target> {
    Some(Target::new(K::resource(), &ObjectKey::new(NAMESPACE, name)))
}
