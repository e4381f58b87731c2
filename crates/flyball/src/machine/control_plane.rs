//! The control plane's part of `init`, `join` and `restore`.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use flyball_api::well_known::groups;
use flyball_credentials::files;

use super::{CONTROL_PLANE, Daemons, Environment, Machine, create_private};
use crate::{
    backup::BackupFile,
    launcher::{self, Role, arguments},
};

pub const SERVICE_RANGE: &str = "FLYBALL_SERVICE_RANGE";
const NAME: &str = "FLYBALL_NAME";
const URL: &str = "FLYBALL_URL";
const DATA_DIR: &str = "FLYBALL_DATA_DIR";
const PEERS: &str = "FLYBALL_PEER";

#[derive(clap::Args)]
#[command(next_help_heading = "API server")]
pub struct ServerArgs {
    /// The address for both protocols
    #[arg(long, default_value = "0.0.0.0:6443", value_name = "IP:PORT")]
    listen: SocketAddr,

    /// The name or address by which others reach this machine [default: that of --listen, or the host name]
    #[arg(long, value_name = "HOST")]
    advertise: Option<String>,

    /// A further name or address for the certificate, such as a load balancer's; may be repeated
    #[arg(long, value_delimiter = ',', value_name = "HOST", value_parser = host)]
    tls_name: Vec<String>,
}

impl ServerArgs {
    pub fn url(&self) -> Result<String> {
        let (ip, port) = (self.listen.ip(), self.listen.port());
        ensure!(port != 0, "--listen needs a fixed port, since other machines will remember it");
        let advertised = match &self.advertise {
            Some(advertised) => advertised.clone(),
            None if ip.is_unspecified() => super::host_name(),
            None => ip.to_string(),
        };
        Ok(match host(&advertised)?.parse::<IpAddr>() {
            Ok(ip) => format!("https://{}", SocketAddr::new(ip, port)),
            Err(_) => format!("https://{advertised}:{port}"),
        })
    }

    /// The API server's settings, with those about its store left as they are. `peers` are the other servers' URLs.
    pub fn settings(&self, machine: &Machine, name: &str, peers: &[String]) -> Result<Environment> {
        let list = |items: &[String]| Some(items.join(",")).filter(|list| !list.is_empty());
        let mut settings = machine.environment(Role::ApiServer)?;
        settings.set(NAME, name);
        settings.set("FLYBALL_LISTEN", self.listen.to_string());
        settings.set(URL, self.url()?);
        settings.set_or_clear(PEERS, list(peers));
        settings.set_or_clear("FLYBALL_TLS_NAME", list(&self.tls_name));
        settings.set(DATA_DIR, machine.data_in_use(Role::ApiServer, DATA_DIR)?);
        settings.set("FLYBALL_PKI_DIR", machine.pki());
        settings.set("FLYBALL_KUBECONFIG_OUT", machine.admin_kubeconfig());
        Ok(settings)
    }
}

fn host(text: &str) -> Result<String> {
    rustls::pki_types::ServerName::try_from(text)
        .map(|_| text.into())
        .with_context(|| format!("{text:?} is neither a host name nor an address"))
}

impl Machine {
    pub(super) fn prepare_control_plane(&self) -> Result<()> {
        CONTROL_PLANE
            .map(|role| self.data(role))
            .iter()
            .chain([&self.pki()])
            .try_for_each(|it| create_private(it))
    }

    /// Keeps a file that a variable of the API server names, where that daemon's user can read it.
    pub(super) fn keep_file(&self, variable: &str, text: &str) -> Result<PathBuf> {
        let name = variable.trim_start_matches("FLYBALL_").trim_end_matches("_FILE");
        let file = self.pki().join(name.to_lowercase().replace('_', "-") + ".pem");
        files::replace(&file, text)?;
        Ok(file)
    }

    /// Gives credentials to the daemons beside an API server that has these settings.
    pub(super) async fn control_plane_daemons(&self, server: Environment) -> Result<Daemons> {
        let mut daemons = Daemons::new();
        for role in [Role::ControllerManager, Role::Scheduler] {
            self.issue(role, &server, &format!("system:kube-{}", role.name()), None).await?;
            let mut settings = self.client_settings(role);
            settings.set_or_clear("FLYBALL_IDENTITY", server.get(NAME));
            daemons.push((role, settings));
        }
        daemons.insert(0, (Role::ApiServer, server));
        Ok(daemons)
    }

    pub(super) async fn issue_to_own_node(&self, server: &Environment, name: &str) -> Result<()> {
        create_private(&self.data(Role::NodeAgent))?;
        self.issue(Role::NodeAgent, server, &format!("system:node:{name}"), Some(groups::NODES)).await
    }

    async fn issue(&self, role: Role, server: &Environment, user: &str, group: Option<&str>) -> Result<()> {
        let own = server.get(URL).with_context(|| format!("the API server's settings have no {URL}"))?;
        let peers = server.get(PEERS).into_iter().flat_map(|list| list.split(','));
        let mut issue = arguments!["issue", "--out", self.kubeconfig(role), "--user", user];
        issue.extend([own].into_iter().chain(peers).flat_map(|url| arguments!["--server", url]));
        issue.extend(group.into_iter().flat_map(|group| arguments!["--group", group]));
        launcher::apiserver(issue, server.variables()).await.map(drop)
    }

    /// Loads the store and the keys of an API server that has these settings, and brings them up to date.
    pub(super) async fn load(&self, backup: &BackupFile, server: &mut Environment) -> Result<()> {
        server.set(SERVICE_RANGE, &backup.summary.service_range);
        let outcome = launcher::apiserver(backup.arguments.clone(), server.variables()).await;
        // Even a refusal may have opened the store, and so left files of root's in it.
        outcome.and(self.chown_control_plane().await)
    }

    /// The backup may be of another cluster, so this machine's daemons get new credentials.
    pub async fn restore(&self, backup: &BackupFile) -> Result<()> {
        ensure!(
            self.runs(Role::ApiServer),
            "there is no control plane here; `flyball init --restore FILE` makes one"
        );
        let mut server = self.environment(Role::ApiServer)?;
        self.load(backup, &mut server).await?;
        if self.runs(Role::NodeAgent) {
            let agent = self.environment(Role::NodeAgent)?;
            let name =
                agent.get(super::node::NAME).context("the node agent's settings do not name the node")?;
            self.issue_to_own_node(&server, name).await?;
        }
        self.configure(Role::ApiServer, &server)?;
        self.control_plane_daemons(server).await?;
        self.chown_control_plane().await
    }
}
