//! `flyball why` names each cause, with its numbers and its fix, on the real programs.

use std::{thread, time::Duration};

use flyball_api::{
    Kind, ObjectKey,
    kinds::{Deployment, Pod},
    proto::{DeleteRequest, Deletion, PatchRequest, Target, deletion::Propagation},
};
use flyball_tests::{Cluster, Run, block_until};
use serde_json::{Value, json};

pub const HEALTHY: i32 = 0;
pub const UNHEALTHY: i32 = 1;
const UNANSWERED: i32 = 2;
/// Each look starts a program, which would otherwise starve the cluster.
const LOOK_INTERVAL: Duration = Duration::from_millis(200);

/// Waits until `why` ends with `code` and has said each phrase, and returns all that it said.
#[track_caller]
pub fn says(cluster: &Cluster, question: &str, code: i32, phrases: &[&str]) -> String {
    /// Shows the last answer if the wait fails.
    struct Answer(String);
    impl Drop for Answer {
        fn drop(&mut self) {
            println!("{}", self.0);
        }
    }
    let mut answer = Answer(String::new());
    block_until(&format!("`why {question}` ends with {code} and says {phrases:#?}"), || {
        let output = cluster.flyball(&format!("why {question}")).output().unwrap();
        answer.0 = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        let is_right = output.status.code() == Some(code) && phrases.iter().all(|it| answer.0.contains(it));
        if !is_right {
            thread::sleep(LOOK_INTERVAL);
        }
        is_right
    });
    answer.0.clone()
}

/// One container, `app`, that runs a script. `container` and `spec` are further fields.
fn pod_spec(script: &str, container: &str, spec: &str) -> String {
    let container = format!("{{name: app, image: none, command: [sh, -c, {}], {container}}}", json!(script));
    format!("{{terminationGracePeriodSeconds: 1, containers: [{container}], {spec}}}")
}

fn sleeper(container: &str, spec: &str) -> String {
    pod_spec("exec sleep 600", container, spec)
}

fn object(api_version: &str, kind: &str, name: &str, rest: &str) -> String {
    format!("---\n{{apiVersion: {api_version}, kind: {kind}, metadata: {{name: {name}}}, {rest}}}\n")
}

fn pod(name: &str, spec: &str) -> String {
    object("v1", "Pod", name, &format!("spec: {spec}"))
}

/// Its pods have the label `app=NAME`.
fn workload(kind: &str, name: &str, fields: &str, spec: &str) -> String {
    let template = format!("{{metadata: {{labels: {{app: {name}}}}}, spec: {spec}}}");
    let spec =
        format!("spec: {{selector: {{matchLabels: {{app: {name}}}}}, template: {template}, {fields}}}");
    object("apps/v1", kind, name, &spec)
}

fn service(name: &str, app: &str, target_port: &str) -> String {
    let spec =
        format!("spec: {{selector: {{app: {app}}}, ports: [{{port: 8080, targetPort: {target_port}}}]}}");
    object("v1", "Service", name, &spec)
}

/// It scales the Deployment of its name.
fn autoscaler(name: &str, fields: &str) -> String {
    let target = format!("{{apiVersion: apps/v1, kind: Deployment, name: {name}}}");
    let spec = format!("spec: {{maxReplicas: 1, scaleTargetRef: {target}, {fields}}}");
    object("autoscaling/v2", "HorizontalPodAutoscaler", name, &spec)
}

fn target<K: Kind>(name: &str) -> Target {
    Target::new(K::resource(), &ObjectKey::new("default", name))
}

