//! The conditions that a write commits under: a live owner, an active namespace, and authorization.

use futures::future::join_all;

use super::*;

/// Holds each write of a Secret between its checks and its commit, for ten seconds.
struct SlowAdmission;

impl Admission for SlowAdmission {
    fn validate<'a>(&'a self, review: &'a mut Review<'_>) -> BoxFuture<'a, Result<(), ApiError>> {
        Box::pin(async move {
            if review.is(&"secrets".into()) {
                pass(10).await;
            }
            Ok(())
        })
    }
}

async fn owned_by(cluster: &Cluster, path: &str) -> Cluster {
    let (Target { resource, key, .. }, owner) = (cluster.target(path), cluster.get(path).await.unwrap());
    let uid = text(&owner["metadata"]["uid"]).into();
    cluster.using(|options| options.live_owner = Some(Owner { resource, key, uid }))
}

#[tokio::test(start_paused = true)]
async fn an_owner_must_exist_unmarked_under_its_uid() {
    let cluster = Cluster::start().await;
    cluster.create("configmaps owner", json!({"metadata": {"finalizers": ["a.io/hold"]}})).await.unwrap();
    let owned = owned_by(&cluster, "configmaps owner").await;
    owned.create("secrets a", json!({})).await.unwrap();
    cluster.delete("configmaps owner").await.unwrap();
    assert_eq!(refusal(owned.create("secrets b", json!({})).await), ErrorReason::Conflict);
    cluster.patch("configmaps owner", json!({"metadata": {"finalizers": null}})).await.unwrap();
    cluster.create("configmaps owner", json!({})).await.unwrap();
    assert_eq!(refusal(owned.create("secrets b", json!({})).await), ErrorReason::Conflict);
    assert_eq!(cluster.api.cache().hidden_under("live/").len(), 1, "only the namespace guards anything now");
}

#[tokio::test(start_paused = true)]
async fn a_namespace_deleted_during_admission_stops_the_create() {
    for has_guarded_before in [false, true] {
        let cluster = Cluster::with(Config { admission: vec![Arc::new(SlowAdmission)], ..config() }).await;
        cluster.create("namespaces team", json!({})).await.unwrap();
        if has_guarded_before {
            cluster.create("configmaps team/earlier", json!({})).await.unwrap();
        }
        let (created, _) = tokio::join!(cluster.create("secrets team/late", json!({})), async {
            pass(5).await;
            cluster.delete("namespaces team").await.unwrap()
        });
        assert_eq!(created.unwrap_err().details.unwrap().causes[0].reason, "NamespaceTerminating");
    }
}

#[tokio::test(start_paused = true)]
async fn writes_that_need_a_live_owner_neither_wait_for_each_other_nor_retry_when_it_changes() {
    let cluster = Cluster::with(Config { admission: vec![Arc::new(SlowAdmission)], ..config() }).await;
    cluster.create("configmaps owner", json!({})).await.unwrap();
    let owned = owned_by(&cluster, "configmaps owner").await;
    owned.create("secrets first", json!({})).await.unwrap();

    let (start, before) = (Instant::now(), *cluster.store.commits.lock());
    let creates =
        join_all((0..200).map(|_| owned.create("secrets", json!({"metadata": {"generateName": "s"}}))));
    let (created, _) = tokio::join!(creates, async {
        pass(5).await;
        cluster.patch("configmaps owner", json!({"data": {"changed": "meanwhile"}})).await.unwrap()
    });
    assert!(created.iter().all(Result::is_ok));
    assert_eq!(*cluster.store.commits.lock() - before, 201);
    assert!(start.elapsed() < Duration::from_millis(10_010), "all shared one flush of virtual time");
}

#[tokio::test(start_paused = true)]
async fn every_verb_and_each_selection_is_authorized() {
    #[derive(Default)]
    struct NoSecrets(Mutex<Vec<String>>);

    impl Authorizer for NoSecrets {
        fn authorize(&self, _: &Cache, user: &User, asked: &Attributes) -> Result<(), ApiError> {
            let Attributes { verb, resource, subresource, namespace, name, .. } = asked;
            if user.name == "tester" {
                self.0.lock().push(format!("{verb} {resource}/{subresource} {namespace}/{name}"));
            }
            if resource.as_str() == "secrets" {
                Err(ApiError::forbidden(resource, name, "no"))
            } else {
                Ok(())
            }
        }
    }

    let authorizer = Arc::new(NoSecrets::default());
    let cluster = Cluster::with(Config { authorizer: authorizer.clone(), ..config() }).await;
    let (api, secrets) =
        (&cluster.api, Selection { namespace: "default".into(), ..Selection::all("secrets") });
    let named = Selection { fields: "metadata.name=a".parse().unwrap(), ..secrets.clone() };
    let selections = vec![Selection::all("*"), named];
    let refusals = [
        refusal(cluster.get("secrets a").await),
        refusal(cluster.create("secrets a", json!({})).await),
        refusal(cluster.replace("secrets a status", json!({})).await),
        refusal(cluster.patch("secrets a", json!({})).await),
        refusal(cluster.delete("secrets a").await),
        refusal(api.list(&user(), &secrets, &ListOptions::default()).await),
        refusal(api.delete_collection(&user(), &secrets, Deletion::default(), WriteOptions::default()).await),
        refusal(api.watch(&user(), selections, WatchStart::Now, Progress::Never).await.map(drop)),
    ];
    assert_eq!(refusals, [ErrorReason::Forbidden; 8]);
    cluster.patch_as(PatchType::Apply { force: false }, "configmaps new", json!({})).await.unwrap();
    expect_test::expect![[r#"
        get secrets/ default/a
        create secrets/ default/
        update secrets/status default/a
        patch secrets/ default/a
        delete secrets/ default/a
        list secrets/ default/
        deletecollection secrets/ default/
        watch */ /
        watch secrets/ default/a
        patch configmaps/ default/new
        create configmaps/ default/new"#]]
    .assert_eq(&authorizer.0.lock().join("\n"));
}
