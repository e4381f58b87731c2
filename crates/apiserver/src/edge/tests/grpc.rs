use flyball_api::{ErrorReason, Kind, ObjectKey, kinds::ConfigMap, proto};
use futures::{StreamExt, stream};
use serde_json::Value;

use super::{Cluster, named};

fn target() -> Option<proto::Target> {
    Some(proto::Target::new(ConfigMap::resource(), &ObjectKey::new("default", "one")))
}

#[tokio::test]
async fn every_verb_shows_in_a_watch() {
    let cluster = Cluster::start().await;
    let (client, selection) = (cluster.admin.grpc(), proto::Selection::all(ConfigMap::resource()));
    let request = proto::WatchRequest { selections: vec![selection.clone()], ..Default::default() };
    let mut watch = client.watch(request).await.unwrap();
    assert_eq!(watch.message().await.unwrap().unwrap().part(), proto::watch_response::Part::SnapshotEnd);

    let create = proto::CreateRequest { target: target(), json: named("one").to_string(), options: None };
    let created = client.create(create).await.unwrap();
    assert_eq!(watch.message().await.unwrap().unwrap().changes[0].object, created.object);

    let patch =
        proto::PatchRequest { target: target(), json: r#"{"data":{"a":"b"}}"#.into(), ..Default::default() };
    let patched = client.patch(patch).await.unwrap().object.unwrap();
    assert_eq!(watch.message().await.unwrap().unwrap().revision, patched.revision);
    assert_eq!(client.list_all(selection.clone()).await.unwrap(), [patched]);

    let list = proto::ListRequest { selection: Some(selection), as_table: true, ..Default::default() };
    let table: Value = serde_json::from_str(&client.list(list).await.unwrap().table).unwrap();
    assert_eq!(table["rows"][0]["cells"][0], "one");

    client.delete(proto::DeleteRequest { target: target(), ..Default::default() }).await.unwrap();
    assert_eq!(watch.message().await.unwrap().unwrap().changes[0].r#type(), proto::change::Type::Deleted);

    cluster.server.shut_down();
    assert_eq!(watch.message().await.unwrap_err().code(), tonic::Code::Unavailable);
}

#[tokio::test]
async fn a_campaign_needs_the_right_to_its_lease_and_its_term_fences_writes() {
    let cluster = Cluster::start().await;
    let mut elections = cluster.user("system:kube-scheduler", &[]).grpc().elections();
    let candidacy = |lease: &str| {
        let (namespace, identity) = ("kube-system".into(), "me".into());
        let first = proto::Candidacy { namespace, lease: lease.into(), identity, duration_seconds: 600 };
        stream::iter([first]).chain(stream::pending())
    };
    let refusal = elections.campaign(candidacy("kube-controller-manager")).await.unwrap_err();
    assert_eq!(refusal.code(), tonic::Code::PermissionDenied);

    let mut terms = elections.campaign(candidacy("kube-scheduler")).await.unwrap().into_inner();
    let term = terms.message().await.unwrap().unwrap();
    let create = async |term| {
        let options = Some(proto::WriteOptions { term: Some(term), ..Default::default() });
        cluster
            .admin
            .grpc()
            .create(proto::CreateRequest { target: target(), json: named("one").to_string(), options })
            .await
    };
    let earlier = proto::Term { revision: term.revision - 1, ..term.clone() };
    assert_eq!(create(earlier).await.unwrap_err().reason, ErrorReason::Deposed);
    create(term).await.unwrap();
}

#[tokio::test]
async fn each_write_of_a_batch_has_its_own_outcome_and_needs_its_own_right() {
    let cluster = Cluster::start().await;
    let create_all = async |client: flyball_client::Client, names: [&str; 3]| {
        let create = |name: &str| {
            let target = Some(proto::Target::new(ConfigMap::resource(), &ObjectKey::new("default", name)));
            client.create(proto::CreateRequest { target, json: named(name).to_string(), options: None })
        };
        let outcomes = futures::future::join_all(names.map(create)).await.into_iter();
        Vec::from_iter(outcomes.map(|outcome| match outcome {
            Ok(response) => response.object.unwrap().name,
            Err(error) => error.reason.as_str().to_owned(),
        }))
    };
    let admin = cluster.admin.grpc().batching();
    assert_eq!(create_all(admin.clone(), ["a", "B!", "c"]).await, ["a", "Invalid", "c"]);
    assert_eq!(create_all(admin, ["d", "e", "a"]).await, ["d", "e", "AlreadyExists"]);
    assert_eq!(
        create_all(cluster.user("nobody", &[]).grpc().batching(), ["x", "y", "z"]).await,
        ["Forbidden"; 3]
    );
}

#[tokio::test]
async fn the_answers_to_a_batch_fit_the_default_limit_of_a_client() {
    let cluster = Cluster::start().await;
    let large = serde_json::json!({"metadata": {"name": "one"}, "data": {"a": "a".repeat(900_000)}});
    let client = cluster.admin.grpc();
    client
        .create(proto::CreateRequest { target: target(), json: large.to_string(), options: None })
        .await
        .unwrap();
    let options = Some(proto::WriteOptions { dry_run: true, ..Default::default() });
    let delete = proto::DeleteRequest { target: target(), deletion: None, options };
    let writes = vec![proto::BatchedWrite { verb: Some(proto::batched_write::Verb::Delete(delete)) }; 12];
    let mut objects = proto::objects_client::ObjectsClient::new(cluster.admin.transport());
    let answers = objects.batch(proto::BatchRequest { writes }).await.unwrap().into_inner();
    let counts: Vec<_> = answers.map(|answer| answer.unwrap().outcomes.len()).collect().await;
    assert_eq!(counts, [1; 12]);
}
