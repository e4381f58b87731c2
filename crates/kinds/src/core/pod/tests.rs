use serde_json::{Value, json};

use crate::{
    Part,
    testing::{create, definition_of, invalid_fields, patched, row, update, yaml},
};

fn pod(patch: &str) -> Value {
    let bare = yaml("{apiVersion: v1, kind: Pod, spec: {containers: [{name: a, image: 'i:1'}]}}");
    create(&patched(&bare, patch)).unwrap()
}

fn with_resources(resources: &str) -> String {
    format!("spec: {{containers: [{{name: a, image: 'i:1', resources: {resources}}}]}}")
}

#[test]
fn invalid_fields_of_metadata() {
    for (metadata, field) in [
        ("name: Upper", "name"),
        ("generateName: a_", "generateName"),
        ("labels: {a: b/c}", "labels"),
        ("annotations: {a b: c}", "annotations"),
        ("finalizers: [plain]", "finalizers[0]"),
        ("finalizers: [orphan, foregroundDeletion]", "finalizers"),
        ("ownerReferences: [{apiVersion: v1, kind: Pod, name: a}]", "ownerReferences[0].uid"),
    ] {
        assert_eq!(
            invalid_fields(create(&patched(&pod("{}"), &format!("metadata: {{{metadata}}}")))),
            format!("metadata.{field}")
        );
    }
    let deleted = pod("metadata: {deletionTimestamp: '2025-01-01T00:00:00Z'}");
    assert_eq!(
        invalid_fields(update(&deleted, "metadata: {finalizers: [a.io/b]}", Part::Object)),
        "metadata.finalizers"
    );
}

#[test]
fn a_repeated_owner_counts_once() {
    let owner = "{apiVersion: v1, kind: Node, name: a, uid: a, controller: true}";
    let pod = pod(&format!("metadata: {{ownerReferences: [{owner}, {owner}]}}"));
    assert_eq!(pod["metadata"]["ownerReferences"], json!([yaml(owner)]));
}

#[test]
fn qos_classes() {
    for (resources, class) in [
        ("{}", "BestEffort"),
        ("{limits: {cpu: 1}}", "Burstable"),
        ("{limits: {cpu: 1, memory: 1}}", "Guaranteed"),
    ] {
        assert_eq!(pod(&with_resources(resources))["status"], json!({"phase": "Pending", "qosClass": class}));
    }
}

#[test]
fn label_keys_narrow_the_selector() {
    let pod = pod("{metadata: {labels: {hash: h}}, spec: {topologySpreadConstraints: [
        {maxSkew: 1, topologyKey: z, whenUnsatisfiable: DoNotSchedule, labelSelector: {}, matchLabelKeys: [hash, absent]}]}}");
    let selector = &pod["spec"]["topologySpreadConstraints"][0]["labelSelector"];
    assert_eq!(*selector, yaml("matchExpressions: [{key: hash, operator: In, values: [h]}]"));
}

#[test]
fn an_oversized_label_is_not_copied_for_each_mention() {
    let constraint = "{labelSelector: {}, matchLabelKeys: [a, a]}";
    let patch = format!(
        "{{metadata: {{labels: {{a: {}}}}}, spec: {{topologySpreadConstraints: [{constraint}]}}}}",
        "x".repeat(64)
    );
    let mut pod = patched(&pod("{}"), &patch);
    definition_of(&pod).prepare_create(&mut pod);
    assert_eq!(pod["spec"]["topologySpreadConstraints"][0], yaml(constraint));
}

#[test]
fn what_an_update_may_change() {
    let gated = "schedulingGates: [{name: g}], nodeSelector: {a: b}";
    for (before, change, field) in [
        ("", "containers: [{name: a, image: 'i:2'}]", ""),
        ("", "tolerations: [{operator: Exists}], activeDeadlineSeconds: 9", ""),
        ("", "restartPolicy: Never", "spec"),
        ("", "nodeSelector: {a: b}", "spec"),
        ("", "schedulingGates: [{name: g}]", "spec.schedulingGates[0].name"),
        ("activeDeadlineSeconds: 9", "activeDeadlineSeconds: 10", "spec.activeDeadlineSeconds"),
        ("tolerations: [{operator: Exists}]", "tolerations: []", "spec.tolerations"),
        (gated, "schedulingGates: [], nodeSelector: {c: d}", ""),
        (gated, "nodeSelector: {a: c}", "spec.nodeSelector"),
    ] {
        let old = pod(&format!("spec: {{{before}}}"));
        assert_eq!(
            invalid_fields(update(&old, &format!("spec: {{{change}}}"), Part::Object)),
            field,
            "{change}"
        );
    }
}

