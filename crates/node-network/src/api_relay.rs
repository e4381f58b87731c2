//! Carries pods' connections to an API server that only this node can reach, such as one on loopback.
//! TLS passes through, so a pod gains nothing of the agent's identity.

use std::{io, net::IpAddr, time::Duration};

use http::uri::Authority;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    time::timeout,
};

use crate::connections;

const MAX_CONNECTIONS: usize = 4096;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn serve(listener: TcpListener, server: Authority, is_client: impl Fn(IpAddr) -> bool) {
    let server = format!("{}:{}", server.host(), server.port_u16().unwrap_or(443));
    connections::serve(listener, MAX_CONNECTIONS, is_client, |client| {
        relay_connection(client, server.clone())
    })
    .await;
}

async fn relay_connection(mut client: TcpStream, server: String) -> io::Result<()> {
    let mut server = timeout(CONNECT_TIMEOUT, TcpStream::connect(server)).await??;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    copy_bidirectional(&mut client, &mut server).await.map(drop)
}
