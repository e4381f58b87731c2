//! The kinds of `apps/v1`.

use flyball_api::{Resource, Scope::Namespaced};

use crate::{Definition, Rules};

struct Workload;

impl Rules for Workload {
    fn counts_generations(&self) -> bool {
        true
    }
}

pub fn definitions() -> Vec<Definition> {
    let workload = |kind, id| Definition::new(Resource::new("apps/v1", kind, id, Namespaced), Workload);
    vec![
        workload("Deployment", "deployments.apps").short_name("deploy").with_status().with_scale(),
        workload("ReplicaSet", "replicasets.apps").short_name("rs").with_status().with_scale(),
    ]
}
