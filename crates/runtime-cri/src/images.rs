//! The runtime's images: pulling them, and removing unused ones when the disk fills.
//!
//! An image that was loaded from a file could not be had again, so only pulled ones are removed.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io,
    path::PathBuf,
    time::Duration,
};

use async_trait::async_trait;
use flyball_runtime::{Credentials, ImageService};
use itertools::Itertools;
use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep},
};
use tracing::{info, warn};

use crate::api::{
    self, Connection, Empty, Image, ImageRequest, ImageServiceClient, ImageSpec,
    content::{self, content_client::ContentClient},
    to_io_error,
};

const MAX_CONCURRENT_PULLS: usize = 5;
/// For how many of the runtime's timeouts a pull may download nothing. It downloads nothing while it unpacks.
const STALL_TIMEOUTS: u32 = 3;
const GC_PERIOD: Duration = Duration::from_secs(60);
/// Collection begins when the file system is this full, in percent, and aims for the lower mark.
const GC_HIGH_PERCENT: u64 = 85;
const GC_LOW_PERCENT: u64 = 80;
const GC_MIN_IDLE: Duration = Duration::from_secs(120);
/// Covers the time between an image's pull and the making of its container.
pub const RECLAIM_MIN_IDLE: Duration = Duration::from_secs(5);

pub struct ImageStore {
    pub root: Option<PathBuf>,
    connection: Connection,
    sandbox_image: Option<String>,
    pulls: Semaphore,
    /// By the image's name: how many pulls of it have stalled since one last succeeded.
    stalls: Mutex<HashMap<String, u32>>,
    /// By the image's id.
    last_used: Mutex<HashMap<String, Instant>>,
}

#[async_trait]
impl ImageService for ImageStore {
    async fn has(&self, image: &str) -> io::Result<bool> {
        Ok(self.find(image).await?.is_some())
    }

    async fn pull(&self, image: &str, credentials: Option<&Credentials>) -> io::Result<()> {
        let auth = credentials.map(|it| api::AuthConfig {
            username: it.username.clone(),
            password: it.password.clone(),
            auth: it.auth.clone(),
            identity_token: it.identity_token.clone(),
            registry_token: it.registry_token.clone(),
        });
        let _permit = self.pulls.acquire().await;
        let mut images = ImageServiceClient::new(self.connection.channel());
        let pulled = tokio::select! {
            pulled = images.pull_image(api::PullImageRequest { image: spec(image), auth }) => pulled,
            stall = self.wait_for_stall(image) => return Err(stall),
        };
        self.stalls.lock().remove(image);
        self.last_used.lock().insert(pulled.map_err(to_io_error)?.into_inner().id, Instant::now());
        Ok(())
    }
}

impl ImageStore {
    pub async fn open(connection: Connection, sandbox_image: Option<String>) -> io::Result<Self> {
        let disks = connection.images().image_fs_info(Empty {}).await.map_err(to_io_error)?.into_inner();
        let root = disks.image_filesystems.into_iter().find_map(|disk| Some(disk.fs_id?.mountpoint.into()));
        Ok(Self {
            root,
            connection,
            sandbox_image,
            pulls: Semaphore::new(MAX_CONCURRENT_PULLS),
            stalls: Mutex::default(),
            last_used: Mutex::default(),
        })
    }

    /// A pull may take any time while bytes arrive. Each stall doubles the time that the next pull may go
    /// without, so an image that is slow to unpack still gets through.
    async fn wait_for_stall(&self, image: &str) -> io::Error {
        let stalls = self.stalls.lock().get(image).copied().unwrap_or(0);
        let periods = STALL_TIMEOUTS.saturating_mul(2_u32.saturating_pow(stalls));
        let (period, mut seen, mut idle) = (self.connection.timeout(), Some(BTreeMap::new()), 0);
        while idle < periods {
            sleep(period).await;
            let downloads = self.downloads().await;
            idle = if downloads.is_some() && downloads == seen { idle + 1 } else { 0 };
            seen = downloads;
        }
        self.stalls.lock().insert(image.into(), stalls.saturating_add(1));
        let message = format!("nothing was downloaded for {:?}", period.saturating_mul(periods));
        io::Error::new(io::ErrorKind::TimedOut, message)
    }

    /// The bytes that each of the node's downloads has got. Only containerd tells.
    async fn downloads(&self) -> Option<BTreeMap<String, i64>> {
        let mut content = ContentClient::new(self.connection.timed_channel());
        let answer = content.list_statuses(api::in_cri_namespace(content::Empty {})).await.ok()?;
        Some(answer.into_inner().downloads.into_iter().map(|it| (it.name, it.offset)).collect())
    }

