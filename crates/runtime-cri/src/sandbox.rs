//! A pod's sandbox: the namespaces, the address and the cgroup that its containers share.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Write},
    net::IpAddr,
    time::Duration,
};

use anyhow::{Context, ensure};
use flyball_api::{
    ObjectKey, Uid,
    kinds::{PortView, Protocol},
};
use flyball_files::{self as files, blocking};
use flyball_runtime::{DnsConfig, RecoveredPod, Runtime, Sandbox, SandboxSpec, Signal};
use futures::future::{join_all, try_join_all};
use tokio::time::timeout;

use crate::{
    CriRuntime,
    api::{self, Id, PodSandboxState, ignore_not_found, port_mapping, to_io_error},
    cgroups::CgroupLimits,
    cgroups::Cgroups,
    detached::Method,
    security,
};

/// The kernel's limit.
const MAX_HOSTNAME_BYTES: usize = 64;
/// How long [`CriRuntime::stop_pods`] waits between SIGTERM and SIGKILL.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);

/// A sandbox that runs.
#[derive(Clone)]
pub struct RunningSandbox {
    pub id: String,
    pub attempt: u32,
    pub handler: String,
    pub address: IpAddr,
}

impl CriRuntime {
    /// Removes the sandboxes of the pods that `is_selected` picks, with their containers and cgroups. The pods'
    /// files stay, and the next agent restarts them by their policy.
    pub async fn stop_pods(&self, is_selected: impl Fn(&Uid) -> bool) -> io::Result<()> {
        self.wait_for_detached_calls().await?;
        let pods = self.recover_pods().await?;
        let stop = async |pod: &RecoveredPod| {
            let terminate = pod.runs.iter().map(|run| self.stop_container(&run.id, Signal::Terminate));
            let _ = timeout(SHUTDOWN_GRACE, join_all(terminate)).await;
            self.remove_sandboxes(&pod.uid).await
        };
        try_join_all(pods.iter().filter(|pod| is_selected(&pod.uid)).map(&stop)).await.map(drop)
    }

    /// Removes the mounts and cgroups that are left once every pod has been stopped.
    pub fn tear_down(&self) -> io::Result<()> {
        files::detach_below(&self.state.join("pods"))?;
        self.cgroups.remove_all()
    }