#[test]
fn each_part_writes_only_its_own_fields() {
    let old = pod("{}");
    let everything =
        "{spec: {ephemeralContainers: [{name: e, image: i}], hostname: h}, status: {phase: Running}}";
    let new = update(&old, everything, Part::Status).unwrap();
    assert_eq!((&new["spec"], &new["metadata"]), (&old["spec"], &old["metadata"]));
    assert_eq!(new["status"]["phase"], "Running");

    let part = Part::Other("ephemeralcontainers");
    let new = update(&old, everything, part).unwrap();
    assert_eq!((&new["status"], &new["spec"]["hostname"]), (&old["status"], &Value::Null));
    assert_eq!(new["metadata"]["generation"], 2);
    assert_eq!(
        invalid_fields(update(&new, "spec: {ephemeralContainers: []}", part)),
        "spec.ephemeralContainers"
    );
}

#[test]
fn resizing() {
    let old = pod(&with_resources("{requests: {cpu: 1, memory: 1}}"));
    for (resources, field) in [
        ("{requests: {cpu: 2, memory: 1}}", ""),
        ("{requests: {cpu: 2}}", "spec.containers[0].resources.requests"),
        ("{limits: {cpu: 1, memory: 1}}", "spec"),
    ] {
        assert_eq!(invalid_fields(update(&old, &with_resources(resources), Part::Other("resize"))), field);
    }
}

#[test]
fn a_running_pod_is_resized_only_if_its_node_reports_the_resources_that_it_has() {
    let sized = with_resources("{requests: {cpu: 1}}");
    let none = with_resources("{}");
    for (spec, reported, field) in [
        (&sized, "resources: {}", ""),
        (&sized, "ready: true", "spec"),
        (&none, "ready: true", ""),
        (&sized, "containerID: 'simulated://a'", ""),
    ] {
        let status =
            format!("status: {{containerStatuses: [{{name: a, state: {{running: {{}}}}, {reported}}}]}}");
        let running = update(&pod(spec), &status, Part::Status).unwrap();
        assert_eq!(invalid_fields(update(&running, spec, Part::Other("resize"))), field);
    }
}

#[test]
fn a_container_that_may_not_restart_stays_ended() {
    let state = |state| format!("status: {{containerStatuses: [{{name: a, state: {{{state}: {{}}}}}}]}}");
    for (policy, field) in [("Always", ""), ("Never", "status.containerStatuses[0].state")] {
        let ended =
            update(&pod(&format!("spec: {{restartPolicy: {policy}}}")), &state("terminated"), Part::Status);
        assert_eq!(invalid_fields(update(&ended.unwrap(), &state("running"), Part::Status)), field);
    }
}

#[test]
fn only_a_pod_on_a_node_gets_a_grace_period() {
    let bound = pod("spec: {nodeName: a}");
    let finished = patched(&bound, "status: {phase: Failed}");
    for (pod, asked, given) in
        [(&bound, None, 30), (&bound, Some(-3), 1), (&finished, None, 0), (&pod("{}"), Some(5), 0)]
    {
        assert_eq!(definition_of(pod).grace_period(pod, asked), Some(given));
    }
}

#[test]
fn rows() {
    let pod =
        pod("spec: {initContainers: [{name: i, image: i}, {name: s, image: i, restartPolicy: Always}]}");
    let crashed = "restartCount: 2, state: {waiting: {reason: CrashLoopBackOff}},
        lastState: {terminated: {finishedAt: '2025-01-01T00:59:00Z'}}";
    let up = "ready: true, started: true, state: {running: {}}";
    let initialized = format!(
        "initContainerStatuses: [{{name: i, state: {{terminated: {{exitCode: 0}}}}}}, {{name: s, {up}}}]"
    );
    let main = |state| {
        format!("status: {{phase: Running, {initialized}, containerStatuses: [{{name: a, {state}}}]}}")
    };
    for (patch, cells) in [
        ("{}".into(), "0/2 | Pending | 0"),
        ("metadata: {deletionTimestamp: '2025-01-01T00:00:00Z'}".into(), "0/2 | Terminating | 0"),
        ("status: {initContainerStatuses: [{name: i, state: {running: {}}}]}".into(), "0/2 | Init:0/2 | 0"),
        (
            format!("status: {{initContainerStatuses: [{{name: i, {crashed}}}]}}"),
            "0/2 | Init:CrashLoopBackOff | 2 (60s ago)",
        ),
        (main(up), "2/2 | Running | 0"),
        (main(crashed), "1/2 | CrashLoopBackOff | 2 (60s ago)"),
        (main("state: {terminated: {exitCode: 3}}"), "1/2 | ExitCode:3 | 0"),
    ] {
        assert_eq!(
            row(&patched(&pod, &patch)),
            format!("one | {cells} | 60m | <none> | <none> | <none> | <none>")
        );
    }
}
