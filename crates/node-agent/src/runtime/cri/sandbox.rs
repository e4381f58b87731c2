//! A pod's sandbox: the namespaces, the address and the cgroup that its containers share.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Write},
    net::IpAddr,
    time::Duration,
};

use anyhow::{Context, ensure};
use flyball_api::{ObjectKey, Uid, kinds::Protocol};
use futures::future::{join_all, try_join_all};
use itertools::Itertools;
use tokio::time::timeout;

use super::{
    CriRuntime, RECORD_FILE,
    api::{self, Id, PodSandboxState, failure, port_mapping, unless_gone},
    cgroups::Allowance,
    detached::Method,
    security,
};
use crate::{
    files::{self, blocking},
    network::Resolver,
    pod::Pod,
    runtime::{Recovered, Runtime, Sandbox, Signal},
};

/// The kernel's limit.
const LONGEST_HOSTNAME: usize = 64;
/// How long [`CriRuntime::stop_pods`] waits between SIGTERM and SIGKILL.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);

/// A sandbox that runs.
#[derive(Clone)]
pub struct Place {
    pub id: String,
    pub attempt: u32,
    pub handler: String,
    pub address: IpAddr,
}

impl CriRuntime {
    /// Removes every sandbox, with its containers and cgroups. The pods' files stay, and the next agent
    /// restarts them by their policy.
    pub async fn stop_pods(&self) -> anyhow::Result<()> {
        self.wait_for_detached_calls().await?;
        let pods = self.recover_pods().await?;
        let stop = async |uid: &Uid| {
            let runs = pods.iter().filter(|pod| pod.uid == *uid).flat_map(|pod| &pod.runs);
            let terminate = join_all(runs.map(|run| self.stop_container(&run.id, Signal::Terminate)));
            let _ = timeout(SHUTDOWN_GRACE, terminate).await;
            anyhow::Ok(self.remove_sandboxes(uid).await?)
        };
        crate::csi::unmount_all(&self.state, &stop).await?;
        try_join_all(pods.iter().map(|pod| stop(&pod.uid))).await?;
        files::detach_below(&self.state.join("pods"))?;
        self.cgroups.remove_all()?;
        self.network.tear_down().await?;
        Ok(fs::remove_file(self.state.join(RECORD_FILE))?)
    }