    pub(super) fn sandbox(&self, pod: &Uid) -> io::Result<RunningSandbox> {
        let sandbox = self.sandboxes.lock().get(pod).cloned();
        sandbox.ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, "the pod has no sandbox"))
    }

    pub(super) fn sandbox_id(&self, pod: &Uid) -> io::Result<String> {
        Ok(self.sandbox(pod)?.id)
    }

    pub(super) async fn make_sandbox(
        &self,
        pod: &SandboxSpec,
        handler: &str,
        dns: DnsConfig,
    ) -> anyhow::Result<Sandbox> {
        let uid = &pod.uid;
        let attempt = self.stop_old_sandboxes(uid).await?;
        let DnsConfig { servers, searches, options } = dns;
        let mut config = self.sandbox_config(pod, attempt);
        config.dns_config = Some(api::DnsConfig { servers, searches, options });
        let hostname = &config.hostname;
        ensure!(
            hostname.len() <= MAX_HOSTNAME_BYTES,
            "the host name {hostname} is longer than 64 characters"
        );
        let (logs, hosts) = (self.log_root(uid), self.pod_folder(uid).join("hosts"));
        blocking(move || {
            fs::create_dir_all(logs).and(files::ignore_error(io::ErrorKind::NotFound, fs::remove_file(hosts)))
        })
        .await?;

        let request = api::RunPodSandboxRequest { config: Some(config), runtime_handler: handler.into() };
        let id = self.call_detached(Method::RunPodSandbox, request).await?;
        let address = self.address_of(&id).await?.context("it died at once")?;
        self.limit_cgroup(pod, Cgroups::limit).await.context("cannot limit the pod's cgroup")?;
        Ok(self.register_sandbox(uid, RunningSandbox { id, attempt, handler: handler.into(), address }))
    }

    pub(super) async fn limit_cgroup(
        &self,
        pod: &SandboxSpec,
        how: fn(&Cgroups, &SandboxSpec) -> io::Result<()>,
    ) -> io::Result<()> {
        let (cgroups, pod) = (self.cgroups.clone(), pod.clone());
        blocking(move || how(&cgroups, &pod)).await
    }

    /// Stops the pod's sandboxes, removes those that hold no container, and numbers the next.
    async fn stop_old_sandboxes(&self, pod: &Uid) -> io::Result<u32> {
        let mut next = 0;
        for api::PodSandbox { id, metadata, .. } in self.list_sandboxes(Some(pod)).await? {
            next = next.max(metadata.unwrap_or_default().attempt.saturating_add(1));
            ignore_not_found(self.containers().stop_pod_sandbox(Id { id: id.clone() }).await)?;
            let containers = self.list_containers(self.selector(Some(pod))).await?;
            if containers.iter().all(|container| container.pod_sandbox_id != id) {
                ignore_not_found(self.containers().remove_pod_sandbox(Id { id }).await)?;
            }
        }
        Ok(next)
    }

    fn register_sandbox(&self, pod: &Uid, sandbox: RunningSandbox) -> Sandbox {
        let address = sandbox.address;
        self.sandboxes.lock().insert(pod.clone(), sandbox);
        Sandbox { address, folder: Some(self.pod_folder(pod).join("volumes").into()) }
    }

    /// Unset if the sandbox is dead. One on the node's network has no address of its own.
    async fn address_of(&self, id: &str) -> io::Result<Option<IpAddr>> {
        let answer = self.containers().pod_sandbox_status(Id { id: id.into() }).await.map_err(to_io_error);
        let status =
            files::ignore_error(io::ErrorKind::NotFound, answer.map(|answer| answer.into_inner().status))?;
        let ready = status.filter(|status| status.state() == PodSandboxState::SandboxReady);
        Ok(ready.map(|status| status.network.unwrap_or_default().ip.parse().unwrap_or(self.machine.address)))
    }

    pub(super) async fn watch_sandbox(&self, pod: &Uid) {
        let Ok(id) = self.sandbox_id(pod) else { return };
        self.connection
            .watch(&id, || async { matches!(self.address_of(&id).await, Ok(None)).then_some(()) })
            .await;
    }

    /// Every pod that has a sandbox or a folder, as yet without its runs.
    pub(super) async fn recover_sandboxes(&self) -> io::Result<BTreeMap<Uid, RecoveredPod>> {
        let empty_pod = |uid: Uid| {
            (uid.clone(), RecoveredPod { uid, key: ObjectKey::default(), sandbox: None, runs: Vec::new() })
        };
        let folders = files::entries(&self.state.join("pods"))?;
        let names = folders.iter().filter_map(|folder| folder.file_name()?.to_str());
        let mut pods: BTreeMap<_, _> = names.map(|name| empty_pod(name.into())).collect();
        for api::PodSandbox { id, metadata, runtime_handler: handler, .. } in
            self.list_sandboxes(None).await?
        {
            let api::PodSandboxMetadata { name, uid, namespace, attempt } = metadata.unwrap_or_default();
            let (uid, blank) = empty_pod(uid.as_str().into());
            let pod = pods.entry(uid).or_insert(blank);
            pod.key = ObjectKey::new(namespace, name);
            if let Some(address) = self.address_of(&id).await? {
                pod.sandbox =
                    Some(self.register_sandbox(&pod.uid, RunningSandbox { id, attempt, handler, address }));
            }
        }
        Ok(pods)
    }

    pub(super) async fn stop_sandboxes(&self, pod: &Uid) -> io::Result<()> {
        self.sandboxes.lock().remove(pod);
        for api::PodSandbox { id, .. } in self.list_sandboxes(Some(pod)).await? {
            ignore_not_found(self.containers().stop_pod_sandbox(Id { id }).await)?;
        }
        let (cgroups, pod) = (self.cgroups.clone(), pod.clone());
        blocking(move || cgroups.remove(&pod)).await
    }

    pub(super) async fn remove_sandboxes(&self, pod: &Uid) -> io::Result<()> {
        self.stop_sandboxes(pod).await?;
        for api::PodSandbox { id, .. } in self.list_sandboxes(Some(pod)).await? {
            ignore_not_found(self.containers().remove_pod_sandbox(Id { id }).await)?;
        }
        self.runs.lock().retain(|run, _| run.pod != *pod);
        self.killed.lock().retain(|run| run.pod != *pod);
        Ok(())
    }

    async fn list_sandboxes(&self, pod: Option<&Uid>) -> io::Result<Vec<api::PodSandbox>> {
        let filter = Some(api::list_pod_sandbox_request::Filter { label_selector: self.selector(pod) });
        let answer = self.containers().list_pod_sandbox(api::ListPodSandboxRequest { filter }).await;
        Ok(answer.map_err(to_io_error)?.into_inner().items)
    }

    pub(super) fn sandbox_config(&self, pod: &SandboxSpec, attempt: u32) -> api::PodSandboxConfig {
        let (name, uid, namespace) =
            (pod.key.name.to_string(), pod.uid.to_string(), pod.key.namespace.to_string());
        let own_labels = pod.labels.iter().map(|(key, value)| (key.to_string(), value.to_string()));
        api::PodSandboxConfig {
            metadata: Some(api::PodSandboxMetadata { name, uid, namespace, attempt }),
            hostname: if pod.namespaces.host_network { String::new() } else { pod.hostname.clone() },
            log_directory: files::text(&self.log_root(&pod.uid)),
            dns_config: None,
            port_mappings: pod.host_ports.iter().map(port_mapping).collect(),
            labels: own_labels.chain(self.labels(pod)).collect(),
            annotations: pod.annotations.clone().into_iter().collect(),
            linux: Some(api::LinuxPodSandboxConfig {
                cgroup_parent: self.cgroups.of_pod(pod),
                security_context: Some(security::of_sandbox(pod)),
                sysctls: pod.security.sysctls.iter().cloned().collect(),
                resources: Some(CgroupLimits::new(&pod.resources).into()),
            }),
        }
    }
}

