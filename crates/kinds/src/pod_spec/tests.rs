use serde_json::{Value, json};

use crate::testing::{create, invalid_fields, patched, warnings, yaml};

/// A pod with these further fields in its spec and in its one container.
fn pod(spec: &str, container: &str) -> Value {
    let bare = yaml(&format!(
        "{{apiVersion: v1, kind: Pod, spec: {{containers: [{{name: a, image: i, {container}}}]}}}}"
    ));
    patched(&bare, &format!("spec: {{{spec}}}"))
}

#[test]
fn the_pull_policy_follows_the_tag() {
    let digest = format!("app@sha256:{}", "a".repeat(64));
    let floating = ["app", "app:latest", "host:5000/a/b"].map(|image| (image, "Always"));
    let others = ["app:1", "app:latest-1", &digest, "Not Valid"].map(|image| (image, "IfNotPresent"));
    for (image, policy) in floating.into_iter().chain(others) {
        let pod = create(&pod(&format!("containers: [{{name: a, image: '{image}'}}]"), "")).unwrap();
        assert_eq!(pod["spec"]["containers"][0]["imagePullPolicy"], policy, "{image}");
    }
}

#[test]
fn defaults() {
    for (spec, container, pointer, expected) in [
        ("serviceAccount: old", "", "/serviceAccountName", json!("old")),
        ("terminationGracePeriodSeconds: -5", "", "/terminationGracePeriodSeconds", json!(1)),
        ("volumes: [{name: v}]", "", "/volumes/0/emptyDir", json!({})),
        ("volumes: [{name: v, secret: {secretName: s}}]", "", "/volumes/0/secret/defaultMode", json!(420)),
        ("hostNetwork: true", "ports: [{containerPort: 80}]", "/containers/0/ports/0/hostPort", json!(80)),
        ("", "resources: {limits: {cpu: 100u}}", "/containers/0/resources/requests/cpu", json!("1m")),
        ("", "livenessProbe: {httpGet: {port: 80}}", "/containers/0/livenessProbe/httpGet/path", json!("/")),
        (
            "resources: {limits: {cpu: 2}}",
            "resources: {requests: {cpu: 1}}",
            "/resources/requests/cpu",
            json!("1"),
        ),
        ("", "restartPolicy: Never", "/containers/0/restartPolicy", Value::Null),
        ("volumes: [{name: v, image: {}}]", "volumeMounts: [{name: v}]", "/volumes", Value::Null),
        ("hostnameOverride: gated", "", "/hostnameOverride", Value::Null),
    ] {
        let pod = create(&pod(spec, container)).unwrap();
        assert_eq!(pod["spec"].pointer(pointer).unwrap_or(&Value::Null), &expected, "{spec} {container}");
    }
}

#[test]
fn invalid_fields_of_a_container() {
    for (container, field) in [
        ("ports: [{containerPort: 70000}]", "ports[0].containerPort"),
        ("env: [{name: 'a=b'}]", "env[0].name"),
        (
            "env: [{name: a, valueFrom: {fieldRef: {fieldPath: metadata.labels}}}]",
            "env[0].valueFrom.fieldRef.fieldPath",
        ),
        ("envFrom: [{prefix: a}]", "envFrom[0]"),
        ("volumeMounts: [{name: absent, mountPath: /a}]", "volumeMounts[0].name"),
        ("resources: {requests: {cpu: 2}, limits: {cpu: 1}}", "resources.requests[cpu]"),
        ("resources: {requests: {a.io/gpu: 1}}", "resources.limits"),
        ("resources: {limits: {hugepages-2Mi: 2Mi}}", "resources"),
        ("resources: {claims: [{name: absent}]}", "resources.claims[0].name"),
        ("readinessProbe: {tcpSocket: {port: '80'}}", "readinessProbe.tcpSocket.port"),
        ("livenessProbe: {exec: {command: [a]}, successThreshold: 2}", "livenessProbe.successThreshold"),
        ("lifecycle: {preStop: {sleep: {seconds: 31}}}", "lifecycle.preStop.sleep.seconds"),
        ("securityContext: {privileged: true, allowPrivilegeEscalation: false}", "securityContext"),
        (
            "securityContext: {seccompProfile: {type: Localhost}}",
            "securityContext.seccompProfile.localhostProfile",
        ),
    ] {
        assert_eq!(invalid_fields(create(&pod("", container))), format!("spec.containers[0].{field}"));
    }
}

