//! A pod at another size than its spec's: as it was admitted, or as it runs.

use flyball_api::{SmolStr, kinds::Requirements};
use flyball_runtime::Run;
use serde::{Deserialize, Serialize};

use super::{Container, Pod};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ResizePolicy {
    pub resource_name: SmolStr,
    pub restart_policy: ResizeRestart,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum ResizeRestart {
    #[default]
    NotRequired,
    RestartContainer,
}

impl Container {
    /// Whether a run that has `actual` must be restarted to get the container's resources.
    pub fn must_restart_to_resize(&self, actual: &Requirements) -> bool {
        self.resize_policy.iter().any(|ResizePolicy { resource_name: name, restart_policy }| {
            let amounts = |of: &Requirements| (of.requests.amount(name), of.limits.amount(name));
            *restart_policy == ResizeRestart::RestartContainer && amounts(actual) != amounts(&self.resources)
        })
    }
}

impl Pod {
    /// A copy in which `resize` has changed the resources of each container that has any, given its name.
    pub fn resized(&self, mut resize: impl FnMut(&SmolStr, &mut Requirements)) -> Self {
        let mut pod = self.clone();
        for container in pod.spec.init_containers.iter_mut().chain(&mut pod.spec.containers) {
            resize(&container.name, &mut container.resources);
        }
        pod
    }

    /// With the resources that its status says were admitted, where it says so.
    pub fn as_last_admitted(&self) -> Self {
        self.resized(|name, resources| {
            let Some(status) = self.status.container(name) else { return };
            let Some(actual) = &status.resources else { return };
            let requests = status.allocated_resources.as_deref().cloned().unwrap_or_default();
            // Admitted limits are reported only once they apply. Until then the old ones may be below the requests.
            let limits =
                actual.limits.iter().map(|(name, &limit)| (name.clone(), limit.max(requests.amount(name))));
            *resources = Requirements { limits: limits.collect(), requests };
        })
    }

    /// With limits that hold both its containers' own and those that `runs` still have. The sandbox needs these
    /// while a resize is in progress.
    pub fn with_room_for<'a>(&self, runs: impl Iterator<Item = &'a Run> + Clone) -> Self {
        self.resized(|name, resources| {
            let running = runs.clone().filter(|run| run.is_running() && run.id.container == *name);
            for actual in running.filter_map(|run| run.resources.as_deref()) {
                // No limit is the highest of all.
                let shared =
                    resources.limits.iter().filter(|(name, _)| !actual.limits.amount(name).is_zero());
                resources.limits = shared
                    .map(|(name, &limit)| (name.clone(), limit.max(actual.limits.amount(name))))
                    .collect();
            }
        })
    }
}
