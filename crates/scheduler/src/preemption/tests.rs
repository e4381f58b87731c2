use flyball_api::kinds::PodView;
use itertools::Itertools;
use serde_json::{Value, json};

use super::*;
use crate::{
    cache::NodeCache,
    requirements::PodRequirements,
    state::{AssumedClaims, State},
    testing::*,
};

/// Looks at a1 and a2. One pod of `db` may be disrupted.
fn candidate(pods: Vec<Value>, pod: Value) -> String {
    let mut cluster = zoned(pods);
    let budget =
        json!({"spec": {"selector": {"matchLabels": {"app": "db"}}}, "status": {"disruptionsAllowed": 1}});
    cluster.insert(object::<PodDisruptionBudget>("db", budget));
    let (cache, assumed_claims, pending_disruptions) =
        (NodeCache::of(&cluster), AssumedClaims::new(), PendingDisruptions::new());
    let pod: PodView = object("new", pod.priority(100));
    let needs = PodRequirements::of(&pod, &PodInfo::of(&pod), &cache);
    let filters =
        Filters::new(&needs, State { cluster: &cluster, cache: &cache, assumed_claims: &assumed_claims });
    let found = cheapest(
        cache.nodes().take(2),
        &filters,
        Budgets { cluster: &cluster, pending_disruptions: &pending_disruptions },
    );
    found.map_or("none".into(), |PreemptionCandidate { info, victims }| {
        [info.name()].into_iter().chain(victims.iter().map(|pod| &pod.key.name).sorted()).join(" ")
    })
}

fn at(node: &str, cpu: &str, priority: i32) -> Value {
    pod(cpu).on(node).priority(priority)
}

#[test]
fn victims_are_the_lowest_and_fewest_that_budgets_allow() {
    let full = || at("a2", "4", 100);
    let db = |node, cpu, priority| at(node, cpu, priority).label("app", "db");
    for (pods, cpu, expected) in [
        (
            vec![at("a1", "1", 30), at("a1", "1", 10), at("a1", "1", 40), at("a1", "1", 20), full()],
            "2",
            "a1 p1 p3",
        ),
        (vec![at("a1", "1", 10), at("a1", "3", 20), full()], "3", "a1 p1"),
        (vec![at("a1", "1", 10), at("a1", "3", 100), full()], "2", "none"),
        (vec![at("a1", "4", 20), at("a2", "2", 10), at("a2", "2", 10)], "4", "a2 p1 p2"),
        (vec![at("a1", "2", 10), at("a1", "2", 10), at("a2", "4", 10)], "4", "a2 p2"),
        (vec![at("a1", "4", 10), at("a2", "4", 20).leaving()], "4", "a2"),
        (vec![db("a1", "2", 1), db("a1", "2", 1), at("a2", "4", 50)], "4", "a2 p2"),
        (
            vec![db("a1", "1", 1), db("a1", "1", 2), at("a1", "1", 50), at("a1", "1", 60), full()],
            "2",
            "a1 p0 p2",
        ),
        (vec![db("a1", "2", 1), db("a1", "2", 1), full()], "4", "a1 p0 p1"),
    ] {
        assert_eq!(candidate(pods, pod(cpu)), expected);
    }
}

#[test]
fn anti_affinity_is_resolved_only_by_victims_on_the_node_itself() {
    let apart = || pod("0").affinity("podAntiAffinity", REQUIRED, json!([term("db", ZONE)]));
    let near = pod("4").affinity("podAffinity", REQUIRED, json!([term("db", HOST)]));
    assert_eq!(candidate(vec![app("web").on("a2"), app("db").on("a2")], apart()), "a2 p1");
    assert_eq!(candidate(vec![app("db").on("a1"), app("db").on("a2")], apart()), "none");
    assert_eq!(candidate(vec![apart().on("a2")], app("db")), "a2 p0");
    assert_eq!(candidate(vec![at("a1", "4", 0).label("app", "db")], near), "none");
}
