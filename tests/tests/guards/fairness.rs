//! One user's costly requests do not hold up another's small ones.

use std::cell::Cell;

use flyball_tests::{
    raw::{Call, Caller, Protocol, selection},
    until,
};
use futures::future::join_all;

use crate::server::{PODS, Server, read_and_write};
use crate::within_deadline;

const CONNECTIONS: usize = 32;
/// Each is five requests in a row. If each of those waited for a costly one, these would outlast the flood.
const ROUNDS: usize = 10;

/// While `flooder` repeats `call` on many connections, another user's rounds of small requests finish before
/// the flood has had one answer for each connection.
async fn assert_overtaken(server: &Server, flooder: &Caller, call: &Call) {
    let connections = join_all((0..CONNECTIONS).map(|_| flooder.connect())).await;
    let (answers, idle) = (Cell::new(0), server.cpu_ticks());
    let flood = join_all(connections.into_iter().map(async |connection| {
        let connection = connection.unwrap();
        while connection.succeed(call).await.is_ok() {
            answers.set(answers.get() + 1);
        }
    }));
    let other_user = async {
        until("the flood is being served", async || server.cpu_ticks() > idle + 20).await;
        let before = answers.get();
        for _ in 0..ROUNDS {
            server.admin.succeed(&Call::http_get("/livez")).await.unwrap();
            read_and_write(&server.admin).await;
        }
        answers.get() - before
    };
    tokio::select! {
        _ = flood => panic!("the flood was refused"),
        meanwhile = other_user => assert!(meanwhile < CONNECTIONS, "they waited for {meanwhile} costly answers"),
    }
}

/// `term` is repeated with 899 different values, and `last` then excludes every pod.
fn long_selector(term: impl Fn(&str) -> String, last: &str) -> String {
    let letters = || ('a'..='z').chain('A'..='Z');
    let values = letters().flat_map(|first| letters().map(move |second| format!("{first}{second}")));
    values.take(899).map(|value| term(&value) + ",").collect::<String>() + last
}

#[tokio::test]
#[ignore = "slow: cargo xtask e2e guards"]
async fn a_selector_of_900_terms_costs_as_much_as_one_and_holds_up_nobody() {
    within_deadline(async {
        let server = Server::with_pods().await;
        let viewer = server.user("viewer", "view").await;
        let (connection, pods) = (viewer.connect().await.unwrap(), || selection("pods", "default"));
        let cost = async |call: Call| {
            let before = server.cpu_ticks();
            let body = connection.succeed(&call).await.unwrap();
            assert!(body.len() < 200, "no pod matches");
            server.cpu_ticks() - before
        };
        let fields = long_selector(|value| format!("status.phase!={value}"), "status.phase!=Pending");
        let labels = long_selector(|key| format!("{key}!=x"), "!app");
        for protocol in Protocol::BOTH {
            let one_term = cost(protocol.list(pods().fields("status.phase!=Pending"))).await;
            for long in [pods().fields(&fields), pods().labels(&labels)] {
                let many_terms = cost(protocol.list(long)).await;
                assert!(
                    many_terms <= 3 * one_term + 10,
                    "{protocol:?}: {many_terms} ticks against {one_term}"
                );
            }
            let overlong = connection.call(&protocol.list(pods().fields(fields.repeat(2)))).await.unwrap();
            assert!(overlong.code == 400 && overlong.message.contains("the limit is 16384"), "{overlong:?}");
            assert_overtaken(&server, &viewer, &protocol.list(pods().fields(&fields))).await;
        }
    })
    .await;
}

#[tokio::test]
#[ignore = "slow: cargo xtask e2e guards"]
async fn tables_on_32_connections_hold_up_nobody() {
    within_deadline(async {
        let server = Server::with_pods().await;
        let viewer = server.user("viewer", "view").await;
        let table = |protocol: Protocol| protocol.table(selection("pods", "default"));
        let whole = viewer.connect().await.unwrap().succeed(&table(Protocol::Http)).await.unwrap();
        assert_eq!(str::from_utf8(&whole).unwrap().matches(r#""cells""#).count(), PODS);
        for protocol in Protocol::BOTH {
            assert_overtaken(&server, &viewer, &table(protocol)).await;
        }
    })
    .await;
}
