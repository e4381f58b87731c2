//! An API server under resource limits, and its users.

use std::{fs, process::Command};

use flyball_client::Kubeconfig;
use flyball_tests::{
    Cluster, Run,
    raw::{Caller, Connection, Protocol, target},
    state, until,
};
use futures::{StreamExt, stream};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

pub const PODS: usize = 4000;
pub const MEMORY_LIMIT_MIB: u64 = 512;
/// Also the hard limit, so that the server cannot raise it.
pub const DESCRIPTOR_LIMIT: usize = 1024;
const SERVER_ONLY: &str = "--nodes 0 --managers 0 --schedulers 0";

pub struct Server {
    pub admin: Connection,
    pub cluster: Cluster,
}

impl Server {
    pub async fn start() -> Self {
        Self::start_in(Cluster::unstarted()).await
    }

    /// etcd is started first, so that the limits are the API server's alone.
    pub async fn on_etcd() -> Self {
        let cluster = Cluster::up(&format!("{SERVER_ONLY} --store etcd"));
        stop_api_server(&cluster).await;
        Self::start_in(cluster).await
    }

    async fn start_in(cluster: Cluster) -> Self {
        let server = Self::up(cluster, &[]).await;
        server.create("serviceaccounts", "default", "default", json!({})).await;
        server.create("configmaps", "default", "small", json!({})).await;
        server
    }

    /// With [`PODS`] pods in the default namespace, and no memory left over from creating them.
    pub async fn with_pods() -> Self {
        static BACKUP: OnceCell<Vec<u8>> = OnceCell::const_new();
        let cluster = Cluster::unstarted();
        fs::write(cluster.scratch().join("backup"), BACKUP.get_or_init(backup_with_pods).await).unwrap();
        cluster.flyball("restore backup").succeeds();
        Self::up(cluster, &[]).await
    }

    pub async fn restart(self, environment: &[(&str, &str)]) -> Self {
        stop_api_server(&self.cluster).await;
        Self::up(self.cluster, environment).await
    }

    /// The API server inherits the limits from `flyball up`.
    async fn up(cluster: Cluster, environment: &[(&str, &str)]) -> Self {
        let up = cluster.flyball(&format!("up --port 0 {SERVER_ONLY}"));
        let limits = [format!("--data={}", MEMORY_LIMIT_MIB << 20), format!("--nofile={DESCRIPTOR_LIMIT}")];
        let mut limited = Command::new("prlimit");
        limited.args(limits).arg(up.get_program()).args(up.get_args()).current_dir(cluster.scratch());
        limited.envs(environment.iter().copied()).succeeds();
        Self { admin: Caller::new(&cluster.kubeconfig()).unwrap().connect().await.unwrap(), cluster }
    }

    pub fn administrator(&self) -> Caller {
        Caller::new(&self.cluster.kubeconfig()).unwrap()
    }

    pub fn user_without_role(&self, name: &str) -> Caller {
        self.cluster.flyball(&format!("kubeconfig {name} --out {name}")).succeeds();
        Caller::new(&Kubeconfig::load(&self.cluster.scratch().join(name)).unwrap()).unwrap()
    }

    /// A new user, who has `role` in every namespace.
    pub async fn user(&self, name: &str, role: &str) -> Caller {
        let binding = json!({
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "User", "name": name}],
        });
        self.create("clusterrolebindings.rbac.authorization.k8s.io", "", name, binding).await;
        self.user_without_role(name)
    }

    pub async fn create(&self, resource: &str, namespace: &str, name: &str, object: Value) {
        self.admin.succeed(&Protocol::Grpc.create(target(resource, namespace, name), object)).await.unwrap();
    }

    /// Starts measuring, and returns a way to ask by how much the resident memory has been higher since.
    pub fn memory_growth_mib(&self) -> impl Fn() -> u64 {
        // This resets the peak to what is resident now.
        fs::write(self.proc("clear_refs"), "5").unwrap();
        let peak_mib = || {
            let status = fs::read_to_string(self.proc("status")).unwrap();
            let kib = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
            kib.parse::<u64>().unwrap() >> 10
        };
        let start = peak_mib();
        move || peak_mib().saturating_sub(start)
    }

    /// In user and kernel mode, in hundredths of a second.
    pub fn cpu_ticks(&self) -> u64 {
        let stat = fs::read_to_string(self.proc("stat")).unwrap();
        let times = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
        times.map(|ticks| ticks.parse::<u64>().unwrap()).sum()
    }

    pub fn threads(&self) -> usize {
        fs::read_dir(self.proc("task")).unwrap().count()
    }

    pub fn open_descriptors(&self) -> usize {
        fs::read_dir(self.proc("fd")).unwrap().count()
    }

    fn proc(&self, file: &str) -> String {
        format!("/proc/{}/{file}", self.cluster.pid("apiserver-0"))
    }
}

async fn stop_api_server(cluster: &Cluster) {
    let pid = cluster.pid("apiserver-0");
    cluster.signal("apiserver-0", Signal::TERM);
    until("the API server has stopped", async || state(pid).is_none()).await;
}

/// Reads and patches a small object, over both protocols.
pub async fn read_and_write(connection: &Connection) {
    let small = || target("configmaps", "default", "small");
    for protocol in Protocol::BOTH {
        let patch = json!({"data": {"key": fastrand::u64(..).to_string()}});
        connection.succeed(&protocol.get(small())).await.unwrap();
        connection.succeed(&protocol.merge(small(), &patch)).await.unwrap();
    }
}

pub fn pod() -> Value {
    let env =
        Vec::from_iter((0..5).map(|number| json!({"name": format!("SETTING_{number}"), "value": "on"})));
    let resources = json!({"requests": {"cpu": "100m", "memory": "128Mi"}});
    let container = json!({"name": "web", "image": "web:1", "env": env, "resources": resources});
    json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [container]}})
}

async fn backup_with_pods() -> Vec<u8> {
    let server = Server::start().await;
    let create = async |number| server.create("pods", "default", &format!("web-{number}"), pod()).await;
    stream::iter(0..PODS).for_each_concurrent(32, create).await;
    server.cluster.flyball("backup backup").succeeds();
    fs::read(server.cluster.scratch().join("backup")).unwrap()
}
