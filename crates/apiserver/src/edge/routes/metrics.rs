//! `metrics.k8s.io`: what nodes and pods use, asked of their agents when somebody wants to know.
//!
//! An agent is asked at most once in a few seconds. One that does not answer in time is left out.
//! An APIService takes over while it is available.

mod aggregated;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use flyball_api::{
    ApiError, FieldSelector, Quantity, Resource, ResourceId, Scope, SmolStr,
    proto::{Usage, UsageRequest, call::Request, usage},
};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use parking_lot::Mutex;
use prost::Message;
use serde_json::{Value, json};
use tokio::{
    sync::OnceCell,
    time::{Instant, timeout},
};

use super::{Handle, check_scope};
use crate::{
    Answer, Cache, Detail, Object, Selection, Target, User,
    aggregator::{Aggregator, Extension},
    clock::Clock,
    edge::{
        limits::MAX_BODY_BYTES,
        reply::Reply,
        request::{Operation, Verb, no_such_method},
        tunnel::Tunnel,
    },
    registry::no_such_resource,
};

const API_VERSION: &str = "metrics.k8s.io/v1beta1";
pub static RESOURCES: [Resource; 2] = [
    Resource::new(API_VERSION, "NodeMetrics", "nodes.metrics.k8s.io", Scope::Cluster),
    Resource::new(API_VERSION, "PodMetrics", "pods.metrics.k8s.io", Scope::Namespaced),
];
const SAMPLE_TTL: Duration = Duration::from_secs(2);
const AGENT_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_CONCURRENT_AGENTS: usize = 256;

/// Whether the built-in metrics are served in place of an extension's.
pub fn stands_in_for(extension: &Extension) -> bool {
    extension.state.is_err() && extension.name == "v1beta1.metrics.k8s.io"
}

pub struct Metrics {
    aggregator: Arc<Aggregator>,
    cache: Cache,
    clock: Clock,
    tunnel: Arc<Tunnel>,
    samples: Samples,
}

#[tonic::async_trait]
impl Handle for Metrics {
    fn check_path(&self, verb: &Verb, target: &Target) -> Result<(), ApiError> {
        check_scope(find(&target.resource)?, verb, target)
    }

    async fn handle(&self, user: Arc<User>, operation: Operation) -> Result<Reply, ApiError> {
        if let Some(extension) = self.aggregator.get(API_VERSION).filter(|it| !stands_in_for(it)) {
            return aggregated::ask(&extension, &user, operation).await;
        }
        match operation {
            Operation::Get { target, .. } => {
                let measured = find(&target.resource)?;
                let subject = self.cache.get(&measured.id.plural().into(), &target.key);
                let item = self.report(measured, subject.as_slice()).await.pop();
                let item = item.ok_or_else(|| ApiError::not_found(&measured.id, &target.key.name))?;
                Ok(Reply::Object(target.resource, Answer::Document(item)))
            }
            Operation::List(selection, _) => {
                let measured = find(&selection.resource)?;
                check_fields(&selection.fields)?;
                let subjects =
                    Selection { resource: measured.id.plural().into(), version: "".into(), ..selection };
                Ok(Reply::Documents(measured, self.report(measured, &self.cache.select(&subjects)).await))
            }
            _ => Err(no_such_method()),
        }
    }
}

fn find(resource: &ResourceId) -> Result<&'static Resource, ApiError> {
    RESOURCES.iter().find(|measured| measured.id == *resource).ok_or_else(no_such_resource)
}

/// The answers of the current round, by node, with those that are still awaited.
#[derive(Default)]
struct Samples(Mutex<Option<(Instant, NodeSamples)>>);

type NodeSamples = HashMap<SmolStr, Arc<Slot>>;

type Slot = OnceCell<Option<Arc<Sample>>>;

struct Sample {
    taken: Timestamp,
    node: Option<usage::Measure>,
    window_millis: u64,
    pods_by_uid: HashMap<String, usage::Pod>,
}

impl Samples {
    fn slot(&self, node: &SmolStr) -> Arc<Slot> {
        let mut round = self.0.lock();
        round.take_if(|(began, _)| began.elapsed() >= SAMPLE_TTL);
        let (_, slots) = round.get_or_insert_with(|| (Instant::now(), HashMap::new()));
        slots.entry(node.clone()).or_default().clone()
    }
}

