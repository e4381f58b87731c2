//! The kinds of `batch/v1`.

mod cron_job;
mod job;
#[cfg(test)]
mod tests;

use flyball_api::{Resource, Scope::Namespaced};

use crate::Definition;

pub fn definitions() -> Vec<Definition> {
    let resource = |kind, id| Resource::new("batch/v1", kind, id, Namespaced);
    vec![
        Definition::new(resource("CronJob", "cronjobs.batch"), cron_job::CronJob)
            .short_name("cj")
            .category("all")
            .with_status(),
        Definition::new(resource("Job", "jobs.batch"), job::Job).category("all").with_status(),
    ]
}
