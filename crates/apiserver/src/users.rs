//! The names of the users and groups that mean something to the API server.

use flyball_api::ObjectKey;
pub use flyball_api::well_known::groups::{MASTERS, NODES as NODES_GROUP};
pub use flyball_api::well_known::users::{CONTROLLER_MANAGER, NODE_PREFIX, SCHEDULER};
use smol_str::{SmolStr, format_smolstr};

/// The API server itself.
pub const API_SERVER: &str = "system:apiserver";
/// The holder of the kubeconfig that the API server writes.
pub const ADMINISTRATOR: &str = "flyball-admin";
/// The other daemons, except for node agents.
pub const DAEMONS: [&str; 3] = [CONTROLLER_MANAGER, SCHEDULER, "flyball:simulated-nodes"];
/// The group that every caller with valid credentials is in.
pub const AUTHENTICATED: &str = "system:authenticated";

const SERVICE_ACCOUNT_PREFIX: &str = "system:serviceaccount:";

/// Whether this is the name of one of the [`DAEMONS`] or of a node agent.
pub fn is_daemon(name: &str) -> bool {
    DAEMONS.contains(&name) || name.starts_with(NODE_PREFIX)
}

/// Whether only the cluster itself gives out credentials under this name.
pub fn is_reserved(name: &str) -> bool {
    is_daemon(name) || [API_SERVER, ADMINISTRATOR].contains(&name)
}

/// The user name of a ServiceAccount.
pub fn of_service_account(namespace: &str, account: &str) -> SmolStr {
    format_smolstr!("{SERVICE_ACCOUNT_PREFIX}{namespace}:{account}")
}

/// The ServiceAccount that has this user name, if it is such a name.
pub fn service_account(name: &str) -> Option<ObjectKey> {
    let (namespace, name) = name.strip_prefix(SERVICE_ACCOUNT_PREFIX)?.split_once(':')?;
    (!namespace.is_empty() && !name.is_empty() && !name.contains(':'))
        .then(|| ObjectKey::new(namespace, name))
}

/// The groups that every ServiceAccount of `namespace` is in.
pub fn service_account_groups(namespace: &str) -> [SmolStr; 2] {
    ["system:serviceaccounts".into(), format_smolstr!("system:serviceaccounts:{namespace}")]
}