#[test]
fn refused_pods_and_missing_references() {
    let cluster = Cluster::up("--nodes 1 --managers 1");
    let quota = |cpu: &str| {
        object("v1", "ResourceQuota", "team", &format!("spec: {{hard: {{requests.cpu: {cpu}}}}}"))
    };
    let small = "resources: {requests: {cpu: 10m}}";
    cluster.apply(&quota("25m"));
    cluster.apply(&workload("Deployment", "web", "replicas: 4", &sleeper(small, "")));
    let numbers = "resourcequota/team: requests.cpu: 20m of 25m is used, and each pod needs 10m";
    says(
        &cluster,
        "deploy/web",
        UNHEALTHY,
        &["2 of 4 pods available", numbers, "fix: raise requests.cpu to 40m"],
    );
    cluster.apply(&quota("500m"));
    let said = says(&cluster, "deployment.apps web", HEALTHY, &[]);
    assert_eq!(said, "deployment.apps/web is healthy: 4 of 4 pods available\n");

    let needy = sleeper(
        &format!(
            "{small}, env: [{{name: PASSWORD, valueFrom: {{secretKeyRef: {{name: db, key: password}}}}}}],
  envFrom: [{{configMapRef: {{name: settings}}}}, {{configMapRef: {{name: extras, optional: true}}}}]"
        ),
        "serviceAccountName: robot",
    );
    cluster.apply(&workload("StatefulSet", "api", "replicas: 2", &needy));
    let no_settings = "fix: create configmap/settings in namespace default";
    let all_at_once = ["fix: create serviceaccount/robot", no_settings, "secret/db: it does not exist"];
    says(&cluster, "sts/api", UNHEALTHY, &all_at_once);
    let secret = |key: &str| object("v1", "Secret", "db", &format!("stringData: {{{key}: hunter2}}"));
    cluster.apply(&(object("v1", "ServiceAccount", "robot", "") + &secret("pasword")));
    let no_key = "secret/db: it has no key password, which variable PASSWORD of container app needs (its keys: pasword)";
    for format in ["text", "json"] {
        let phrases = ["pod/api-0", no_key.trim_start_matches("secret/db: "), "create configmap/settings"];
        let said = says(&cluster, &format!("sts/api -o {format}"), UNHEALTHY, &phrases);
        assert!(["hunter2", "aHVudGVyMg", "robot", "extras"].iter().all(|it| !said.contains(it)), "{said}");
    }
    cluster.apply(&(secret("password") + &object("v1", "ConfigMap", "settings", "")));
    says(&cluster, "sts/api", HEALTHY, &["2 of 2 pods available"]);

    let mounts = format!("{small}, volumeMounts: [{{name: a, mountPath: /a}}, {{name: b, mountPath: /b}}]");
    let volumes = "volumes: [{name: a, configMap: {name: pages}}, {name: b, secret: {secretName: tls}}]";
    cluster.apply(&pod("site", &sleeper(&mounts, volumes)));
    let both =
        ["configmap/pages: it does not exist, and volume a", "secret/tls: it does not exist, and volume b"];
    says(&cluster, "pod/site", UNHEALTHY, &both);

    cluster.apply(&pod(
        "store",
        &sleeper(small, "volumes: [{name: v, persistentVolumeClaim: {claimName: data}}]"),
    ));
    says(&cluster, "po/store", UNHEALTHY, &["fix: create persistentvolumeclaim/data"]);
    let claim =
        "spec: {storageClassName: fast, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}";
    cluster.apply(&object("v1", "PersistentVolumeClaim", "data", claim));
    for question in ["po/store", "pvc/data"] {
        says(
            &cluster,
            question,
            UNHEALTHY,
            &["no volume for its 1Gi", "storageclass.storage.k8s.io/fast: it does not exist"],
        );
    }
}

