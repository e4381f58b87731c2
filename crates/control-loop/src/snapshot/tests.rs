use flyball_api::kinds::ReplicaSet;

use super::*;

fn pod(namespace: &str, name: &str, edit: impl FnOnce(&mut PodView)) -> PodView {
    let mut pod = PodView { metadata: Meta::named(&ObjectKey::new(namespace, name)), ..PodView::default() };
    edit(&mut pod);
    pod
}

fn names(pods: Vec<&PodView>) -> Vec<String> {
    pods.iter().map(|pod| pod.metadata.key().to_string()).collect()
}

#[test]
fn an_index_follows_the_changes_after_its_first_use() {
    let mut cluster = Snapshot::default();
    cluster.insert(pod("a", "one", |pod| pod.spec.node_name = Some("n1".into())));
    assert_eq!(names(cluster.pods_on("n1")), ["a/one"]);

    cluster.insert(pod("b", "two", |pod| pod.spec.node_name = Some("n1".into())));
    cluster.insert(pod("a", "one", |pod| pod.spec.node_name = Some("n2".into())));
    assert_eq!(names(cluster.pods_on("n1")), ["b/two"]);

    cluster.set(PodView::resource().id.clone(), ObjectKey::new("a", "one"), None);
    assert!(cluster.pods_on("n2").is_empty());
}

#[test]
fn control_stays_within_a_namespace() {
    let owner = ReplicaSet {
        metadata: Meta { uid: "u".into(), ..Meta::named(&ObjectKey::new("a", "web")) },
        ..ReplicaSet::default()
    };
    let own = |pod: &mut PodView| pod.metadata.owner_references.push(OwnerReference::controller(&owner));
    let mut cluster = Snapshot::default();
    cluster.insert(pod("a", "owned", own));
    cluster.insert(pod("b", "abroad", own));
    cluster.insert(pod("a", "orphan", |_| {}));

    assert_eq!(names(cluster.controlled(&owner.metadata)), ["a/owned"]);
    cluster.insert(pod("a", "web", |pod| pod.metadata.labels.insert("app", "web")));
    assert_eq!(names(cluster.orphans("a", &Selector::default())), ["a/orphan", "a/web"]);
    assert_eq!(names(cluster.orphans("a", &"app=web".parse().unwrap())), ["a/web"]);
    assert_eq!(cluster.dependents(&owner.metadata.uid).count(), 2);
}

#[test]
fn selectors_find_their_matches() {
    let mut cluster = Snapshot::default();
    for (namespace, name, tier) in [("a", "one", "x"), ("a", "two", "y"), ("b", "three", "x")] {
        cluster.insert(pod(namespace, name, |pod| {
            pod.metadata.labels = [("app", "web"), ("tier", tier)].into_iter().collect()
        }));
    }
    let matching = |selector: &str| names(cluster.matching("a", &selector.parse().unwrap()));
    assert_eq!(matching("app=web,tier=x"), ["a/one"]);
    assert_eq!(matching("tier!=x"), ["a/two"]);
}
