//! The informer against a server that plays a script.

use std::{collections::VecDeque, sync::Arc};

use flyball_api::{
    ApiError, ErrorReason, ObjectKey, Revision,
    kinds::ConfigMap,
    proto::{self, WatchRequest, WatchResponse, change::Type, watch_response::Part},
};
use flyball_client::Transport;
use futures::{future, stream};
use parking_lot::Mutex;
use serde_json::json;
use tonic::{Request, Response, Status, server::Grpc};

use super::*;

type Requests = Arc<Mutex<Vec<(u64, u64)>>>;
type Watch = Vec<Result<WatchResponse, Status>>;

/// Serves each watch in turn, and records the `resume_after` and `not_older_than` that asked for it.
fn informer(watches: Vec<Watch>) -> (Informer, Requests) {
    informer_with(Interests::default(), watches)
}

fn informer_with(mut interests: Interests, watches: Vec<Watch>) -> (Informer, Requests) {
    let (watches, requests) =
        (Arc::new(Mutex::new(VecDeque::from(watches))), Arc::new(Mutex::new(Vec::new())));
    let recorded = requests.clone();
    let watch = tower::service_fn(move |request: Request<WatchRequest>| {
        recorded.lock().push((request.get_ref().resume_after, request.get_ref().not_older_than));
        future::ok::<_, Status>(Response::new(stream::iter(watches.lock().pop_front().unwrap())))
    });
    let server = tower::service_fn(move |request| {
        let watch = watch.clone();
        async move { Ok(Grpc::new(tonic_prost::ProstCodec::default()).server_streaming(watch, request).await) }
    });
    interests.all::<ConfigMap>();
    (Informer::new(&Client::over(move || Transport::new(server.clone())), interests), requests)
}

