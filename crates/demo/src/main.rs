//! A tour of Flyball: deploy, break things, and time each recovery.

mod stage;

use std::{
    fs,
    path::PathBuf,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use flyball_api::{
    Kind,
    kinds::{Deployment, Lease, PodView},
    proto::{Selection, WatchRequest},
};
use flyball_client::{Client, Kubeconfig};
use flyball_demo::{Page, leader, manifest, rolled_out};
use rustix::process::{Pid, Signal, kill_process};

use self::stage::{Stage, quote};

const PATIENCE: Duration = Duration::from_secs(120);
/// A web server cannot be watched, so it is asked this often.
const KNOCK_INTERVAL: Duration = Duration::from_millis(2);

/// Starts a local cluster, deploys a web server, breaks things and times each recovery
#[derive(Parser)]
struct Flags {
    /// The cluster's state folder
    #[arg(long, default_value = ".flyball")]
    dir: PathBuf,

    /// The API server's port; 0 picks a free one [default: as for `flyball up`]
    #[arg(long)]
    port: Option<u16>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match tour(&Flags::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn tour(flags: &Flags) -> Result<()> {
    let mut demo = Demo::start(flags)?;
    let pods = demo.deploy().await?;
    demo.kill_a_pod(pods.first().context("hello has no pods")?).await?;
    demo.kill_the_leader().await?;
    let pages = demo.roll_out().await?;
    demo.stage.step("Bring the killed controller manager back, as a standby");
    demo.stage.flyball(&["up"], "")?;
    demo.suggest(pages.first().context("hello has no pods")?);
    Ok(())
}

struct Demo {
    stage: Stage,
    client: Client,
    server: String,
}

impl Demo {
    fn start(flags: &Flags) -> Result<Self> {
        let mut stage = Stage::new(&flags.dir)?;
        stage.step("Start a cluster");
        let port = flags.port.map(|port| format!("--port={port}"));
        let mut up = vec!["up", "--runtime=process"];
        up.extend(port.as_deref());
        stage.flyball(&up, "")?;
        // The folder may remember a smaller cluster than the tour needs.
        for (daemon, flag) in [
            ("controller-manager-1", "--managers=2"),
            ("scheduler-0", "--schedulers=1"),
            ("node-agent-0", "--nodes=2"),
        ] {
            if !stage.pid_file(daemon).exists() {
                stage.flyball(&["up", flag], "")?;
            }
        }
        let config = Kubeconfig::load(&flags.dir.join("kubeconfig"))?;
        Ok(Self { stage, client: Client::new(&config)?, server: config.server })
    }

    async fn deploy(&mut self) -> Result<Vec<PodView>> {
        self.stage.step("Apply a Deployment of web servers");
        let began = Instant::now();
        let file = stage::shorten(&manifest());
        self.stage.flyball(&["apply", "-n", "default", "--force-conflicts", "-f", &file], "")?;
        let pods = self.until("hello to be ready", async || self.serving().await).await?;
        self.stage.timed(format_args!("{} pods are ready", pods.len()), began);
        self.stage.step("Fetch a page from each");
        self.visit(&pods, "v1").await?;
        Ok(pods)
    }

    async fn kill_a_pod(&mut self, pod: &PodView) -> Result<()> {
        self.stage.step(format_args!("Kill the process of {}", pod.metadata.name));
        let victim = Page::fetch(pod).await?.pid;
        let began = self.kill(victim)?;
        let revival = async {
            loop {
                match Page::fetch(pod).await {
                    Ok(page) if page.pid != victim => return page,
                    _ => tokio::time::sleep(KNOCK_INTERVAL).await,
                }
            }
        };
        let page = tokio::time::timeout(PATIENCE, revival).await.context("the pod did not come back")?;
        self.stage.timed(format_args!("The node agent restarted it: process {} answers", page.pid), began);
        Ok(())
    }

    async fn kill_the_leader(&mut self) -> Result<()> {
        let old = self.until("a leader", async || leader(&self.client).await).await?;
        self.stage.step(format_args!("Kill the leading controller manager, {old}"));
        let pid = fs::read_to_string(self.stage.pid_file(&old))
            .with_context(|| format!("{old} has no pid file"))?;
        let began = self.kill(pid.trim().parse()?)?;
        let successor = async || Ok(leader(&self.client).await?.filter(|holder| *holder != old));
        let new = self.until("a new leader", successor).await?;
        self.stage.timed(format_args!("{new} leads"), began);
        Ok(())
    }

    async fn roll_out(&mut self) -> Result<Vec<Page>> {
        self.stage.step("Roll out a new version: the same manifest, with VERSION set to v2");
        let next = fs::read_to_string(manifest())?.replace("value: v1", "value: v2");
        let began = Instant::now();
        self.stage.flyball(&["apply", "-n", "default", "--force-conflicts", "-f", "-"], &next)?;
        let pods = self.until("the rollout", async || rolled_out(&self.client).await).await?;
        self.stage.timed("Every pod is replaced, one at a time,", began);
        self.visit(&pods, "v2").await
    }

    fn suggest(&self, page: &Page) {
        let inside = |name| quote(&self.stage.dir().join(name).to_string_lossy());
        let (authority, admin) = (inside("pki/ca.crt"), inside("pki/admin.pem"));
        let grpcurl = format!("grpcurl -cacert {authority} -cert {admin} -key {admin}");
        let kubectl = format!("kubectl --kubeconfig {}", inside("kubeconfig"));
        let address = self.server.trim_start_matches("https://");
        let watch = r#"'{"selections": [{"resource": "pods"}]}'"#;
        self.stage.suggest(&[
            format!("curl http://{}", page.address),
            self.stage.command_line(&["status"]),
            self.stage.command_line(&["get", "pods", "-o", "wide"]),
            format!("{kubectl} scale deployment/hello --replicas=5"),
            format!("{kubectl} logs deployment/hello"),
            format!("{grpcurl} {address} list"),
            format!("{grpcurl} -d {watch} {address} flyball.v1.Objects/Watch"),
            self.stage.command_line(&["down"]),
        ]);
    }

    /// Just after `down` and `up`, a pod's status may still say that it is ready.
    async fn serving(&self) -> Result<Option<Vec<PodView>>> {
        let Some(pods) = rolled_out(&self.client).await? else { return Ok(None) };
        for pod in &pods {
            if Page::fetch(pod).await.is_err() {
                return Ok(None);
            }
        }
        Ok(Some(pods))
    }

    async fn visit(&self, pods: &[PodView], version: &str) -> Result<Vec<Page>> {
        let mut pages = Vec::new();
        for pod in pods {
            let page = Page::fetch(pod).await?;
            let node = pod.node().map_or("no node", |node| node);
            self.stage.note(format_args!("{node}  http://{:<19}  {}", page.address, page.text));
            ensure!(page.text.starts_with(&format!("Hello {version} ")), "expected a page of {version}");
            pages.push(page);
        }
        Ok(pages)
    }

    /// Returns the moment of the kill.
    fn kill(&self, pid: i32) -> Result<Instant> {
        self.stage.command(format_args!("kill -9 {pid}"));
        let moment = Instant::now();
        kill_process(Pid::from_raw(pid.max(0)).context("not a pid")?, Signal::KILL)?;
        Ok(moment)
    }

    /// Looks again whenever a pod, a Deployment or a Lease changes.
    async fn until<T>(&self, what: &str, look: impl AsyncFn() -> Result<Option<T>>) -> Result<T> {
        let selections =
            [PodView::resource(), Deployment::resource(), Lease::resource()].map(Selection::all).into();
        let watch = async {
            let mut changes = self.client.watch(WatchRequest { selections, ..Default::default() }).await?;
            loop {
                changes.message().await?.context("the watch ended")?;
                if let Some(found) = look().await? {
                    return Ok(found);
                }
            }
        };
        let logs = self.stage.dir().join("logs");
        let in_time = tokio::time::timeout(PATIENCE, watch).await;
        in_time.with_context(|| format!("gave up waiting for {what}; the logs are in {}", logs.display()))?
    }
}
