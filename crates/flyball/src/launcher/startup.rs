//! Brings a folder's processes in line with its settings: etcd, the API servers, then all others at once.

use std::{
    cell::RefCell,
    ffi::OsString,
    io::ErrorKind,
    net::{Ipv4Addr, TcpListener},
    path::Path,
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use flyball_api::well_known::groups;
use flyball_client::{Client, Kubeconfig};
use futures::future::{join_all, try_join, try_join_all};
use itertools::Itertools;

use super::{
    containerd,
    daemon::{Daemon, Role},
    etcd,
    folder::Folder,
    network::NetworkLock,
    nodes,
    process::Process,
    programs::{self, Launch, arguments},
    settings::{Runtime, Settings, Store},
    stop_all,
};
use crate::terminal;

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Startup<'a> {
    folder: &'a Folder,
    settings: &'a Settings,
    started: RefCell<Vec<Process>>,
}

impl<'a> Startup<'a> {
    pub fn new(folder: &'a Folder, settings: &'a Settings) -> Self {
        Self { folder, settings, started: RefCell::default() }
    }

    /// Returns the API server's address, once every daemon is ready.
    pub async fn run(&self, saved: Option<Settings>, lock: Option<NetworkLock>) -> Result<String> {
        let Self { folder, settings, .. } = *self;
        let port = self.port_to_start_on().await?;

        // The data will depend on these few settings even if this start fails. The rest are
        // saved only once they have worked.
        let provisional = Settings {
            max_registered_nodes: settings.max_registered_nodes,
            ..saved.as_ref().unwrap_or(settings).clone()
        };
        if saved.as_ref() != Some(&provisional) {
            folder.save_settings(&provisional)?;
        }
        if settings.runtime == Runtime::Cri {
            containerd::start(folder, |process| self.started.borrow_mut().push(process)).await?;
            containerd::load_own_images().await?;
        }

        let store = self.ensure_store().await?;
        let others =
            (1..).zip(settings.other_ports()).map(|(index, port)| self.ensure_other_server(index, port));
        let (admin, _) = try_join(self.ensure_server(store, port, lock), try_join_all(others)).await?;
        let clients = settings.daemons().filter(|daemon| !daemon.is_server());
        try_join_all(clients.map(|daemon| self.ensure_client(daemon, &admin))).await?;
        self.remove_surplus(&admin).await?;

        if settings.runtime == Runtime::Cri && settings.nodes > 0 {
            containerd::wait_for_node(&Client::new(&admin)?).await?;
        }
        let finished = Settings { max_registered_nodes: settings.nodes, ..settings.clone() };
        if finished != provisional {
            folder.save_settings(&finished)?;
        }
        Ok(admin.server)
    }

    pub fn started(&self) -> Vec<Daemon> {
        self.started.borrow().iter().map(|process| process.daemon).sorted().collect()
    }

    /// Stops what `run` started.
    pub async fn stop_started(self) {
        let stop = async |process: Process| {
            process.stop().await.and_then(|()| self.folder.remove_pid_file(process.daemon))
        };
        for error in
            join_all(self.started.take().into_iter().map(stop)).await.into_iter().filter_map(Result::err)
        {
            terminal::report(&error);
        }
    }

