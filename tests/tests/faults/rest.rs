//! A plain HTTPS client that shares no code with Flyball's, and never repeats a request.

use std::{io, sync::Arc};

use axum::http::Request;
use flyball_api::ErrorReason;
use flyball_client::Kubeconfig;
use futures::{Stream, StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::Value as Json;
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
};

use crate::connection::Failure;

pub struct RestClient {
    server: String,
    client: Client<HttpsConnector<HttpConnector>, String>,
}

impl RestClient {
    pub fn new(config: &Kubeconfig, server: &str) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(&config.authority).unwrap()).unwrap();
        let (certificate, key) = config.identity.as_ref().unwrap();
        let chain = vec![CertificateDer::from_pem_slice(certificate).unwrap()];
        #[expect(deprecated, reason = "ring is the only provider that is linked")]
        let tls = ClientConfig::builder().with_root_certificates(Arc::new(roots));
        let tls = tls.with_client_auth_cert(chain, PrivateKeyDer::from_pem_slice(key).unwrap()).unwrap();
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_only().enable_http1().build();
        Self { server: server.into(), client: Client::builder(TokioExecutor::new()).build(connector) }
    }

    pub async fn request(&self, request: Request<String>) -> Result<Json, Failure> {
        let body = self.send(request).await?.collect().await.map_err(|_| Failure::Unanswered)?;
        Ok(serde_json::from_slice(&body.to_bytes()).unwrap())
    }

    /// The events of a watch, one from each line.
    pub async fn watch(
        &self,
        request: Request<String>,
    ) -> Result<impl Stream<Item = Result<Json, Failure>> + use<>, Failure> {
        let chunks = self.send(request).await?.into_data_stream().map_err(io::Error::other);
        let lines = FramedRead::new(StreamReader::new(chunks), LinesCodec::new());
        Ok(lines.map(|line| Ok(serde_json::from_str(&line.map_err(|_| Failure::Unanswered)?).unwrap())))
    }

    async fn send(&self, mut request: Request<String>) -> Result<Incoming, Failure> {
        *request.uri_mut() = format!("{}{}", self.server, request.uri()).parse().unwrap();
        let response = self.client.request(request).await.map_err(|_| Failure::Unanswered)?;
        match response.status().as_u16() {
            200..300 => Ok(response.into_body()),
            code if code == ErrorReason::Timeout.http_code() => Err(Failure::Unanswered),
            code => Err(Failure::Refused(code)),
        }
    }
}
