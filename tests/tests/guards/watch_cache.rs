//! A few changes of a large object expire nobody's pages or watches.

use flyball_api::proto::{ListRequest, ListResponse};
use flyball_tests::raw::{Connection, Protocol, selection, target};
use http_body_util::BodyExt;
use prost::Message;
use serde_json::{Value, json};

use crate::server::Server;
use crate::{megabyte, within_deadline};

struct Page {
    revision: u64,
    name: String,
    continue_token: String,
}

/// The next page of one Secret.
async fn page(connection: &Connection, protocol: Protocol, namespace: &str, token: &str) -> Page {
    let selection = Some(selection("secrets", namespace));
    let request = ListRequest { selection, limit: 1, continue_token: token.into(), ..Default::default() };
    let body = connection.succeed(&protocol.list_with(request)).await.unwrap();
    if protocol == Protocol::Grpc {
        let ListResponse { revision, objects, continue_token, .. } = Message::decode(&body[5..]).unwrap();
        return Page { revision, name: objects[0].name.clone(), continue_token };
    }
    let list: Value = serde_json::from_slice(&body).unwrap();
    let text = |path| list.pointer(path).and_then(Value::as_str).unwrap_or_default().to_owned();
    let revision = text("/metadata/resourceVersion").parse().unwrap();
    Page { revision, name: text("/items/0/metadata/name"), continue_token: text("/metadata/continue") }
}

#[tokio::test]
#[ignore = "slow: cargo xtask e2e guards"]
async fn patches_of_a_large_secret_expire_no_pager_and_no_watch() {
    within_deadline(async {
        let server = Server::start().await;
        for namespace in ["default", "kube-public"] {
            server.create("secrets", namespace, "a", json!({})).await;
            server.create("secrets", namespace, "b", json!({})).await;
        }
        server.create("secrets", "default", "large", json!({"data": {"key": megabyte()}})).await;
        let editor = server.user("editor", "edit").await.connect().await.unwrap();
        for protocol in Protocol::BOTH {
            let label = async |namespace, name, value: String| {
                let patch = json!({"metadata": {"labels": {"round": format!("{protocol:?}-{value}")}}});
                editor.succeed(&protocol.merge(target("secrets", namespace, name), &patch)).await.unwrap();
            };
            let mut first_pages = Vec::new();
            for namespace in ["kube-public", "default", ""] {
                first_pages.push((namespace, page(&server.admin, protocol, namespace, "").await));
            }
            for number in 0..15 {
                label("default", "large", number.to_string()).await;
            }
            label("default", "a", "last".into()).await;
            label("kube-public", "a", "last".into()).await;

            for (namespace, first) in first_pages {
                let second = page(&server.admin, protocol, namespace, &first.continue_token).await;
                assert_eq!((second.revision, &*second.name), (first.revision, "b"));

                let watch = protocol.watch(selection("secrets", namespace), first.revision);
                let (mut events, mut seen) =
                    (server.admin.send(&watch).await.unwrap().into_body(), Vec::new());
                let is_last = |seen: &[u8]| {
                    let end = String::from_utf8_lossy(&seen[seen.len().saturating_sub(32 << 10)..]);
                    end.contains(&format!("{protocol:?}-last"))
                };
                while !is_last(&seen) {
                    let frame = events.frame().await.expect("the watch has expired").unwrap();
                    seen.extend_from_slice(&frame.into_data().expect("the watch has expired"));
                }
                let patches = String::from_utf8_lossy(&seen).matches(r#""name":"large""#).count();
                assert_eq!(
                    patches,
                    if namespace == "kube-public" { 0 } else { 15 },
                    "{protocol:?} {namespace}"
                );
            }
        }
    })
    .await;
}
