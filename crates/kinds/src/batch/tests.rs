use serde_json::Value;

use crate::{
    Part,
    testing::{create, invalid_fields, patched, row, update, yaml},
};

const SPEC: &str = "{template: {spec: {restartPolicy: Never, containers: [{name: c, image: i}]}}}";
const INDEXED: &str = "completionMode: Indexed, completions: 3";

fn job(spec: &str) -> Value {
    patched(
        &yaml(&format!("{{apiVersion: batch/v1, kind: Job, spec: {SPEC}}}")),
        &format!("spec: {{{spec}}}"),
    )
}

#[test]
fn a_job_selects_its_pods_by_its_uid() {
    let job = create(&job("")).unwrap();
    assert_eq!(row(&job), "one | Running | 0/1 |  | 60m | c | i | batch.kubernetes.io/controller-uid=uid-1");
    assert_eq!(job["metadata"]["labels"]["job-name"], "one");
}

#[test]
fn invalid_fields_of_a_job() {
    for (spec, field) in [
        ("template: {spec: {restartPolicy: null}}", "template.spec.restartPolicy"),
        ("manualSelector: true", "selector"),
        ("managedBy: nobody", "managedBy"),
        ("backoffLimitPerIndex: 1", "backoffLimitPerIndex"),
        ("completionMode: Indexed, parallelism: 2", "completions"),
        (&format!("{INDEXED}, backoffLimitPerIndex: 1, maxFailedIndexes: 4"), "maxFailedIndexes"),
        (
            &format!("{INDEXED}, successPolicy: {{rules: [{{succeededIndexes: 1-3}}]}}"),
            "successPolicy.rules[0].succeededIndexes",
        ),
        ("podFailurePolicy: {rules: [{action: Ignore}]}", "podFailurePolicy.rules[0]"),
        (
            "podFailurePolicy: {rules: [{action: Count, onExitCodes: {operator: In, values: [2, 1]}}]}",
            "podFailurePolicy.rules[0].onExitCodes.values",
        ),
    ] {
        assert_eq!(invalid_fields(create(&job(spec))), format!("spec.{field}"));
    }
}

#[test]
fn what_an_update_may_change() {
    let place = "template: {spec: {nodeSelector: {a: b}}}";
    for (before, change, field) in [
        ("", "parallelism: 2", ""),
        ("", "completions: 2", "spec.completions"),
        (INDEXED, "completions: 2", "spec.completions"),
        (INDEXED, "completions: 2, parallelism: 2", ""),
        ("", place, "spec.template"),
        ("suspend: true", place, ""),
        (
            "suspend: true",
            "template: {metadata: {labels: {job-name: null}}}",
            "spec.template.metadata.labels[job-name]",
        ),
        ("suspend: true", "template: {spec: {hostname: a}}", "spec.template"),
    ] {
        let old = create(&job(before)).unwrap();
        assert_eq!(
            invalid_fields(update(&old, &format!("spec: {{{change}}}"), Part::Object)),
            field,
            "{change}"
        );
    }
}

#[test]
fn a_status_only_moves_forward() {
    let write = |old: &Value, status: &str| update(old, &format!("status: {{{status}}}"), Part::Status);
    let started = write(&create(&job("")).unwrap(), "failed: 1, startTime: '2025-01-01T00:00:00Z'").unwrap();
    let failed = "conditions: [{type: FailureTarget, status: 'True'}, {type: Failed, status: 'True'}]";
    for (status, field) in [
        (failed, ""),
        (&format!("{failed}, active: 1"), "status.active"),
        ("conditions: [{type: Failed, status: 'True'}]", "status.conditions"),
        ("failed: 0", "status.failed"),
        ("completionTime: '2025-01-01T00:00:00Z'", "status.completionTime"),
        ("completedIndexes: '0'", "status.completedIndexes"),
    ] {
        assert_eq!(invalid_fields(write(&started, status)), field, "{status}");
    }
    assert_eq!(
        invalid_fields(write(&write(&started, failed).unwrap(), "conditions: []")),
        "status.conditions"
    );
}

#[test]
fn cron_jobs() {
    let bare = yaml(&format!(
        "{{apiVersion: batch/v1, kind: CronJob, spec: {{schedule: '@daily', jobTemplate: {{spec: {SPEC}}}}}}}"
    ));
    assert_eq!(
        row(&create(&bare).unwrap()),
        "one | @daily | <none> | False | 0 | <none> | 60m | c | i | <none>"
    );
    for (patch, field) in [
        ("spec: {schedule: '61 * * * *'}", "spec.schedule"),
        ("spec: {timeZone: Mars/Olympus}", "spec.timeZone"),
        ("spec: {jobTemplate: {spec: {selector: {}}}}", "spec.jobTemplate.spec.selector"),
        (&format!("metadata: {{name: {}}}", "a".repeat(53)), "metadata.name"),
    ] {
        assert_eq!(invalid_fields(create(&patched(&bare, patch))), field);
    }
}