#[test]
fn every_reason_that_each_node_is_unfit() {
    let cluster = Cluster::up("--runtime simulated --nodes 5 --managers 1");
    let names = cluster.flyball("get nodes -o name").succeeds().replace("node/", "");
    let names: Vec<&str> = names.lines().collect();
    let node = |index: usize, disk: &str, spec: &str| {
        object(
            "v1",
            "Node",
            &format!("{}, labels: {{disk: {disk}}}", names[index]),
            &format!("spec: {{{spec}}}"),
        )
    };
    let tainted = "unschedulable: true, taints: [{key: gpu, value: a100, effect: NoSchedule}]";
    let port = "ports: [{containerPort: 80, hostPort: 8080}]";
    let hog = sleeper(
        &format!("{port}, resources: {{requests: {{cpu: 62500m}}}}"),
        &format!("nodeName: {}", names[0]),
    );
    cluster.write(
        "nodes.yaml",
        &(node(0, "ssd", "") + &node(1, "ssd", tainted) + &pod("hog, labels: {app: hog}", &hog)),
    );
    cluster.flyball("apply --force-conflicts -f nodes.yaml").succeeds();
    let big = sleeper(&format!("{port}, resources: {{requests: {{cpu: 4}}}}"), "nodeSelector: {disk: ssd}");
    cluster.apply(&workload("Deployment", "big", "replicas: 40", &big));
    let said = says(
        &cluster,
        "deploy/big",
        UNHEALTHY,
        &[
            "and 39 more: it fits 0 of 5 nodes",
            "the pod asks 4 cpu, and 1500m of 64 is free",
            "fix: lower the cpu request to 1500m",
            "host port 8080",
            "cordoned",
            &format!("fix: kubectl uncordon node/{}", names[1]),
            "the taint gpu=a100:NoSchedule is not tolerated",
            &format!(
                "node/{}, {} and {}: not matched by the pod's nodeSelector disk=ssd",
                names[2], names[3], names[4]
            ),
        ],
    );
    assert!(said.lines().count() < 20, "{said}");

    let term = |app: &str| {
        let term = format!(
            "{{topologyKey: kubernetes.io/hostname, labelSelector: {{matchLabels: {{app: {app}}}}}}}"
        );
        format!("{{requiredDuringSchedulingIgnoredDuringExecution: [{term}]}}")
    };
    let rules = format!(
        "affinity: {{podAffinity: {}, podAntiAffinity: {}}},
  topologySpreadConstraints: [{{topologyKey: rack, maxSkew: 1, whenUnsatisfiable: DoNotSchedule}}]",
        term("cache"),
        term("hog")
    );
    cluster.apply(&pod("fussy", &sleeper("resources: {requests: {memory: 300Gi}}", &rules)));
    let reasons = [
        "asks 300Gi memory",
        "affinity finds no pod here with app=cache",
        "anti-affinity finds a pod here with app=hog",
        "no label rack",
    ];
    says(&cluster, "pod/fussy", UNHEALTHY, &reasons);

    cluster.apply(&workload("DaemonSet", "agent", "", &sleeper("resources: {requests: {cpu: 2}}", "")));
    says(
        &cluster,
        "ds/agent",
        UNHEALTHY,
        &["3 of 4 pods available", "it fits 0 of 1 node", "asks 2 cpu, and 1500m"],
    );
    says(&cluster, &format!("node/{}", names[1]), HEALTHY, &["cordoned", "fix: kubectl uncordon"]);
}

