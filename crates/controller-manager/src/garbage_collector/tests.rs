use expect_test::expect;
use flyball_api::{
    kind,
    kinds::{ConfigMap, Node},
};
use flyball_control_loop::Sandbox;
use serde_json::Value;

use super::*;

kind! {
    Widget("example.com/v1", "Widget", "widgets.example.com", Namespaced) {}
    Definition("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions.apiextensions.k8s.io", Cluster) {}
}

/// ConfigMaps, each given as its name and its owners' names, which block their deletion.
fn family(members: &[(&str, &[&str])]) -> Sandbox {
    let mut sandbox = Sandbox::new(GarbageCollector::default());
    for (name, _) in members {
        sandbox.put::<ConfigMap>(name, json!({}));
    }
    for (name, owners) in members {
        let owners = owners.iter().map(|owner| OwnerReference::controller(&sandbox.get::<ConfigMap>(owner)));
        sandbox.put::<ConfigMap>(name, with_owners(owners));
    }
    sandbox
}

fn with_owners(owners: impl IntoIterator<Item = OwnerReference>) -> Value {
    json!({"metadata": {"ownerReferences": Vec::from_iter(owners)}})
}

fn set_finalizers(sandbox: &mut Sandbox, name: &str, finalizers: &[&str]) {
    sandbox.put::<ConfigMap>(name, json!({"metadata": {"finalizers": finalizers}}));
}

fn delete(sandbox: &mut Sandbox, name: &str, finalizers: &[&str]) {
    set_finalizers(sandbox, name, finalizers);
    sandbox.delete::<ConfigMap>(name);
}

fn survivors(sandbox: &mut Sandbox) -> Vec<String> {
    sandbox.converge();
    sandbox.list::<ConfigMap>().iter().map(|map| map.metadata.name.to_string()).collect()
}

#[test]
fn a_chain_goes_with_its_owner() {
    let mut sandbox =
        family(&[("top", &[]), ("upper", &["top"]), ("lower", &["upper"]), ("bottom", &["lower"])]);
    assert_eq!(sandbox.settle(), "idle");
    delete(&mut sandbox, "upper", &[]);
    expect![[r#"
        delete ConfigMap lower: OwnersGone
        delete ConfigMap bottom: OwnersGone"#]]
    .assert_eq(&sandbox.settle());
}

#[test]
fn a_dependent_lives_until_its_last_owner_goes() {
    for finalizers in [&[][..], &[finalizers::FOREGROUND]] {
        let mut sandbox = family(&[("one", &[]), ("two", &[]), ("shared", &["one", "two"])]);
        delete(&mut sandbox, "one", finalizers);
        assert_eq!(survivors(&mut sandbox), ["shared", "two"]);
        delete(&mut sandbox, "two", finalizers);
        assert_eq!(survivors(&mut sandbox), [""; 0]);
    }
}

#[test]
fn a_new_object_of_the_same_name_is_no_owner_and_a_new_leader_notices() {
    let mut sandbox = family(&[("owner", &[]), ("child", &["owner"])]);
    delete(&mut sandbox, "owner", &[]);
    sandbox.put::<ConfigMap>("owner", json!({}));
    sandbox.restart();
    assert_eq!(survivors(&mut sandbox), ["owner"]);
}

#[test]
fn foreground_deletion_waits_all_the_way_down() {
    let mut sandbox =
        family(&[("owner", &[]), ("child", &["owner"]), ("held", &["child"]), ("quick", &["owner"])]);
    set_finalizers(&mut sandbox, "held", &["hold"]);
    delete(&mut sandbox, "owner", &[finalizers::FOREGROUND]);
    assert_eq!(survivors(&mut sandbox), ["child", "held", "owner"]);
    set_finalizers(&mut sandbox, "held", &[]);
    assert_eq!(survivors(&mut sandbox), [""; 0]);
}

#[test]
fn orphans_stay_and_lose_their_reference() {
    let mut sandbox = family(&[("owner", &[]), ("child", &["owner"])]);
    delete(&mut sandbox, "owner", &[finalizers::ORPHAN]);
    assert_eq!(survivors(&mut sandbox), ["child"]);
    assert_eq!(sandbox.get::<ConfigMap>("child").metadata.owner_references, []);
}

#[test]
fn a_cycle_lasts_until_one_member_is_deleted() {
    for finalizers in [&[][..], &[finalizers::FOREGROUND]] {
        let mut sandbox = family(&[("a", &["c"]), ("b", &["a"]), ("c", &["b"]), ("self", &["self"])]);
        assert_eq!(survivors(&mut sandbox).len(), 4);
        delete(&mut sandbox, "a", finalizers);
        delete(&mut sandbox, "self", finalizers);
        assert_eq!(survivors(&mut sandbox), [""; 0]);
    }
}

#[test]
fn an_owner_counts_only_within_its_namespace_and_its_own_dependents_are_safe() {
    let mut sandbox = family(&[("owner", &[]), ("child", &["owner"]), ("elsewhere/abroad", &["owner"])]);
    sandbox
        .put::<Node>("node", with_owners([OwnerReference::controller(&sandbox.get::<ConfigMap>("owner"))]));
    assert_eq!(survivors(&mut sandbox), ["child", "owner"]);
    delete(&mut sandbox, "owner", &[finalizers::FOREGROUND]);
    assert_eq!(survivors(&mut sandbox), [""; 0]);
    assert!(sandbox.find::<Node>("node").is_some());
    assert!(sandbox.events()[0].starts_with("node OwnerRefInvalidNamespace"));
}

#[test]
fn an_owner_of_an_unknown_kind_is_alive_until_that_kind_is_defined() {
    let mut sandbox = family(&[]);
    let ghost = Widget { metadata: Meta { name: "ghost".into(), uid: "none".into(), ..Meta::default() } };
    sandbox.put::<ConfigMap>("child", with_owners([OwnerReference::controller(&ghost)]));
    assert_eq!(survivors(&mut sandbox), ["child"]);
    sandbox.put::<Widget>("other", json!({}));
    sandbox.put::<Definition>("widgets.example.com", json!({}));
    assert_eq!(survivors(&mut sandbox), [""; 0]);
}
