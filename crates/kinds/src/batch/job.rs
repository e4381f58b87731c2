//! Jobs.

pub mod spec;
mod status;

use flyball_api::{Labels, names, well_known::labels};
use jiff::Timestamp;
use serde_json::Value;

use crate::{
    Column, Edit, Field, Part, Rules, Selectable,
    workload::{self, holds},
};

/// The labels that tie a pod to its Job, and the field of the Job's metadata that each repeats.
const GENERATED_LABELS: [(&str, &str); 4] = [
    (labels::JOB_CONTROLLER_UID, "uid"),
    ("controller-uid", "uid"),
    ("batch.kubernetes.io/job-name", "name"),
    ("job-name", "name"),
];
const IMMUTABLE: &[&str] =
    &["selector", "completionMode", "podFailurePolicy", "backoffLimitPerIndex", "managedBy", "successPolicy"];

pub struct Job;

impl Rules for Job {
    fn set_defaults(&self, job: &mut Value) {
        let spec = job.ensure("spec");
        if spec["parallelism"].is_null() {
            spec.or_insert("completions", 1).set("parallelism", 1);
        }
        let backoff_limit = if spec["backoffLimitPerIndex"].is_null() { 6 } else { i32::MAX };
        let replacement = if spec["podFailurePolicy"].is_null() { "TerminatingOrFailed" } else { "Failed" };
        spec.or_insert("backoffLimit", backoff_limit)
            .or_insert("podReplacementPolicy", replacement)
            .or_insert("completionMode", "NonIndexed")
            .or_insert("suspend", false)
            .or_insert("manualSelector", false);
        set_template_defaults(job);
    }

    fn drop_disabled_fields(&self, job: &mut Value) {
        workload::drop_disabled_fields(job);
    }

    fn prepare_create(&self, job: &mut Value) {
        if job["spec"]["manualSelector"] != true {
            generate_selector(job);
        }
        inherit_labels(job);
    }

    fn prepare_update(&self, new: &mut Value, _: &Value, _: Part) {
        inherit_labels(new);
    }

    fn validate(&self, job: Field) {
        let spec = job.get("spec");
        spec::validate(spec);
        if !job.at("spec.manualSelector").is_true() {
            validate_generated_selector(job);
        }
        workload::validate_selects(
            spec.get("selector").required().label_selector().selector(),
            spec.get("template"),
        );
    }

    fn validate_create(&self, job: Field) {
        if let (true, completions @ 1..) =
            (spec::is_indexed(job.get("spec")), job.at("spec.completions").int())
        {
            let name = job.at("metadata.name");
            let hostname = format!("{}-{}", name.str(), completions - 1);
            name.must(
                names::dns_label(&hostname).is_ok(),
                format_args!("the hostname {hostname} would be no DNS label"),
            );
        }
    }

    fn validate_status(&self, new: Field, old: Field) {
        status::validate(new, old);
    }

    fn validate_update(&self, new: Field, old: Field, _: Part) {
        let is_unstarted = old.at("spec.suspend").is_true() && !old.at("status.startTime").is_set();
        let (new, old) = (new.get("spec"), old.get("spec"));
        new.immutable_fields(old, IMMUTABLE);

        let completions = new.get("completions");
        if !spec::is_indexed(new) {
            completions.immutable(old.get("completions"));
        } else if completions != old.get("completions") {
            completions.must(
                completions == new.get("parallelism"),
                "can only be modified in tandem with spec.parallelism",
            );
        }
        if !is_unstarted || without_placement(new.get("template")) != without_placement(old.get("template")) {
            new.immutable_fields(old, &["template"]);
        }
    }

    fn warn(&self, job: Field) {
        workload::warn(job);
    }

    fn columns(&self) -> Vec<Column> {
        workload::columns([
            Column::text("Status", |job| phase(job).into()),
            Column::text("Completions", completions),
            Column::new("Duration", "string", |job, now| duration(job, now).unwrap_or_default().into()),
        ])
    }

    fn selectable_fields(&self) -> Vec<Selectable> {
        vec![Selectable::at("status.succeeded").named("status.successful").or("0")]
    }

    fn counts_generations(&self) -> bool {
        true
    }

    fn orphans_by_default(&self) -> bool {
        true
    }
}

/// The defaults that a CronJob's template of a Job gets too.
pub fn set_template_defaults(job: &mut Value) {
    for pattern in
        job.each_mut("spec.podFailurePolicy.rules").flat_map(|rule| rule.each_mut("onPodConditions"))
    {
        pattern.or_replace_zero("status", "True");
    }
    workload::set_template_defaults(job);
}

fn generate_selector(job: &mut Value) {
    for (label, source) in GENERATED_LABELS {
        let value = job["metadata"][source].clone();
        job.ensure("spec.template.metadata.labels").or_insert(label, value);
    }
    let uid = job["metadata"]["uid"].clone();
    job.ensure("spec.selector.matchLabels").or_insert(labels::JOB_CONTROLLER_UID, uid);
}

/// A Job without labels takes those of its pods, the generated ones included.
fn inherit_labels(job: &mut Value) {
    let labels = job["spec"]["template"]["metadata"]["labels"].clone();
    job.ensure("metadata").or_insert("labels", labels);
}

fn validate_generated_selector(job: Field) {
    let generated = GENERATED_LABELS.map(|(label, source)| (label, job.get("metadata").get(source).str()));
    for (label, expected) in generated {
        let value = job.at("spec.template.metadata.labels").key(label);
        value.required().must(value.str() == expected, format_args!("must be '{expected}'"));
    }
    let selector = job.at("spec.selector");
    let selects_them =
        selector.selector().is_none_or(|selector| selector.matches(&Labels::from_iter(generated)));
    selector.must(selects_them, "`selector` not auto-generated");
}

/// A template without what a queue may still change about a Job that has never run.
fn without_placement(template: Field) -> Value {
    let mut template = template.value().clone();
    template.ensure("spec.affinity").unset("nodeAffinity");
    for path in [
        "metadata.labels",
        "metadata.annotations",
        "spec.nodeSelector",
        "spec.tolerations",
        "spec.schedulingGates",
    ] {
        template.unset(path);
    }
    template
}

fn phase(job: Field) -> &'static str {
    let first_of = |kinds: &[&'static str]| kinds.iter().copied().find(|kind| holds(job, kind));
    first_of(&["Complete", "Failed"])
        .or(job.at("metadata.deletionTimestamp").is_set().then_some("Terminating"))
        .or_else(|| first_of(&["Suspended", "FailureTarget", "SuccessCriteriaMet"]))
        .unwrap_or("Running")
}

fn completions(job: Field) -> String {
    let succeeded = job.at("status.succeeded").int();
    match (job.at("spec.completions").as_int(), job.at("spec.parallelism").int()) {
        (Some(wanted), _) => format!("{succeeded}/{wanted}"),
        (None, parallelism @ 2..) => format!("{succeeded}/1 of {parallelism}"),
        (None, _) => format!("{succeeded}/1"),
    }
}

fn duration(job: Field, now: Timestamp) -> Option<String> {
    Some(Column::elapsed(
        job.at("status.startTime").time()?,
        job.at("status.completionTime").time().unwrap_or(now),
    ))
}