#[test]
fn crashes_probes_and_a_stalled_rollout() {
    let cluster = Cluster::up("--nodes 1 --managers 1");
    let crashing = pod_spec(r"echo starting; printf '\033[2Jno database\n'; exit 3", "", "");
    let init = sleeper(
        "",
        "initContainers: [{name: setup, image: none, command: [sh, -c, 'echo no schema; exit 7']}]",
    );
    let deaf = sleeper("readinessProbe: {httpGet: {path: /healthz, port: 1}, periodSeconds: 1}", "");
    let stuck =
        sleeper("livenessProbe: {exec: {command: ['false']}, periodSeconds: 1, failureThreshold: 1}", "");
    let slow = sleeper("startupProbe: {tcpSocket: {port: 1}, periodSeconds: 1, failureThreshold: 999}", "");
    let job = pod_spec("echo disk full; exit 9", "", "restartPolicy: Never");
    let rollout = "replicas: 1, progressDeadlineSeconds: 2";
    cluster.apply(
        &[
            workload(
                "Deployment",
                "web",
                rollout,
                &sleeper("ports: [{name: http, containerPort: 8000}]", ""),
            ),
            workload("Deployment", "deaf", "", &deaf),
            pod("crash", &crashing),
            pod("init", &init),
            pod("stuck", &stuck),
            pod("slow", &slow),
            pod("hook", &sleeper("lifecycle: {postStart: {exec: {command: ['false']}}}", "")),
            object(
                "batch/v1",
                "Job",
                "once",
                &format!("spec: {{backoffLimit: 0, template: {{spec: {job}}}}}"),
            ),
            service("web", "web", "http"),
            service("typo", "wbe", "http"),
            service("unnamed", "web", "https"),
            service("deaf", "deaf", "8000"),
        ]
        .concat(),
    );
    let crash = [
        "container app: crash loop: exit code 3",
        "> starting",
        r"> \u{1b}[2Jno database",
        "kubectl logs pod/crash",
    ];
    says(&cluster, "pod/crash", UNHEALTHY, &crash);
    says(&cluster, "pod/init", UNHEALTHY, &["init container setup: crash loop: exit code 7", "> no schema"]);
    says(&cluster, "job/once", UNHEALTHY, &["backoffLimit of 0", "exited with code 9", "> disk full"]);
    says(
        &cluster,
        "pod/stuck",
        UNHEALTHY,
        &["killed because its liveness probe fails: run `false`", "correct livenessProbe"],
    );

    says(&cluster, "pod/slow", UNHEALTHY, &["its startup probe fails: connect to port 1"]);

    says(&cluster, "pod/hook", UNHEALTHY, &["killed because its postStart hook fails"]);

    let probe = "its readiness probe fails: GET /healthz on port 1";
    says(
        &cluster,
        "svc/deaf",
        UNHEALTHY,
        &["no ready endpoints", probe, "> Readiness probe failed", "correct readinessProbe"],
    );
    says(&cluster, "svc/web", HEALTHY, &["1 of 1 endpoint ready"]);
    says(&cluster, "svc/kubernetes", HEALTHY, &[]);
    says(&cluster, "ep/deaf", UNHEALTHY, &[probe]);
    says(
        &cluster,
        "svc/typo",
        UNHEALTHY,
        &["its selector app=wbe matches no pod", "pods here have app=deaf, app=web"],
    );
    says(
        &cluster,
        "svc/unnamed",
        UNHEALTHY,
        &["port named https (their named ports: http)", "fix: correct targetPort"],
    );

    cluster.apply(&workload("Deployment", "web", rollout, &deaf));
    let stalled = [
        "no progress within its deadline of 2s",
        "kubectl rollout undo deployment.apps/web",
        "revision 2",
        probe,
    ];
    let said = says(&cluster, "deploy/web", UNHEALTHY, &stalled);
    assert!(!said.contains("revision 1"), "{said}");
}

#[test]
fn autoscalers_with_no_metrics() {
    let cluster = Cluster::up("--runtime simulated --nodes 1 --managers 1");
    for (name, container) in
        [("vague", ""), ("unmeasured", "resources: {requests: {cpu: 10m}}"), ("queue", "")]
    {
        cluster.apply(&workload("Deployment", name, "", &sleeper(container, "")));
        says(&cluster, &format!("deploy/{name}"), HEALTHY, &[]);
    }
    let external =
        "metrics: [{type: External, external: {metric: {name: jobs}, target: {type: Value, value: 9}}}]";
    let by_cpu = ["vague", "unmeasured", "nothing"].map(|name| autoscaler(name, ""));
    cluster.apply(&(by_cpu.concat() + &autoscaler("queue", external)));
    let none = "it has no metrics to scale by";
    says(
        &cluster,
        "hpa/vague",
        UNHEALTHY,
        &[none, "container app requests no cpu", "fix: set resources.requests.cpu"],
    );
    says(
        &cluster,
        "hpa/unmeasured",
        UNHEALTHY,
        &[none, "> Cannot measure cpu", "simulated nodes measure none"],
    );
    says(
        &cluster,
        "hpa/queue",
        UNHEALTHY,
        &[none, "no APIService serves external.metrics.k8s.io", "fix: install an adapter"],
    );
    says(&cluster, "hpa/nothing", UNHEALTHY, &["deployment.apps/nothing: it does not exist"]);
}

