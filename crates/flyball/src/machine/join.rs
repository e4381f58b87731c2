//! `flyball join`: a further machine, as a node, a replica of the control plane, or both.
//!
//! The token is sent only over a connection to a server that the authority it pins has certified.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use flyball_api::{
    ApiError, ErrorReason,
    proto::{ControlPlane, JoinRequest, JoinResponse},
};
use flyball_client::{Client, Kubeconfig};
use flyball_credentials::{
    files,
    join_token::JoinToken,
    kubeconfig::{self, UserCredentials},
};
use flyball_daemon::flags::https_url;
use http::Uri;
use itertools::Itertools;
use jiff::Timestamp;
use rcgen::{KeyPair, PublicKeyData};

use super::{Daemons, InstallArgs, Machine, control_plane::ServerArgs, create_private, node::NodeArgs, pin};
use crate::{launcher::Role, terminal};

#[derive(clap::Args)]
pub struct Join {
    /// The cluster's API servers. The daemons here fail over among them
    #[arg(required = true, value_name = "URL", value_parser = https_url)]
    servers: Vec<Uri>,

    /// From `flyball init` or `flyball token`
    // Not parsed by clap, whose complaint would quote it.
    #[arg(long, env = "FLYBALL_JOIN_TOKEN", hide_env_values = true)]
    token: String,

    /// Also run an API server, a controller manager and a scheduler. The cluster must be on etcd
    #[arg(long)]
    control_plane: bool,

    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    node: NodeArgs,
    #[command(flatten)]
    install: InstallArgs,
}

impl Join {
    pub async fn run(self) -> Result<()> {
        ensure!(
            self.control_plane || !self.node.no_node,
            "with --no-node, only --control-plane leaves anything to do"
        );
        let (token, name): (JoinToken, _) = (self.token.trim().parse()?, self.node.name()?);
        let machine = self.install.begin(self.control_plane).await?;
        let own = self.control_plane.then(|| self.server.url()).transpose()?;
        if let Some(own) = &own {
            self.node.check_route(&machine, own).await?;
        }
        let cluster = self.find_cluster(&token).await?;
        let mut key = (!self.node.no_node).then(|| node_key(&machine)).transpose()?;

        let client = Client::new(&cluster)?;
        let ask = async |key: Option<&KeyPair>| {
            let request = JoinRequest {
                token: token.reveal(),
                node_name: key.map(|_| name.clone()).unwrap_or_default(),
                node_public_key: key.map(|key| key.subject_public_key_info().into()).unwrap_or_default(),
                node_pod_range: self.node.pod_range.map(|range| range.to_string()).unwrap_or_default(),
                control_plane: self.control_plane,
            };
            client.cluster().join(request).await.map_err(ApiError::from)
        };
        let mut answer = ask(key.as_ref()).await;
        if answer.as_ref().is_err_and(|error| error.reason == ErrorReason::Expired) {
            terminal::remark("This machine's key has been revoked, so it gets a new one.");
            files::replace(&key_file(&machine), &KeyPair::generate()?.serialize_pem())?;
            key = Some(node_key(&machine)?);
            answer = ask(key.as_ref()).await;
        }
        let JoinResponse { node_certificate, control_plane } =
            answer.with_context(|| format!("cannot join through {}", cluster.server))?.into_inner();

        let servers = own.into_iter().chain(self.servers.iter().map(origin)).unique().collect_vec();
        let mut daemons = match control_plane {
            Some(shared) => self.replicate(&machine, &name, &servers[1..], shared).await?,
            None => Daemons::new(),
        };
        if let Some(key) = key {
            let user = &format!("system:node:{name}");
            let holder = UserCredentials { user, certificate: &node_certificate, key: &key.serialize_pem() };
            let text = kubeconfig::render(&servers, &cluster.authority, &holder);
            files::replace(&machine.kubeconfig(Role::NodeAgent), &text)?;
        }
        daemons.extend(self.node.settings(&machine)?);
        self.install.finish(&machine, daemons).await
    }

    /// The first of the servers that presents the pinned authority, as a kubeconfig without credentials.
    async fn find_cluster(&self, token: &JoinToken) -> Result<Kubeconfig> {
        let mut failures = Vec::new();
        for server in &self.servers {
            match pin::authority(server, token).await {
                Ok(authority) => {
                    return Ok(Kubeconfig {
                        server: origin(server),
                        other_servers: Vec::new(),
                        namespace: None,
                        authority: authority.into(),
                        identity: None,
                        token: None,
                        origin: None,
                    });
                }
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        Err(anyhow!(failures.join("\n")))
    }

    async fn replicate(
        &self,
        machine: &Machine,
        name: &str,
        peers: &[String],
        shared: ControlPlane,
    ) -> Result<Daemons> {
        let ControlPlane { keys, settings, setting_files } = shared;
        let is_plain = |name: &String| name.chars().all(|c| c.is_ascii_alphanumeric() || "._".contains(c));
        let mut names = keys.keys().chain(settings.keys()).chain(setting_files.keys());
        ensure!(
            names.all(is_plain),
            "the API server sent a file or a setting under a name that cannot be used"
        );
        machine.prepare_control_plane()?;
        for (name, text) in &keys {
            let file = machine.pki().join(name);
            if let Some(other) = files::find(&file)?.filter(|found| found != text) {
                ensure!(self.install.force, "{} holds another key; --force replaces it", file.display());
                // The Secrets of the cluster that was here cannot be read without its keys.
                let aside = format!("{name}.replaced-{}", Timestamp::now().as_second());
                files::replace(&machine.pki().join(aside), &other)?;
            }
            files::replace(&file, text)?;
        }
        let mut server = self.server.settings(machine, name, peers)?;
        settings.iter().for_each(|(variable, value)| server.set(variable, value));
        for (variable, text) in &setting_files {
            server.set(variable, machine.keep_file(variable, text)?);
        }
        machine.control_plane_daemons(server).await
    }
}

/// Saved before it is shown to anybody, so that a join whose answer is lost can be repeated.
fn node_key(machine: &Machine) -> Result<KeyPair> {
    create_private(&machine.data(Role::NodeAgent))?;
    let file = key_file(machine);
    let pem = files::read_or_create(&file, || anyhow::Ok(KeyPair::generate()?.serialize_pem()))?;
    KeyPair::from_pem(&pem).with_context(|| format!("{} should hold the node's key", file.display()))
}

fn key_file(machine: &Machine) -> PathBuf {
    machine.data(Role::NodeAgent).join("node.key")
}

/// Without the slash that a `Uri` ends in.
fn origin(url: &Uri) -> String {
    url.to_string().trim_end_matches('/').into()
}
