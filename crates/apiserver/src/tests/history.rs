//! What enters the history, and how long it stays.

mod clock;
mod limits;
mod undo;

use flyball_api::proto::{HistoryRequest, Record};
use flyball_store::Write;

use super::*;

const MANAGER: &str = "system:kube-controller-manager";

impl Cluster {
    /// The oldest first.
    fn records(&self) -> Vec<Record> {
        let (mut request, mut records) = (HistoryRequest { limit: 3, ..Default::default() }, Vec::new());
        loop {
            let page = self.api.history(&user(), &request).unwrap();
            records.extend(page.records);
            request.continue_token = page.continue_token;
            if request.continue_token.is_empty() {
                return records.into_iter().rev().collect();
            }
        }
    }

    fn summaries(&self) -> Vec<String> {
        let summary = |record: Record| {
            let (action, target) = (record.action(), record.target.unwrap());
            format!("{} {action:?} {} {}", record.user, target.name, target.subresource).trim_end().to_owned()
        };
        self.records().into_iter().map(summary).collect()
    }

    async fn patch_by(&self, name: &str, path: &str, patch: Value) {
        let (user, options) = (User { name: name.into(), ..user() }, self.options.clone());
        self.api.patch(&user, self.target(path), PatchType::Merge, patch.into(), options).await.unwrap();
    }

    async fn collect(&self, path: &str) {
        let (manager, options) = (User { name: MANAGER.into(), ..user() }, self.options.clone());
        self.api.delete(&manager, self.target(path), Deletion::default(), options).await.unwrap();
    }

    async fn history_bytes(&self) -> usize {
        let entries = self.store.subscribe().await.unwrap().0.entries;
        entries.iter().filter(|entry| entry.key.starts_with("history/")).map(|entry| entry.value.len()).sum()
    }
}

fn data(value: impl ToString) -> Value {
    json!({"data": {"key": value.to_string()}})
}

fn deployment(image: &str) -> Value {
    let mut template = pod(json!({"containers": [{"name": "main", "image": image}]}));
    template["metadata"] = json!({"labels": {"app": "web"}});
    json!({"spec": {"selector": {"matchLabels": {"app": "web"}}, "template": template}})
}

fn owned_by(owner: &Value, is_controlled: bool) -> Value {
    let reference = json!({
        "apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": is_controlled,
        "name": owner["metadata"]["name"], "uid": owner["metadata"]["uid"],
    });
    json!({"metadata": {"ownerReferences": [reference]}})
}

#[tokio::test(start_paused = true)]
async fn users_changes_are_recorded_and_survive_a_crash() {
    let cluster = Cluster::start().await;
    cluster.create("deployments.apps web", deployment("web:1")).await.unwrap();
    cluster.patch("deployments.apps web scale", json!({"spec": {"replicas": 3}})).await.unwrap();
    cluster.create("pods one", pod(json!({}))).await.unwrap();
    cluster.create("pods one eviction", json!({})).await.unwrap();
    cluster.create("configmaps held", json!({"metadata": {"finalizers": ["a.io/b"]}})).await.unwrap();
    let everything = Selection { namespace: "default".into(), ..Selection::all("configmaps") };
    cluster
        .api
        .delete_collection(&user(), &everything, Deletion::default(), Default::default())
        .await
        .unwrap();
    cluster.patch("configmaps held", json!({"metadata": {"finalizers": null}})).await.unwrap();

    cluster.patch("deployments.apps web status", json!({"status": {"replicas": 3}})).await.unwrap();
    cluster.patch("deployments.apps web", json!({"spec": {"replicas": 3}})).await.unwrap();
    cluster.using(|options| options.dry_run = true).delete("deployments.apps web").await.unwrap();
    cluster.create("leases.coordination.k8s.io lease", json!({})).await.unwrap();
    cluster.create("events event", json!({"involvedObject": {"namespace": "default"}})).await.unwrap();

    let expected = [
        "tester Created web",
        "tester Updated web scale",
        "tester Created one",
        "tester Evicted one",
        "tester Created held",
        "tester Deleted held",
        "tester Updated held",
    ];
    assert_eq!(cluster.summaries(), expected);
    assert_eq!(cluster.after_crash(config()).await.records(), cluster.records());
}

#[tokio::test(start_paused = true)]
async fn of_the_daemons_writes_only_losses_and_new_specs_are_recorded() {
    let cluster = Cluster::start().await;
    let web = cluster.create("deployments.apps web", deployment("web:1")).await.unwrap();
    cluster.create("configmaps controlled", owned_by(&web, true)).await.unwrap();
    cluster.create("configmaps owned", owned_by(&web, false)).await.unwrap();
    cluster.patch_by(MANAGER, "deployments.apps web", json!({"metadata": {"annotations": {"a": "b"}}})).await;
    cluster.patch_by(MANAGER, "deployments.apps web scale", json!({"spec": {"replicas": 9}})).await;
    cluster.patch_by(MANAGER, "deployments.apps web", deployment("web:2")).await;
    cluster.patch_by(MANAGER, "configmaps owned", data(1)).await;
    cluster.collect("configmaps controlled").await;
    cluster.collect("configmaps owned").await;
    assert_eq!(
        cluster.summaries()[3..],
        [format!("{MANAGER} Updated web"), format!("{MANAGER} Deleted owned")]
    );
}

