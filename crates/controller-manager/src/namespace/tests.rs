use expect_test::expect;
use flyball_api::kinds::{ConfigMap, ReplicaSet, ServiceAccount};
use flyball_control_loop::Sandbox;
use serde_json::json;

use super::*;

fn shop() -> Sandbox {
    let mut sandbox = Sandbox::new(Namespaces);
    sandbox.put::<Namespace>("shop", json!({"spec": {"finalizers": [finalizers::KUBERNETES]}}));
    sandbox.put::<ConfigMap>("shop/settings", json!({}));
    sandbox.put::<ServiceAccount>("shop/default", json!({}));
    sandbox.put::<ConfigMap>("elsewhere/settings", json!({}));
    sandbox
}

#[test]
fn a_deleted_namespace_is_emptied_and_goes_without_a_pause() {
    let mut sandbox = shop();
    assert_eq!(sandbox.settle(), "idle");
    sandbox.delete::<Namespace>("shop");
    expect![[r#"
        delete ConfigMap *: NamespaceDeleted
        delete ServiceAccount *: NamespaceDeleted
        delete Event *: NamespaceDeleted
        then patch Namespace shop/finalize: Empty"#]]
    .assert_eq(&sandbox.settle());
    assert!(sandbox.find::<Namespace>("shop").is_none());
    assert_eq!(sandbox.list::<ConfigMap>().len(), 1);
}

#[test]
fn conditions_name_what_holds_it_up() {
    let mut sandbox = shop();
    sandbox.put::<ConfigMap>("shop/settings", json!({"metadata": {"finalizers": ["example.com/hold"]}}));
    sandbox.delete::<Namespace>("shop");
    sandbox.converge();
    let conditions = sandbox.get::<Namespace>("shop").status.conditions.0;
    let messages: Vec<_> = conditions
        .iter()
        .filter(|condition| condition.is_true())
        .map(|condition| &condition.message)
        .collect();
    assert_eq!(
        messages,
        ["Still here: configmaps/settings", "Held: configmaps/settings by example.com/hold"]
    );

    sandbox.put::<ConfigMap>("shop/settings", json!({"metadata": {"finalizers": null}}));
    sandbox.converge();
    assert!(sandbox.find::<Namespace>("shop").is_none());
}

#[test]
fn pods_and_their_workloads_go_before_all_else() {
    let mut sandbox = shop();
    sandbox.put::<ReplicaSet>("shop/web", json!({}));
    sandbox.put::<PodView>("shop/web", json!({"spec": {"nodeName": "n1"}}));
    sandbox.delete::<Namespace>("shop");
    sandbox.converge();
    assert!(sandbox.find::<ReplicaSet>("shop/web").is_none());
    assert!(sandbox.find::<ConfigMap>("shop/settings").is_some());
    let conditions = sandbox.get::<Namespace>("shop").status.conditions;
    assert_eq!(conditions.get("NamespaceContentRemaining").unwrap().message, "Still here: pods/web");

    sandbox.remove::<PodView>("shop/web");
    sandbox.converge();
    assert!(sandbox.find::<Namespace>("shop").is_none());
}

#[test]
fn a_namespace_that_outlasts_its_contents_stops_blaming_them() {
    let mut sandbox = shop();
    sandbox.put::<Namespace>("shop", json!({"metadata": {"finalizers": ["example.com/hold"]}}));
    sandbox.put::<PodView>("shop/web", json!({"spec": {"nodeName": "n1"}}));
    sandbox.delete::<Namespace>("shop");
    sandbox.settle();
    sandbox.remove::<PodView>("shop/web");
    sandbox.converge();
    let namespace = sandbox.get::<Namespace>("shop");
    assert!(!is_to_be_emptied(&namespace) && !namespace.status.conditions.is_true(CONTENT_REMAINING));
}
