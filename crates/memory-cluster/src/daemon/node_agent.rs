//! The node agent. It is a feature of this crate, so that the command line does not link it for the forecast.

use std::{sync::Arc, time::Duration};

use flyball_api::well_known::groups;
use flyball_node_agent::{Agent, Nodes};
use flyball_runtime::SimulatedRuntime;
use futures::FutureExt;

use super::Daemon;
use crate::Identity;

const NODE_HEARTBEAT: Duration = Duration::from_secs(20);

impl Daemon {
    /// The agent of one node. What `runtime` runs outlives the agent.
    pub fn node(name: &str, runtime: Arc<SimulatedRuntime>) -> Self {
        let main = move |name: String, client, clock| {
            let (runtime, nodes) = (runtime.clone(), Nodes { name: name.into(), count: None });
            let (heartbeat, eviction) = (NODE_HEARTBEAT, Default::default());
            let agent = Agent {
                client,
                runtime,
                clock,
                nodes,
                heartbeat,
                api_server: None,
                csi: None,
                network: None,
                eviction,
            };
            agent.run(|| ()).map(|ended| ended.expect("a simulated node has nothing that can fail")).boxed()
        };
        let identity = Identity::new(format!("system:node:{name}"), &[groups::NODES]);
        Self { name: name.into(), identity, lease: None, main: Arc::new(main) }
    }
}