/// The `process` runtime pulls no images, so the test plays the node.
#[tokio::test]
async fn a_failed_pull_as_a_node_reports_it_and_what_a_user_may_not_read() {
    let cluster = Cluster::up("--nodes 0 --managers 0 --schedulers 0");
    let spec = "{nodeName: far, imagePullSecrets: [{name: login}], containers: [{name: app, image: 'localhost/app:2'}]}";
    cluster.apply(&(object("v1", "Node", "far", "") + &pod("web", spec) + &service("web", "web", "80")));
    says(&cluster, "pod/web", UNHEALTHY, &["node/far: its agent has never reported"]);
    let waiting =
        json!({"reason": "ImagePullBackOff", "message": "Back-off pulling image: 401 Unauthorized"});
    let container = json!({
        "name": "app", "image": "localhost/app:2", "imageID": "", "ready": false, "restartCount": 0,
        "state": {"waiting": waiting},
    });
    let node = Target { resource: "nodes".into(), name: "far".into(), ..Default::default() };
    for (target, status) in [
        (node, json!({"conditions": [{"type": "Ready", "status": "True"}]})),
        (target::<Pod>("web"), json!({"containerStatuses": [container]})),
    ] {
        let (target, json) = (Some(target.subresource("status")), json!({"status": status}).to_string());
        cluster.client().patch(PatchRequest { target, json, ..Default::default() }).await.unwrap();
    }
    let pull = [
        "cannot get the image localhost/app:2",
        "> 401 Unauthorized",
        "fix: give imagePullSecrets with valid credentials",
    ];
    says(&cluster, "pod/web", UNHEALTHY, &[&pull[..], &["secret/login: it does not exist"]].concat());
    let tree: Value = serde_json::from_str(&says(&cluster, "pod/web -o json", UNHEALTHY, &[])).unwrap();
    assert_eq!([&tree["health"], &tree["causes"][0]["reason"]], ["Unhealthy", "ImagePull"]);

    let rbac = "rbac.authorization.k8s.io";
    let rules = "rules: [{apiGroups: [''], resources: [pods, services], verbs: [get]}]";
    let binding = format!(
        "roleRef: {{apiGroup: {rbac}, kind: Role, name: ada}}, subjects: [{{kind: User, name: ada}}]"
    );
    let version = format!("{rbac}/v1");
    cluster
        .apply(&(object(&version, "Role", "ada", rules) + &object(&version, "RoleBinding", "ada", &binding)));
    cluster.flyball("kubeconfig ada --out ada").succeeds();
    says(&cluster, "pod/web --kubeconfig ada", UNHEALTHY, &[pull[0], "you may not read secrets/login"]);
    says(&cluster, "svc/web --kubeconfig ada", UNANSWERED, &["cannot be judged", "you may not read pods"]);
    says(&cluster, "node/far --kubeconfig ada", UNANSWERED, &["you may not read nodes/far"]);
    says(&cluster, "pod/none", UNANSWERED, &["there is no pod/none in namespace default"]);
    says(&cluster, "pods", UNANSWERED, &["name one object"]);
}

#[tokio::test]
async fn deletions_that_a_finalizer_holds() {
    let cluster = Cluster::up("--runtime simulated --nodes 1 --managers 1");
    let held = |name: &str| format!("{name}, namespace: shop, finalizers: [example.com/backup]");
    let contents =
        object("v1", "ConfigMap", &held("prices"), "") + &object("v1", "Secret", "idle, namespace: shop", "");
    cluster.apply(&(object("v1", "Namespace", "shop", "") + &contents));
    says(&cluster, "ns/shop", HEALTHY, &[]);
    cluster.flyball("delete --no-wait ns/shop").succeeds();
    let command =
        r#"kubectl patch configmap/prices -n shop --type merge -p '{"metadata":{"finalizers":[]}}'"#;
    let said = says(
        &cluster,
        "ns/shop",
        UNHEALTHY,
        &["configmap/prices: deleted", "finalizer example.com/backup", command],
    );
    assert!(!said.contains("idle"), "{said}");
    says(&cluster, "cm/prices -n shop", UNHEALTHY, &[command]);
    says(&cluster, "cm/prices", UNANSWERED, &["there is no configmap/prices in namespace default"]);

    let web = workload("Deployment", "web", "replicas: 3", &sleeper("", ""));
    cluster.apply(&web.replace("{labels: {app", "{finalizers: [example.com/drain], labels: {app"));
    says(&cluster, "deploy/web", HEALTHY, &[]);
    let deletion = Some(Deletion { propagation: Propagation::Foreground.into(), ..Default::default() });
    let request = DeleteRequest { target: Some(target::<Deployment>("web")), deletion, options: None };
    cluster.client().delete(request).await.unwrap();
    let chain =
        ["finalizer foregroundDeletion", "replicaset.apps/web-", "pod/web-", "finalizer example.com/drain"];
    says(&cluster, "deploy/web", UNHEALTHY, &chain);
}
