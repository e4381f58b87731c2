//! All of a controller's `main`.

use std::{
    io::{self, Write as _},
    path::PathBuf,
    process::{self, ExitCode},
};

use anyhow::Context as _;
use clap::{Args, Command, FromArgMatches};
use flyball_api::proto::Candidacy;
use flyball_client::Client;
use flyball_daemon::TelemetryOptions;
use serde_json::Value;

use crate::{
    Clock, Controller, CustomKind, Manager, credentials, manager::LeaseOptions, worker::WorkerFactory,
};

/// A whole program around some controllers: flags, credentials, logging, election, metrics and shutdown.
///
/// Any number of replicas may run. They compete for a Lease, and only its holder plans. `--help` lists the flags.
///
/// ```no_run
/// # use flyball_control_loop::*;
/// # #[derive(Clone)] struct Websites;
/// # impl Controller for Websites {
/// #     const NAME: &'static str = "websites";
/// #     type Key = ObjectKey;
/// #     fn watches(_: &mut Watches<Self>) {}
/// #     fn plan(&mut self, _: &ObjectKey, _: &Context) -> Plan { Plan::idle() }
/// # }
/// fn main() -> std::process::ExitCode {
///     Program::new("website-controller").runs(Websites).main()
/// }
/// ```
#[must_use]
pub struct Program {
    name: &'static str,
    flags: Flags,
    definitions: Vec<Value>,
    factories: Vec<Box<dyn WorkerFactory>>,
}

#[derive(Args)]
#[group(id = "flyball")]
struct Flags {
    /// Print the CustomResourceDefinitions of this program's kinds, and exit
    #[arg(long)]
    print_crds: bool,

    /// The API server's address and the credentials [default: $KUBECONFIG, the pod's own, ~/.kube/config]
    #[arg(long, env = "FLYBALL_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// Look at this namespace only [default: all]
    #[arg(long, env = "FLYBALL_WATCH_NAMESPACE", value_name = "NAME")]
    watch_namespace: Option<String>,

    /// This replica's name, shown as the holder of the Lease [default: HOSTNAME_PID]
    #[arg(long, env = "FLYBALL_IDENTITY", value_name = "NAME")]
    identity: Option<String>,

    /// Where the Lease is [default: the pod's namespace, or that of the kubeconfig's context]
    #[arg(long, env = "FLYBALL_LEASE_NAMESPACE", value_name = "NAME")]
    lease_namespace: Option<String>,

    #[command(flatten)]
    lease: LeaseOptions,
    #[command(flatten)]
    telemetry: TelemetryOptions,
}

#[derive(Args)]
struct NoFlags {}

impl Program {
    /// Reads the command line, and exits if it is wrong or asks for help. `name` is that of the Lease,
    /// and the field manager of every write.
    pub fn new(name: &'static str) -> Self {
        Self::with_flags::<NoFlags>(name).0
    }

    /// Like [`new`](Self::new), for a program that has flags of its own.
    pub fn with_flags<Own: Args>(name: &'static str) -> (Self, Own) {
        let command = Flags::augment_args(Command::new(name)).about(None).long_about(None);
        let matches = Own::augment_args(command.next_help_heading(None)).get_matches();
        let parsed =
            Flags::from_arg_matches(&matches).and_then(|flags| Ok((flags, Own::from_arg_matches(&matches)?)));
        let (flags, own) = parsed.unwrap_or_else(|error| error.exit());
        (Self { name, flags, definitions: Vec::new(), factories: Vec::new() }, own)
    }

    /// Adds a kind to what `--print-crds` prints. The program never installs one, which would take
    /// rights that it should not have; it waits until the kinds that it watches are served.
    pub fn defines<K: CustomKind>(mut self) -> Self {
        self.definitions.push(K::definition());
        self
    }

    /// Adds a controller. All of a program's controllers share one watch and one Lease.
    pub fn runs(mut self, controller: impl Controller) -> Self {
        self.factories.push(Box::new(controller));
        self
    }

    /// Runs until SIGTERM or SIGINT, which hands the Lease on at once. It starts its own tokio runtime.
    pub fn main(self) -> ExitCode {
        let Self { name, flags, definitions, factories } = self;
        let Flags { print_crds, kubeconfig, watch_namespace, identity, lease_namespace, lease, telemetry } =
            flags;
        flyball_daemon::run(&telemetry, async |shutdown| {
            if print_crds {
                return print(&definitions).context("cannot print the definitions");
            }
            let config = credentials::find(kubeconfig).context("no credentials; try --kubeconfig")?;
            let candidacy = Candidacy {
                namespace: lease_namespace.or(config.namespace.clone()).unwrap_or("default".into()),
                lease: name.into(),
                identity: identity.unwrap_or_else(default_identity),
                duration_seconds: lease.lease_seconds,
            };
            let mut manager = Manager::new(Client::new(&config)?, candidacy, Clock::System);
            factories.into_iter().for_each(|factory| manager.add_factory(factory));
            if let Some(namespace) = watch_namespace {
                manager.restrict_to_namespace(&namespace);
            }
            shutdown.run_until_cancelled(manager.run(flyball_daemon::ready)).await;
            Ok(())
        })
    }
}

fn print(definitions: &[Value]) -> anyhow::Result<()> {
    for definition in definitions {
        write!(io::stdout(), "---\n{}", serde_saphyr::to_string(definition)?)?;
    }
    Ok(())
}

fn default_identity() -> String {
    let machine = || rustix::system::uname().nodename().to_string_lossy().into_owned();
    format!("{}_{}", std::env::var("HOSTNAME").unwrap_or_else(|_| machine()), process::id())
}
