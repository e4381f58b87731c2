//! Answers take little memory, however many or large they are.

use flyball_api::proto::{ListRequest, ListResponse};
use flyball_tests::raw::{Answer, Call, Protocol, selection, target};
use futures::future::try_join_all;
use prost::Message;
use serde_json::json;

use crate::server::{PODS, Server, read_and_write};
use crate::{megabyte, within_deadline};

#[tokio::test]
#[ignore = "slow: cargo xtask e2e guards"]
async fn a_thousand_unread_answers_of_a_megabyte_are_not_a_gigabyte() {
    within_deadline(async {
        let (server, value) = (Server::start().await, megabyte());
        server.create("configmaps", "default", "large", json!({"data": {"key": value}})).await;
        let viewer = server.user("viewer", "view").await;
        for protocol in Protocol::BOTH {
            let (connection, growth) = (viewer.connect().await.unwrap(), server.memory_growth_mib());
            let call = protocol.get(target("configmaps", "default", "large"));
            let mut unread = try_join_all((0..1000).map(|_| connection.send(&call))).await.unwrap();
            read_and_write(&server.admin).await;
            assert!(growth() < 128, "{protocol:?}: {} MiB", growth());
            let cores = std::thread::available_parallelism().unwrap().get();
            assert!(server.threads() < 48 + 4 * cores, "{} threads", server.threads());

            let first = Answer::read(unread.swap_remove(0)).await.unwrap();
            assert_eq!(first.code, 200, "{}", first.message);
            assert!(String::from_utf8_lossy(&first.body).contains(&value));
        }
    })
    .await;
}

#[tokio::test]
#[ignore = "slow: cargo xtask e2e guards"]
async fn a_list_is_streamed_in_every_format() {
    within_deadline(async {
        let server = Server::with_pods().await;
        let viewer = server.user("viewer", "view").await.connect().await.unwrap();
        let growth = server.memory_growth_mib();
        let assert_streamed = |format: &str, pods: usize| {
            assert_eq!(pods, PODS, "{format}");
            assert!(growth() < 32, "{format}: {} MiB", growth());
        };
        let yaml = Call { accept: "application/yaml", ..Call::http_get("/api/v1/pods") };
        for (format, call, image) in [
            ("YAML", yaml, "image: "),
            ("pretty JSON", Call::http_get("/api/v1/pods?pretty=true"), r#""image": "web:1""#),
        ] {
            let body = viewer.succeed(&call).await.unwrap();
            let lines = str::from_utf8(&body).unwrap().lines();
            assert_streamed(
                format,
                lines.filter(|line| line.contains(image) && line.contains("web:1")).count(),
            );
        }

        let (mut request, mut pods) =
            (ListRequest { selection: Some(selection("pods", "")), ..Default::default() }, 0);
        while pods == 0 || !request.continue_token.is_empty() {
            let body = viewer.succeed(&Protocol::Grpc.list_with(request.clone())).await.unwrap();
            let page = ListResponse::decode(&body[5..]).unwrap();
            (request.continue_token, pods) = (page.continue_token, pods + page.objects.len());
        }
        assert_streamed("gRPC", pods);
    })
    .await;
}
