use flyball_api::kinds::{Namespace, Node, PersistentVolume, PersistentVolumeClaim, StorageClass};
use flyball_control_loop::Snapshot;
use itertools::Itertools;
use serde_json::{Value, json};

use crate::{explain, testing::*};

const ALL: &str = "a1 a2 b1 x";

fn fitting(cluster: &Snapshot, pod: Value) -> String {
    explain(cluster, &object("new", pod)).into_iter().filter(|it| it.1.is_empty()).map(|it| it.0).join(" ")
}

fn reasons(cluster: &Snapshot, pod: Value, node: &str) -> String {
    explain(cluster, &object("new", pod))[node].iter().join("; ")
}

#[track_caller]
fn check<const N: usize>(cases: [(Vec<Value>, Value, &str); N]) {
    for (number, (pods, pod, expected)) in cases.into_iter().enumerate() {
        assert_eq!(fitting(&zoned(pods), pod), expected, "case {number}");
    }
}

#[test]
fn requests_fit_what_is_left() {
    let asking = |requests: Value| json!({"resources": {"requests": requests}});
    let sidecar = asking(json!({"cpu": "1"})).with(json!({"restartPolicy": "Always"}));
    let nominated = pod("4").with(json!({"status": {"nominatedNodeName": "a1"}}));
    let busy = || vec![pod("3").on("a1")];
    let shrinking = pod("1").with(json!({"status": {"containerStatuses": [asking(json!({"cpu": "4"}))]}}));
    check([
        (busy(), pod("1"), ALL),
        (busy(), pod("1001m"), "a2 b1 x"),
        (busy(), pod("1").spec(json!({"overhead": {"cpu": "1m"}})), "a2 b1 x"),
        (busy(), pod("1").spec(json!({"initContainers": [asking(json!({"cpu": "1"}))]})), ALL),
        (busy(), pod("1").spec(json!({"initContainers": [sidecar]})), "a2 b1 x"),
        (vec![], pod("0").spec(json!({"containers": [asking(json!({"example.com/gpu": "1"}))]})), ""),
        (vec![pod("9").on("a1")], pod("0"), ALL),
        (vec![shrinking.on("a1")], pod("1"), "a2 b1 x"),
        (vec![pod("4").on("a1").leaving()], pod("1"), "a2 b1 x"),
        (vec![pod("4").on("a1").with(json!({"status": {"phase": "Failed"}}))], pod("1"), ALL),
        (vec![pod("0").on("x"); 110], pod("0"), "a1 a2 b1"),
        (vec![nominated.clone()], pod("1"), "a2 b1 x"),
        (vec![nominated], pod("1").priority(1), ALL),
    ]);
}

#[test]
fn a_host_port_is_given_once_for_each_protocol_and_address() {
    let port =
        |port: Value| pod("0").spec(json!({"containers": [{"ports": [json!({"hostPort": 80}).with(port)]}]}));
    let (one, other) = (json!({"hostIP": "10.0.0.1"}), json!({"hostIP": "10.0.0.2"}));
    for (taken, wanted, expected) in [
        (json!({}), json!({}), "a1 a2 b1"),
        (json!({}), json!({"hostPort": 81}), ALL),
        (json!({}), json!({"protocol": "UDP"}), ALL),
        (json!({"hostPort": 0}), json!({"hostPort": 0}), ALL),
        (one.clone(), other, ALL),
        (one.clone(), one.clone(), "a1 a2 b1"),
        (one, json!({"hostIP": "0.0.0.0"}), "a1 a2 b1"),
    ] {
        check([(vec![port(taken).on("x")], port(wanted), expected)]);
    }
}

#[test]
fn selector_and_node_affinity_must_both_hold() {
    let in_zone = || pod("0").spec(json!({"nodeSelector": {ZONE: "a"}}));
    let fields = json!([{"key": "metadata.name", "operator": "NotIn", "values": ["a1"]}]);
    let not_a1 = json!({"nodeSelectorTerms": [{"matchFields": fields}]});
    check([
        (vec![], in_zone(), "a1 a2"),
        (vec![], pod("0").affinity("nodeAffinity", REQUIRED, not_a1.clone()), "a2 b1 x"),
        (vec![], in_zone().affinity("nodeAffinity", REQUIRED, not_a1), "a2"),
    ]);
}

