use serde_json::Value;

use crate::{
    Part,
    testing::{create, definition_of, invalid_fields, patched, row, update, yaml},
};

const KINDS: [&str; 5] = ["DaemonSet", "Deployment", "ReplicaSet", "ReplicationController", "StatefulSet"];

fn workload(kind: &str, spec: &str) -> Value {
    let (version, selector) =
        if kind == "ReplicationController" { ("v1", "{a: b}") } else { ("apps/v1", "{matchLabels: {a: b}}") };
    let template = "{metadata: {labels: {a: b}}, spec: {containers: [{name: c, image: i}]}}";
    let bare = yaml(&format!(
        "{{apiVersion: {version}, kind: {kind}, spec: {{selector: {selector}, template: {template}}}}}"
    ));
    patched(&bare, &format!("spec: {{{spec}}}"))
}

#[test]
fn every_workload_keeps_its_own_pods_running() {
    for kind in KINDS {
        for (spec, field) in [
            ("template: {metadata: {labels: {a: other}}}", "spec.template.metadata.labels"),
            ("template: {spec: {restartPolicy: Never}}", "spec.template.spec.restartPolicy"),
            ("template: {spec: {containers: [{name: c}]}}", "spec.template.spec.containers[0].image"),
            ("minReadySeconds: -1", "spec.minReadySeconds"),
        ] {
            assert_eq!(invalid_fields(create(&workload(kind, spec))), field, "{kind}");
        }
    }
}

#[test]
fn only_a_new_spec_is_a_new_generation() {
    for kind in KINDS {
        let old = create(&workload(kind, "")).unwrap();
        for (patch, generation) in
            [("spec: {minReadySeconds: 1}", 2), ("metadata: {labels: {c: d}, generation: 9}", 1)]
        {
            assert_eq!(
                update(&old, patch, Part::Object).unwrap()["metadata"]["generation"],
                generation,
                "{kind}"
            );
        }
        assert_eq!(
            invalid_fields(update(&old, "status: {observedGeneration: -1}", Part::Status)),
            "status.observedGeneration"
        );
        assert!(definition_of(&old).scale.is_none_or(|scale| scale.selector_of(&old) == "a=b"), "{kind}");
    }
}

#[test]
fn strategies() {
    for (kind, spec, field) in [
        ("Deployment", "strategy: {rollingUpdate: {maxSurge: '1'}}", "spec.strategy.rollingUpdate.maxSurge"),
        (
            "Deployment",
            "strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 0%}}",
            "spec.strategy.rollingUpdate.maxUnavailable",
        ),
        ("Deployment", "strategy: {type: Recreate, rollingUpdate: {}}", "spec.strategy.rollingUpdate"),
        ("Deployment", "minReadySeconds: 600", "spec.progressDeadlineSeconds"),
        (
            "DaemonSet",
            "updateStrategy: {rollingUpdate: {maxSurge: 1}}",
            "spec.updateStrategy.rollingUpdate.maxSurge",
        ),
        ("DaemonSet", "updateStrategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}", ""),
        (
            "StatefulSet",
            "updateStrategy: {type: OnDelete, rollingUpdate: {}}",
            "spec.updateStrategy.rollingUpdate",
        ),
    ] {
        assert_eq!(invalid_fields(create(&workload(kind, spec))), field, "{spec}");
    }
}

#[test]
fn fixed_fields() {
    let relabel = "spec: {selector: {matchLabels: {a: c}}, template: {metadata: {labels: {a: c}}}}";
    for (kind, field) in [
        ("DaemonSet", "spec.selector"),
        ("Deployment", "spec.selector"),
        ("ReplicaSet", "spec.selector"),
        ("StatefulSet", "spec"),
    ] {
        assert_eq!(
            invalid_fields(update(&create(&workload(kind, "")).unwrap(), relabel, Part::Object)),
            field,
            "{kind}"
        );
    }
    let revision = create(&yaml("{apiVersion: apps/v1, kind: ControllerRevision, data: {a: 1}}")).unwrap();
    assert_eq!(invalid_fields(update(&revision, "{revision: 2, data: {a: 2}}", Part::Object)), "data");
}

#[test]
fn a_stateful_set_mounts_its_claims() {
    let spec = "volumeClaimTemplates: [{metadata: {name: v}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1}}}}],
        template: {spec: {containers: [{name: c, image: i, volumeMounts: [{name: v, mountPath: /v}]}]}}";
    let set = create(&workload("StatefulSet", spec)).unwrap();
    assert_eq!(set["spec"]["volumeClaimTemplates"][0]["spec"]["volumeMode"], "Filesystem");
}

#[test]
fn rows() {
    let cells = [
        "0 | 0 | 0 | 0 | 0 | <none> | 60m | c | i | a=b",
        "0/1 | 0 | 0 | 60m | c | i | a=b",
        "1 | 0 | 0 | 60m | c | i | a=b",
        "1 | 0 | 0 | 60m | c | i | a=b",
        "0/1 | 60m | c | i",
    ];
    for (kind, cells) in KINDS.into_iter().zip(cells) {
        assert_eq!(row(&create(&workload(kind, "")).unwrap()), format!("one | {cells}"));
    }
}
