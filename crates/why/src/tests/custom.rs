use expect_test::expect;

use super::{
    Cluster,
    Health::{Healthy, Unhealthy, Unknown},
    workloads::{NO_IMAGE, with_owned_pod},
};

#[test]
fn a_status_shows_a_fault_or_health_or_neither() {
    for (status, health, phrase) in [
        ("null", Unknown, "it has no status"),
        ("{}", Unknown, "it has no status"),
        ("{url: here, parents: []}", Unknown, "nothing in its status says"),
        ("{conditions: [{type: Frobbed, status: 'True'}]}", Unknown, "Frobbed"),
        ("{conditions: [{type: Degraded, status: 'False'}]}", Unknown, ""),
        (
            "{conditions: [{type: Ready, status: 'True'}, {type: UpdateAvailable, status: 'False'}]}",
            Healthy,
            "Ready is True",
        ),
        ("{conditions: [{type: Ready, status: true}, {type: Progressing, status: 'True'}]}", Healthy, ""),
        ("{conditions: [{type: Running, status: 'False'}, {type: Succeeded, status: 'True'}]}", Healthy, ""),
        ("{conditions: [{type: Ready, status: 'True', observedGeneration: 1}]}", Unhealthy, "has yet to see"),
        ("{observedGeneration: '1', phase: Running}", Unhealthy, "has yet to see"),
        ("{conditions: [{type: DNSReady, status: Unknown}]}", Unhealthy, "DNSReady is Unknown"),
        ("{conditions: [{type: NotAvailable, status: 'True'}]}", Unhealthy, ""),
        ("{conditions: [{type: Issuing, status: 'False', reason: OrderFailed}]}", Unhealthy, "(OrderFailed)"),
        (
            "{listeners: [{name: web, conditions: [{type: Conflicted, status: 'True'}]}]}",
            Unhealthy,
            "listeners[web]",
        ),
        (
            "{ancestors: [{ancestorRef: {name: a}, conditions: [{type: Accepted, status: 'True'}]}]}",
            Healthy,
            "ancestors[a]",
        ),
        ("{health: {status: Degraded, message: no quorum}}", Unhealthy, "Degraded\n   > no quorum"),
        ("{health: {status: Progressing}}", Unhealthy, "fix: wait"),
        ("{health: {status: Unknown}, sync: {status: Synced}}", Unknown, ""),
        (
            "{health: {status: Healthy}, sync: {status: OutOfSync}}",
            Unhealthy,
            "status.sync.status is OutOfSync",
        ),
        ("{health: {status: Healthy}, history: [{phase: Failed}], lastRun: {state: Error}}", Healthy, ""),
        ("{health: red, phase: Ready}", Unhealthy, "status.health is red"),
        ("{phase: Cluster in healthy state}", Healthy, ""),
        ("{phase: Waiting for the instances to become active}", Unhealthy, ""),
        ("{phase: Frobbing}", Unknown, ""),
        ("{ready: true, conditions: [{type: ComparisonError, message: no repo}]}", Unhealthy, "> no repo"),
        ("{ready: true, phase: Stopped}", Unknown, "status.phase is Stopped"),
        ("{ready: true, health: {status: Unknown}}", Unknown, "status.health.status is Unknown"),
        ("{state: NOT_READY}", Unhealthy, ""),
        ("{phase: NotYetReady}", Unhealthy, ""),
        ("{phase: Not fully available}", Unhealthy, ""),
        ("{phase: FullyAvailable}", Healthy, ""),
        ("{phase: Partially Ready}", Unhealthy, ""),
        ("{phase: PartiallyFailed}", Unhealthy, ""),
        ("{PostgresClusterStatus: CreateFailed}", Unhealthy, ""),
        ("{readyToUse: false, error: {message: no room}}", Unhealthy, "> no room"),
        ("{ready: true}", Healthy, ""),
        ("{phase: Running, replicas: 3, readyReplicas: 1}", Unhealthy, "1 of 3 are ready"),
        ("{phase: Running}", Unknown, "nothing in its status says that it is ready"),
        ("{phase: Running, replicas: 3}", Unknown, ""),
        ("{conditions: [{type: Running, status: 'True'}]}", Unknown, "Running is True, but"),
        ("{phase: NotRunning}", Unhealthy, ""),
        ("{phase: Running, replicas: 3, readyReplicas: 3}", Healthy, "3 of 3 are ready"),
        ("{phase: Ready, database: {ready: false}}", Unhealthy, "status.database.ready is false"),
        ("{ready: true, members: [{name: a, healthy: 'False'}]}", Unhealthy, "members[a].healthy is false"),
        ("{ready: true, upgrade: {available: false}}", Healthy, ""),
        ("{database: {ready: true}}", Unknown, ""),
        ("{ready: 2/2}", Healthy, "2 of 2 are ready"),
    ] {
        let object = format!("{{metadata: {{generation: 2}}, status: {status}}}");
        Cluster::new().with("Website/a", &object).assert_is("Website/a", health, phrase);
    }
}

#[test]
fn a_route_needs_a_status_from_each_parent() {
    let route = |resolved| {
        let conditions = format!(
            "[{{type: Accepted, status: 'True'}}, {{type: ResolvedRefs, status: '{resolved}', reason: Backend, message: no web}}]"
        );
        let status = format!("{{parents: [{{parentRef: {{name: gate}}, conditions: {conditions}}}]}}");
        Cluster::new()
            .with("Website/a", &format!("{{spec: {{parentRefs: [{{name: gate}}]}}, status: {status}}}"))
    };
    expect![[r#"
        website.example.com/a is not healthy: its status shows a fault
        └─ status.parents[gate]: ResolvedRefs is False (Backend)
           > no web
    "#]]
    .assert_eq(&route("False").why("Website/a"));
    route("True").assert_is("Website/a", Healthy, "Accepted is True in parents[gate]");
    let two = route("True").with("Website/a", "spec: {parentRefs: [{name: gate}, {name: other}]}");
    two.assert_is("Website/a", Unknown, "its parent other has not reported");
}

#[test]
fn a_good_status_does_not_hide_a_pod_that_fails() {
    let cluster = with_owned_pod(
        Cluster::new().with("Website/a", "status: {phase: Running, ready: true}"),
        "p",
        "Website/a",
        NO_IMAGE,
    );
    cluster.assert_is("Website/a", Unhealthy, "pod/p: not ready");
    cluster.with("Pod/p", "status: {phase: Failed}").assert_is(
        "Website/a",
        Healthy,
        "status.phase is Running",
    );
}
