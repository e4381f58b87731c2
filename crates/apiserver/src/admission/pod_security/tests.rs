mod comparison;

use flyball_api::document::read_yaml;
use flyball_kinds::pod_security::{Standard, check};
use flyball_schema::{Patch, Schema};
use serde_json::{Value, json};

use crate::edge::tests::{Cluster, PODS, Reply};
use crate::json::text;

const NAMESPACE: &str = "/api/v1/namespaces/default";

fn yaml(text: &str) -> Value {
    read_yaml(text.as_bytes()).unwrap().value
}

/// A pod that meets `restricted`, with a strategic merge patch.
fn pod(patch: &str) -> Value {
    let mut pod = yaml(
        "{metadata: {name: one}, spec: {
            securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}},
            containers: [{name: app, image: app, securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}}],
        }}",
    );
    Patch::Strategic(yaml(patch)).apply(&Schema::builtin("v1", "Pod").unwrap(), &mut pod).unwrap();
    pod
}

fn with_host_path() -> Value {
    pod("spec: {volumes: [{name: keys, hostPath: {path: /data}}]}")
}

/// Labels such as `enforce=baseline warn-version=v1.25 audit=`, where an empty value removes one.
fn labels(settings: &str) -> Value {
    let labels = settings.split(' ').filter_map(|setting| setting.split_once('=')).map(|(mode, value)| {
        (format!("pod-security.kubernetes.io/{mode}"), json!(Some(value).filter(|it| !it.is_empty())))
    });
    json!({"metadata": {"labels": Value::from_iter(labels)}})
}

async fn labelled(settings: &str) -> Cluster {
    let cluster = Cluster::start().await;
    assert_eq!(cluster.admin.merge(NAMESPACE, labels(settings)).await.code, 200);
    cluster
}

fn warnings(reply: &Reply) -> Vec<String> {
    let headers = reply.headers.get_all("warning").into_iter();
    headers
        .map(|it| serde_json::from_slice(it.as_bytes().strip_prefix(b"299 - ").unwrap()).unwrap())
        .collect()
}

fn failed_checks(standard: &str, pod: &Value) -> String {
    let (level, version) = standard.split_once(':').unwrap_or((standard, "latest"));
    let standard = Standard { level: level.parse().unwrap(), version: version.parse().unwrap() };
    check(standard, pod).map(|violations| violations.checks()).unwrap_or_default()
}

fn in_container(fields: &str) -> String {
    format!("spec: {{containers: [{{name: app, {fields}}}]}}")
}

fn in_context(fields: &str) -> String {
    in_container(&format!("securityContext: {{{fields}}}"))
}

fn in_pod_context(fields: &str) -> String {
    format!("spec: {{securityContext: {{{fields}}}}}")
}

fn annotated(key: &str, value: &str) -> String {
    format!("metadata: {{annotations: {{{key}: '{value}'}}}}")
}

