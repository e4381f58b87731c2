//! The example Deployment `hello`, as the demo and the end-to-end tests see it from outside.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::{Context, Result, ensure};
use flyball_api::{
    Kind, ObjectKey,
    kinds::{Deployment, Lease, PodView},
    proto::Selection,
};
use flyball_client::Client;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

pub fn manifest() -> PathBuf {
    let repository = env!("CARGO_MANIFEST_DIR").trim_end_matches("crates/demo");
    [repository, "deploy/examples/hello.yaml"].iter().collect()
}

/// The pods of `hello`, if every one of them is up to date and ready.
pub async fn rolled_out(client: &Client) -> Result<Option<Vec<PodView>>> {
    let deployment = client.find::<Deployment>(&ObjectKey::new("default", "hello")).await?;
    let Deployment { metadata, spec, status } = deployment.context("there is no Deployment hello")?;
    let wanted = spec.replicas.unwrap_or(1);
    let counts = [status.replicas, status.updated_replicas, status.available_replicas];
    if status.observed_generation < metadata.generation || counts != [wanted; 3] {
        return Ok(None);
    }
    let pods =
        client.list_all(Selection::all(PodView::resource()).namespace("default").labels("app=hello")).await?;
    let mut pods = pods.iter().map(flyball_client::decode).collect::<Result<Vec<PodView>, _>>()?;
    pods.retain(PodView::is_active);
    Ok((pods.iter().all(PodView::is_ready) && i32::try_from(pods.len()) == Ok(wanted)).then_some(pods))
}

/// The controller manager that holds the Lease.
pub async fn leader(client: &Client) -> Result<Option<String>> {
    let lease = client.find::<Lease>(&ObjectKey::new("kube-system", "kube-controller-manager")).await?;
    Ok(lease.and_then(|lease| lease.spec.holder_identity).filter(|holder| !holder.is_empty()))
}

/// What a pod of `hello` serves.
pub struct Page {
    pub address: SocketAddr,
    pub text: String,
    /// The process that served it.
    pub pid: i32,
}

impl Page {
    pub async fn fetch(pod: &PodView) -> Result<Self> {
        let ip = pod.status.pod_ip.as_ref().context("the pod has no address")?;
        let port = pod.spec.containers.iter().flat_map(|container| &container.ports).next();
        let address = SocketAddr::new(ip.parse()?, port.context("the pod has no port")?.container_port);
        let mut connection =
            TcpStream::connect(address).await.with_context(|| format!("cannot reach {address}"))?;
        connection.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
        let mut response = String::new();
        connection.read_to_string(&mut response).await?;
        let text = response.lines().last().unwrap_or_default();
        ensure!(
            text.contains(&*pod.metadata.name),
            "{address} is not {}: it says {text:?}",
            pod.metadata.name
        );
        let pid = text.rsplit(' ').next().unwrap_or_default().parse().context("the page names no process")?;
        Ok(Self { address, text: text.into(), pid })
    }
}
