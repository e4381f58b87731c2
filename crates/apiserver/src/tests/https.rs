//! An HTTPS server for the tests that play a webhook or an OIDC provider.

use std::sync::Arc;

use axum::Router;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use rcgen::{BasicConstraints, CertificateParams, IsCa};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

/// Serves until the test ends, with one self-signed certificate, which it returns as PEM.
pub fn serve(listener: TcpListener, routes: Router) -> String {
    let key = crate::new_key().unwrap();
    let mut params = CertificateParams::new(["127.0.0.1".into(), "hooks.default.svc".into()]).unwrap();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let certificate = params.self_signed(&key).unwrap();
    let tls = rustls::ServerConfig::builder_with_provider(flyball_daemon::tls::provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate.der().clone()], key.into());
    let (acceptor, routes) = (TlsAcceptor::from(Arc::new(tls.unwrap())), TowerToHyperService::new(routes));
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let Ok(stream) = acceptor.accept(socket).await else { continue };
            let http = hyper::server::conn::http1::Builder::new();
            tokio::spawn(http.serve_connection(TokioIo::new(stream), routes.clone()));
        }
    });
    certificate.pem()
}
