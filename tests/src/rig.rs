//! A cluster that runs real containers: a control plane and nodes, each on a host of one [`Network`],
//! and a host outside the cluster. Needs root, kubectl and the packages that `.ci/install` installs.

mod images;
mod node;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
};

use flyball_api::{
    ErrorReason,
    proto::{GetRequest, Target},
};
use flyball_client::{Client, Kubeconfig};
use serde_json::Value;

pub use self::{
    images::{
        BUSYBOX, PAUSE, PRIVATE_BUSYBOX, PRIVATE_REGISTRY, REGISTRY, REGISTRY_PASSWORD, REGISTRY_USER,
        prepare as prepare_images,
    },
    node::Node,
};
use crate::{
    Run, eventually,
    namespaces::{Daemon, Host, Network, NetworkGuard},
    program,
};

/// On the hosts' own subnet, so that they find these addresses by ARP.
pub const LOAD_BALANCER_RANGE: &str = "198.51.100.224/28";

/// Flags are split at spaces.
pub struct Options<'a> {
    pub nodes: usize,
    /// Otherwise the test calls [`Rig::start_agent`].
    pub start_agents: bool,
    pub agent_flags: &'a str,
    pub manager_flags: &'a str,
    /// The folder of Flyball's programs, in place of freshly built ones.
    pub programs: Option<&'a Path>,
}

impl Default for Options<'_> {
    fn default() -> Self {
        Self { nodes: 2, start_agents: true, agent_flags: "", manager_flags: "", programs: None }
    }
}

/// While it exists, the thread that started it is on the network of [`Self::control`].
pub struct Rig {
    pub control: Host,
    pub nodes: Vec<Node>,
    /// Has no route to pods or Services. The nodes' `/etc/resolv.conf` names it, though it serves nothing.
    pub outside: Host,
    pub apiserver: Daemon,
    pub manager: Daemon,
    pub scheduler: Daemon,
    programs: Programs,
    client: Client,
    manifests: AtomicU32,
    _network_guard: NetworkGuard,
    pub network: Network,
}

impl Rig {
    /// Two nodes. Call it inside a Tokio runtime that runs on this thread.
    pub fn start() -> Self {
        Self::with(Options::default())
    }

    pub fn with(options: Options) -> Self {
        let folder = options.programs.map_or_else(|| program(""), Path::to_owned);
        let network = Network::new();
        let (control, outside) = (network.host("control"), network.host("outside"));
        let programs = Programs { folder, control: control.clone() };
        let apiserver = control.spawn("apiserver", &programs.apiserver());

        prepare_images(network.dir());
        let nodes: Vec<_> = (0..options.nodes).map(|index| Node::start(&network, index, &outside)).collect();

        apiserver.ready();
        let [manager, scheduler] = ["controller-manager", "scheduler"].map(|role| {
            let mut command = programs.client(role, &format!("system:kube-{role}"), None);
            command.args(["--identity", role]);
            if role == "controller-manager" {
                command.args(["--load-balancer-range", LOAD_BALANCER_RANGE]);
                command.args(options.manager_flags.split_whitespace());
            }
            control.spawn(role, &command)
        });
        let rig = Self {
            client: Client::new(&Kubeconfig::load(&network.dir().join("kubeconfig")).unwrap()).unwrap(),
            manifests: 0.into(),
            _network_guard: control.enter(),
            control,
            nodes,
            outside,
            apiserver,
            manager,
            scheduler,
            programs,
            network,
        };
        rig.nodes.iter().for_each(Node::wait_for_runtime);
        if options.start_agents {
            (0..options.nodes).for_each(|index| rig.start_agent(index, options.agent_flags));
        }
        rig.manager.ready();
        rig.scheduler.ready();
        rig
    }

    /// Starts a node's agent for the first time, and waits until it is ready.
    pub fn start_agent(&self, index: usize, flags: &str) {
        let node = &self.nodes[index];
        let user = format!("system:node:{}", node.name);
        node.start_agent(self.programs.client("node-agent", &user, Some("system:nodes")), flags);
    }

    /// Kills the API server, the manager and the scheduler, and starts them again.
    pub fn restart_control_plane(&self) {
        let daemons = [&self.apiserver, &self.manager, &self.scheduler];
        daemons.iter().for_each(|daemon| daemon.kill());
        daemons.iter().for_each(|daemon| daemon.start().ready());
    }