/// Each object is a name, a uid and a revision.
fn message(part: Part, revision: u64, objects: &[(&str, &str, u64)]) -> Result<WatchResponse, Status> {
    let change = |&(name, uid, revision): &(&str, &str, u64)| {
        let metadata = json!({"name": name, "uid": uid, "resourceVersion": revision.to_string()});
        let json = json!({"metadata": metadata, "data": if name == "odd" { json!(7) } else { json!({}) }})
            .to_string();
        let object =
            proto::Object { resource: "configmaps".into(), name: name.into(), json, ..Default::default() };
        proto::Change { r#type: Type::Added.into(), object: Some(object) }
    };
    Ok(WatchResponse {
        part: part.into(),
        revision,
        changes: objects.iter().map(change).collect(),
        served: Vec::new(),
    })
}

async fn next(informer: &mut Informer) -> Vec<String> {
    let describe = |change: &AnyChange| {
        let change = change.metadata();
        let sign = if change.old.is_none() {
            "+"
        } else if change.new.is_none() {
            "-"
        } else {
            "~"
        };
        format!("{sign}{}", change.latest().name)
    };
    informer.next().await.iter().map(describe).collect()
}

#[tokio::test(start_paused = true)]
async fn a_broken_watch_resumes_and_an_expired_one_is_replaced_by_the_difference() {
    let (mut informer, requests) = informer(vec![
        vec![
            message(Part::Snapshot, 5, &[("kept", "k", 1), ("gone", "g", 2)]),
            message(Part::SnapshotEnd, 5, &[("edited", "e", 3)]),
            message(Part::Changes, 6, &[("reborn", "r1", 6)]),
        ],
        vec![Err(ApiError::new(ErrorReason::Expired, "too old").into())],
        vec![message(Part::Snapshot, 8, &[("ghost", "x", 7)]), Err(Status::unavailable("cut"))],
        vec![message(Part::SnapshotEnd, 12, &[("edited", "e", 9), ("kept", "k", 1), ("reborn", "r2", 11)])],
    ]);
    assert_eq!(next(&mut informer).await, ["+edited", "+gone", "+kept"]);
    assert_eq!(next(&mut informer).await, ["+reborn"]);
    assert_eq!(next(&mut informer).await, ["-gone", "~edited", "-reborn", "+reborn"]);
    assert_eq!(informer.snapshot().revision().0, 12);
    assert_eq!(*requests.lock(), [(0, 0), (6, 6), (0, 6), (0, 6)]);
}

#[tokio::test(start_paused = true)]
async fn a_store_that_went_back_is_listed_again_and_a_slow_server_is_waited_for() {
    let timeout = |at| vec![Err(ApiError::new(ErrorReason::Timeout, "too large").at(Revision(at)).into())];
    let (mut informer, requests) = informer(vec![
        vec![message(Part::SnapshotEnd, 9, &[("edited", "e", 8), ("lost", "l", 9)])],
        timeout(0),
        timeout(4),
        vec![message(Part::SnapshotEnd, 4, &[("edited", "e", 2), ("returned", "r", 3)])],
    ]);
    informer.next().await;
    assert_eq!(next(&mut informer).await, ["-lost", "~edited", "+returned"]);
    assert_eq!(*requests.lock(), [(0, 0), (9, 9), (9, 9), (0, 0)]);
}

#[tokio::test(start_paused = true)]
async fn a_resync_reports_even_what_has_not_changed() {
    let (mut interests, same) =
        (Interests::default(), vec![message(Part::SnapshotEnd, 5, &[("same", "s", 1)])]);
    interests.resync();
    let (mut informer, requests) = informer_with(interests, vec![same.clone(), same]);
    assert_eq!(next(&mut informer).await, ["+same"]);
    assert_eq!(next(&mut informer).await, ["+same"]);
    assert_eq!(*requests.lock(), [(0, 0), (0, 5)]);
}

#[tokio::test(start_paused = true)]
async fn a_resync_reports_each_object_once() {
    let mut interests = Interests::default();
    interests.resync();
    let before = [("edited", "e", 1), ("gone", "g", 2), ("reborn", "r1", 3), ("same", "s", 4)];
    let after = [("edited", "e", 6), ("new", "n", 7), ("reborn", "r2", 8), ("same", "s", 4)];
    let watches =
        vec![vec![message(Part::SnapshotEnd, 5, &before)], vec![message(Part::SnapshotEnd, 9, &after)]];
    let (mut informer, _) = informer_with(interests, watches);
    informer.next().await;
    assert_eq!(next(&mut informer).await, ["-gone", "~edited", "+new", "-reborn", "+reborn", "+same"]);
}

#[tokio::test(start_paused = true)]
async fn catching_up_needs_no_call_if_the_watch_stops_at_the_revision() {
    let (mut informer, requests) =
        informer(vec![vec![message(Part::SnapshotEnd, 5, &[]), message(Part::Changes, 9, &[])]]);
    informer.catch_up(Revision(9)).await.unwrap();
    assert_eq!((informer.snapshot().revision().0, requests.lock().len()), (9, 1));
}

#[tokio::test(start_paused = true)]
async fn catching_up_resumes_a_watch_that_is_past_the_revision_and_keeps_the_new_one() {
    let (mut informer, requests) = informer(vec![
        vec![message(Part::SnapshotEnd, 5, &[])],
        vec![message(Part::Changes, 9, &[])],
        vec![message(Part::Changes, 10, &[("later", "l", 10)])],
    ]);
    informer.catch_up(Revision(7)).await.unwrap();
    assert_eq!(*requests.lock(), [(0, 0), (5, 5), (9, 9)]);
    assert_eq!(next(&mut informer).await, ["+later"]);
    assert_eq!(requests.lock().len(), 3);
}

#[tokio::test]
async fn an_unreadable_object_stops_no_other() {
    let (mut informer, _) =
        informer(vec![vec![message(Part::SnapshotEnd, 2, &[("odd", "o", 1), ("fine", "f", 2)])]]);
    informer.next().await;
    assert_eq!(informer.snapshot().all::<ConfigMap>().count(), 1);
    assert!(informer.snapshot().meta(&"configmaps".into(), &ObjectKey::cluster_wide("odd")).is_some());
}
