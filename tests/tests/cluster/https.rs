//! A server that stands in for one that a cluster calls.

use std::sync::Arc;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use rustls::ServerConfig;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

/// Returns its certificate as PEM, which is self-signed and for 127.0.0.1.
pub fn serve(listener: TcpListener, routes: Router) -> String {
    let own = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let (chain, key) = (vec![own.cert.der().clone()], own.signing_key.into());
    #[expect(deprecated, reason = "ring is the only provider that is linked")]
    let tls = ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key).unwrap();
    let (acceptor, routes) = (TlsAcceptor::from(Arc::new(tls)), TowerToHyperService::new(routes));
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let Ok(stream) = acceptor.accept(socket).await else { continue };
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), routes.clone()));
        }
    });
    own.cert.pem()
}
