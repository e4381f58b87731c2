//! The daemons, each as its program starts it, and with the rights that it has there.

#[cfg(feature = "node-agent")]
mod node_agent;

use std::{sync::Arc, time::Duration};

use clap::{Args, Command, FromArgMatches};
use flyball_api::{
    proto::Candidacy,
    well_known::{namespaces, users},
};
use flyball_client::Client;
use flyball_control_loop::{Clock, Manager};
use flyball_controller_manager::{Options, add_controllers};
use flyball_scheduler::{DEFAULT_NAME, Scheduler};
use futures::{FutureExt, future::BoxFuture};

use super::Identity;

const LEASE_SECONDS: u32 = 24;

type Main = dyn Fn(String, Client, Clock) -> BoxFuture<'static, ()> + Send + Sync;

/// A program that can be started any number of times.
#[derive(Clone)]
pub struct Daemon {
    pub name: String,
    pub identity: Identity,
    /// The Lease in `kube-system` that it must hold to act, if any.
    pub lease: Option<String>,
    main: Arc<Main>,
}

impl Daemon {
    /// How long a silent leader keeps its Lease.
    pub const LEASE: Duration = Duration::from_secs(LEASE_SECONDS as u64);

    /// # Panics
    /// When it runs, if `options` name an unknown controller.
    pub fn controller_manager(options: Options) -> Self {
        let daemon = Self::elected(flyball_controller_manager::LEASE, move |manager| {
            add_controllers(manager, &options, "authority").expect("the options name known controllers");
        });
        let identity = Identity::new(users::CONTROLLER_MANAGER, &[]);
        Self { name: "controller-manager".into(), identity, ..daemon }
    }

    pub fn scheduler() -> Self {
        let scheduler = || Scheduler::named(DEFAULT_NAME);
        let daemon = Self::elected(scheduler().lease(), move |manager| manager.add(scheduler()));
        Self { name: "scheduler".into(), identity: Identity::new(users::SCHEDULER, &[]), ..daemon }
    }

    /// An administrator that competes for `lease`, and runs the controllers that `add` gives it.
    pub fn elected(lease: &str, add: impl Fn(&mut Manager) + Send + Sync + 'static) -> Self {
        let candidacy = Candidacy {
            namespace: namespaces::SYSTEM.into(),
            lease: lease.into(),
            duration_seconds: LEASE_SECONDS,
            identity: String::new(),
        };
        let main = move |identity, client, clock| {
            let mut manager = Manager::new(client, Candidacy { identity, ..candidacy.clone() }, clock);
            add(&mut manager);
            manager.run(|| ()).map(drop).boxed()
        };
        let identity = Identity::administrator(lease);
        Self { name: lease.into(), identity, lease: Some(lease.into()), main: Arc::new(main) }
    }

    /// One of several that compete for the same Lease.
    pub fn replica(&self, number: usize) -> Self {
        Self { name: format!("{}-{number}", self.name), ..self.clone() }
    }

    /// Runs until it is dropped.
    pub fn run(&self, client: Client, clock: Clock) -> BoxFuture<'static, ()> {
        (self.main)(self.name.clone(), client, clock)
    }
}

/// The controller manager's defaults, whatever this process has in its environment.
pub fn controller_options() -> Options {
    let flags = Options::augment_args(Command::new("controller-manager")).mut_args(|flag| flag.env(None));
    Options::from_arg_matches(&flags.get_matches_from([""])).expect("every flag has a default")
}
