use flyball_api::kinds::Node;
use flyball_control_loop::Snapshot;
use itertools::Itertools;
use serde_json::{Value, json};

use super::*;
use crate::{cache::NodeCache, state::AssumedClaims, testing::*};

/// For a1, a2, b1 and x.
fn scores(scorer: Scorer, cluster: &Snapshot, pod: Value) -> String {
    let (cache, pod, assumed_claims) = (NodeCache::of(cluster), object("new", pod), AssumedClaims::new());
    let (nodes, state) =
        (cache.nodes().collect_vec(), State { cluster, cache: &cache, assumed_claims: &assumed_claims });
    let scores = scorer(&Scoring { pod: &pod, pod_info: &PodInfo::of(&pod), nodes: &nodes, state });
    scores.iter().map(|score| format!("{score:.2}")).join(" ")
}

#[test]
fn each_untolerated_soft_taint_counts_against_a_node() {
    let mut cluster = zoned(vec![]);
    let taint = |key| json!({"key": key, "effect": "PreferNoSchedule"});
    cluster.insert(object::<Node>("a1", json!({"spec": {"taints": [taint("k"), taint("l")]}})));
    cluster.insert(object::<Node>("a2", json!({"spec": {"taints": [taint("k")]}})));
    for (tolerations, expected) in [
        (json!([]), "0.00 0.50 1.00 1.00"),
        (json!([{"key": "k"}]), "0.00 1.00 1.00 1.00"),
        (json!([{"operator": "Exists"}]), ""),
    ] {
        let pod = pod("0").spec(json!({"tolerations": tolerations}));
        assert_eq!(scores(node::fewest_taints, &cluster, pod), expected);
    }
}

#[test]
fn node_preferences_add_up() {
    let prefer = |weight, key, value| {
        let expressions = json!([{"key": key, "operator": "In", "values": [value]}]);
        json!({"weight": weight, "preference": {"matchExpressions": expressions}})
    };
    for (terms, expected) in [
        (json!([prefer(30, ZONE, "a"), prefer(10, HOST, "a2")]), "0.75 1.00 0.00 0.00"),
        (json!([prefer(30, ZONE, "z")]), ""),
    ] {
        let pod = pod("0").affinity("nodeAffinity", PREFERRED, terms);
        assert_eq!(scores(node::most_preferred, &zoned(vec![]), pod), expected);
    }
}

#[test]
fn load_is_that_of_the_scarcer_resource() {
    let hungry = pod("0").spec(json!({"containers": [{"resources": {"requests": {"memory": "48Gi"}}}]}));
    let cluster = zoned(vec![pod("3").on("a1"), hungry.on("a2"), pod("0").on("b1")]);
    assert_eq!(scores(node::least_loaded, &cluster, pod("1")), "0.50 0.57 0.78 0.80");
}

#[test]
fn pod_affinity_is_weighed_from_both_sides() {
    let wish = |kind, topology| {
        app("web").affinity(kind, PREFERRED, json!([{"weight": 10, "podAffinityTerm": term("db", topology)}]))
    };
    let dbs = || vec![app("db").on("a1"), app("db").on("a1"), app("db").on("b1")];
    let insists = app("web").affinity("podAffinity", REQUIRED, json!([term("db", ZONE)]));
    for (pods, pod, expected) in [
        (dbs(), wish("podAffinity", ZONE), "1.00 1.00 0.50 0.00"),
        (dbs(), wish("podAntiAffinity", HOST), "0.00 1.00 0.50 1.00"),
        (dbs(), app("web"), ""),
        (vec![wish("podAntiAffinity", ZONE).on("a1")], app("db"), "0.00 0.00 1.00 1.00"),
        (vec![insists.on("b1")], app("db"), "0.00 0.00 1.00 0.00"),
    ] {
        assert_eq!(scores(affinity::pod_affinity, &zoned(pods), pod), expected);
    }
}

#[test]
fn matching_pods_count_against_their_host_and_their_zone() {
    let of = |owner| {
        app("web").with(json!({"metadata": {"ownerReferences": [{"uid": owner, "controller": true}]}}))
    };
    let cluster = zoned(vec![of("set").on("a1"), of("set").on("x"), of("set").on("x"), of("other").on("a2")]);
    for (pod, expected) in [
        (of("set"), "0.67 0.86 1.00 0.63"),
        (app("web"), ""),
        (spreading(json!({"whenUnsatisfiable": "ScheduleAnyway"})), "0.00 0.00 1.00 0.00"),
    ] {
        assert_eq!(scores(spread::fewest_peers, &cluster, pod), expected);
    }
}
