//! The accept loop of the servers that the agent runs for its pods.

use std::{io, net::IpAddr, time::Duration};

use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::sleep,
};

/// After a failed `accept`, which is usually a lack of file descriptors.
pub const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// Serves each connection with `handle`. It closes those that are not from a client, and those beyond the limit.
/// Never returns.
pub async fn serve<F>(
    listener: TcpListener,
    max_connections: usize,
    is_client: impl Fn(IpAddr) -> bool,
    handle: impl Fn(TcpStream) -> F,
) where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    let mut open = JoinSet::new();
    loop {
        let accepted = listener.accept().await;
        while open.try_join_next().is_some() {}
        match accepted {
            Ok((stream, peer)) if open.len() < max_connections && is_client(peer.ip()) => {
                drop(open.spawn(handle(stream)))
            }
            Ok(_) => {}
            Err(_) => sleep(ACCEPT_RETRY_DELAY).await,
        }
    }
}