impl Metrics {
    pub fn new(cache: &Cache, clock: &Clock, tunnel: &Arc<Tunnel>, aggregator: &Arc<Aggregator>) -> Self {
        Self {
            aggregator: aggregator.clone(),
            cache: cache.clone(),
            clock: clock.clone(),
            tunnel: tunnel.clone(),
            samples: Samples::default(),
        }
    }

    async fn report(&self, measured: &Resource, subjects: &[Object]) -> Vec<Value> {
        let subject_nodes: Vec<SmolStr> = subjects.iter().map(node_of).collect();
        let nodes: BTreeSet<SmolStr> = subject_nodes.iter().cloned().collect();
        let asked = stream::iter(nodes).map(|node| async move { (self.sample(&node).await, node) });
        let samples: HashMap<_, _> = asked
            .buffer_unordered(MAX_CONCURRENT_AGENTS)
            .map(|(sample, node)| (node, sample))
            .collect()
            .await;
        let items = subjects.iter().zip(&subject_nodes);
        items.filter_map(|(subject, node)| item(measured, subject, samples.get(node)?.as_ref()?)).collect()
    }

    async fn sample(&self, node: &SmolStr) -> Option<Arc<Sample>> {
        let ask = async || timeout(AGENT_TIMEOUT, self.ask(node)).await.ok().flatten().map(Arc::new);
        self.samples.slot(node).get_or_init(ask).await.clone()
    }

    async fn ask(&self, node: &str) -> Option<Sample> {
        let mut answer = self.tunnel.call(node, Request::Usage(UsageRequest {})).await.ok()?.boxed();
        let mut bytes = Vec::new();
        while let Some(data) = answer.try_next().await.ok()? {
            bytes.extend_from_slice(&data);
            if bytes.len() > MAX_BODY_BYTES {
                return None;
            }
        }
        let Usage { node, window_millis, pods } = Usage::decode(&bytes[..]).ok()?;
        let pods_by_uid = pods.into_iter().map(|pod| (pod.uid.clone(), pod)).collect();
        Some(Sample { taken: self.clock.now(), node, window_millis, pods_by_uid })
    }
}

fn check_fields(selector: &FieldSelector) -> Result<(), ApiError> {
    match selector
        .0
        .iter()
        .find(|term| !["metadata.name", "metadata.namespace"].contains(&term.field.as_str()))
    {
        Some(term) => Err(ApiError::bad_request(format_args!("field label not supported: {}", term.field))),
        None => Ok(()),
    }
}

/// The node that can measure `subject`: itself, or the one that it is bound to.
fn node_of(subject: &Object) -> SmolStr {
    if !subject.served().resource().is_namespaced() {
        return subject.key().name.clone();
    }
    subject.to_value(Detail::WithoutManagedFields)["spec"]["nodeName"].as_str().unwrap_or_default().into()
}

fn item(measured: &Resource, subject: &Object, sample: &Sample) -> Option<Value> {
    let taken = sample.taken.strftime("%FT%TZ").to_string();
    let mut item = json!({
        "apiVersion": measured.api_version,
        "kind": measured.kind,
        "metadata": {"name": subject.key().name, "creationTimestamp": taken, "labels": subject.labels()},
        "timestamp": taken,
    });
    let window_millis = if measured.is_namespaced() {
        let pod = sample.pods_by_uid.get(subject.uid().as_str())?;
        let mut containers: Vec<_> = pod.containers.iter().collect();
        containers.sort_unstable_by_key(|&(name, _)| name);
        item["metadata"]["namespace"] = json!(subject.key().namespace);
        item["containers"] = containers
            .into_iter()
            .map(|(name, used)| json!({"name": name, "usage": amounts(used)}))
            .collect();
        pod.window_millis
    } else {
        item["usage"] = amounts(sample.node.as_ref()?);
        sample.window_millis
    };
    item["window"] = format!("{}s", Duration::from_millis(window_millis).as_secs_f64()).into();
    Some(item)
}

fn amounts(used: &usage::Measure) -> Value {
    let memory = Quantity::from_bytes(used.memory_bytes.try_into().unwrap_or(i64::MAX));
    json!({"cpu": Quantity::from_nanos(used.cpu_nanocores.into()).to_string(), "memory": memory.to_string()})
}
