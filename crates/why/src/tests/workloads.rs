use expect_test::expect;
use flyball_api::{
    ErrorCause, Kind,
    kinds::Deployment,
    rollouts::{FAILED_RESTART, FailedRestart, Workload},
};
use serde_json::json;

use super::{Cluster, Health};

pub const READY: &str = "ready: true, state: {running: {}}";
pub const NO_IMAGE: &str = "state: {waiting: {reason: ErrImagePull, message: 'app:1: not found'}}";

/// `Kind/name` that wants this many pods of a template's spec.
pub fn workload(cluster: Cluster, title: &str, replicas: usize, spec: &str) -> Cluster {
    let template = format!("{{metadata: {{labels: {{app: web}}}}, spec: {spec}}}");
    let yaml = format!(
        "spec: {{replicas: {replicas}, selector: {{matchLabels: {{app: web}}}}, template: {template}}}"
    );
    cluster.with(title, &yaml)
}

pub fn deployment(replicas: usize, spec: &str) -> Cluster {
    let cluster = workload(Cluster::new(), "Deployment/web", replicas, spec);
    workload(cluster, "ReplicaSet/web-1", replicas, spec).owned("ReplicaSet/web-1", "Deployment/web")
}

pub fn with_owned_pod(cluster: Cluster, name: &str, owner: &str, status: &str) -> Cluster {
    cluster.with_pod(name, "", status).owned(&format!("Pod/{name}"), owner)
}

