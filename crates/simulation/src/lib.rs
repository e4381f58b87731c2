//! A whole cluster in one thread, on a virtual clock.
//!
//! [`cluster`] is the real API server, controllers, scheduler and simulated nodes in memory. A
//! [`Simulation`] runs one from a seed: a user edits objects at random while daemons crash and freeze
//! and the network fails them. Its checks judge every commit. When the faults stop, the cluster must
//! reach its goals and then write nothing but heartbeats. The same seed gives the same run.
//!
//! To test a controller of your own, give the simulation the controller, a [`Workload`] for it, and
//! what must be true:
//!
//! ```
//! use flyball_api::{Kind, Meta, ObjectKey, kinds::{ConfigMap, Service}};
//! use flyball_control_loop::{Context, Controller, Plan, Reason, Watches, Write};
//! use flyball_simulation::{Edit, Propagation, Rng, Simulation, State, Workload};
//! use serde_json::json;
//!
//! /// Keeps a ConfigMap beside each Service.
//! #[derive(Clone)]
//! struct Companions;
//!
//! #[derive(Debug)]
//! struct Missing;
//! impl Reason for Missing {}
//!
//! impl Controller for Companions {
//!     const NAME: &'static str = "companions";
//!     type Key = ObjectKey;
//!
//!     fn watches(watches: &mut Watches<Self>) {
//!         watches.plans::<Service>();
//!         watches.owns::<Service, ConfigMap>();
//!     }
//!
//!     fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
//!         let lacking = cx.cluster.get::<Service>(key).filter(|_| cx.cluster.get::<ConfigMap>(key).is_none());
//!         let companion = ConfigMap { metadata: Meta::named(key), ..ConfigMap::default() };
//!         Plan::idle().with(lacking.map(|service| Write::create_for(service, companion)), Missing)
//!     }
//! }
//!
//! struct DeletesConfigMaps;
//!
//! impl Workload for DeletesConfigMaps {
//!     fn begin(&self, _: &mut Rng) -> Vec<Edit> {
//!         let spec = json!({"ports": [{"port": 80}]});
//!         vec![Edit::create(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": spec}))]
//!     }
//!
//!     fn edit(&self, _: &mut Rng, state: &State) -> Vec<Edit> {
//!         let companion = state.get("configmaps", "default", "web");
//!         companion.map(|it| Edit::delete(it, Propagation::Background)).into_iter().collect()
//!     }
//! }
//!
//! let simulation = Simulation::new()
//!     .controller("companions", |manager| manager.add(Companions))
//!     .workload(DeletesConfigMaps)
//!     .goal("the Service has its companion", |state| {
//!         state.get("configmaps", "default", "web").map(drop).ok_or("it is missing".into())
//!     });
//! for seed in 0..3 {
//!     simulation.run(seed).unwrap();
//! }
//! ```

/// Fails a check or a goal, in these words, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($why:tt)+) => {
        if !$condition {
            return Err(format!($($why)+));
        }
    };
}

/// Declares an enum of the things that are tallied, each with its name in a report.
macro_rules! tallied {
    ($(#[$doc:meta])* $type:ident { $($variant:ident: $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $type { $($variant,)* }

        impl $type {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

mod checks;
mod faults;
mod goals;
mod journal;
mod observer;
mod presets;
mod report;
mod run;
mod simulation;
mod situations;
mod state;
mod trace;
mod user;
mod workloads;
mod world;

pub use fastrand::Rng;
pub use flyball_api::proto::deletion::Propagation;
pub use flyball_memory_cluster as cluster;

pub use self::{
    report::{Failure, Report, Tally},
    simulation::{Simulation, Verdict, Workload},
    state::{Author, Change, Commit, Object, State},
    trace::Trace,
    user::Edit,
    world::Safeguard,
};
