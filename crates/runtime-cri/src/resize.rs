//! Changes the resources of a running container, and keeps a record of them.

use std::{io, path::PathBuf, sync::Arc};

use flyball_api::kinds::Requirements;
use flyball_files::{self as files, blocking};
use flyball_runtime::{Run, RunId, SandboxSpec};

use crate::{
    CriRuntime,
    api::{self, to_io_error},
    cgroups::check_memory_limit,
};

impl CriRuntime {
    pub(super) async fn resize(&self, pod: &SandboxSpec, run: &Run, to: &Requirements) -> io::Result<()> {
        let from = run.resources.clone().unwrap_or_default();
        let limits = |name: &str| (from.limits.amount(name).units(), to.limits.amount(name).units());
        // To the runtime, zero means that a limit stays as it is.
        if let Some(name) = ["cpu", "memory"].into_iter().find(|name| matches!(limits(name), (1.., 0))) {
            return Err(io::Error::other(format!("a running container cannot lose its {name} limit")));
        }
        let (old, new) = limits("memory");
        if new > 0 && (old == 0 || new < old) {
            check_memory_limit(new, self.working_set(&run.id).await?)?;
        }
        let request = api::UpdateContainerResourcesRequest {
            container_id: self.container_id(&run.id)?,
            linux: Some(self.cgroups.of_container(pod, to)),
        };
        self.containers().update_container_resources(request).await.map_err(to_io_error)?;
        let (file, record) = (self.resized_path(&run.id), to.clone());
        blocking(move || files::write_json(&file, &record)).await
    }

    /// What the run was last resized to. A container's annotations cannot change, so this is in a file.
    pub(super) async fn resized_to(&self, run: &RunId) -> Option<Arc<Requirements>> {
        let file = self.resized_path(run);
        blocking(move || files::read_json(&file)).await.ok()
    }

    fn resized_path(&self, run: &RunId) -> PathBuf {
        self.run_folder(run).join("resized.json")
    }

    async fn working_set(&self, run: &RunId) -> io::Result<u64> {
        let counters = self.counters().await?.into_iter().find(|(other, _)| other.id == *run);
        let bytes = counters.map(|(_, counters)| counters.memory_bytes);
        bytes.ok_or_else(|| io::Error::other("the runtime does not say how much memory is in use"))
    }
}
