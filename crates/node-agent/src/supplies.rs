//! What a pod takes from the cluster: its environment and its volumes, whatever the runtime.

mod csi;
mod downward;
mod environment;
mod local;
mod mounting;
mod nesting;
mod payload;
mod projection;
mod release;
mod sources;
mod storage;
mod tokens;
mod used;
mod volumes;

use std::{collections::BTreeMap, future, net::IpAddr, path::Path, sync::Arc};

use flyball_api::SmolStr;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub use self::{
    environment::expand_probe,
    local::manage_folders,
    release::{release, release_strays},
    sources::Sources,
};
use self::{
    sources::Reader,
    volumes::{Keeper, Place},
};
use crate::{
    context::Context,
    pod::{Hindrance, Pod},
    runtime::Launch,
};

pub enum News {
    Mounted,
    MountFailed(String),
    /// An object that the pod uses has come, gone or changed.
    SourceChanged,
}

pub struct Supplies {
    context: Arc<Context>,
    address: IpAddr,
    /// Holds the pod's own volumes.
    folder: Arc<Path>,
    reader: Reader,
    /// The volumes that are ready, and their views.
    places: Mutex<BTreeMap<SmolStr, Place>>,
    /// Held while a volume is filled or a part of one is copied, so that a copy is of one version.
    filling: Arc<Mutex<()>>,
    closed: CancellationToken,
}

impl Supplies {
    pub fn new(context: Arc<Context>, address: IpAddr, folder: Arc<Path>) -> Self {
        let reader = Reader::new(context.sources.clone());
        let (places, filling) = Default::default();
        Self { context, address, folder, reader, places, filling, closed: CancellationToken::new() }
    }

    /// Keeps the volumes current until [`close`](Self::close), and never stops in the midst of a write.
    pub async fn keep(&self, mut pod: watch::Receiver<Arc<Pod>>, tell: impl Fn(News)) {
        let (mut keeper, mut sources) = (Keeper::new(self), self.reader.changes());
        while !self.closed.is_cancelled() {
            let (seen, progress) = (pod.borrow().clone(), progress(&self.context));
            let (news, wake) = keeper.refresh(&seen).await;
            news.into_iter().for_each(&tell);
            let is_changed = |pod: &Arc<Pod>| {
                (&pod.metadata.labels, &pod.metadata.annotations, pod.containers().count())
                    != (&seen.metadata.labels, &seen.metadata.annotations, seen.containers().count())
            };
            tokio::select! {
                biased;
                () = self.closed.cancelled() => {}
                _ = sources.changed() => tell(News::SourceChanged),
                true = async { pod.wait_for(is_changed).await.is_ok() } => {}
                () = progress, if !keeper.is_complete() => {}
                () = self.context.sleep_until(wake) => {}
            }
        }
    }

    pub fn close(&self) {
        self.closed.cancel();
    }

    /// Fills in the command, the environment and the mounts.
    pub async fn complete(&self, pod: &Pod, launch: Launch) -> Result<Launch, Hindrance> {
        let container = pod.container(launch.index);
        let complete = async {
            let mut environment = self.environment(pod, container).await?;
            let mut expand = |words: &[String]| {
                words.iter().map(|word| environment.expand(word)).collect::<anyhow::Result<_>>()
            };
            let (command, args) = (expand(&container.command)?, expand(&container.args)?);
            let (mounts, devices) =
                (self.mounts(pod, container, &mut environment).await?, self.devices(container)?);
            let environment = environment.into_pairs()?;
            anyhow::Ok(Launch { command, args, mounts, devices, environment, ..launch })
        };
        complete.await.map_err(|error| Hindrance::new("CreateContainerConfigError", format!("{error:#}")))
    }

    fn isolates(&self) -> bool {
        self.context.runtime.machine().isolates
    }
}

/// Ends when, from now on, a CSI driver registers or a volume is attached.
fn progress(context: &Context) -> impl Future<Output = ()> + use<> {
    let progress = context.csi.as_ref().map(|csi| csi.progress());
    async move {
        match progress {
            Some(mut progress) => _ = progress.changed().await,
            None => future::pending().await,
        }
    }
}