    /// The folder in which commands run. Every host sees it.
    pub fn dir(&self) -> &Path {
        self.network.dir()
    }

    /// Adds a busybox image, such as `app:2`, to both registries. `config` adds to its OCI
    /// configuration, as in `{"User": "1000"}`. Returns its name in the open registry.
    pub fn publish(&self, name: &str, config: Value) -> String {
        images::publish(self.dir(), name, config);
        format!("{REGISTRY}/{name}")
    }

    /// The real kubectl, as the administrator. The arguments are split at spaces.
    pub fn kubectl(&self, arguments: &str) -> Command {
        let mut command = self.control.command("kubectl");
        command.args(arguments.split_whitespace());
        command
            .env("KUBECONFIG", self.dir().join("kubeconfig"))
            .env("KUBECACHEDIR", self.dir().join("cache"));
        command
    }

    /// Runs `kubectl apply` on a manifest, and returns what it printed.
    pub fn apply(&self, manifest: &str) -> String {
        let file = format!("manifest-{}.yaml", self.manifests.fetch_add(1, Ordering::Relaxed));
        fs::write(self.dir().join(&file), manifest).unwrap();
        self.kubectl("apply -f").arg(file).succeeds()
    }

    /// A script in a pod, which may be followed by flags, as in `web -c sidecar`.
    pub fn exec(&self, pod: &str, script: &str) -> Command {
        let mut command = self.kubectl(&format!("exec {pod} -- sh -ec"));
        command.arg(script);
        command
    }

    /// The administrator's client.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// An object of the default namespace, or a cluster-wide one, of a resource such as `deployments.apps`.
    /// Null if there is none.
    pub async fn object(&self, resource: &str, name: &str) -> Value {
        for namespace in ["default", ""] {
            let (resource, namespace, name) = (resource.into(), namespace.into(), name.into());
            let target = Some(Target { resource, namespace, name, ..Target::default() });
            match self.client.get(GetRequest { target, ..GetRequest::default() }).await {
                Ok(object) => return serde_json::from_str(&object.json).unwrap(),
                Err(error) if matches!(error.reason, ErrorReason::NotFound | ErrorReason::BadRequest) => {}
                Err(error) => panic!("{error}"),
            }
        }
        Value::Null
    }

    /// Waits until [`Self::object`] satisfies `holds`, and returns it.
    pub async fn until(&self, resource: &str, name: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let mut latest = LastSeen(Value::Null);
        eventually(&format!("{resource}/{name} is as expected"), async || {
            latest.0 = self.object(resource, name).await;
            holds(&latest.0).then(|| latest.0.take())
        })
        .await
    }

    /// Waits until a pod is ready, and returns it.
    pub async fn ready(&self, pod: &str) -> Value {
        self.until("pods", pod, is_ready).await
    }
}

/// Of a pod or a node.
pub fn is_ready(object: &Value) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

/// Shows what a wait was looking at when it gave up.
struct LastSeen(Value);

impl Drop for LastSeen {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("its last status: {:#}", self.0["status"]);
        }
    }
}

/// Makes the command lines of Flyball's daemons, with paths that start from the network's folder.
struct Programs {
    folder: PathBuf,
    control: Host,
}

impl Programs {
    fn apiserver(&self) -> Command {
        let address = self.control.address;
        let mut command = Command::new(self.folder.join("flyball-apiserver"));
        command.args("--data-dir data --pki-dir pki --kubeconfig-out kubeconfig".split(' '));
        command.arg(format!("--listen={address}:6443")).env("FLYBALL_ADVERTISE_ADDRESS", address.to_string());
        command
    }

    /// A daemon with credentials of its own.
    fn client(&self, role: &str, user: &str, group: Option<&str>) -> Command {
        let (server, kubeconfig) = (format!("https://{}:6443", self.control.address), format!("{user}.json"));
        let mut issue = self.control.command(self.folder.join("flyball-apiserver"));
        issue.args(["issue", "--pki-dir", "pki", "--server", &server, "--user", user, "--out", &kubeconfig]);
        issue.args(group.map(|group| format!("--group={group}"))).succeeds();
        let mut command = Command::new(self.folder.join(format!("flyball-{role}")));
        command.args(["--kubeconfig", &kubeconfig]);
        command
    }
}
