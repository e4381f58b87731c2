//! What `up --runtime cri` sets up around its node: a containerd of its own, and an address.
//!
//! containerd's sockets and overlay mounts want short and plain paths, so it works in a folder under
//! `/run`, from where a link leads to its data in the state folder. That link is also the cluster's lock
//! on the machine, whose bridge and firewall rules can serve only one.

mod images;

use std::{
    env,
    ffi::OsString,
    fs::{self, DirBuilder},
    io::ErrorKind,
    os::unix::fs::{DirBuilderExt, symlink},
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use flyball_api::{ObjectKey, kinds::Node};
use flyball_client::Client;
use itertools::Itertools;
use tokio::{
    process::Command,
    time::{Instant, sleep},
};

pub use self::images::{Load, load_own_images};
use super::{
    daemon::{Daemon, Role},
    folder::Folder,
    nodes,
    process::Process,
    programs::{Launch, arguments},
    settings::Runtime,
    stop_all,
};

const DAEMON: Daemon = Daemon { role: Role::Containerd, index: 0 };
const RUN: &str = "/run/flyball-up";
/// On the loopback device, so it stays the same when the machine moves to another network.
const NODE_ADDRESS: &str = "10.243.0.1";
/// In the state folder, for as long as there may be anything to clear up.
const CONFIG: &str = "containerd.toml";
const READY_TIMEOUT: Duration = Duration::from_secs(60);

/// Each with the Debian package that has it.
const PROGRAMS: [(&str, &str); 7] = [
    ("containerd", "containerd"),
    ("ctr", "containerd"),
    ("runc", "runc"),
    ("nft", "nftables"),
    ("iptables", "iptables"),
    ("ip", "iproute2"),
    ("busybox", "busybox-static"),
];
const CNI_PLUGINS: [&str; 4] = ["bridge", "host-local", "loopback", "portmap"];
const CNI_FOLDERS: [&str; 3] = ["/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"];

/// Names all that this machine lacks.
pub fn check_machine() -> Result<()> {
    let mut missing = PROGRAMS.into_iter().filter(|(program, _)| find(program).is_none()).collect_vec();
    missing.extend(
        cni_folder().is_none().then_some(("the standard CNI plugins", "containernetworking-plugins")),
    );
    ensure!(
        missing.is_empty(),
        "--runtime cri needs {}. On Debian or Ubuntu: apt-get install {}",
        missing.iter().map(|(what, _)| what).join(", "),
        missing.iter().map(|(_, package)| package).unique().join(" "),
    );
    ensure!(rustix::process::geteuid().is_root(), "--runtime cri needs root");
    Ok(())
}

/// Starts containerd unless it runs, and passes a process that it starts to `started`.
pub async fn start(folder: &Folder, started: impl FnMut(Process)) -> Result<()> {
    let flags = prepare(folder).await?;
    if Process::find(folder, DAEMON).await?.is_none() {
        let (launch, process) = Launch::begin(folder, DAEMON, flags, Stdio::null())?;
        process.into_iter().for_each(started);
        launch.ready().await?;
    }
    Ok(())
}

/// If the cluster has a containerd, starts it for `stop_pods`, and then stops it and removes all that was set up
/// for it. The images stay.
pub async fn with_containerd(folder: &Folder, stop_pods: impl Future<Output = Result<()>>) -> Result<()> {
    let config = folder.path().join(CONFIG);
    if !config.exists() || folder.settings()?.is_none_or(|settings| settings.runtime != Runtime::Cri) {
        return stop_pods.await;
    }
    start(folder, drop).await?;
    stop_pods.await?;
    stop_all(folder, [DAEMON]).await?;
    output_of(Command::new("ip").args(["address", "delete", &format!("{NODE_ADDRESS}/32"), "dev", "lo"]))
        .await?;
    fs::remove_dir_all(RUN).with_context(|| format!("cannot remove {RUN}"))?;
    Ok(fs::remove_file(config)?)
}

/// Locks the machine, and returns containerd's flags. It can be repeated.
async fn prepare(folder: &Folder) -> Result<Vec<OsString>> {
    let data = folder.path().canonicalize()?.join("containerd");
    for private in [data.clone(), run("cni")] {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&private);
        made.with_context(|| format!("cannot make {}", private.display()))?;
    }
    match symlink(&data, run("root")) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            let holder = fs::read_link(run("root"))?;
            ensure!(
                holder == data,
                "a machine can run one cluster with --runtime cri, and the one in {:?} is up. \
                 Run `flyball down` on it or, if that folder is gone, restart the machine",
                holder.parent().unwrap_or(&holder)
            );
        }
        linked => linked.with_context(|| format!("cannot write in {RUN}"))?,
    }
    let config = folder.path().join(CONFIG);
    fs::write(&config, configuration()?).with_context(|| format!("cannot write {}", config.display()))?;
    output_of(Command::new("ip").args(["address", "replace", NODE_ADDRESS, "dev", "lo"])).await?;
    Ok(arguments!["--config", config])
}

pub fn agent_flags(node: &str) -> Vec<OsString> {
    let mut flags = arguments!["--runtime", "cri", "--node-name", node, "--node-address", NODE_ADDRESS];
    flags.extend(arguments!["--cri-socket", socket(), "--cni-conf-dir", run("cni")]);
    if env::var_os("FLYBALL_EVICTION_HARD").is_none() {
        // A developer's disk is often fuller than a server's may be.
        flags.extend(arguments!["--eviction-hard", "memory.available<100Mi,nodefs.available<1Gi"]);
    }
    flags
}

/// An agent reports to the launcher before its pod network is up, since that may be somebody else's job.
pub async fn wait_for_node(client: &Client) -> Result<()> {
    let (key, began) = (ObjectKey::cluster_wide(nodes::name(0)), Instant::now());
    loop {
        let node = client.find::<Node>(&key).await?.unwrap_or_default();
        if node.is_ready() {
            return Ok(());
        }
        if began.elapsed() > READY_TIMEOUT {
            let why = node.status.conditions.get("Ready").map_or("", |ready| &ready.message);
            bail!("{} is not ready after {READY_TIMEOUT:?}: {why}", key.name);
        }
        sleep(Duration::from_millis(50)).await;
    }
}

/// containerd 2 reads this older form too.
fn configuration() -> Result<String> {
    let (sandbox_image, plugins) = (images::SANDBOX, cni_folder().context("the CNI plugins are gone")?);
    Ok(format!(
        r#"version = 2
root = "{RUN}/root"
state = "{RUN}/state"
[grpc]
address = "{RUN}/containerd.sock"
[plugins."io.containerd.internal.v1.opt"]
path = "{RUN}/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{sandbox_image}"
# Root may lack the capability to go lower, as it does inside a container.
restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{plugins}"
conf_dir = "{RUN}/cni"
"#
    ))
}

fn run(name: &str) -> PathBuf {
    Path::new(RUN).join(name)
}

fn socket() -> PathBuf {
    run("containerd.sock")
}

fn cni_folder() -> Option<&'static str> {
    CNI_FOLDERS
        .into_iter()
        .find(|folder| CNI_PLUGINS.iter().all(|plugin| Path::new(folder).join(plugin).exists()))
}

fn find(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(program)).find(|path| path.is_file())
}

/// Returns what the program printed.
async fn output_of(command: &mut Command) -> Result<String> {
    let program = command.as_std().get_program().display().to_string();
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn();
    let output = child.with_context(|| format!("cannot run {program}"))?.wait_with_output().await?;
    ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
