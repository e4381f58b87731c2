use axum::{Extension, routing::get};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::*;
use crate::{
    ClientCertificate,
    pki::{Credentials, Pki},
};

fn new_authority() -> Pki {
    Pki::open(tempfile::tempdir().unwrap().path()).unwrap()
}

/// Answers with whom the connection's certificate names.
async fn listen(pki: &Pki) -> SocketAddr {
    let port = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = port.local_addr().unwrap();
    let tls = Tls::new(pki.root(), pki.issue_server(vec!["localhost".into()]).unwrap()).unwrap();
    let router =
        Router::new().route("/", get(async |who: Option<Extension<ClientCertificate>>| format!("{who:?}")));
    tokio::spawn(serve(port, tls, router, Limits::default(), CancellationToken::new()));
    address
}

async fn connect(pki: &Pki, credentials: Option<Credentials>) -> TlsStream<TcpStream> {
    let mut roots = RootCertStore::empty();
    roots.add(pki.root().clone()).unwrap();
    let config = ClientConfig::builder_with_provider(flyball_daemon::tls::provider())
        .with_safe_default_protocol_versions()
        .unwrap();
    let config = config.with_root_certificates(roots);
    let config = match credentials {
        Some(Credentials { certificate, key }) => {
            config.with_client_auth_cert(vec![certificate], key.into()).unwrap()
        }
        None => config.with_no_client_auth(),
    };
    let socket = TcpStream::connect(listen(pki).await).await.unwrap();
    TlsConnector::from(std::sync::Arc::new(config))
        .connect("localhost".try_into().unwrap(), socket)
        .await
        .unwrap()
}

/// All that comes back before the server hangs up, however it does that.
async fn exchange(mut stream: impl AsyncReadExt + AsyncWriteExt + Unpin, request: &str) -> String {
    stream.write_all(request.as_bytes()).await.ok();
    let mut response = Vec::new();
    stream.read_to_end(&mut response).await.ok();
    String::from_utf8(response).unwrap()
}

#[tokio::test]
async fn only_a_client_certificate_of_this_cluster_names_anybody() {
    let (ours, theirs) = (new_authority(), new_authority());
    let who = async |credentials| exchange(connect(&ours, credentials).await, "GET / HTTP/1.0\r\n\r\n").await;
    let groups = ["a", "b", "c"].map(String::from);
    let ada = who(Some(ours.issue_client("ada", &groups).unwrap())).await;
    assert!(
        ada.contains(r#"name: "ada""#) && ada.contains(r#"["a", "b", "c", "system:authenticated"]"#),
        "{ada}"
    );
    for credentials in
        [None, theirs.issue_client("ada", &groups).ok(), ours.issue_server(vec!["ada".into()]).ok()]
    {
        assert!(who(credentials).await.ends_with("None"));
    }
}

#[tokio::test]
async fn a_peer_that_stalls_is_dropped() {
    let pki = new_authority();
    let silent = TcpStream::connect(listen(&pki).await).await.unwrap();
    let anonymous = connect(&pki, None).await;
    let member = connect(&pki, pki.issue_client("ada", &[]).ok()).await;
    tokio::time::pause();
    assert_eq!(exchange(silent, "").await, "");
    assert_eq!(exchange(anonymous, "").await, "");
    assert!(!exchange(member, "GET / HTTP/1.1\r\nHost:").await.contains("200"));
}

#[tokio::test]
async fn a_head_that_is_too_large_is_refused() {
    let pki = new_authority();
    let start = "GET / HTTP/1.0\r\nPadding: ";
    let filling = format!("{start}{}", "a".repeat(MAX_HEAD_BYTES as usize - start.len()));
    assert!(exchange(connect(&pki, None).await, &filling).await.contains(" 431 "));
    let fitting = format!("{start}{}\r\n\r\n", "a".repeat(100_000));
    assert!(exchange(connect(&pki, None).await, &fitting).await.contains(" 200 "));
}

#[tokio::test(start_paused = true)]
async fn an_http2_peer_is_told_the_limits_and_dropped_if_it_ignores_pings() {
    const PREFACE_AND_SETTINGS: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
    let (mut ours, theirs) = tokio::io::duplex(4096);
    ours.write_all(PREFACE_AND_SETTINGS).await.unwrap();
    let service = service_fn(|request: http::Request<_>| Router::new().oneshot(request));
    let start = tokio::time::Instant::now();
    protocol(true).serve_connection(TokioIo::new(theirs), service).await.ok();
    assert_eq!(start.elapsed().as_secs(), 2 * PEER_TIMEOUT.as_secs());

    let mut frames = Vec::new();
    ours.read_to_end(&mut frames).await.unwrap();
    for (identifier, value) in [(3, MAX_STREAMS_PER_CONNECTION), (6, MAX_HEAD_BYTES)] {
        let setting = [&[0, identifier][..], &value.to_be_bytes()].concat();
        assert!(frames.windows(setting.len()).any(|bytes| bytes == setting), "setting {identifier}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_http1_connection_outlives_a_request_whose_body_is_not_read() {
    const BODY_BYTES: usize = 1 << 20;
    let (ours, theirs) = tokio::io::duplex(4096);
    let router = Router::new().route("/", get(async || "next"));
    let service = service_fn(move |request| router.clone().oneshot(guard_body(request)));
    let refused =
        format!("POST / HTTP/1.1\r\nContent-Length: {BODY_BYTES}\r\n\r\n{}", "a".repeat(BODY_BYTES));
    let (protocol, requests) = (protocol(false), refused + "GET / HTTP/1.0\r\n\r\n");
    let (_, answers) =
        tokio::join!(protocol.serve_connection(TokioIo::new(theirs), service), exchange(ours, &requests));
    assert!(answers.contains(" 405 ") && answers.ends_with("next"), "{answers}");
}
