//! Many connections, and slow ones.

use flyball_tests::raw::{Answer, Caller, Connection, Protocol, raise_descriptor_limit, target};
use futures::{StreamExt, future::try_join_all, stream::FuturesUnordered};
use rustix::process::Signal;
use serde_json::json;
use tokio::{io::AsyncReadExt, net::TcpStream};

use crate::server::{DESCRIPTOR_LIMIT, Server, read_and_write};
use crate::{megabyte, within_deadline};

const SLOW_BODIES: usize = 66;

/// Enough for the store to open new files.
async fn write_large_objects(connection: &Connection) {
    for protocol in [Protocol::BOTH; 3].concat() {
        let object = json!({"metadata": {"generateName": "large-"}, "data": {"key": megabyte()}});
        connection.succeed(&protocol.create(target("configmaps", "default", ""), object)).await.unwrap();
    }
}

#[tokio::test]
#[ignore = "slow: cargo xtask e2e guards"]
async fn idle_anonymous_connections_make_way_and_leave_the_store_its_descriptors() {
    within_deadline(async {
        raise_descriptor_limit().unwrap();
        let server = Server::start().await;
        let mut anonymous = Vec::new();
        for _ in 0..1100 {
            anonymous.push(TcpStream::connect(server.administrator().address).await.unwrap());
        }
        write_large_objects(&server.admin).await;
        // This connection is accepted after all of theirs.
        read_and_write(&server.administrator().connect().await.unwrap()).await;
        assert!(server.open_descriptors() < DESCRIPTOR_LIMIT - 64);
        assert_eq!(anonymous[0].read(&mut [0]).await.unwrap_or_default(), 0, "the oldest one is closed");
    })
    .await;
}

#[tokio::test]
#[ignore = "slow: cargo xtask e2e guards"]
async fn a_thousand_connections_at_once_fit_the_backlog() {
    within_deadline(async {
        raise_descriptor_limit().unwrap();
        let server = Server::start().await;
        let administrator = server.administrator();
        // A server that accepts nothing leaves a connection only the backlog. One that does not fit never connects.
        server.cluster.freeze("apiserver-0").await;
        let sockets = try_join_all((0..1000).map(|_| TcpStream::connect(administrator.address))).await;
        server.cluster.signal("apiserver-0", Signal::CONT);
        let last = sockets.unwrap().pop().unwrap();
        read_and_write(&administrator.handshake(last).await.unwrap()).await;
    })
    .await;
}

#[tokio::test]
#[ignore = "slow: cargo xtask e2e guards"]
async fn slow_bodies_cost_only_their_sender() {
    within_deadline(async {
        let server = Server::start().await;
        let (nobody, editor) = (server.user_without_role("nobody"), server.user("editor", "edit").await);
        for protocol in Protocol::BOTH {
            let object = json!({"data": {"key": megabyte().repeat(2) + &megabyte()[..900_000]}});
            let call = protocol.create(target("configmaps", "default", "slow"), object);
            let stall = |caller: &Caller| {
                let (caller, call) = (caller.clone(), call.clone());
                let send = async move {
                    let connection = caller.connect().await.unwrap();
                    Answer::read(connection.send_stalled(&call).await.unwrap()).await.unwrap().code
                };
                tokio_util::task::AbortOnDropHandle::new(tokio::spawn(send))
            };

            let growth = server.memory_growth_mib();
            let codes = try_join_all((0..SLOW_BODIES).map(|_| stall(&nobody))).await.unwrap();
            assert_eq!(codes, [403; SLOW_BODIES], "{protocol:?}");
            assert!(growth() < 64, "{protocol:?}: {} MiB for bodies that nobody may send", growth());

            let mut stalled = FuturesUnordered::from_iter((0..SLOW_BODIES).map(|_| stall(&editor)));
            for _ in 0..SLOW_BODIES / 2 {
                assert_eq!(stalled.next().await.unwrap().unwrap(), 429, "{protocol:?}");
            }
            write_large_objects(&server.admin).await;
        }
    })
    .await;
}