#[test]
fn each_level_fails_its_checks() {
    const SAME: &str = "=";
    let app_armor = |value| annotated("container.apparmor.security.beta.kubernetes.io/app", value);
    let spec = |fields: &str| format!("spec: {{{fields}}}");
    for (patch, baseline, restricted) in [
        (spec(""), "", ""),
        (in_context("appArmorProfile: {type: Unconfined}"), "forbidden AppArmor profile", SAME),
        (in_pod_context("appArmorProfile: {type: Localhost, localhostProfile: a}"), "", ""),
        (app_armor("unconfined"), "forbidden AppArmor profile", SAME),
        (app_armor("localhost/a"), "", ""),
        (app_armor(""), "", ""),
        (
            format!("{}\n{}", app_armor("unconfined"), in_context("appArmorProfile: {type: Unconfined}")),
            "forbidden AppArmor profiles",
            SAME,
        ),
        (in_context("capabilities: {add: [NET_BIND_SERVICE]}"), "", ""),
        (in_context("capabilities: {add: [CHOWN]}"), "", "unrestricted capabilities"),
        (in_context("capabilities: {add: [NET_RAW]}"), "non-default capabilities", "unrestricted capabilities"),
        (in_context("capabilities: {add: [CAP_CHOWN]}"), "non-default capabilities", "unrestricted capabilities"),
        (in_context("capabilities: {drop: [all]}"), "", "unrestricted capabilities"),
        (spec("hostNetwork: true"), "host namespaces", SAME),
        (spec("hostPID: true"), "host namespaces", SAME),
        (spec("hostIPC: true"), "host namespaces", SAME),
        (spec("volumes: [{name: a, hostPath: {path: /}}]"), "hostPath volumes", "restricted volume types"),
        (spec("volumes: [{name: a, nfs: {server: a, path: /}}]"), "", "restricted volume types"),
        (spec("volumes: [{name: a, emptyDir: {}}, {name: b, csi: {driver: a}}]"), "", ""),
        (in_container("ports: [{containerPort: 80, hostPort: 80}]"), "hostPort", SAME),
        (in_container("ports: [{containerPort: 80}]"), "", ""),
        (in_container("startupProbe: {tcpSocket: {host: a, port: 1}}"), "probe or lifecycle host", SAME),
        (in_container("lifecycle: {preStop: {httpGet: {host: a, port: 1}}}"), "probe or lifecycle host", SAME),
        (in_context("privileged: true"), "privileged", SAME),
        (in_context("privileged: false, procMount: Default"), "", ""),
        (in_context("procMount: Unmasked"), "procMount", SAME),
        (in_context("seLinuxOptions: {type: spc_t}"), "seLinuxOptions", SAME),
        (in_pod_context("seLinuxOptions: {user: a}"), "seLinuxOptions", SAME),
        (in_pod_context("seLinuxOptions: {role: a}"), "seLinuxOptions", SAME),
        (in_pod_context("seLinuxOptions: {type: container_t, level: s0}"), "", ""),
        (in_context("seccompProfile: {type: Unconfined}"), "seccompProfile", SAME),
        (in_pod_context("seccompProfile: null"), "", "seccompProfile"),
        (in_pod_context("sysctls: [{name: kernel.msgmax}]"), "forbidden sysctls", SAME),
        (in_pod_context("sysctls: [{name: net/ipv4/tcp_syncookies}]"), "forbidden sysctls", SAME),
        (in_pod_context("windowsOptions: {hostProcess: true}"), "hostProcess", SAME),
        (in_context("allowPrivilegeEscalation: null"), "", "allowPrivilegeEscalation != false"),
        (in_context("runAsNonRoot: false"), "", "runAsNonRoot != true"),
        (in_pod_context("runAsNonRoot: null"), "", "runAsNonRoot != true"),
        (in_pod_context("runAsUser: 0"), "", "runAsUser=0"),
        (in_context("runAsUser: 1, runAsGroup: 0"), "", ""),
        (spec("hostUsers: false, securityContext: {runAsUser: 0}"), "", "runAsUser=0"),
        (
            spec(
                "securityContext: null,
                containers: [{name: app, securityContext: {runAsNonRoot: true, seccompProfile: {type: Localhost}}}]",
            ),
            "",
            "",
        ),
        (
            spec("initContainers: [{name: a, securityContext: {privileged: true}}]"),
            "privileged",
            "privileged, allowPrivilegeEscalation != false, unrestricted capabilities",
        ),
    ] {
        let found = ["privileged", "baseline", "restricted"].map(|level| failed_checks(level, &pod(&patch)));
        assert_eq!(found, ["", baseline, if restricted == SAME { baseline } else { restricted }], "{patch}");
    }
}

#[test]
fn each_version_has_the_checks_of_its_time() {
    let sysctl = |name| in_pod_context(&format!("sysctls: [{{name: net.ipv4.{name}}}]"));
    let windows = "spec: {os: {name: windows}, securityContext: {seccompProfile: null}, containers: [{name: app, securityContext: null}]}";
    let for_linux = "allowPrivilegeEscalation != false, unrestricted capabilities, seccompProfile";
    let seccomp = |key| annotated(key, "unconfined");
    for (level, minor, patch, before, after) in [
        (
            "restricted",
            8,
            in_context("allowPrivilegeEscalation: true"),
            "",
            "allowPrivilegeEscalation != false",
        ),
        ("baseline", 19, seccomp("seccomp.security.alpha.kubernetes.io/pod"), "seccompProfile", ""),
        ("baseline", 19, seccomp("container.seccomp.security.alpha.kubernetes.io/app"), "seccompProfile", ""),
        ("baseline", 19, in_context("seccompProfile: {type: Unconfined}"), "", "seccompProfile"),
        ("restricted", 19, in_pod_context("seccompProfile: null"), "", "seccompProfile"),
        (
            "restricted",
            22,
            in_context("capabilities: {add: [BPF]}"),
            "non-default capabilities",
            "unrestricted capabilities",
        ),
        ("restricted", 23, in_context("runAsUser: 0"), "", "runAsUser=0"),
        ("restricted", 25, windows.into(), for_linux, ""),
        ("baseline", 27, sysctl("ip_local_reserved_ports"), "forbidden sysctls", ""),
        ("baseline", 29, sysctl("tcp_keepalive_time"), "forbidden sysctls", ""),
        ("baseline", 31, in_context("seLinuxOptions: {type: container_engine_t}"), "seLinuxOptions", ""),
        ("baseline", 32, sysctl("tcp_rmem"), "forbidden sysctls", ""),
        ("baseline", 34, in_container("livenessProbe: {httpGet: {host: a}}"), "", "probe or lifecycle host"),
    ] {
        let versions = [format!("v1.{}", minor - 1), format!("v1.{minor}"), "v1.99".into(), "latest".into()];
        let found = versions.map(|version| failed_checks(&format!("{level}:{version}"), &pod(&patch)));
        assert_eq!(found, [before, after, after, after], "{patch}");
    }
}

