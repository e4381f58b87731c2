//! CronJobs.

use flyball_api::schedule::{self, Schedule};
use serde_json::Value;

use super::job;
use crate::{Column, Edit, Field, Rules, pod_spec, workload};

/// Leaves room for the 11 characters of a Job's name that give its scheduled time.
const MAX_NAME_BYTES: usize = 52;

pub struct CronJob;

impl Rules for CronJob {
    fn set_defaults(&self, cron_job: &mut Value) {
        let spec = cron_job.ensure("spec");
        spec.or_replace_zero("concurrencyPolicy", "Allow")
            .or_insert("suspend", false)
            .or_insert("successfulJobsHistoryLimit", 3)
            .or_insert("failedJobsHistoryLimit", 1);
        job::set_template_defaults(spec.ensure("jobTemplate"));
    }

    fn stale_defaults(&self, new: &Value, old: &Value) -> Vec<String> {
        crate::pod_spec::stale_defaults(new, old, "/spec/jobTemplate/spec/template/spec")
    }

    fn drop_disabled_fields(&self, cron_job: &mut Value) {
        workload::drop_disabled_fields(cron_job.ensure("spec.jobTemplate"));
    }

    fn validate(&self, cron_job: Field) {
        let spec = cron_job.get("spec");
        let text = spec.get("schedule").required();
        if let Some(Err(error)) = text.as_str().map(str::parse::<Schedule>) {
            text.invalid(error);
        }
        if let Some(Err(error)) = spec.get("timeZone").as_str().map(schedule::time_zone) {
            spec.get("timeZone").invalid(error);
        }
        spec.get("concurrencyPolicy").one_of(&["Allow", "Forbid", "Replace"]);
        for name in ["startingDeadlineSeconds", "successfulJobsHistoryLimit", "failedJobsHistoryLimit"] {
            spec.get(name).non_negative();
        }
        let job_spec = spec.at("jobTemplate.spec");
        job::spec::validate(job_spec);
        job_spec.get("selector").must(false, "`selector` will be auto-generated");
        job_spec.get("manualSelector").unless_zero().must(false, "`selector` will be auto-generated");
    }

    fn validate_create(&self, cron_job: Field) {
        let name = cron_job.at("metadata.name");
        name.must(
            name.len() <= MAX_NAME_BYTES,
            format_args!("must be no more than {MAX_NAME_BYTES} characters"),
        );
    }

    fn warn(&self, cron_job: Field) {
        workload::warn_of_name(cron_job);
        pod_spec::warn(cron_job.at("spec.jobTemplate.spec.template"));
    }

    fn columns(&self) -> Vec<Column> {
        let own = vec![
            Column::text_at("Schedule", "spec.schedule", ""),
            Column::text_at("Timezone", "spec.timeZone", "<none>"),
            Column::new("Suspend", "boolean", |it, _| {
                if it.at("spec.suspend").is_true() { "True" } else { "False" }.into()
            }),
            Column::new("Active", "integer", |it, _| it.at("status.active").len().into()),
            Column::since("Last Schedule", "status.lastScheduleTime", "<none>"),
        ];
        let selector = workload::selector_column("spec.jobTemplate.spec.selector");
        [own, workload::template_columns("spec.jobTemplate.spec.template"), vec![selector]].concat()
    }

    fn counts_generations(&self) -> bool {
        true
    }
}
