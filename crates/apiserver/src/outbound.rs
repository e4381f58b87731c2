//! HTTPS connections to other people's servers: by a URL, or to the endpoints of a Service. They are kept for reuse.

pub mod trust;

use std::{io, time::Duration};

use axum::body::Body;
use flyball_api::ObjectKey;
use http::Uri;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use rustls::ClientConfig;
use tokio::{net::TcpStream, time::timeout};
use tower::{service_fn, util::BoxCloneSyncService};

use crate::{Cache, Detail, backends, json::text, registry::SERVICES};

/// After this long, the next address of a Service is tried.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

type Dialer = BoxCloneSyncService<Uri, TokioIo<TcpStream>, io::Error>;
pub type Pool = legacy::Client<HttpsConnector<Dialer>, Body>;

/// With a `service`, a request's URL gives only the port of that Service, and the name that its certificate must have.
pub fn pool(cache: Cache, service: Option<ObjectKey>, tls: ClientConfig) -> Pool {
    let dialer = Dialer::new(service_fn(move |url| dial(cache.clone(), service.clone(), url)));
    let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_only().enable_http1();
    legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIMEOUT)
        .build(connector.wrap_connector(dialer))
}

pub fn service_url(ObjectKey { namespace, name }: &ObjectKey, port: &serde_json::Value) -> String {
    format!("https://{name}.{namespace}.svc:{port}")
}

/// Keeps only the root cause. The layers above it say only that the client failed.
pub fn failure(error: legacy::Error) -> anyhow::Error {
    anyhow::anyhow!("{}", anyhow::Error::new(error).root_cause())
}

async fn dial(cache: Cache, service: Option<ObjectKey>, url: Uri) -> io::Result<TokioIo<TcpStream>> {
    let port = url.port_u16().unwrap_or(443);
    let mut hosts = match service {
        Some(service) => hosts_of(&cache, &service, port).map_err(io::Error::other)?,
        None => vec![(url.host().unwrap_or_default().trim_matches(['[', ']']).into(), port)],
    };
    fastrand::shuffle(&mut hosts);
    let last = hosts.pop().ok_or_else(|| io::Error::other("no endpoints available for its Service"))?;
    let connect = async |host| {
        let stream = TcpStream::connect(host).await?;
        stream.set_nodelay(true).map(|()| TokioIo::new(stream))
    };
    for host in hosts {
        if let Ok(Ok(stream)) = timeout(CONNECT_TIMEOUT, connect(host)).await {
            return Ok(stream);
        }
    }
    connect(last).await
}

/// The ready addresses behind a port of a Service.
pub fn hosts_of(cache: &Cache, key: &ObjectKey, port: u16) -> Result<Vec<(String, u16)>, String> {
    let service = cache.get(&SERVICES, key).ok_or_else(|| format!("the Service {key} does not exist"))?;
    let spec = &service.to_value(Detail::WithoutManagedFields)["spec"];
    if spec["type"] == "ExternalName" {
        return Ok(vec![(text(&spec["externalName"]).into(), port)]);
    }
    let name =
        backends::port_name(spec, port).ok_or_else(|| format!("the Service {key} has no port {port}"))?;
    Ok(backends::ready(cache, key, name).into_iter().map(|backend| (backend.address, backend.port)).collect())
}