fn port_mapping(port: &PortView) -> api::PortMapping {
    let protocol = match port.protocol {
        Protocol::Tcp => port_mapping::Protocol::Tcp,
        Protocol::Udp => port_mapping::Protocol::Udp,
        Protocol::Sctp => port_mapping::Protocol::Sctp,
    };
    api::PortMapping {
        protocol: protocol.into(),
        container_port: port.container_port.into(),
        host_port: port.host_port.unwrap_or_default().into(),
        host_ip: port.host_ip.to_string(),
    }
}

/// The pod's `/etc/hosts`. Programs tell it from an image's own by its first line.
pub fn hosts(pod: &SandboxSpec, address: IpAddr) -> io::Result<Vec<u8>> {
    let mut text = if pod.namespaces.host_network {
        let machine = files::ignore_error(io::ErrorKind::NotFound, fs::read("/etc/hosts"))?;
        [b"# Kubernetes-managed hosts file (host network).\n", &machine[..], b"\n"].concat()
    } else {
        let names = pod.own_names.join("\t");
        let loopback = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback";
        format!("# Kubernetes-managed hosts file.\n{loopback}\n{address}\t{names}\n").into()
    };
    for alias in &pod.host_aliases {
        writeln!(text, "{}\t{}", alias.ip, alias.hostnames.join("\t"))?;
    }
    Ok(text)
}