#[tokio::test(start_paused = true)]
async fn a_record_shows_its_own_change_whatever_the_daemons_do_next() {
    let cluster = Cluster::start().await;
    cluster.create("configmaps a", data(1)).await.unwrap();
    cluster.patch("configmaps a", data(2)).await.unwrap();
    cluster.patch_by(MANAGER, "configmaps a", data(3)).await;
    let record = cluster.records().pop().unwrap();
    let states =
        [record.before, record.after].map(|json| json.parse::<Value>().unwrap()["data"]["key"].take());
    assert_eq!(states, ["1", "2"]);
}

#[tokio::test(start_paused = true)]
async fn records_expire_and_can_be_asked_for_by_age() {
    let limits = HistoryLimits { age: Duration::from_secs(100), ..HistoryLimits::default() };
    let cluster = Cluster::with(Config { history: limits, ..config() }).await;
    cluster.create("configmaps old", data(1)).await.unwrap();
    pass(60).await;
    cluster.create("configmaps new", data(1)).await.unwrap();
    let recent = HistoryRequest { since_seconds: 30, ..Default::default() };
    assert_eq!(cluster.api.history(&user(), &recent).unwrap().records, cluster.records()[1..]);
    pass(60).await;
    assert_eq!(cluster.summaries(), ["tester Created new"]);
    pass(3600).await;
    assert_eq!(cluster.history_bytes().await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_noisy_user_or_object_pushes_out_only_its_own_records() {
    let limits = HistoryLimits { bytes: 64 << 10, ..HistoryLimits::default() };
    let cluster = Cluster::with(Config { history: limits, ..config() }).await;
    let names: Vec<_> = (0..20).map(|number| format!("configmaps c{number}")).collect();
    for name in &names {
        cluster.create(name, data(0)).await.unwrap();
    }
    let quiet = cluster.records();
    let filler = "x".repeat(1000);
    for round in 0..100 {
        cluster.patch("configmaps c0", data(format!("{round}{filler}"))).await.unwrap();
    }
    for (round, name) in names.iter().cycle().take(300).enumerate() {
        cluster.patch_by("robot", name, data(format!("{round}{filler}"))).await;
    }
    pass(1).await;
    assert!(cluster.history_bytes().await <= limits.bytes);
    let kept = cluster.records();
    assert!(quiet[1..].iter().all(|record| kept.contains(record)));
    assert!(kept.last().unwrap().after.contains("299x"));

    let limits = HistoryLimits { bytes: 0, ..limits };
    let silent = cluster.after_crash(Config { history: limits, ..config() }).await;
    silent.delete("configmaps c0").await.unwrap();
    pass(1).await;
    assert_eq!(silent.history_bytes().await, 0);
}

#[tokio::test(start_paused = true)]
async fn an_object_at_the_size_limit_can_still_be_changed() {
    let cluster = Cluster::start().await;
    let role = |letter: &str| json!({"rules": [{"verbs": [letter.repeat((3 << 20) - 2000)], "nonResourceURLs": ["/"]}]});
    const ROLE: &str = "clusterroles.rbac.authorization.k8s.io large";
    cluster.create(ROLE, role("a")).await.unwrap();
    cluster.patch(ROLE, role("b")).await.unwrap();
    assert_eq!(cluster.summaries(), ["tester Created large", "tester Updated large"]);
    assert!(cluster.undo(ROLE).await.unwrap_err().message.contains("too large"));
    cluster.delete(ROLE).await.unwrap();
    cluster.undo(ROLE).await.unwrap();
    assert!(cluster.get(ROLE).await.unwrap()["rules"] == role("b")["rules"]);
}

/// Takes only commits that delete, once it is full.
#[derive(Default)]
struct SmallStore {
    memory: MemoryStore,
    is_full: Mutex<bool>,
}

impl Store for SmallStore {
    fn commit(&self, transaction: Transaction) -> BoxFuture<'static, Result<u64, CommitError>> {
        if *self.is_full.lock() && transaction.writes.iter().any(|write| matches!(write, Write::Put { .. })) {
            return Box::pin(async { Err(CommitError::DiskFull { available: 0, needed: 1 }) });
        }
        self.memory.commit(transaction)
    }

    fn subscribe(&self) -> BoxFuture<'static, Result<(Snapshot, Feed), StoreError>> {
        self.memory.subscribe()
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_store_still_takes_deletions_and_their_records_follow() {
    let store = Arc::new(SmallStore::default());
    let cluster =
        Cluster { api: Api::start(store.clone(), config()).await.unwrap(), ..Cluster::start().await };
    cluster.create("configmaps a", data(1)).await.unwrap();
    *store.is_full.lock() = true;
    assert_eq!(refusal(cluster.create("configmaps b", data(1)).await), ErrorReason::ServiceUnavailable);
    cluster.delete("configmaps a").await.unwrap();
    assert_eq!(cluster.summaries(), ["tester Created a"]);
    *store.is_full.lock() = false;
    cluster.undo("configmaps a").await.unwrap();
    assert_eq!(cluster.summaries(), ["tester Created a", "tester Deleted a", "tester Created a"]);
}

#[tokio::test(start_paused = true)]
async fn servers_that_share_a_store_share_one_history() {
    let one = Cluster::start().await;
    let two = Cluster::on(one.store.clone(), Config { server_name: "two".into(), ..config() }).await;
    one.create("configmaps a", data("none")).await.unwrap();
    pass(1).await;
    let writers = [&one, &two].into_iter().cycle().take(10).enumerate();
    let patches = writers.map(|(number, server)| server.patch("configmaps a", data(number)));
    futures::future::try_join_all(patches).await.unwrap();
    pass(1).await;
    let records = two.records();
    assert_eq!((records.len(), &records), (11, &one.records()));
    assert!(records[1..].windows(2).all(|pair| pair[0].after == pair[1].before));
}