#[test]
fn taints_cordons_and_unreadiness_repel_unless_tolerated() {
    let taint = |effect| json!({"spec": {"taints": [{"key": "k", "value": "v", "effect": effect}]}});
    let ready = |status| json!({"status": {"conditions": [{"type": "Ready", "status": status}]}});
    for (state, expected) in [
        (taint("NoSchedule"), "node(s) had untolerated taint k=v:NoSchedule"),
        (taint("NoExecute"), "node(s) had untolerated taint k=v:NoExecute"),
        (taint("PreferNoSchedule"), ""),
        (json!({"spec": {"unschedulable": true}}), "node(s) were unschedulable"),
        (ready("False"), "node(s) were not ready"),
        (ready("Unknown"), "node(s) were not ready"),
        (ready("True"), ""),
    ] {
        let mut cluster = Snapshot::default();
        cluster.insert(object::<Node>("n", node("n", "1").with(state)));
        assert_eq!(reasons(&cluster, pod("0"), "n"), expected);
        assert_eq!(fitting(&cluster, pod("0").spec(json!({"tolerations": [{"operator": "Exists"}]}))), "n");
    }
}

#[test]
fn affinity_needs_a_peer_in_the_domain() {
    let near = |name, topology| app(name).affinity("podAffinity", REQUIRED, json!([term("db", topology)]));
    let db = || vec![app("db").on("a1")];
    check([
        (db(), near("web", ZONE), "a1 a2"),
        (db(), near("web", HOST), "a1"),
        (db(), near("db", ZONE), "a1 a2"),
        (vec![], near("web", ZONE), ""),
        (vec![], near("db", ZONE), "a1 a2 b1"),
        (vec![app("db").with(json!({"status": {"nominatedNodeName": "a1"}}))], near("web", ZONE), ""),
    ]);
}

#[test]
fn anti_affinity_holds_from_both_sides() {
    let apart = |topology| app("web").affinity("podAntiAffinity", REQUIRED, json!([term("db", topology)]));
    check([
        (vec![app("db").on("a1")], apart(ZONE), "b1 x"),
        (vec![app("db").on("a1")], apart(HOST), "a2 b1 x"),
        (vec![app("db").on("x")], apart(ZONE), ALL),
        (vec![apart(ZONE).on("a1")], app("db"), "b1 x"),
        (vec![apart(ZONE).on("a1")], app("cache"), ALL),
        (vec![apart(HOST).with(json!({"status": {"nominatedNodeName": "a1"}}))], app("db"), "a2 b1 x"),
    ]);
}

#[test]
fn a_term_reaches_the_namespaces_that_it_names_or_selects() {
    let db = |namespace, node| app("db").on(node).with(json!({"metadata": {"namespace": namespace}}));
    let mut cluster = zoned(vec![db("default", "a1"), db("red", "a2"), db("blue", "b1")]);
    for name in ["default", "red", "blue"] {
        cluster.insert(object::<Namespace>(name, json!({}).label("team", name)));
    }
    let blue = json!({"matchLabels": {"team": "blue"}});
    for (reach, expected) in [
        (json!({}), "a1"),
        (json!({"namespaces": ["red"]}), "a2"),
        (json!({"namespaceSelector": blue}), "b1"),
        (json!({"namespaces": ["red"], "namespaceSelector": blue}), "a2 b1"),
        (json!({"namespaceSelector": {}}), "a1 a2 b1"),
        (json!({"labelSelector": null}), ""),
    ] {
        let pod = pod("0").affinity("podAffinity", REQUIRED, json!([term("db", HOST).with(reach)]));
        assert_eq!(fitting(&cluster, pod), expected);
    }
}

#[test]
fn spreading_keeps_within_the_skew() {
    let web = |nodes: &[&str]| nodes.iter().map(|node| app("web").on(node)).collect::<Vec<_>>();
    let in_a = |constraint| spreading(constraint).spec(json!({"nodeSelector": {ZONE: "a"}}));
    let of_version = spreading(json!({"matchLabelKeys": ["version"]})).label("version", "2");
    check([
        (web(&[]), spreading(json!({})), "a1 a2 b1"),
        (web(&["a1"]), spreading(json!({})), "b1"),
        (web(&["a1"]), spreading(json!({"maxSkew": 2})), "a1 a2 b1"),
        (web(&["a1"]), spreading(json!({})).label("app", "other"), "a1 a2 b1"),
        (web(&["a1"]), spreading(json!({"whenUnsatisfiable": "ScheduleAnyway"})), ALL),
        (web(&["a1", "b1"]), spreading(json!({})), "a1 a2 b1"),
        (web(&["a1", "b1"]), spreading(json!({"minDomains": 3})), ""),
        (web(&["a1"]), in_a(json!({})), "a1 a2"),
        (web(&["a1"]), in_a(json!({"nodeAffinityPolicy": "Ignore"})), ""),
        (web(&["a1"]), of_version, "a1 a2 b1"),
        (vec![app("web").on("a1").leaving()], spreading(json!({})), "a1 a2 b1"),
    ]);

    let mut cluster = zoned(web(&["a1"]));
    cluster
        .insert(object::<Node>("b1", node("b1", "4").label(ZONE, "b").spec(json!({"unschedulable": true}))));
    assert_eq!(fitting(&cluster, spreading(json!({}))), "");
    assert_eq!(fitting(&cluster, spreading(json!({"nodeTaintsPolicy": "Honor"}))), "a1 a2");
}