    pub(super) fn place(&self, pod: &Uid) -> io::Result<Place> {
        let place = self.places.lock().get(pod).cloned();
        place.ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, "the pod has no sandbox"))
    }

    pub(super) fn sandbox_id(&self, pod: &Uid) -> io::Result<String> {
        Ok(self.place(pod)?.id)
    }

    pub(super) async fn make_sandbox(&self, pod: &Pod, handler: &str) -> anyhow::Result<Sandbox> {
        let uid = &pod.metadata.uid;
        let attempt = self.retire_sandboxes(uid).await?;
        let Resolver { servers, searches, options } = self.network.resolver(pod).await?;
        let mut config = self.sandbox_config(pod, attempt);
        config.dns_config = Some(api::DnsConfig { servers, searches, options });
        let hostname = &config.hostname;
        ensure!(hostname.len() <= LONGEST_HOSTNAME, "the host name {hostname} is longer than 64 characters");
        let (logs, hosts) = (self.log_root(uid), self.pod_folder(uid).join("hosts"));
        blocking(move || {
            fs::create_dir_all(logs).and(files::unless(io::ErrorKind::NotFound, fs::remove_file(hosts)))
        })
        .await?;

        let request = api::RunPodSandboxRequest { config: Some(config), runtime_handler: handler.into() };
        let id = self.call_detached(Method::RunPodSandbox, request).await?;
        let address = self.address_of(&id).await?.context("it died at once")?;
        let (cgroups, pod) = (self.cgroups.clone(), pod.clone());
        blocking(move || cgroups.limit(&pod)).await.context("cannot limit the pod's cgroup")?;
        Ok(self.settle(uid, Place { id, attempt, handler: handler.into(), address }))
    }

    /// Stops the pod's sandboxes, removes those that hold no container, and numbers the next.
    async fn retire_sandboxes(&self, pod: &Uid) -> io::Result<u32> {
        let mut next = 0;
        for api::PodSandbox { id, metadata, .. } in self.list_sandboxes(Some(pod)).await? {
            next = next.max(metadata.unwrap_or_default().attempt.saturating_add(1));
            unless_gone(self.containers().stop_pod_sandbox(Id { id: id.clone() }).await)?;
            let containers = self.list_containers(self.selector(Some(pod))).await?;
            if containers.iter().all(|container| container.pod_sandbox_id != id) {
                unless_gone(self.containers().remove_pod_sandbox(Id { id }).await)?;
            }
        }
        Ok(next)
    }

    fn settle(&self, pod: &Uid, place: Place) -> Sandbox {
        let address = place.address;
        self.places.lock().insert(pod.clone(), place);
        Sandbox { address, folder: Some(self.pod_folder(pod).join("volumes").into()), caveats: Vec::new() }
    }

    /// Unset if the sandbox is dead. One on the node's network has no address of its own.
    async fn address_of(&self, id: &str) -> io::Result<Option<IpAddr>> {
        let answer = self.containers().pod_sandbox_status(Id { id: id.into() }).await.map_err(failure);
        let status = files::unless(io::ErrorKind::NotFound, answer.map(|answer| answer.into_inner().status))?;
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
    pub(super) async fn recover_sandboxes(&self) -> io::Result<BTreeMap<Uid, Recovered>> {
        let trace = |uid: Uid| {
            (uid.clone(), Recovered { uid, key: ObjectKey::default(), sandbox: None, runs: Vec::new() })
        };
        let folders = files::entries(&self.state.join("pods"))?;
        let names = folders.iter().filter_map(|folder| folder.file_name()?.to_str());
        let mut pods: BTreeMap<_, _> = names.map(|name| trace(name.into())).collect();
        for api::PodSandbox { id, metadata, runtime_handler: handler, .. } in
            self.list_sandboxes(None).await?
        {
            let api::PodSandboxMetadata { name, uid, namespace, attempt } = metadata.unwrap_or_default();
            let (uid, blank) = trace(uid.as_str().into());
            let pod = pods.entry(uid).or_insert(blank);
            pod.key = ObjectKey::new(namespace, name);
            if let Some(address) = self.address_of(&id).await? {
                pod.sandbox = Some(self.settle(&pod.uid, Place { id, attempt, handler, address }));
            }
        }
        Ok(pods)
    }

    pub(super) async fn stop_sandboxes(&self, pod: &Uid) -> io::Result<()> {
        self.places.lock().remove(pod);
        for api::PodSandbox { id, .. } in self.list_sandboxes(Some(pod)).await? {
            unless_gone(self.containers().stop_pod_sandbox(Id { id }).await)?;
        }
        let (cgroups, pod) = (self.cgroups.clone(), pod.clone());
        blocking(move || cgroups.remove(&pod)).await
    }

    pub(super) async fn remove_sandboxes(&self, pod: &Uid) -> io::Result<()> {
        self.stop_sandboxes(pod).await?;
        for api::PodSandbox { id, .. } in self.list_sandboxes(Some(pod)).await? {
            unless_gone(self.containers().remove_pod_sandbox(Id { id }).await)?;
        }
        self.runs.lock().retain(|run, _| run.pod != *pod);
        self.killed.lock().retain(|run| run.pod != *pod);
        Ok(())
    }

    async fn list_sandboxes(&self, pod: Option<&Uid>) -> io::Result<Vec<api::PodSandbox>> {
        let filter = Some(api::list_pod_sandbox_request::Filter { label_selector: self.selector(pod) });
        let answer = self.containers().list_pod_sandbox(api::ListPodSandboxRequest { filter }).await;
        Ok(answer.map_err(failure)?.into_inner().items)
    }

    pub(super) fn sandbox_config(&self, pod: &Pod, attempt: u32) -> api::PodSandboxConfig {
        let (meta, spec) = (&pod.metadata, &pod.spec);
        let (name, uid, namespace) =
            (meta.name.to_string(), meta.uid.to_string(), meta.namespace.to_string());
        let full_name = full_name(pod, self.domain()).filter(|_| spec.set_hostname_as_fqdn);
        let own_labels = meta.labels.iter().map(|(key, value)| (key.to_string(), value.to_string()));
        api::PodSandboxConfig {
            metadata: Some(api::PodSandboxMetadata { name, uid, namespace, attempt }),
            hostname: if spec.host_network {
                String::new()
            } else {
                full_name.unwrap_or(pod.hostname().into())
            },
            log_directory: files::text(&self.log_root(&meta.uid)),
            dns_config: None,
            port_mappings: port_mappings(pod),
            labels: own_labels.chain(self.labels(pod)).collect(),
            annotations: meta
                .annotations
                .iter()
                .map(|(key, value)| (key.to_string(), value.to_string()))
                .collect(),
            linux: Some(api::LinuxPodSandboxConfig {
                cgroup_parent: self.cgroups.of_pod(pod),
                security_context: Some(security::of_sandbox(pod)),
                sysctls: security::sysctls(pod).collect(),
                resources: Some(Allowance::of_pod(pod).into()),
            }),
        }
    }

    pub(super) fn domain(&self) -> &str {
        self.network.domain()
    }
}

fn full_name(pod: &Pod, domain: &str) -> Option<String> {
    let subdomain = pod.spec.subdomain.as_ref()?;
    Some(format!("{}.{subdomain}.{}.svc.{domain}", pod.hostname(), pod.metadata.namespace))
}

fn port_mappings(pod: &Pod) -> Vec<api::PortMapping> {
    let view = pod.spec.view();
    let ports = view.lasting_containers().flat_map(|container| &container.ports);
    let mappings = ports.filter_map(|port| {
        let protocol = match port.protocol {
            Protocol::Tcp => port_mapping::Protocol::Tcp,
            Protocol::Udp => port_mapping::Protocol::Udp,
            Protocol::Sctp => port_mapping::Protocol::Sctp,
        };
        Some(api::PortMapping {
            protocol: protocol.into(),
            container_port: port.container_port.into(),
            host_port: port.host_port?.into(),
            host_ip: port.host_ip.to_string(),
        })
    });
    mappings.collect()
}

/// The pod's `/etc/hosts`.
pub fn hosts(pod: &Pod, address: IpAddr, domain: &str) -> io::Result<Vec<u8>> {
    let mut text = if pod.spec.host_network {
        [files::unless(io::ErrorKind::NotFound, fs::read("/etc/hosts"))?, b"\n".into()].concat()
    } else {
        let names = full_name(pod, domain).into_iter().chain([pod.hostname().into()]).join("\t");
        format!("127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n{address}\t{names}\n")
            .into()
    };
    for alias in &pod.spec.host_aliases {
        writeln!(text, "{}\t{}", alias.ip, alias.hostnames.join("\t"))?;
    }
    Ok(text)
}
