//! One try of a probe or a hook. An error is worded for the pod's events.

use anyhow::{Context, anyhow, ensure};
use flyball_node::pod::{self, Action};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use tokio::{net::TcpStream, time::sleep};
use tonic::transport::Endpoint;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use super::{Prober, http};

impl Prober {
    /// A success may come with a warning.
    pub(super) async fn perform(&self, action: &Action) -> anyhow::Result<Option<String>> {
        match action {
            Action::Exec { command } => {
                let executed = self.runtime.exec(&self.run, command).await?;
                ensure!(executed.succeeded, "the command failed: {:?}", executed.output.trim_end());
            }
            Action::HttpGet(get) => {
                return http::get(get, &self.authority(get.host.as_deref(), &get.port)?).await;
            }
            Action::TcpSocket { host, port } => {
                connect(&self.authority(host.as_deref(), port)?).await?;
            }
            Action::Grpc { port, service } => {
                check_health(
                    &self.authority(None, &IntOrString::Int(*port))?,
                    service.clone().unwrap_or_default(),
                )
                .await?;
            }
            Action::Sleep { seconds } => sleep(pod::seconds(*seconds)).await,
        }
        Ok(None)
    }

    fn authority(&self, host: Option<&str>, port: &IntOrString) -> anyhow::Result<String> {
        let port = match port {
            IntOrString::Int(number) => *number,
            IntOrString::String(name) => {
                let port = self.container.ports.iter().find(|port| port.name == name);
                port.with_context(|| format!("the container has no port named {name:?}"))?
                    .container_port
                    .into()
            }
        };
        let host = host.map_or_else(|| self.address.to_string(), String::from);
        Ok(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
    }
}

pub(super) async fn connect(authority: &str) -> anyhow::Result<TcpStream> {
    TcpStream::connect(authority).await.with_context(|| format!("cannot connect to {authority}"))
}

async fn check_health(authority: &str, service: String) -> anyhow::Result<()> {
    let channel = Endpoint::from_shared(format!("http://{authority}"))?.connect().await;
    let mut health = HealthClient::new(channel.with_context(|| format!("cannot connect to {authority}"))?);
    let answer = health.check(HealthCheckRequest { service }).await;
    let status =
        answer.map_err(|refusal| anyhow!("{}: {:?}", refusal.code(), refusal.message()))?.get_ref().status();
    ensure!(status == ServingStatus::Serving, "the service is {}", status.as_str_name());
    Ok(())
}
