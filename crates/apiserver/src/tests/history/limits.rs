//! What the limits hold, whose records make room, and what an undo says of those that are gone.

use super::*;

impl Cluster {
    async fn limited_to(bytes: usize) -> Self {
        Self::with(Config { history: HistoryLimits::of(bytes), ..config() }).await
    }

    /// Makes a namespace with Secrets of this size and ConfigMaps, and returns their paths.
    async fn fill(&self, namespace: &str, secrets: usize, bytes: usize, maps: usize) -> Vec<String> {
        self.create(&format!("namespaces {namespace}"), json!({})).await.unwrap();
        let secrets =
            (0..secrets).map(|n| (format!("secrets {namespace}/s{n}"), data("AAAA".repeat(bytes / 3))));
        let maps = (0..maps).map(|n| (format!("configmaps {namespace}/c{n}"), data(n)));
        let mut paths = Vec::new();
        for (path, object) in maps.chain(secrets) {
            self.create(&path, object).await.unwrap();
            paths.push(path);
        }
        paths
    }

    /// Deletes a namespace, and does the controller manager's part.
    async fn delete_namespace(&self, name: &str, contents: &[String]) {
        self.delete(&format!("namespaces {name}")).await.unwrap();
        for path in contents {
            self.collect(path).await;
        }
        self.patch_by(MANAGER, &format!("namespaces {name} finalize"), json!({"spec": {"finalizers": []}}))
            .await;
        pass(1).await;
    }