#[test]
fn invalid_fields_of_a_spec() {
    for (spec, field) in [
        ("containers: []", "containers"),
        ("initContainers: [{name: a, image: i}]", "initContainers[0].name"),
        ("initContainers: [{name: b, image: i, lifecycle: {}}]", "initContainers[0].lifecycle"),
        ("ephemeralContainers: [{name: b, image: i}]", "ephemeralContainers"),
        ("dnsPolicy: None", "dnsConfig"),
        ("hostAliases: [{ip: nowhere}]", "hostAliases[0].ip"),
        ("hostUsers: false, hostPID: true", "hostPID"),
        (
            "hostIPC: true, securityContext: {sysctls: [{name: kernel.sem}]}",
            "securityContext.sysctls[0].name",
        ),
        ("os: {name: windows}, securityContext: {fsGroup: 1}", "securityContext.fsGroup"),
        ("tolerations: [{value: a}]", "tolerations[0].operator"),
        ("nodeName: a, schedulingGates: [{name: a}]", "nodeName"),
        (
            "topologySpreadConstraints: [{topologyKey: a, whenUnsatisfiable: DoNotSchedule}]",
            "topologySpreadConstraints[0].maxSkew",
        ),
        ("volumes: [{name: v, emptyDir: {}, hostPath: {path: /}}]", "volumes[0].hostPath"),
        (
            "volumes: [{name: v, configMap: {name: a, items: [{key: a, path: ../a}]}}]",
            "volumes[0].configMap.items[0].path",
        ),
        ("volumes: [{name: v, fc: {targetWWNs: [a]}}]", "volumes[0].fc.lun"),
        (
            "volumes: [{name: v, projected: {sources: [{serviceAccountToken: {path: /a}}]}}], serviceAccount: a",
            "volumes[0].projected.sources[0].serviceAccountToken.path",
        ),
    ] {
        assert_eq!(invalid_fields(create(&pod(spec, ""))), format!("spec.{field}"));
    }
}

#[test]
fn warnings_name_their_field() {
    for (spec, container, start) in [
        ("volumes: [{name: v, cinder: {volumeID: a}}]", "", "spec.volumes[0].cinder: stored, but"),
        ("volumes: [{name: v, gitRepo: {repository: a}}]", "", "spec.volumes[0].gitRepo: stored, but"),
        ("resourceClaims: [{name: a, resourceClaimName: a}]", "", "spec.resourceClaims: stored, but"),
        ("os: {name: windows}", "", "spec.os.name: stored, but"),
        ("securityContext: {windowsOptions: {}}", "", "spec.securityContext.windowsOptions: stored, but"),
        ("nodeSelector: {beta.kubernetes.io/os: linux}", "", "spec.nodeSelector[beta.kubernetes.io/os]: "),
        ("imagePullSecrets: [{name: a}, {name: a}]", "", "spec.imagePullSecrets[1].name: duplicate"),
        ("", "ports: [{containerPort: 1}, {containerPort: 1}]", "spec.containers[0].ports[1]: duplicate"),
        ("", "env: [{name: a}, {name: a}]", "spec.containers[0].env[1]: hides"),
        (
            "",
            "resources: {requests: {memory: 100m}}",
            "spec.containers[0].resources.requests[memory]: fractional",
        ),
    ] {
        let warnings = warnings(&pod(spec, container));
        assert!(matches!(&warnings[..], [only] if only.starts_with(start)), "{start}: {warnings:?}");
    }
    let sound = pod("volumes: [{name: v, hostPath: {path: /}}]", "env: [{name: a}, {name: a, value: $(a)b}]");
    assert_eq!(warnings(&sound), [""; 0]);
}
