//! What the agent's tasks share.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use flyball_api::{Condition, ObjectKey, Uid, kinds::Service};
use flyball_control_loop::Clock;
use flyball_node::{client::NodeClient, objects::ObjectCache, pod::Pod};
use flyball_node_network::Network;
use flyball_node_volumes::VolumeManager;
use flyball_runtime::Runtime;
use http::uri::Authority;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{Agent, node, plan::ForcedFailure, worker::WorkerHandle};

pub struct Context {
    pub client: Arc<NodeClient>,
    pub runtime: Arc<dyn Runtime>,
    pub clock: Clock,
    pub api_server: Option<Authority>,
    pub pods: Mutex<BTreeMap<Uid, WorkerHandle>>,
    /// The conditions that the agent reports for its nodes.
    pub conditions: watch::Sender<Vec<Condition>>,
    pub services: Mutex<BTreeMap<ObjectKey, Arc<Service>>>,
    pub objects: Arc<ObjectCache>,
    pub volumes: Arc<VolumeManager>,
    pub network: Option<Arc<Network>>,
}

impl Context {
    pub fn new(agent: &Agent) -> Self {
        let client = Arc::new(NodeClient::new(agent.client.clone(), agent.clock));
        let volumes = VolumeManager::new(client.clone(), agent.runtime.machine().clone(), agent.csi.clone());
        Self {
            client,
            runtime: agent.runtime.clone(),
            clock: agent.clock,
            api_server: agent.api_server.clone(),
            pods: Mutex::default(),
            conditions: watch::Sender::new(node::healthy_conditions()),
            services: Mutex::default(),
            objects: Arc::new(ObjectCache::new(agent.client.clone())),
            volumes: Arc::new(volumes),
            network: agent.network.clone(),
        }
    }

    pub fn pod(&self, uid: &Uid) -> Option<Arc<Pod>> {
        self.pods.lock().get(uid).map(WorkerHandle::pod)
    }

    pub async fn pod_address(&self, uid: &Uid) -> Option<IpAddr> {
        let address = self.pods.lock().get(uid).map(WorkerHandle::address);
        address?.await
    }

    pub fn all_pods(&self) -> Vec<Arc<Pod>> {
        self.pods.lock().values().map(WorkerHandle::pod).collect()
    }

    /// Fails a pod at once. Its phase shows when its containers are dead.
    pub fn evict(&self, uid: &Uid, message: String) {
        if let Some(worker) = self.pods.lock().get(uid) {
            worker.force_failure(ForcedFailure { reason: ForcedFailure::EVICTED.into(), message });
        }
    }

    pub fn set_condition(&self, condition: Condition) {
        self.conditions.send_if_modified(|conditions| {
            let is_new = !conditions.contains(&condition);
            conditions.retain(|old| old.type_ != condition.type_);
            conditions.push(condition);
            is_new
        });
    }

    /// The cluster's DNS domain. Without a pod network nothing resolves names, and it is empty.
    pub fn domain(&self) -> &str {
        self.network.as_deref().map_or("", Network::domain)
    }
}
