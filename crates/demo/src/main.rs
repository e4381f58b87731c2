//! A tour of Flyball: deploy, break things, and time each recovery.

mod transcript;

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

use self::transcript::{Transcript, quote};

const TIMEOUT: Duration = Duration::from_secs(120);
/// A web server cannot be watched, so it is polled this often.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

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
    demo.transcript.step("Bring the killed controller manager back, as a standby");
    demo.transcript.flyball(&["up"], "")?;
    demo.suggest(pages.first().context("hello has no pods")?);
    Ok(())
}

struct Demo {
    transcript: Transcript,
    client: Client,
    server: String,
}

impl Demo {
    fn start(flags: &Flags) -> Result<Self> {
        let mut transcript = Transcript::new(&flags.dir)?;
        transcript.step("Start a cluster");
        let port = flags.port.map(|port| format!("--port={port}"));
        let mut up = vec!["up", "--runtime=process"];
        up.extend(port.as_deref());
        transcript.flyball(&up, "")?;
        // The folder may remember a smaller cluster than the tour needs.
        for (daemon, flag) in [
            ("controller-manager-1", "--managers=2"),
            ("scheduler-0", "--schedulers=1"),
            ("node-agent-0", "--nodes=2"),
        ] {
            if !transcript.pid_file(daemon).exists() {
                transcript.flyball(&["up", flag], "")?;
            }
        }
        let config = Kubeconfig::load(&flags.dir.join("kubeconfig"))?;
        Ok(Self { transcript, client: Client::new(&config)?, server: config.server })
    }

    async fn deploy(&mut self) -> Result<Vec<PodView>> {
        self.transcript.step("Apply a Deployment of web servers");
        let began = Instant::now();
        let file = transcript::shorten(&manifest());
        self.transcript.flyball(&["apply", "-n", "default", "--force-conflicts", "-f", &file], "")?;
        let pods = self.until("hello to be ready", async || self.serving().await).await?;
        self.transcript.timed(format_args!("{} pods are ready", pods.len()), began);
        self.transcript.step("Fetch a page from each");
        self.show_pages(&pods, "v1").await?;
        Ok(pods)
    }

    async fn kill_a_pod(&mut self, pod: &PodView) -> Result<()> {
        self.transcript.step(format_args!("Kill the process of {}", pod.metadata.name));
        let killed = Page::fetch(pod).await?.pid;
        let began = self.kill(killed)?;
        let restart = async {
            loop {
                match Page::fetch(pod).await {
                    Ok(page) if page.pid != killed => return page,
                    _ => tokio::time::sleep(POLL_INTERVAL).await,
                }
            }
        };
        let page = tokio::time::timeout(TIMEOUT, restart).await.context("the pod did not come back")?;
        self.transcript
            .timed(format_args!("The node agent restarted it: process {} answers", page.pid), began);
        Ok(())
    }

    async fn kill_the_leader(&mut self) -> Result<()> {
        let old = self.until("a leader", async || leader(&self.client).await).await?;
        self.transcript.step(format_args!("Kill the leading controller manager, {old}"));
        let pid = fs::read_to_string(self.transcript.pid_file(&old))
            .with_context(|| format!("{old} has no pid file"))?;
        let began = self.kill(pid.trim().parse()?)?;
        let successor = async || Ok(leader(&self.client).await?.filter(|holder| *holder != old));
        let new = self.until("a new leader", successor).await?;
        self.transcript.timed(format_args!("{new} leads"), began);
        Ok(())
    }

    async fn roll_out(&mut self) -> Result<Vec<Page>> {
        self.transcript.step("Roll out a new version: the same manifest, with VERSION set to v2");
        let next = fs::read_to_string(manifest())?.replace("value: v1", "value: v2");
        let began = Instant::now();
        self.transcript.flyball(&["apply", "-n", "default", "--force-conflicts", "-f", "-"], &next)?;
        let pods = self.until("the rollout", async || rolled_out(&self.client).await).await?;
        self.transcript.timed("Every pod is replaced, one at a time,", began);
        self.show_pages(&pods, "v2").await
    }

    fn suggest(&self, page: &Page) {
        let inside = |name| quote(&self.transcript.dir().join(name).to_string_lossy());
        let (authority, admin) = (inside("pki/ca.crt"), inside("pki/admin.pem"));
        let grpcurl = format!("grpcurl -cacert {authority} -cert {admin} -key {admin}");
        let kubectl = format!("kubectl --kubeconfig {}", inside("kubeconfig"));
        let address = self.server.trim_start_matches("https://");
        let watch = r#"'{"selections": [{"resource": "pods"}]}'"#;
        self.transcript.suggest(&[
            format!("curl http://{}", page.address),
            self.transcript.command_line(&["status"]),
            self.transcript.command_line(&["get", "pods", "-o", "wide"]),
            format!("{kubectl} scale deployment/hello --replicas=5"),
            format!("{kubectl} logs deployment/hello"),
            format!("{grpcurl} {address} list"),
            format!("{grpcurl} -d {watch} {address} flyball.v1.Objects/Watch"),
            self.transcript.command_line(&["down"]),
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

    async fn show_pages(&self, pods: &[PodView], version: &str) -> Result<Vec<Page>> {
        let mut pages = Vec::new();
        for pod in pods {
            let page = Page::fetch(pod).await?;
            let node = pod.node().map_or("no node", |node| node);
            self.transcript.note(format_args!("{node}  http://{:<19}  {}", page.address, page.text));
            ensure!(page.text.starts_with(&format!("Hello {version} ")), "expected a page of {version}");
            pages.push(page);
        }
        Ok(pages)
    }

    /// Returns the moment of the kill.
    fn kill(&self, pid: i32) -> Result<Instant> {
        self.transcript.command(format_args!("kill -9 {pid}"));
        let moment = Instant::now();
        kill_process(Pid::from_raw(pid.max(0)).context("not a pid")?, Signal::KILL)?;
        Ok(moment)
    }

    /// Checks again whenever a pod, a Deployment or a Lease changes.
    async fn until<T>(&self, what: &str, check: impl AsyncFn() -> Result<Option<T>>) -> Result<T> {
        let selections =
            [PodView::resource(), Deployment::resource(), Lease::resource()].map(Selection::all).into();
        let watch = async {
            let mut changes = self.client.watch(WatchRequest { selections, ..Default::default() }).await?;
            loop {
                changes.message().await?.context("the watch ended")?;
                if let Some(found) = check().await? {
                    return Ok(found);
                }
            }
        };
        let logs = self.transcript.dir().join("logs");
        let outcome = tokio::time::timeout(TIMEOUT, watch).await;
        outcome.with_context(|| format!("gave up waiting for {what}; the logs are in {}", logs.display()))?
    }
}
