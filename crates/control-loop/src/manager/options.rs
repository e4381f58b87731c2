//! The flags of an elected program.

use std::path::PathBuf;

use flyball_api::proto;

/// The flags of Flyball's own elected daemons.
#[derive(Clone, Debug, clap::Args)]
pub struct ManagerOptions {
    /// The API server's address, and this daemon's credentials
    #[arg(long, env = "FLYBALL_KUBECONFIG", value_name = "FILE")]
    pub kubeconfig: PathBuf,

    /// This replica's name, shown as the holder of the Lease
    #[arg(long, env = "FLYBALL_IDENTITY", value_name = "NAME")]
    pub identity: String,

    #[command(flatten)]
    lease: LeaseOptions,
}

#[derive(Clone, Debug, clap::Args)]
pub(crate) struct LeaseOptions {
    /// How long a frozen leader keeps the Lease. One that has died loses it at once
    #[arg(long, env = "FLYBALL_LEASE_SECONDS", default_value_t = 15, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=3600))]
    pub lease_seconds: u32,
}

impl ManagerOptions {
    /// This replica as a candidate for the Lease `namespace/lease`.
    pub fn candidacy(&self, namespace: &str, lease: &str) -> proto::Candidacy {
        proto::Candidacy {
            namespace: namespace.into(),
            lease: lease.into(),
            identity: self.identity.clone(),
            duration_seconds: self.lease.lease_seconds,
        }
    }
}