    /// `None` if the API server already runs on a port that will do.
    async fn port_to_start_on(&self) -> Result<Option<u16>> {
        let wanted = self.settings.port;
        let last =
            server_in(&self.folder.kubeconfig()).and_then(|server| server.rsplit_once(':')?.1.parse().ok());
        let last: Option<u16> = last.filter(|&last| wanted == 0 || wanted == last);
        if last.is_some() && Process::find(self.folder, Daemon::SERVER).await?.is_some() {
            let listed = Kubeconfig::load(&self.folder.kubeconfig())?.other_servers;
            // It writes the administrator's kubeconfig, so it starts again when the list of servers changes.
            return Ok(last.filter(|_| listed != self.other_servers()));
        }
        let port = last.unwrap_or(wanted);
        match TcpListener::bind((Ipv4Addr::LOCALHOST, port)) {
            Ok(_) => Ok(Some(port)),
            Err(_) if wanted == 0 => Ok(Some(0)),
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                bail!("port {port} is in use; choose another with --port, or any free one with --port 0")
            }
            Err(error) => Err(error).with_context(|| format!("cannot listen on port {port}")),
        }
    }

    /// Starts the members of etcd that are not running, if the cluster is on etcd. Returns the flags that
    /// connect the first API server to the store.
    pub async fn ensure_store(&self) -> Result<Vec<OsString>> {
        let (folder, Store::Etcd { ports, .. }) = (self.folder, self.settings.store) else {
            return Ok(self.store_flags(0));
        };
        etcd::Keys::of(folder).ensure()?;
        let ensure =
            |index| self.ensure(Daemon { role: Role::Etcd, index }, etcd::member_flags(folder, ports, index));
        try_join_all((0..etcd::MEMBERS).map(ensure)).await?;
        Ok(self.store_flags(0))
    }

    fn store_flags(&self, server: u16) -> Vec<OsString> {
        match self.settings.store {
            Store::Sled => arguments!["--data-dir", self.folder.data()],
            Store::Etcd { ports, .. } => etcd::client_flags(self.folder, ports, server),
        }
    }

    fn other_servers(&self) -> Vec<String> {
        self.settings.other_ports().into_iter().map(etcd::url).collect()
    }

    async fn ensure_other_server(&self, index: u16, port: u16) -> Result<()> {
        let arguments = [self.store_flags(index), self.server_flags(port)].concat();
        self.ensure(Daemon { role: Role::ApiServer, index }, arguments).await
    }

    fn server_flags(&self, port: u16) -> Vec<OsString> {
        let mut flags = arguments!["--pki-dir", self.folder.pki(), "--listen", format!("127.0.0.1:{port}")];
        if self.settings.runtime == Runtime::Process {
            flags.extend(arguments!["--service-range", self.settings.network.services()]);
        }
        flags
    }

    /// The first API server, which holds the network's lock. Returns the administrator's kubeconfig.
    async fn ensure_server(
        &self,
        store: Vec<OsString>,
        port: Option<u16>,
        lock: Option<NetworkLock>,
    ) -> Result<Kubeconfig> {
        let folder = self.folder;
        let Some(port) = port else {
            // It may be frozen, or left half started by an `up` that was killed.
            let admin = Kubeconfig::load(&folder.kubeconfig())?;
            let client = Client::new(&admin)?;
            let response = tokio::time::timeout(RESPONSE_TIMEOUT, client.discover(Default::default())).await;
            let response = response.map_err(anyhow::Error::from).and_then(|response| Ok(response?));
            response.context("the API server runs but does not answer; `flyball down` stops it")?;
            return Ok(admin);
        };
        stop_all(folder, [Daemon::SERVER]).await?;
        let mut arguments = [store, self.server_flags(port)].concat();
        arguments.extend(arguments!["--kubeconfig-out", folder.kubeconfig()]);
        arguments.extend(self.other_servers().into_iter().flat_map(|peer| arguments!["--peer", peer]));
        let (network, mut input) = (self.settings.network, Stdio::null());
        if self.settings.runtime == Runtime::Process {
            match lock.or_else(|| network.lock()) {
                Some(lock) => input = lock.into(),
                None => terminal::warn(format_args!(
                    "another running cluster also uses {network}, so their pods and Services may clash"
                )),
            }
        }
        self.launch(Daemon::SERVER, arguments, input).await?;
        Ok(Kubeconfig::load(&folder.kubeconfig())?)
    }

    /// A daemon that runs with other flags, or against other servers, is started afresh.
    async fn ensure_client(&self, daemon: Daemon, admin: &Kubeconfig) -> Result<()> {
        // Each starts with another server, which spreads the load.
        let mut servers = admin.servers();
        let first = (daemon.role as usize + usize::from(daemon.index)) % servers.len();
        servers.rotate_left(first);
        let (credentials, flags) = (self.folder.credentials(daemon), self.flags(daemon));
        if let Some(process) = Process::find(self.folder, daemon).await? {
            let knows_them = Kubeconfig::load(&credentials).is_ok_and(|config| config.servers() == servers);
            if process.command_line().ends_with(&flags) && knows_them {
                // While the API servers were down, it could not renew its certificate.
                let were_down = self.started().iter().any(Daemon::is_server);
                return if were_down { self.issue(daemon, &servers).await } else { Ok(()) };
            }
            process.stop().await?;
        }
        self.issue(daemon, &servers).await?;

        let mut arguments = arguments!["--kubeconfig", credentials];
        if daemon.role == Role::NodeAgent && self.settings.runtime != Runtime::Simulated {
            arguments.extend(arguments!["--state-dir", self.folder.node_state(daemon.index)]);
        }
        self.launch(daemon, [arguments, flags].concat(), Stdio::null()).await
    }

    async fn issue(&self, daemon: Daemon, servers: &[&str]) -> Result<()> {
        let mut issue =
            arguments!["issue", "--pki-dir", self.folder.pki(), "--out", self.folder.credentials(daemon)];
        issue.extend(servers.iter().flat_map(|server| arguments!["--server", server]));
        issue.extend(self.user(daemon));
        programs::run(Role::ApiServer, issue)
            .await
            .with_context(|| format!("cannot issue credentials to {daemon}"))
    }

    /// The flags that hold no path, which another `up` may spell differently.
    fn flags(&self, daemon: Daemon) -> Vec<OsString> {
        let Settings { runtime, network, nodes, .. } = self.settings;
        let (name, pods) = (nodes::name(daemon.index), network.pods(daemon.index));
        match (daemon.role, runtime) {
            (Role::NodeAgent, Runtime::Process) => {
                arguments!["--runtime", "process", "--node-name", name, "--pod-range", pods]
            }
            (Role::NodeAgent, Runtime::Cri) => containerd::agent_flags(&name),
            (Role::NodeAgent, Runtime::Simulated) => {
                arguments!["--runtime", "simulated", "--node-name", "node", "--node-count", nodes.to_string()]
            }
            _ => arguments!["--identity", daemon.to_string()],
        }
    }

    fn user(&self, daemon: Daemon) -> Vec<OsString> {
        match (daemon.role, self.settings.runtime) {
            (Role::NodeAgent, Runtime::Process | Runtime::Cri) => {
                arguments![
                    "--user",
                    format!("system:node:{}", nodes::name(daemon.index)),
                    "--group",
                    groups::NODES
                ]
            }
            (Role::NodeAgent, Runtime::Simulated) => arguments!["--user", "flyball:simulated-nodes"],
            (role, _) => arguments!["--user", format!("system:kube-{}", role.name())],
        }
    }

    async fn ensure(&self, daemon: Daemon, arguments: Vec<OsString>) -> Result<()> {
        match Process::find(self.folder, daemon).await? {
            Some(_) => Ok(()),
            None => self.launch(daemon, arguments, Stdio::null()).await,
        }
    }

    async fn launch(&self, daemon: Daemon, arguments: Vec<OsString>, input: Stdio) -> Result<()> {
        let (launch, process) = Launch::begin(self.folder, daemon, arguments, input)?;
        self.started.borrow_mut().extend(process);
        launch.ready().await
    }

    async fn remove_surplus(&self, admin: &Kubeconfig) -> Result<()> {
        let Self { folder, settings, .. } = *self;
        let surplus = folder.daemons()?.into_iter().filter(|daemon| !settings.daemons().contains(daemon));
        let surplus = surplus.sorted().collect_vec();
        stop_all(folder, surplus.iter().copied()).await?;
        if !surplus.is_empty() {
            terminal::say(format_args!("Stopped {}.", surplus.iter().format(", ")))?;
        }
        if settings.nodes < settings.max_registered_nodes {
            nodes::remove(folder, &Client::new(admin)?, settings.nodes..settings.max_registered_nodes)
                .await?;
        }
        Ok(())
    }
}

fn server_in(kubeconfig: &Path) -> Option<String> {
    Kubeconfig::load(kubeconfig).ok().map(|config| config.server)
}