    /// Looks up the image of a container that is about to be made.
    pub async fn require(&self, image: &str) -> io::Result<Image> {
        self.find(image)
            .await?
            .ok_or_else(|| io::Error::other(format!("the image {image:?} has been removed")))
    }

    async fn find(&self, image: &str) -> io::Result<Option<Image>> {
        let answer = self.connection.images().image_status(ImageRequest { image: spec(image) }).await;
        let image = answer.map_err(to_io_error)?.into_inner().image;
        self.last_used.lock().extend(image.iter().map(|image| (image.id.clone(), Instant::now())));
        Ok(image)
    }

    pub async fn collect_garbage(&self) {
        let Some(root) = &self.root else { return };
        let collect = || async {
            let disk = rustix::fs::statvfs(root)?;
            match surplus_blocks(disk.f_blocks, disk.f_bavail) {
                Some(blocks) => self.remove_unused(blocks.saturating_mul(disk.f_frsize), GC_MIN_IDLE).await,
                None => Ok(()),
            }
        };
        loop {
            sleep(GC_PERIOD).await;
            if let Err(error) = collect().await {
                warn!(%error, "cannot remove unused images");
            }
        }
    }

    /// Removes images that have been idle for `idle`, the longest idle first, until `bytes` are freed.
    pub async fn remove_unused(&self, mut bytes: u64, idle: Duration) -> io::Result<()> {
        if let Some(sandbox_image) = &self.sandbox_image {
            self.find(sandbox_image).await?;
        }
        let images =
            self.connection.images().list_images(Empty {}).await.map_err(to_io_error)?.into_inner().images;
        // Whoever else uses this runtime keeps their images too.
        let containers =
            self.connection.containers().list_containers(api::ListContainersRequest::default()).await;
        let containers = containers.map_err(to_io_error)?.into_inner().containers;
        let in_use = containers.into_iter().map(|container| container.image_ref).collect();
        let unused = idle_images(images, &in_use, &mut self.last_used.lock(), idle);
        for image in unused {
            if bytes == 0 {
                break;
            }
            info!(image = ?image.repo_digests, bytes = image.size, "removing an unused image");
            api::ignore_not_found(
                self.connection.images().remove_image(ImageRequest { image: spec(&image.id) }).await,
            )?;
            self.last_used.lock().remove(&image.id);
            bytes = bytes.saturating_sub(image.size);
        }
        Ok(())
    }
}

fn spec(image: &str) -> Option<ImageSpec> {
    Some(ImageSpec { image: image.into(), ..ImageSpec::default() })
}

fn surplus_blocks(total: u64, available: u64) -> Option<u64> {
    let (used, percent) = (total.saturating_sub(available), total / 100);
    (used > GC_HIGH_PERCENT * percent).then(|| used - GC_LOW_PERCENT * percent)
}

fn idle_images(
    images: Vec<Image>,
    in_use: &HashSet<String>,
    last_used: &mut HashMap<String, Instant>,
    idle: Duration,
) -> Vec<Image> {
    let is_used =
        |image: &Image| image.repo_digests.iter().chain([&image.id]).any(|name| in_use.contains(name));
    let (used, unused): (Vec<_>, Vec<_>) = images.into_iter().partition(is_used);
    last_used.extend(used.into_iter().map(|image| (image.id, Instant::now())));
    let can_go = |image: &Image| {
        !image.pinned
            && !image.repo_digests.is_empty()
            && last_used.get(&image.id).is_none_or(|last| last.elapsed() >= idle)
    };
    unused.into_iter().filter(can_go).sorted_by_key(|image| last_used.get(&image.id).copied()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_idle_images_that_can_be_pulled_again_go_and_the_oldest_first() {
        let pulled =
            |id: &str| Image { id: id.into(), repo_digests: vec![format!("a@{id}")], ..Image::default() };
        let mut last_used = HashMap::new();
        for id in ["older", "old", "fresh"] {
            sleep(GC_MIN_IDLE).await;
            last_used.insert(id.to_owned(), Instant::now());
        }
        let mut images = ["fresh", "old", "older", "used", "never"].map(pulled).to_vec();
        images.push(Image { pinned: true, ..pulled("pinned") });
        images.push(Image { id: "loaded".into(), ..Image::default() });
        let idle = idle_images(images, &["used".into()].into(), &mut last_used, GC_MIN_IDLE);
        assert_eq!(idle.iter().map(|image| &image.id).join(" "), "never older old");
        assert_eq!([150, 100].map(|available| surplus_blocks(1000, available)), [None, Some(100)]);
    }
}