fn with_storage(claim: Value) -> Snapshot {
    let mut cluster = zoned(vec![pod("0").on("x").claiming(&["data"])]);
    let in_b = json!([{"matchLabelExpressions": [{"key": ZONE, "values": ["b"]}]}]);
    cluster.insert(object::<StorageClass>("static", class("kubernetes.io/no-provisioner")));
    cluster.insert(object::<StorageClass>("dynamic", class("example.com/disks")));
    cluster.insert(object::<StorageClass>(
        "in-b",
        class("example.com/disks").with(json!({"allowedTopologies": in_b})),
    ));
    cluster.insert(object::<StorageClass>("immediate", json!({"provisioner": "example.com/disks"})));
    cluster.insert(object::<PersistentVolume>("small", volume("1Gi", ZONE, "a")));
    cluster.insert(object::<PersistentVolume>("large", volume("5Gi", HOST, "a2")));
    cluster.insert(object::<PersistentVolume>("labelled", json!({}).label(ZONE, "b__c")));
    cluster.insert(object::<PersistentVolumeClaim>("data", claim));
    cluster
}

#[test]
fn claims_confine_a_pod_to_where_their_volumes_are_or_can_be() {
    let selected = |node| json!({"metadata": {"annotations": {"volume.kubernetes.io/selected-node": node}}});
    for (claim, expected) in [
        (bound_to("small"), "a1 a2"),
        (bound_to("labelled"), "b1 x"),
        (claim("static", "1Gi"), "a1 a2"),
        (claim("static", "2Gi"), "a2"),
        (claim("static", "9Gi"), ""),
        (claim("dynamic", "9Gi"), ALL),
        (claim("in-b", "9Gi"), "b1"),
        (claim("dynamic", "9Gi").with(selected("x")), "x"),
        (claim("dynamic", "9Gi").with(selected("gone")), ALL),
    ] {
        assert_eq!(fitting(&with_storage(claim.clone()), pod("0").claiming(&["data"])), expected, "{claim}");
    }

    let mut cluster = with_storage(claim("static", "1Gi"));
    cluster.insert(object::<PersistentVolumeClaim>("logs", claim("static", "1Gi")));
    assert_eq!(fitting(&cluster, pod("0").claiming(&["data", "logs"])), "a2");
}

#[test]
fn an_unusable_claim_says_why() {
    let for_one = bound_to("small").spec(json!({"accessModes": ["ReadWriteOncePod"]}));
    for (claim, expected) in [
        (bound_to("small").with(json!({"metadata": {"name": "other"}})), "\"data\" not found"),
        (bound_to("small").leaving(), "is being deleted"),
        (bound_to("gone"), "has lost its volume \"gone\""),
        (claim("immediate", "1Gi"), "unbound immediate PersistentVolumeClaims (data)"),
        (claim("static", "1Gi").spec(json!({"volumeName": "small"})), "PersistentVolumeClaims (data)"),
        (for_one, "another pod uses it"),
    ] {
        let found = reasons(&with_storage(claim), pod("0").claiming(&["data"]), "a1");
        assert!(found.ends_with(expected), "{found}");
    }
}

#[test]
fn an_ephemeral_volume_needs_a_claim_that_the_pod_owns() {
    let owned_by = |uid| json!({"name": "new-tmp", "ownerReferences": [{"uid": uid, "controller": true}]});
    for (metadata, expected) in [
        (json!({}), "persistentvolumeclaim \"new-tmp\" has yet to be created for its ephemeral volume"),
        (owned_by("stranger"), "persistentvolumeclaim \"new-tmp\" was not created for this pod"),
        (owned_by("new"), ""),
    ] {
        let cluster = with_storage(bound_to("small").with(json!({"metadata": metadata})));
        let pod = pod("0").spec(json!({"volumes": [{"name": "tmp", "ephemeral": {}}]}));
        assert_eq!(reasons(&cluster, pod, "a1"), expected);
    }
}
