use expect_test::expect;

use super::Cluster;

const READY: &str = "ready: true, state: {running: {}}";
const NO_IMAGE: &str = "state: {waiting: {reason: ErrImagePull, message: no such tag}}";

/// `Kind/name` that wants this many pods of a template's spec.
fn workload(cluster: Cluster, title: &str, replicas: usize, spec: &str) -> Cluster {
    let template = format!("{{metadata: {{labels: {{app: web}}}}, spec: {spec}}}");
    let yaml = format!(
        "spec: {{replicas: {replicas}, selector: {{matchLabels: {{app: web}}}}, template: {template}}}"
    );
    cluster.with(title, &yaml)
}

fn deployment(replicas: usize, spec: &str) -> Cluster {
    let cluster = workload(Cluster::new(), "Deployment/web", replicas, spec);
    workload(cluster, "ReplicaSet/web-1", replicas, spec).owned("ReplicaSet/web-1", "Deployment/web")
}

fn with_member(cluster: Cluster, name: &str, owner: &str, status: &str) -> Cluster {
    cluster.with_pod(name, "", status).owned(&format!("Pod/{name}"), owner)
}

#[test]
fn a_thousand_pods_with_one_cause_take_one_branch_and_a_few_reads() {
    let mut cluster = with_member(deployment(1001, "{containers: []}"), "sound", "ReplicaSet/web-1", READY);
    cluster = with_member(cluster, "web-0", "ReplicaSet/web-1", NO_IMAGE);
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
                 > no such tag
                 fix: correct the image's name or tag, or add imagePullSecrets for its registry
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
        .with_event("web-1", "00:10:00", "FailedCreate", "error looking up service account shop/robot");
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
    let since = with_member(refused(), "a", "ReplicaSet/web-1", READY)
        .with("Pod/a", "metadata: {creationTimestamp: '2030-01-01T00:20:00Z'}");
    assert!(!since.why("ReplicaSet/web-1").contains("webhook"));
}

#[test]
fn what_cannot_be_read_is_never_called_healthy() {
    let counts = "status: {replicas: 1, updatedReplicas: 1, readyReplicas: 1, availableReplicas: 1}";
    let cluster = with_member(deployment(1, "{containers: []}"), "a", "ReplicaSet/web-1", READY)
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
        cluster = with_member(cluster, name, "StatefulSet/db", READY);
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
fn a_cron_job_answers_for_its_last_run_and_its_next() {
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
fn a_custom_object_is_judged_by_its_conditions_and_its_workloads() {
    let conditions = "status: {conditions: [
  {type: Ready, status: 'False', reason: Waiting, message: no replicas, lastTransitionTime: soon},
  {type: Degraded, status: 'False'}, {type: Paused, status: 'False'}]}";
    let cluster = with_member(deployment(1, "{containers: []}"), "a", "ReplicaSet/web-1", NO_IMAGE);
    let cluster = cluster.with("Website/home", conditions).owned("Deployment/web", "Website/home");
    expect![[r#"
        website.example.com/home is not healthy: its status shows a fault
        ├─ Ready is False (Waiting)
        │  > no replicas
        └─ deployment.apps/web: 0 of 1 pod available
           └─ replicaset.apps/web-1: 0 of 1 pod available
              └─ pod/a: not ready
                 └─ container app: its node cannot get the image app:1
                    > no such tag
                    fix: correct the image's name or tag, or add imagePullSecrets for its registry
    "#]]
    .assert_eq(&cluster.why("Website/home"));
    assert!(cluster.why("Pod/a").contains("it is made by website.example.com/home"));
}