    async fn patch_as_user(&self, user: &User, path: &str, patch: Value) {
        let options = self.options.clone();
        self.api.patch(user, self.target(path), PatchType::Merge, patch.into(), options).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn the_default_limits_hold_an_ordinary_namespace() {
    let cluster = Cluster::start().await;
    let contents = cluster.fill("shop", 60, 500_000, 20).await;
    cluster.delete_namespace("shop", &contents).await;
    let undone = cluster.undo("namespaces shop").await.unwrap();
    assert_eq!((undone.restored.len(), undone.failures), (80, Vec::new()));
}

#[tokio::test(start_paused = true)]
async fn routine_changes_leave_the_room_for_large_deletions_alone() {
    let limits = HistoryLimits { routine_bytes: 256 << 10, ..HistoryLimits::of(4 << 20) };
    let cluster = Cluster::with(Config { history: limits, ..config() }).await;
    let contents = cluster.fill("shop", 4, 300_000, 2).await;
    cluster.delete_namespace("shop", &contents).await;
    let deletion = cluster.history_bytes().await;
    cluster.create("configmaps busy", data(0)).await.unwrap();
    for round in 0..100 {
        cluster.patch("configmaps busy", data(format!("{round}{}", "x".repeat(20_000)))).await.unwrap();
    }
    pass(1).await;
    assert!(cluster.history_bytes().await <= deletion + limits.routine_bytes);
    assert_eq!(cluster.undo("namespaces shop").await.unwrap().restored.len(), 6);
}

#[tokio::test(start_paused = true)]
async fn beyond_the_limits_an_undo_counts_what_is_lost() {
    let cluster = Cluster::limited_to(256 << 10).await;
    let contents = cluster.fill("shop", 30, 15_000, 20).await;
    cluster.delete_namespace("shop", &contents).await;
    for dry_run in [true, false] {
        let undone =
            cluster.using(|options| options.dry_run = dry_run).undo("namespaces shop").await.unwrap();
        let count = |resource| undone.restored.iter().filter(|target| target.resource == resource).count();
        assert!(count("configmaps") == 20 && (1..30).contains(&count("secrets")));
        let lost = format!("{} of its secrets, which", 30 - count("secrets"));
        assert!(matches!(&undone.failures[..], [only] if only.starts_with(&lost)), "{:?}", undone.failures);
    }
}

#[tokio::test(start_paused = true)]
async fn the_lost_objects_of_a_custom_kind_are_counted() {
    const DEFINITION: &str = "customresourcedefinitions.apiextensions.k8s.io widgets.example.com";
    let cluster = Cluster::limited_to(128 << 10).await;
    crate::tests::custom::define(&cluster).await;
    let widget = json!({"metadata": {"annotations": {"a": "x".repeat(20_000)}}, "spec": {"size": 1}});
    for number in 0..10 {
        cluster.create(&format!("widgets.example.com w{number}"), widget.clone()).await.unwrap();
    }
    cluster.delete(DEFINITION).await.unwrap();
    pass(1).await;
    let undone = cluster.undo(DEFINITION).await.unwrap();
    assert!(undone.failures[0].starts_with(&format!("{} of its widgets", 10 - undone.restored.len())));
}

#[tokio::test(start_paused = true)]
async fn an_owner_is_not_brought_back_without_a_warning_about_its_dependents() {
    let cluster = Cluster::limited_to(128 << 10).await;
    let mut child = owned_by(&cluster.create("configmaps owner", data(1)).await.unwrap(), false);
    child["data"] = json!({"key": "x".repeat(20_000)});
    let children: Vec<_> = (0..10).map(|number| format!("configmaps c{number}")).collect();
    for path in &children {
        cluster.create(path, child.clone()).await.unwrap();
    }
    cluster.delete("configmaps owner").await.unwrap();
    let early = cluster.using(|options| options.dry_run = true).undo("configmaps owner").await.unwrap();
    assert_eq!(early.failures.iter().filter(|it| it.contains("still being deleted")).count(), 10);
    for path in &children {
        cluster.collect(path).await;
    }
    pass(1).await;
    assert_eq!(refusal(cluster.undo("configmaps owner").await), ErrorReason::NotFound);
}

#[tokio::test(start_paused = true)]
async fn all_that_a_namespace_held_is_restored_or_mentioned() {
    const ACCOUNT: &str = "serviceaccounts shop/default";
    let cluster = Cluster::start().await;
    let mut contents = cluster.fill("shop", 0, 0, 2).await;
    let controlled = owned_by(&cluster.get("configmaps shop/c0").await.unwrap(), true);
    let account = json!({"imagePullSecrets": [{"name": "registry"}]});
    for (path, object) in
        [("secrets shop/made", controlled), ("endpoints shop/db", json!({})), (ACCOUNT, account)]
    {
        cluster.create(path, object).await.unwrap();
        contents.push(path.into());
    }
    cluster.delete("namespaces shop").await.unwrap();
    cluster.delete(&contents.remove(1)).await.unwrap();
    cluster.delete_namespace("shop", &contents).await;

    let blank_account = async {
        cluster
            .api
            .cache()
            .wait_until(|| {
                cluster.api.cache().get(&"namespaces".into(), &ObjectKey::cluster_wide("shop")).is_some()
            })
            .await;
        let (body, options) = (cluster.body(ACCOUNT, json!({})), cluster.options.clone());
        cluster.api.create(&User::system(), cluster.target(ACCOUNT), body, options).await.unwrap();
    };
    let (undone, ()) = tokio::join!(cluster.undo("namespaces shop"), blank_account);
    let undone = undone.unwrap();
    assert_eq!((undone.restored.len(), undone.failures), (4, Vec::new()));
    assert!(undone.caveats[0].starts_with("1 of its secrets had a controller"));
    assert_eq!(cluster.get(ACCOUNT).await.unwrap()["imagePullSecrets"][0]["name"], "registry");
}

#[tokio::test(start_paused = true)]
async fn a_caller_pushes_out_only_its_own_records_whoever_it_poses_as() {
    let account = |number: usize| format!("system:serviceaccount:noisy:a{number}").into();
    let with_token = |number: usize| User {
        name: format!("system:serviceaccount:n{}:robot", number % 40).into(),
        lineage: Lineage::default().for_token(Some(&"mallory".into())),
        ..user()
    };
    let poses: [(&dyn Fn(usize) -> User, usize); 4] = [
        (&with_token, 4000),
        (&|number| User { name: account(number), impersonator: Some("mallory".into()), ..user() }, 4000),
        (&|number| User { name: account(number), ..user() }, 4000),
        (&|number| User { name: account(number), ..user() }, 1),
    ];
    for (pose, bytes) in poses {
        let cluster = Cluster::limited_to(128 << 10).await;
        cluster.fill("noisy", 0, 0, 1).await;
        let contents = cluster.fill("quiet", 2, 6000, 0).await;
        cluster.delete_namespace("quiet", &contents).await;
        // Far beyond one object's share, which matters only among its author's own records.
        cluster.create("configmaps mine", data(0)).await.unwrap();
        for round in 0..4 {
            cluster.patch("configmaps mine", data(format!("{round}{}", "x".repeat(4000)))).await.unwrap();
        }
        let quiet = cluster.records();
        for number in 0..260 {
            let patch = data(format!("{number}{}", "x".repeat(bytes)));
            cluster.patch_as_user(&pose(number), "configmaps noisy/c0", patch).await;
        }
        pass(1).await;
        let kept = cluster.records();
        assert!(kept.len() < quiet.len() + 260 && quiet.iter().all(|record| kept.contains(record)));
    }
}

#[tokio::test(start_paused = true)]
async fn what_a_caller_makes_the_daemons_delete_pushes_out_nobody_else() {
    let cluster = Cluster::limited_to(128 << 10).await;
    let contents = cluster.fill("quiet", 2, 6000, 0).await;
    cluster.delete_namespace("quiet", &contents).await;
    for number in 0..60 {
        let (path, options) = (format!("configmaps c{number}"), cluster.options.clone());
        let body = cluster.body(&path, data("x".repeat(4000)));
        let mallory = User { name: "mallory".into(), ..user() };
        cluster.api.create(&mallory, cluster.target(&path), body, options).await.unwrap();
        cluster.collect(&path).await;
    }
    pass(1).await;
    assert_eq!(cluster.undo("namespaces quiet").await.unwrap().restored.len(), 2);
}
