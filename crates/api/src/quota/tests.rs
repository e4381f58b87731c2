use serde_json::{Value, json};

use super::*;
use crate::Kind;

fn decode<K: Kind>(json: Value) -> K {
    K::decode(&json.to_string()).unwrap()
}

/// The use of each of `names`, under a quota with these scopes.
fn used(charges: &[Charge], names: &[&str], mut spec: Value) -> String {
    let mut usage = Usage::default();
    for (n, charge) in charges.iter().enumerate() {
        usage.set(("pods".into(), n.to_string().into()), Some(charge.clone()));
    }
    usage.expire(Timestamp::from_second(100).unwrap());
    spec["hard"] = names.iter().map(|name| (*name, "1")).collect();
    let used = usage.under(&decode(json!({"spec": spec})));
    names.iter().map(|name| used.amount(name).to_string()).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_pod_is_charged_until_it_finishes_or_outstays_its_grace() {
    let resources = json!({"requests": {"cpu": "250m", "example.com/gpu": "1"}, "limits": {"memory": "1Gi"}});
    let pod = |phase, deleted: Option<&str>| {
        let spec = json!({"containers": [{"resources": resources}]});
        Charge::of_pod(&decode(
            json!({"metadata": {"deletionTimestamp": deleted}, "spec": spec, "status": {"phase": phase}}),
        ))
    };
    let pods = [
        pod("Running", None),
        pod("Failed", None),
        pod("Running", Some("1970-01-01T00:01:00Z")),
        pod("Running", Some("1970-01-01T00:02:00Z")),
    ];
    let names =
        ["pods", "count/pods", "cpu", "requests.cpu", "limits.memory", "requests.example.com/gpu", "memory"];
    assert_eq!(used(&pods, &names, json!({})), "2 4 500m 500m 2Gi 2 0");
}

#[test]
fn scopes_select_pods() {
    let foreign = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"namespaces": ["other"]}]}});
    let pods = [
        json!({}),
        json!({"activeDeadlineSeconds": 5, "priorityClassName": "high"}),
        json!({"containers": [{"resources": {"limits": {"cpu": "1"}}}], "affinity": foreign}),
    ]
    .map(|spec| Charge::of_pod(&decode(json!({"spec": spec}))));
    let priority = |operator| json!({"scopeSelector": {"matchExpressions": [{"scopeName": "PriorityClass", "operator": operator, "values": ["high"]}]}});
    for (spec, count) in [
        (json!({"scopes": ["BestEffort"]}), "2"),
        (json!({"scopes": ["BestEffort", "NotTerminating"]}), "1"),
        (json!({"scopes": ["NotBestEffort", "CrossNamespacePodAffinity"]}), "1"),
        (priority("In"), "1"),
        (priority("NotIn"), "2"),
    ] {
        assert_eq!(used(&pods, &["pods"], spec.clone()), count, "{spec}");
    }
}

#[test]
fn services_and_claims_have_names_of_their_own() {
    let service = |spec| Charge::of_service(&decode(json!({"spec": spec})));
    let claim = |class| {
        Charge::of_claim(&decode(
            json!({"spec": {"storageClassName": class, "resources": {"requests": {"storage": "1Gi"}}}}),
        ))
    };
    let charges = [
        service(json!({"type": "NodePort", "ports": [{}, {}]})),
        service(
            json!({"type": "LoadBalancer", "allocateLoadBalancerNodePorts": false, "ports": [{}, {"nodePort": 30000}]}),
        ),
        claim("fast"),
        claim("slow"),
    ];
    let names = [
        "services",
        "services.nodeports",
        "services.loadbalancers",
        "requests.storage",
        "fast.storageclass.storage.k8s.io/requests.storage",
    ];
    assert_eq!(used(&charges, &names, json!({})), "2 3 1 2Gi 1Gi");
}

#[test]
fn a_pod_that_is_being_resized_is_charged_the_larger_size_unless_that_is_infeasible() {
    let sized = |cpu: &str| json!({"requests": {"cpu": cpu}, "limits": {"cpu": cpu}});
    for (asked, allocated, reason, judged_generation, expected) in [
        ("3", "2", "Deferred", 5, "3 3"),
        ("1", "1", "", 5, "2 2"),
        ("1", "4", "", 5, "4 2"),
        ("99", "2", "Infeasible", 5, "2 2"),
        ("99", "2", "Infeasible", 4, "99 99"),
    ] {
        let pending =
            json!({"type": "PodResizePending", "reason": reason, "observedGeneration": judged_generation});
        let status = json!({"name": "a", "resources": sized("2"), "allocatedResources": {"cpu": allocated}});
        let charge = Charge::of_pod(&decode(json!({
            "metadata": {"generation": 5},
            "spec": {"containers": [{"name": "a", "resources": sized(asked)}]},
            "status": {"conditions": [pending], "containerStatuses": [status]},
        })));
        assert_eq!(used(&[charge], &["requests.cpu", "limits.cpu"], json!({})), expected);
    }
}