#[tokio::test]
async fn a_restricted_namespace_refuses_a_host_path() {
    let cluster = labelled("enforce=restricted").await;
    let refusal = cluster.admin.post(PODS, with_host_path()).await;
    assert_eq!(refusal.code, 403);
    assert_eq!(
        refusal.json["message"],
        r#"pods "one" is forbidden: violates PodSecurity "restricted:latest": restricted volume types (volume "keys": the type hostPath is not allowed)"#
    );
    let accepted = cluster.admin.post(PODS, pod("{}")).await;
    assert_eq!((accepted.code, warnings(&accepted)), (201, vec![]));
    cluster.admin.create("/api/v1/namespaces/kube-system/pods", with_host_path()).await;
}

#[tokio::test]
async fn a_workload_is_warned_by_the_warn_labels_or_else_the_enforce_labels() {
    let cluster = Cluster::start().await;
    let mut template = with_host_path();
    template["metadata"] = json!({"labels": {"app": "a"}});
    let selecting = json!({"spec": {"selector": {"matchLabels": {"app": "a"}}, "template": template}});
    let replicating = json!({"spec": {"template": template}});
    template["spec"]["restartPolicy"] = "Never".into();
    let job = json!({"spec": {"template": template}});
    let workloads = [
        ("api/v1", "podtemplates", json!({"template": template})),
        ("api/v1", "replicationcontrollers", replicating),
        ("apis/apps/v1", "daemonsets", selecting.clone()),
        ("apis/apps/v1", "deployments", selecting.clone()),
        ("apis/apps/v1", "replicasets", selecting.clone()),
        ("apis/apps/v1", "statefulsets", selecting),
        ("apis/batch/v1", "cronjobs", json!({"spec": {"schedule": "@daily", "jobTemplate": job}})),
        ("apis/batch/v1", "jobs", job),
    ];
    for (settings, expected) in [
        ("audit=baseline", None),
        ("enforce=baseline enforce-version=v1.24", Some("baseline:v1.24")),
        ("warn-version=v1.30", Some("baseline:v1.30")),
        ("warn=restricted warn-version=", Some("restricted:latest")),
        ("warn=privileged", None),
    ] {
        assert_eq!(cluster.admin.merge(NAMESPACE, labels(settings)).await.code, 200);
        for (group, plural, mut workload) in workloads.clone() {
            workload["metadata"] = json!({"name": "a"});
            let reply = cluster
                .admin
                .post(&format!("/{group}/namespaces/default/{plural}?dryRun=All"), workload)
                .await;
            assert_eq!(reply.code, 201, "{}", reply.text);
            let warned: Vec<_> =
                warnings(&reply).iter().map(|it| it.split(": ").next().unwrap().to_owned()).collect();
            let expected = expected.map(|standard| format!("would violate PodSecurity {standard:?}"));
            assert_eq!(warned, expected.as_slice(), "{settings}: {plural}");
        }
    }
}

#[tokio::test]
async fn a_warning_names_every_check_however_large_the_pod() {
    let cluster = labelled("warn=restricted").await;
    let containers =
        Vec::from_iter((0..100).map(|index| json!({"name": format!("c{index}"), "image": "app"})));
    let reply = cluster
        .admin
        .post(PODS, json!({"metadata": {"name": "a"}, "spec": {"containers": containers}}))
        .await;
    let [warning] = &warnings(&reply)[..] else { panic!("{reply:?}") };
    assert!(warning.len() < 1000 && warning.contains("seccompProfile (container \"c0\""), "{warning}");
    assert!(warning.ends_with("and 96 more: set securityContext.seccompProfile.type to RuntimeDefault or Localhost, here or in the pod)"));
}

