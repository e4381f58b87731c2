use flyball_api::kinds::Pod;

use super::*;

const INDEX: &str = "batch.kubernetes.io/job-completion-index";

fn indexed(count: u32, spec: Value) -> Sandbox {
    sandbox(merged(json!({"completionMode": "Indexed", "completions": count, "parallelism": count}), spec))
}

fn pod_at(sandbox: &Sandbox, index: u32) -> String {
    pod_names(sandbox, |pod| pod.is_active() && pod.metadata.label(INDEX) == Some(&index.to_string()))
        .remove(0)
}

fn exit_at(sandbox: &mut Sandbox, index: u32, code: i32) {
    exit(sandbox, &pod_at(sandbox, index), code);
    start(sandbox);
}

fn working(sandbox: &Sandbox) -> String {
    let active = sandbox.list::<PodView>().into_iter().filter(PodView::is_active);
    active.filter_map(|pod| pod.metadata.label(INDEX).map(String::from)).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_pod_is_told_its_index() {
    let sandbox = indexed(2, json!({}));
    let pod = sandbox.get::<Pod>(&pod_at(&sandbox, 1));
    assert_eq!(
        (pod.metadata.generate_name.as_str(), pod.spec.hostname.as_deref()),
        ("work-1-", Some("work-1"))
    );
    assert_eq!(pod.metadata.annotation(INDEX), Some("1"));
    let source = json!({"fieldRef": {"fieldPath": format!("metadata.labels['{INDEX}']")}});
    assert_eq!(
        json!(pod.spec.containers[0].env),
        json!([{"name": "JOB_COMPLETION_INDEX", "valueFrom": source}])
    );
}

#[test]
fn the_lowest_open_indexes_run_first() {
    let mut sandbox = indexed(2_000_000_000, json!({"parallelism": 2}));
    for index in [1, 2, 3] {
        exit_at(&mut sandbox, index, 0);
    }
    assert_eq!((working(&sandbox).as_str(), status(&sandbox).completed_indexes.as_str()), ("0 4", "1-3"));
}

#[test]
fn a_second_pod_of_an_index_is_deleted() {
    let mut sandbox = indexed(2, json!({}));
    let before = active(&sandbox);
    sandbox
        .put::<PodView>("twin", merged(template("v1"), json!({"metadata": {"annotations": {INDEX: "1"}}})));
    assert_eq!(start(&mut sandbox), before);
    assert_eq!(summary(&mut sandbox), "2 active");
}

#[test]
fn an_elastic_job_forgets_the_indexes_that_it_drops() {
    let mut sandbox = indexed(4, json!({"backoffLimit": 0}));
    exit_at(&mut sandbox, 0, 0);
    exit_at(&mut sandbox, 3, 0);
    edit(&mut sandbox, json!({"completions": 2, "parallelism": 2}));
    stop_terminating(&mut sandbox);
    assert_eq!((summary(&mut sandbox).as_str(), working(&sandbox).as_str()), ("1 active, 1 succeeded", "1"));
    edit(&mut sandbox, json!({"completions": 4, "parallelism": 4}));
    assert_eq!(working(&sandbox), "1 2 3");
}

#[test]
fn each_index_has_its_own_limit_and_delay() {
    let policy = json!({"rules": [on_exit("Ignore", "In", 75)]});
    let mut sandbox = indexed(2, json!({"backoffLimitPerIndex": 1, "podFailurePolicy": policy}));
    for (code, delay) in [(75, 10), (1, 20)] {
        let failed = pod_at(&sandbox, 1);
        exit_at(&mut sandbox, 1, code);
        // The count survives the pod's deletion.
        sandbox.delete::<PodView>(&failed);
        sandbox.advance(delay - 1);
        assert_eq!(start(&mut sandbox).len(), 1);
        sandbox.advance(1);
        assert_eq!(start(&mut sandbox).len(), 2);
    }
    let last = sandbox.get::<PodView>(&pod_at(&sandbox, 1)).metadata;
    assert_eq!(last.annotation("batch.kubernetes.io/job-index-failure-count"), Some("1"));
    assert_eq!(last.annotation("batch.kubernetes.io/job-index-ignored-failure-count"), Some("1"));

    exit_at(&mut sandbox, 1, 1);
    assert_eq!(
        (summary(&mut sandbox).as_str(), status(&sandbox).failed_indexes.as_deref()),
        ("1 active, 2 failed", Some("1"))
    );
    exit_at(&mut sandbox, 0, 0);
    assert_eq!(
        summary(&mut sandbox),
        "1 succeeded, 2 failed, FailureTarget: FailedIndexes, Failed: FailedIndexes"
    );
}

#[test]
fn too_many_failed_indexes_end_the_job() {
    let policy = json!({"rules": [on_exit("FailIndex", "In", 42)]});
    let mut sandbox =
        indexed(3, json!({"backoffLimitPerIndex": 5, "maxFailedIndexes": 1, "podFailurePolicy": policy}));
    exit_at(&mut sandbox, 0, 42);
    assert_eq!(summary(&mut sandbox), "2 active, 1 failed");
    exit_at(&mut sandbox, 2, 42);
    assert_eq!(summary(&mut sandbox), "1 terminating, 3 failed, FailureTarget: MaxFailedIndexesExceeded");
    assert_eq!(status(&sandbox).failed_indexes.as_deref(), Some("0,2"));
}

#[test]
fn a_success_policy_ends_the_job_early() {
    for (rule, successes) in [
        (json!({"succeededIndexes": "1,2"}), &[0, 1, 2][..]),
        (json!({"succeededCount": 2}), &[3, 1]),
        (json!({"succeededIndexes": "2-4", "succeededCount": 1}), &[0, 1, 4]),
    ] {
        let mut sandbox = indexed(5, json!({"successPolicy": {"rules": [rule]}}));
        for &index in successes {
            assert_eq!(*status(&sandbox).conditions.0, [], "{rule}");
            exit_at(&mut sandbox, index, 0);
        }
        assert!(summary(&mut sandbox).ends_with("SuccessCriteriaMet: SuccessPolicy"), "{rule}");
        stop_terminating(&mut sandbox);
        let expected = format!(
            "{} succeeded, SuccessCriteriaMet: SuccessPolicy, Complete: SuccessPolicy",
            successes.len()
        );
        assert_eq!(summary(&mut sandbox), expected);
    }
}
