//! A driver is registered for as long as its socket is in `plugins_registry`. inotify reports each one that comes
//! or goes.

use std::{
    collections::HashMap,
    convert::Infallible,
    fs, io,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{anyhow, ensure};
use flyball_api::names;
use flyball_client::Backoff;
use flyball_files as files;
use futures::{StreamExt, future::join_all, stream::FuturesUnordered};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::{
    io::AsyncReadExt,
    net::unix::pipe,
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::{info, warn};

use self::api::{InfoRequest, PluginInfo, RegistrationStatus, registration_client::RegistrationClient};
use super::{
    Csi,
    driver::{Driver, dial, response},
};

#[allow(clippy::all)]
mod api {
    tonic::include_proto!("pluginregistration");
}

pub const FOLDER: &str = "plugins_registry";
/// A socket appears a moment before it is listened on, and stays when its program is killed.
const RETRY: Backoff = Backoff { first: Duration::from_millis(20), longest: Duration::from_secs(60) };
const FAILURES_BEFORE_WARNING: u32 = 4;
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(30);

/// A socket's path, and what tells it from an earlier one there.
type Socket = (PathBuf, [i64; 2]);

impl Csi {
    /// Drops `pending` once each socket that was there at the start has been tried.
    pub(super) async fn register_drivers(&self, pending: mpsc::Sender<()>) {
        let mut pending = Some(pending);
        loop {
            let Err(error) = self.follow_sockets(pending.take()).await;
            warn!(%error, "cannot watch for CSI drivers");
            sleep(REGISTRATION_TIMEOUT).await;
        }
    }

    /// Tries each socket that is there now, once.
    pub(super) async fn register_present(&self) -> io::Result<()> {
        let sockets = sockets_in(&self.root.join(FOLDER))?;
        // A driver that fails here is named when one of its volumes needs it.
        join_all(sockets.iter().map(|(socket, _)| timeout(REGISTRATION_TIMEOUT, self.register(socket))))
            .await;
        Ok(())
    }

    async fn follow_sockets(&self, mut pending: Option<mpsc::Sender<()>>) -> io::Result<Infallible> {
        let folder = self.root.join(FOLDER);
        let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let (mut events, mut unread) = (pipe::Receiver::from_owned_fd_unchecked(events)?, vec![0; 4096]);
        let (mut known, mut registrations) = (HashMap::<Socket, DropGuard>::new(), FuturesUnordered::new());
        loop {
            // Each time, in case the folder was replaced.
            fs::create_dir_all(&folder)?;
            inotify::add_watch(&events, &folder, WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE)?;
            let present = sockets_in(&folder)?;
            for ((path, _), _) in known.extract_if(|socket, _| !present.contains(socket)) {
                self.drivers.send_if_modified(|drivers| drivers.remove(&path).is_some());
            }
            for socket in present {
                known.entry(socket).or_insert_with_key(|(path, _)| {
                    let gone = CancellationToken::new();
                    registrations.push(gone.clone().run_until_cancelled_owned(
                        self.register_with_retries(path.clone(), pending.clone()),
                    ));
                    gone.drop_guard()
                });
            }
            pending = None;
            tokio::select! {
                // What happened does not matter, since the folder is read again.
                read = events.read(&mut unread) => read.map(drop)?,
                Some(_) = registrations.next() => {}
            }
        }
    }

    async fn register_with_retries(&self, socket: PathBuf, mut pending: Option<mpsc::Sender<()>>) {
        for failures in 1..u32::MAX {
            let attempt = timeout(REGISTRATION_TIMEOUT, self.register(&socket)).await;
            let Err(error) = attempt.unwrap_or_else(|_| Err(anyhow!("it does not answer"))) else { return };
            pending.take();
            if failures >= FAILURES_BEFORE_WARNING && failures.is_power_of_two() {
                warn!(?socket, error = ?format!("{error:#}"), "cannot register a plugin");
            }
            sleep(RETRY.after(failures)).await;
        }
    }

    async fn register(&self, socket: &Path) -> anyhow::Result<()> {
        let mut registrar = RegistrationClient::new(dial(socket)?);
        let plugin = response("GetInfo", registrar.get_info(InfoRequest {}).await)?;
        let driver = connect(plugin, socket).await;
        let error = driver.as_ref().err().map(|error| format!("{error:#}"));
        let status =
            RegistrationStatus { plugin_registered: error.is_none(), error: error.unwrap_or_default() };
        let told = registrar.notify_registration_status(status).await;
        let driver = driver?;
        response("NotifyRegistrationStatus", told)?;
        info!(driver = %driver.name, "registered a CSI driver");
        self.drivers.send_modify(|drivers| drop(drivers.insert(socket.into(), Arc::new(driver))));
        self.progress.send_replace(());
        Ok(())
    }
}

async fn connect(plugin: PluginInfo, socket: &Path) -> anyhow::Result<Driver> {
    let PluginInfo { r#type, name, endpoint, supported_versions } = plugin;
    ensure!(r#type == "CSIPlugin", "only CSI plugins are supported, and this is a {type:?}");
    names::dns_subdomain(&name.to_lowercase()).map_err(|problem| anyhow!("its name {name:?}: {problem}"))?;
    ensure!(name.len() <= names::LABEL_MAX, "its name is longer than {} characters", names::LABEL_MAX);
    let is_first = |version: &String| version.trim_start_matches('v').split('.').next() == Some("1");
    ensure!(supported_versions.iter().any(is_first), "it speaks CSI {supported_versions:?}, not version 1");
    Driver::connect(name.into(), if endpoint.is_empty() { socket } else { Path::new(&endpoint) }).await
}

fn sockets_in(folder: &Path) -> io::Result<Vec<Socket>> {
    let socket = |path: PathBuf| {
        let file = path.symlink_metadata().ok().filter(|file| file.file_type().is_socket())?;
        let is_hidden = path.file_name()?.as_encoded_bytes().starts_with(b".");
        (!is_hidden).then(|| (path, [file.mtime(), file.mtime_nsec()]))
    };
    Ok(files::entries(folder)?.into_iter().filter_map(socket).collect())
}