#[tokio::test]
async fn an_older_pod_may_change_in_all_but_what_it_runs() {
    let cluster = Cluster::start().await;
    cluster.admin.create(PODS, with_host_path()).await;
    cluster.admin.merge(NAMESPACE, labels("enforce=baseline")).await;
    let patcher = cluster.admin.with("content-type", "application/strategic-merge-patch+json");
    for (subresource, patch, code) in [
        ("", "metadata: {labels: {a: b}}", 200),
        ("", "spec: {activeDeadlineSeconds: 9}", 200),
        ("/status", "status: {message: a}", 200),
        ("/resize", "spec: {containers: [{name: app, resizePolicy: []}]}", 200),
        ("", "spec: {containers: [{name: app, image: other}]}", 403),
        ("/ephemeralcontainers", "spec: {ephemeralContainers: [{name: debug, image: app}]}", 403),
    ] {
        let reply = patcher.send("PATCH", &format!("{PODS}/one{subresource}"), yaml(patch).to_string()).await;
        assert_eq!((reply.code, warnings(&reply)), (code, vec![]), "{patch}: {}", reply.text);
    }
    cluster
        .admin
        .create(&format!("{PODS}/one/binding"), yaml("{metadata: {name: one}, target: {name: a}}"))
        .await;
    assert_eq!(cluster.admin.delete(&format!("{PODS}/one")).await.code, 200);

    cluster.admin.create(PODS, pod("metadata: {name: two}")).await;
    for (context, code) in [(json!({"privileged": true}), 403), (json!({}), 200)] {
        let debug = json!({"spec": {"ephemeralContainers": [{"name": "debug", "image": "app", "securityContext": context}]}});
        assert_eq!(cluster.admin.merge(&format!("{PODS}/two/ephemeralcontainers"), debug).await.code, code);
    }
}

#[tokio::test]
async fn a_stricter_label_names_the_pods_that_would_be_refused() {
    let cluster = Cluster::start().await;
    for (name, spec) in
        [("c", "hostPID: true"), ("b", "hostIPC: true"), ("a", "securityContext: {runAsUser: 0}"), ("d", "")]
    {
        cluster.admin.create(PODS, pod(&format!("{{metadata: {{name: {name}}}, spec: {{{spec}}}}}"))).await;
    }
    let heading = |standard| {
        format!(
            r#"existing pods in namespace "default" violate the new PodSecurity enforce level "{standard}""#
        )
    };
    let (root, host) = ("a: runAsUser=0".to_owned(), "b (and 1 other pod): host namespaces".to_owned());
    for (query, settings, expected) in [
        ("", "warn=restricted", vec![]),
        ("?dryRun=All", "enforce=baseline", vec![heading("baseline:latest"), host.clone()]),
        ("", "enforce=restricted", vec![heading("restricted:latest"), root, host.clone()]),
        ("", "enforce=baseline", vec![]),
        ("", "enforce-version=v1.20", vec![heading("baseline:v1.20"), host]),
        ("", "enforce= enforce-version=", vec![]),
    ] {
        let reply = cluster.admin.merge(&format!("{NAMESPACE}{query}"), labels(settings)).await;
        assert_eq!((reply.code, warnings(&reply)), (200, expected), "{settings}");
    }
}

#[tokio::test]
async fn a_misspelt_label_is_refused() {
    let cluster = Cluster::start().await;
    for setting in [
        "enforce=Restricted",
        "audit=none",
        "warn-version=1.30",
        "enforce-version=v1.09",
        "audit-version=v2.0",
    ] {
        let mut namespace = labels(setting);
        let refusal = cluster.admin.merge(NAMESPACE, namespace.clone()).await;
        let field =
            format!("metadata.labels[pod-security.kubernetes.io/{}]", setting.split('=').next().unwrap());
        assert_eq!((refusal.code, text(&refusal.json["details"]["causes"][0]["field"])), (422, &*field));
        namespace["metadata"]["name"] = "new".into();
        assert_eq!(cluster.admin.post("/api/v1/namespaces", namespace).await.code, 422, "{setting}");
    }
}