#[test]
fn a_thousand_pods_with_one_cause_take_one_branch_and_a_few_reads() {
    let mut cluster =
        with_owned_pod(deployment(1001, "{containers: []}"), "sound", "ReplicaSet/web-1", READY);
    cluster = with_owned_pod(cluster, "web-0", "ReplicaSet/web-1", NO_IMAGE);
    let pod = cluster.objects.last().unwrap().clone();
    for index in 1..1000 {
        cluster.objects.push(pod.clone());
        cluster.objects.last_mut().unwrap()["metadata"]["name"] = format!("web-{index}").into();
    }
    expect![[r#"
        deployment.apps/web is not healthy: 0 of 1001 pods available
        └─ replicaset.apps/web-1: 0 of 1001 pods available
           └─ pod/web-0 and 999 more: not ready
              └─ container app: its node cannot get the image app:1
                 > app:1: not found
                 └─ the registry has no such image
                    fix: correct the image's name or tag, or push it
    "#]]
    .assert_eq(&cluster.why("Deployment/web"));
    assert!(cluster.reads.borrow().len() < 10, "{:?}", cluster.reads);
}

#[test]
fn all_that_stands_before_the_first_pod_is_named_at_once() {
    let spec =
        "{serviceAccountName: robot, containers: [{name: app, envFrom: [{configMapRef: {name: settings}}]}]}";
    let cluster = deployment(3, spec)
        .with("LimitRange/defaults", "spec: {limits: [{type: Container, defaultRequest: {cpu: 500m}}]}")
        .with("ResourceQuota/team", "{spec: {hard: {requests.cpu: '2', limits.memory: 1Gi, pods: '9'}}, status: {used: {requests.cpu: 1800m}}}")
        .with_refusal("web-1", ErrorCause::ServiceAccountNotFound, "error looking up service account shop/robot");
    expect![[r#"
        deployment.apps/web is not healthy: 0 of 3 pods available
        └─ replicaset.apps/web-1: 0 of 3 pods available
           ├─ serviceaccount/robot: it does not exist, and serviceAccountName names it
           │  fix: create serviceaccount/robot in namespace shop, or correct the name
           ├─ resourcequota/team: it limits limits.memory, which is not set in container app
           │  fix: set resources.limits.memory, or add a LimitRange with a default
           ├─ resourcequota/team: requests.cpu: 1800m of 2 is used, and each pod needs 500m
           │  fix: raise requests.cpu to 3300m for 3 more pods, or use less
           └─ configmap/settings: it does not exist, and envFrom of container app names it
              fix: create configmap/settings in namespace shop, or correct the name
    "#]]
    .assert_eq(&cluster.why("Deployment/web"));
}

#[test]
fn a_refusal_is_quoted_until_a_pod_has_been_made_since() {
    let refused = || {
        deployment(2, "{containers: []}").with_event("web-1", "00:10:00", "FailedCreate", "webhook says no")
    };
    expect![[r#"
        replicaset.apps/web-1 is not healthy: 0 of 2 pods available
        ├─ the controller's last attempt was refused
        │  > webhook says no
        │  fix: mend what the refusal names
        └─ note: it is made by deployment.apps/web, where any change to its spec belongs
    "#]]
    .assert_eq(&refused().why("ReplicaSet/web-1"));
    let since = with_owned_pod(refused(), "a", "ReplicaSet/web-1", READY)
        .with("Pod/a", "metadata: {creationTimestamp: '2030-01-01T00:20:00Z'}");
    assert!(!since.why("ReplicaSet/web-1").contains("webhook"));
}

#[test]
fn a_refusal_goes_by_its_cause_and_not_by_its_words() {
    let web = || deployment(1, "{containers: []}");
    let webhook =
        web().with_event("web-1", "00:10:00", "FailedCreate", "a webhook says: exceeded quota: mine");
    webhook.assert_is("Deployment/web", Health::Unhealthy, "> a webhook says");
    let lifted = web().with_refusal("web-1", ErrorCause::QuotaExceeded, "no room");
    assert!(!lifted.why("Deployment/web").contains("no room"));
}

#[test]
fn without_an_event_the_condition_is_quoted_unless_a_check_explains_the_refusal() {
    let failure = "status: {conditions: [{type: ReplicaFailure, status: 'True', message: refused}]}";
    let why = |spec| deployment(1, spec).with("ReplicaSet/web-1", failure).why("Deployment/web");
    assert!(why("{containers: []}").contains("> refused"));
    let explained = why("{serviceAccountName: robot, containers: []}");
    assert!(explained.contains("serviceaccount/robot") && !explained.contains("> refused"), "{explained}");
}

#[test]
fn what_cannot_be_read_is_never_called_healthy() {
    let counts = "status: {replicas: 1, updatedReplicas: 1, readyReplicas: 1, availableReplicas: 1}";
    let cluster = with_owned_pod(deployment(1, "{containers: []}"), "a", "ReplicaSet/web-1", READY)
        .with("Deployment/web", counts)
        .with("ReplicaSet/web-1", counts)
        .with_pod("old", "", NO_IMAGE)
        .owned("Pod/old", "ReplicaSet/web-1")
        .with("Pod/old", "status: {phase: Failed, reason: Evicted}");
    expect![[r#"
        deployment.apps/web is healthy: 1 of 1 pod available
    "#]]
    .assert_eq(&cluster.why("Deployment/web"));
    let cluster = cluster.forbidding(&["pods"]);
    expect![[r#"
        deployment.apps/web cannot be judged: 1 of 1 pod available
        └─ replicaset.apps/web-1: 1 of 1 pod available
           └─ you may not read pods
    "#]]
    .assert_eq(&cluster.why("Deployment/web"));
    expect!["you may not read pods/a"].assert_eq(&cluster.why("Pod/a"));
    expect!["there is no deployment.apps/other in namespace shop"]
        .assert_eq(&cluster.why("Deployment/other"));
}

#[test]
fn a_stateful_set_waits_for_its_first_pod_and_that_for_its_claim() {
    let cluster = workload(Cluster::new(), "StatefulSet/db", 3, "{containers: []}")
        .with("Pod/db-0", "spec: {volumes: [{name: data, persistentVolumeClaim: {claimName: data-db-0}}]}")
        .owned("Pod/db-0", "StatefulSet/db")
        .with(
            "PersistentVolumeClaim/data-db-0",
            "spec: {storageClassName: fast, resources: {requests: {storage: 1Gi}}}",
        );
    expect![[r#"
        statefulset.apps/db is not healthy: 0 of 3 pods available
        ├─ pod/db-0: it fits 0 of 1 node
        │  └─ persistentvolumeclaim/data-db-0: it has no volume for its 1Gi
        │     └─ storageclass.storage.k8s.io/fast: it does not exist, and the claim names it
        │        fix: create storageclass.storage.k8s.io/fast, or correct the name
        └─ note: 2 more will be made in turn, each once those before it are ready
    "#]]
    .assert_eq(&cluster.why("StatefulSet/db"));
}

#[test]
fn a_stateful_set_cannot_shrink_past_a_pod_that_is_held() {
    let mut cluster = workload(Cluster::new(), "StatefulSet/db", 1, "{containers: []}")
        .with("StatefulSet/db", "status: {replicas: 3, updatedReplicas: 3, availableReplicas: 2}");
    for name in ["db-0", "db-1", "db-2"] {
        cluster = with_owned_pod(cluster, name, "StatefulSet/db", READY);
    }
    let held = "metadata: {deletionTimestamp: '2030-01-01T00:55:00Z', finalizers: [example.com/drain]}";
    expect![[r#"
        statefulset.apps/db is not healthy: 2 pods available, for a goal of 1
        └─ pod/db-2: deleted 5m ago, and still here
           └─ finalizer example.com/drain: its controller has not lifted it
              fix: get that controller running, or skip its cleanup: kubectl patch pod/db-2 -n shop --type merge -p '{"metadata":{"finalizers":[]}}'
    "#]].assert_eq(&cluster.with("Pod/db-2", held).why("StatefulSet/db"));
}

#[test]
fn a_deployment_that_is_paused_from_the_start_or_scaled_to_nothing() {
    let paused = workload(Cluster::new(), "Deployment/web", 2, "{containers: []}")
        .with("Deployment/web", "spec: {paused: true}");
    expect![[r#"
        deployment.apps/web is not healthy: 0 of 2 pods available
        └─ the rollout is paused
           fix: kubectl rollout resume deployment.apps/web -n shop
    "#]]
    .assert_eq(&paused.why("Deployment/web"));
    let idle = deployment(0, "{containers: []}")
        .with("Service/web", "spec: {selector: {app: web}, ports: [{port: 80}]}");
    expect![[r#"
        service/web is not healthy: it has no ready endpoints
        └─ its selector app=web matches no pod in namespace shop
           └─ deployment.apps/web: it would make such pods, and wants none
              fix: scale it up
    "#]]
    .assert_eq(&idle.why("Service/web"));
}

#[test]
fn a_job_that_restarts_in_place_leaves_no_pod_to_examine() {
    let job = "spec: {template: {spec: {restartPolicy: OnFailure, containers: []}}}
status: {failed: 1, conditions: [{type: Failed, status: 'True', reason: BackoffLimitExceeded}]}";
    expect![[r#"
        job.batch/once is not healthy: it has failed: it is past its backoffLimit of 6 (0 of 1 succeeded, 1 failed)
        fix: mend its pods, then create the Job again
        └─ note: its pods were deleted, and their logs with them
           fix: set restartPolicy: Never, which keeps the pods that fail
    "#]].assert_eq(&Cluster::new().with("Job/once", job).why("Job/once"));
}

#[test]
fn a_cron_job_covers_its_last_run_and_its_next() {
    let cron = "{spec: {schedule: '30 * * * *', jobTemplate: {}}, status: {lastScheduleTime: '2030-01-01T00:30:00Z'}}";
    let failed =
        "status: {failed: 2, conditions: [{type: Failed, status: 'True', reason: BackoffLimitExceeded}]}";
    let cluster = Cluster::new()
        .with("CronJob/report", cron)
        .with("Job/first", failed)
        .owned("Job/first", "CronJob/report");
    expect![[r#"
        cronjob.batch/report is not healthy: a run has gone wrong, and the next is at 2030-01-01T01:30:00Z
        └─ job.batch/first: it has failed: it is past its backoffLimit of 6 (0 of 1 succeeded, 2 failed)
           fix: mend its pods, then create the Job again
    "#]]
    .assert_eq(&cluster.why("CronJob/report"));
    let complete = "{metadata: {creationTimestamp: '2030-01-01T00:30:00Z'}, status: {conditions: [{type: Complete, status: 'True'}]}}";
    let cluster = cluster.with("Job/second", complete).owned("Job/second", "CronJob/report");
    expect![[r#"
        cronjob.batch/report is healthy: its next run is at 2030-01-01T01:30:00Z
    "#]]
    .assert_eq(&cluster.why("CronJob/report"));
    let blocked =
        "{spec: {schedule: '*/15 * * * *', concurrencyPolicy: Forbid}, status: {active: [{name: third}]}}";
    expect![[r#"
        cronjob.batch/report is not healthy: the run that was due at 2030-01-01T00:45:00Z has not started
        └─ job.batch/third: it is still running, and concurrencyPolicy is Forbid
           fix: wait for it, delete it, or give the Jobs an activeDeadlineSeconds
    "#]]
    .assert_eq(&cluster.with("CronJob/report", blocked).why("CronJob/report"));
}

#[test]
fn a_service_and_an_autoscaler_lead_to_the_workload_that_has_no_pods() {
    let autoscaler =
        "spec: {maxReplicas: 3, scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}}
status: {conditions: [{type: ScalingActive, status: 'False', reason: FailedGetResourceMetric}]}";
    let cluster = deployment(1, "{serviceAccountName: robot, containers: []}")
        .with("Service/web", "spec: {selector: {app: web}, ports: [{port: 80}]}")
        .with("HorizontalPodAutoscaler/web", autoscaler);
    expect![[r#"
        service/web is not healthy: it has no ready endpoints
        └─ its selector app=web matches no pod in namespace shop
           └─ deployment.apps/web: 0 of 1 pod available
              └─ replicaset.apps/web-1: 0 of 1 pod available
                 └─ serviceaccount/robot: it does not exist, and serviceAccountName names it
                    fix: create serviceaccount/robot in namespace shop, or correct the name
    "#]]
    .assert_eq(&cluster.why("Service/web"));
    assert!(cluster.why("HorizontalPodAutoscaler/web").contains("serviceaccount/robot: it does not exist"));
}

#[test]
fn a_custom_object_is_diagnosed_by_its_conditions_and_its_workloads() {
    let conditions = "status: {conditions: [
  {type: Ready, status: 'False', reason: Waiting, message: no replicas, lastTransitionTime: soon},
  {type: Degraded, status: 'False'}, {type: Paused, status: 'False'}]}";
    let cluster = with_owned_pod(deployment(1, "{containers: []}"), "a", "ReplicaSet/web-1", NO_IMAGE);
    let cluster = cluster.with("Website/home", conditions).owned("Deployment/web", "Website/home");
    expect![[r#"
        website.example.com/home is not healthy: its status shows a fault
        ├─ Ready is False (Waiting)
        │  > no replicas
        └─ deployment.apps/web: 0 of 1 pod available
           └─ replicaset.apps/web-1: 0 of 1 pod available
              └─ pod/a: not ready
                 └─ container app: its node cannot get the image app:1
                    > app:1: not found
                    └─ the registry has no such image
                       fix: correct the image's name or tag, or push it
    "#]]
    .assert_eq(&cluster.why("Website/home"));
    assert!(cluster.why("Pod/a").contains("it is made by website.example.com/home"));
}

/// `Deployment/web`, whose one pod `a` runs well.
pub fn running(spec: &str) -> Cluster {
    let counts = "status: {replicas: 1, updatedReplicas: 1, readyReplicas: 1, availableReplicas: 1}";
    let cluster = with_owned_pod(deployment(1, spec), "a", "ReplicaSet/web-1", READY);
    cluster.with("Deployment/web", counts).with("ReplicaSet/web-1", counts)
}

#[test]
fn pods_that_run_do_not_hide_what_the_next_one_lacks() {
    let spec = "{serviceAccountName: robot, priorityClassName: high,
  containers: [{name: app, env: [{name: A, valueFrom: {secretKeyRef: {name: db, key: password}}}],
    envFrom: [{configMapRef: {name: spare, optional: true}}], volumeMounts: [{name: a, mountPath: /a}]}],
  volumes: [{name: a, configMap: {name: pages}}, {name: unmounted, configMap: {name: unused}},
    {name: data, persistentVolumeClaim: {claimName: data}}]}";
    expect![[r#"
        deployment.apps/web is not healthy: 1 of 1 pod available
        └─ no new pod can start
           ├─ serviceaccount/robot: it does not exist, and serviceAccountName names it
           │  fix: create serviceaccount/robot in namespace shop, or correct the name
           ├─ priorityclass.scheduling.k8s.io/high: it does not exist, and priorityClassName names it
           │  fix: create priorityclass.scheduling.k8s.io/high, or correct the name
           ├─ configmap/pages: it does not exist, and volume a names it
           │  fix: create configmap/pages in namespace shop, or correct the name
           ├─ secret/db: it has no key password, which variable A of container app needs (its keys: none)
           │  fix: add password to secret/db, or correct the key
           └─ persistentvolumeclaim/data: it does not exist, and volume data names it
              fix: create persistentvolumeclaim/data in namespace shop, or correct the name
    "#]]
    .assert_eq(&running(spec).with("Secret/db", "{}").why("Deployment/web"));

    let spec = "{containers: [{name: app, envFrom: [{secretRef: {name: db}}]}]}";
    let viewer = running(spec).forbidding(&["secrets"]);
    viewer.assert_is(
        "Deployment/web",
        Health::Healthy,
        "note: not checked for a new pod: you may not read secrets/db",
    );
    let cron =
        format!("spec: {{schedule: '0 5 * * *', jobTemplate: {{spec: {{template: {{spec: {spec}}}}}}}}}");
    Cluster::new().with("CronJob/a", &cron).assert_is(
        "CronJob/a",
        Health::Unhealthy,
        "secret/db: it does not",
    );
}

#[test]
fn a_restart_that_was_rolled_back_counts_until_a_new_pod_has_run_with_the_data() {
    let rolled_back = |same_spec| {
        let spec = "{containers: [{name: app, envFrom: [{configMapRef: {name: prices}}]}]}";
        let cluster = running(spec).with("ConfigMap/prices", "{}");
        let web = cluster.objects.iter().find(|it| it["kind"] == "Deployment").unwrap();
        let record = FailedRestart {
            template: Deployment::decode(&web.to_string()).unwrap().template_id(),
            at: "2030-01-01T00:55:00Z".parse().unwrap(),
            sources: ["ConfigMap prices".into()].into(),
            same_spec,
        };
        let annotations = json!({"metadata": {"annotations": {FAILED_RESTART: json!(record).to_string()}}});
        cluster.with("Deployment/web", &annotations.to_string())
    };
    expect![[r#"
        deployment.apps/web is not healthy: 1 of 1 pod available
        └─ no new pod can start: those that read the changed configmap/prices failed, and were rolled back 5m ago. The data was not, and the pods that run have the earlier data
           fix: correct configmap/prices, or take the change back: flyball undo configmap/prices -n shop; if the data is right: kubectl rollout restart deployment.apps/web -n shop
    "#]].assert_eq(&rolled_back(true).why("Deployment/web"));
    rolled_back(false).assert_is("Deployment/web", Health::Unknown, "fix: try the data alone");

    for (since, health) in [("00:59:55", Health::Unhealthy), ("00:56:00", Health::Healthy)] {
        let new = format!(
            "{{metadata: {{creationTimestamp: '2030-01-01T00:56:00Z'}},
  status: {{conditions: [{{type: Ready, status: 'True', lastTransitionTime: '2030-01-01T{since}Z'}}]}}}}"
        );
        rolled_back(true).with("Pod/a", &new).assert_is("Deployment/web", health, "rolled back 5m ago");
    }
    let edited = rolled_back(true).with("Deployment/web", "spec: {template: {spec: {hostname: other}}}");
    edited.assert_is("Deployment/web", Health::Healthy, "1 of 1");
}

#[test]
fn a_status_that_nobody_keeps_true_is_no_evidence() {
    let silent = |manager: &str| {
        let lease = "{metadata: {namespace: kube-node-lease},
  spec: {holderIdentity: n0, leaseDurationSeconds: 40, renewTime: '2030-01-01T00:55:00.000000Z'}}";
        running("{containers: []}").with("Lease/n0", lease).with("Lease/kube-controller-manager", manager)
    };
    for title in ["Node/n0", "Pod/a", "Deployment/web"] {
        silent("spec: {holderIdentity: ''}").assert_is(
            title,
            Health::Unhealthy,
            "its agent has been silent for 5m",
        );
        // Only this machine's clock says that it is so late.
        silent("spec: {renewTime: '2030-01-01T00:55:05.000000Z'}").assert_is(title, Health::Healthy, "");
    }
    let unattended = silent("spec: {holderIdentity: ''}").with_service();
    unattended.assert_is("Service/web", Health::Unknown, "its status may be out of date");

    let cron = "{spec: {schedule: '30 * * * *', jobTemplate: {}}, status: {lastScheduleTime: '2030-01-01T00:30:00Z'}}";
    Cluster::new().with("CronJob/a", cron).assert_is("CronJob/a", Health::Unknown, "the Job is gone");
    let nowhere = workload(Cluster::new(), "DaemonSet/a", 0, "{containers: []}");
    nowhere.assert_is("DaemonSet/a", Health::Unknown, "no node both matches");
    deployment(0, "{containers: []}").assert_is("Deployment/web", Health::Healthy, "it wants no pods");
}

#[test]
fn a_refusal_by_an_admission_policy_has_its_own_fix() {
    let cluster =
        deployment(1, "{containers: []}").with_refusal("web-1", ErrorCause::AdmissionPolicy, "denied");
    cluster.assert_is("Deployment/web", Health::Unhealthy, "change the template as the policy asks");
}

#[test]
fn a_refusal_by_pod_security_has_its_own_fix() {
    let refusal = r#"pods "web-1-x" is forbidden: violates PodSecurity "baseline:latest": hostPath volumes"#;
    let cluster = deployment(1, "{containers: []}").with_refusal("web-1", ErrorCause::PodSecurity, refusal);
    cluster.assert_is("Deployment/web", Health::Unhealthy, "label pod-security.kubernetes.io/enforce");

    let raised = running("{hostPID: true, containers: []}")
        .with("Namespace/shop", "metadata: {labels: {pod-security.kubernetes.io/enforce: baseline}}");
    raised.assert_is(
        "Deployment/web",
        Health::Unhealthy,
        r#"> violates PodSecurity "baseline:latest": host"#,
    );
}
