//! Containers' use of CPU, memory and disk; log rotation; and the removal of finished containers.

use std::{collections::HashMap, fs, io, time::Duration};

use flyball_api::Uid;
use flyball_runtime::{Counters, Run, RunId, log};
use tokio::time::sleep;
use tracing::warn;

use crate::{
    CriRuntime,
    api::{self, Id, to_io_error},
    runs::bare_id,
};

const ROTATION_PERIOD: Duration = Duration::from_secs(2);

impl CriRuntime {
    pub(super) async fn rotate_logs(&self) {
        loop {
            sleep(ROTATION_PERIOD).await;
            let running: Vec<_> = self.runs.lock().values().filter(|run| run.is_running()).cloned().collect();
            for run in running {
                // A container that has exited meanwhile has no log to open.
                if let Err(error) = self.rotate_log(&run).await
                    && self.inspect(bare_id(&run)).await.is_ok_and(|run| run.is_running())
                {
                    warn!(run = ?run.id, %error, "cannot rotate a log");
                }
            }
        }
    }

    /// The runtime keeps writing to the renamed file until it is told to open a new one.
    async fn rotate_log(&self, run: &Run) -> io::Result<()> {
        let path = self.log_path(&run.id);
        match fs::metadata(&path) {
            Ok(file) if file.len() < log::FILE_BYTES => return Ok(()),
            Ok(_) => fs::rename(&path, log::rotated_path(&path))?,
            // An earlier try got no further than that.
            Err(_) => {}
        }
        self.containers()
            .reopen_container_log(Id { id: bare_id(run).into() })
            .await
            .map(drop)
            .map_err(to_io_error)
    }

    pub(super) async fn counters(&self) -> io::Result<Vec<(Run, Counters)>> {
        let counters = |(run, stats): (Run, api::ContainerStats)| {
            let cpu = Duration::from_nanos(stats.cpu?.usage_core_nano_seconds?.value);
            let memory_bytes = stats.memory?.working_set_bytes?.value;
            run.is_running().then_some((run, Counters { cpu, memory_bytes }))
        };
        Ok(self.stats().await?.into_iter().filter_map(counters).collect())
    }

    pub(super) async fn bytes_on_disk(&self, pods: &[Uid]) -> io::Result<Vec<(RunId, u64)>> {
        let bytes = |(run, stats): (Run, api::ContainerStats)| {
            let layer = stats.writable_layer.and_then(|layer| layer.used_bytes).unwrap_or_default().value;
            let log = log::bytes_on_disk(&self.log_path(&run.id));
            (run.id, layer + log)
        };
        Ok(self.stats().await?.into_iter().filter(|(run, _)| pods.contains(&run.id.pod)).map(bytes).collect())
    }

    /// Removes the containers of pods that have no sandbox. Their logs and their `run.json` stay.
    pub(super) async fn remove_finished(&self) -> io::Result<()> {
        let exited: Vec<_> = self.runs.lock().values().filter(|run| !run.is_running()).cloned().collect();
        for run in exited.iter().filter(|run| self.sandbox(&run.id.pod).is_err()) {
            self.remove_container(&run.id, bare_id(run)).await?;
        }
        Ok(())
    }

    async fn stats(&self) -> io::Result<Vec<(Run, api::ContainerStats)>> {
        let filter = Some(api::list_container_stats_request::Filter { label_selector: self.selector(None) });
        let answer = self.containers().list_container_stats(api::ListContainerStatsRequest { filter }).await;
        let stats = answer.map_err(to_io_error)?.into_inner().stats.into_iter();
        let mut stats: HashMap<_, _> =
            stats.filter_map(|mut it| Some((it.attributes.take()?.id, it))).collect();
        Ok(self
            .runs
            .lock()
            .values()
            .filter_map(|run| Some((run.clone(), stats.remove(bare_id(run))?)))
            .collect())
    }
}
