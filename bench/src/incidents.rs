//! Watches every state of every node and of the leaders' Leases. A gap in its watch is a failure.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use flyball_api::{
    Kind, ObjectKey,
    kinds::{Lease, Node},
    proto::{Change, CreateRequest, Selection, Target, WatchRequest, WatchResponse, change},
};
use flyball_client::Client;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use serde_json::{Value, json};

const LEASE_NAMESPACE: &str = "kube-system";
/// The stream is ordered, so once this Lease appears in it, every earlier change has been seen.
const LAST_LEASE: &str = "end-of-benchmark";

pub struct IncidentWatch {
    client: Client,
    watch: BoxStream<'static, Result<WatchResponse>>,
}

#[derive(Default)]
pub struct Incidents {
    pub ready_nodes: HashSet<String>,
    pub lost_nodes: HashSet<String>,
    pub ended_terms: u32,
    /// The holder of each Lease that is held, and the time at which it was acquired.
    terms: HashMap<String, [Value; 2]>,
}

impl IncidentWatch {
    pub async fn start(client: Client) -> Result<Self> {
        let selections = vec![
            Selection::all(Node::resource()),
            Selection::all(Lease::resource()).namespace(LEASE_NAMESPACE),
        ];
        let watch = client.watch(WatchRequest { selections, ..Default::default() }).await?;
        Ok(Self { client, watch: watch.map_err(anyhow::Error::from).boxed() })
    }

    pub async fn during<T>(self, work: impl Future<Output = Result<T>>) -> Result<(T, Incidents)> {
        let Self { client, watch } = self;
        let work = async {
            let outcome = work.await?;
            let target = Some(Target::new(Lease::resource(), &ObjectKey::new(LEASE_NAMESPACE, "")));
            let json = json!({"metadata": {"name": LAST_LEASE}}).to_string();
            client.create(CreateRequest { target, json, options: None }).await?;
            anyhow::Ok(outcome)
        };
        tokio::try_join!(work, async {
            collect(watch).await.context("the watch of the nodes and leaders broke")
        })
    }
}

async fn collect(mut watch: BoxStream<'static, Result<WatchResponse>>) -> Result<Incidents> {
    let mut incidents = Incidents::default();
    loop {
        for change in watch.try_next().await?.context("the watch has ended")?.changes {
            if change.object.as_ref().is_some_and(|object| object.name == LAST_LEASE) {
                return Ok(incidents);
            }
            incidents.note(change)?;
        }
    }
}

impl Incidents {
    fn note(&mut self, change: Change) -> Result<()> {
        let exists = change.r#type() != change::Type::Deleted;
        let object = change.object.context("a change has no object")?;
        let state: Value = if exists { object.json.parse()? } else { Value::Null };
        if object.resource == Node::resource().id.as_str() {
            self.note_node(object.name, &state);
        } else {
            self.note_lease(object.name, &state["spec"]);
        }
        Ok(())
    }

    fn note_node(&mut self, name: String, node: &Value) {
        let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
        let readiness = conditions.find(|condition| condition["type"] == "Ready");
        if readiness.is_some_and(|readiness| readiness["status"] == "True") {
            self.ready_nodes.insert(name);
        } else if self.ready_nodes.remove(&name) || readiness.is_some() {
            if self.lost_nodes.is_empty() {
                eprintln!("  {name} is the first node to be marked lost");
            }
            self.lost_nodes.insert(name);
        }
    }

    fn note_lease(&mut self, name: String, spec: &Value) {
        let term = ["holderIdentity", "acquireTime"].map(|field| spec[field].clone());
        if self.terms.remove(&name).is_some_and(|before| before != term) {
            eprintln!("  a term of {name} has ended");
            self.ended_terms += 1;
        }
        if term[0].is_string() {
            self.terms.insert(name, term);
        }
    }
}
