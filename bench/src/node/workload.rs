//! The pods, and the four measurements on them.

use std::{
    fs::{self, File},
    path::PathBuf,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use flyball_tests::{
    Run,
    namespaces::Daemon,
    rig::{BUSYBOX, Node, is_ready},
};
use rustix::process::{Signal, pidfd_send_signal};
use serde_json::{Value, json};

use super::api::Api;
use crate::report::Figure;

/// The kubelet polls its containers this often. Samples are spread over the period.
const RELIST_PERIOD: Duration = Duration::from_secs(1);
/// The kubelet refreshes a pod's volumes every 60 to 90 seconds. Edits are spread over this much of that.
const EDIT_SPAN: Duration = Duration::from_secs(45);
const REFRESH_TIMEOUT: Duration = Duration::from_secs(180);
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// A second run fails, so that a killed container stays out of Endpoints. /dev/shm lasts as long as the pod.
const SCRIPT: &str = "mkdir /dev/shm/ran && exec sleep 100000";

pub struct Workload<'a> {
    pub api: Api,
    pub node: &'a Node,
    pub samples: u32,
    pub pods: u32,
}

impl Workload<'_> {
    /// Returns the times to Ready, out of Endpoints and to the file, and the memory of `daemons`.
    pub fn measure(&self, daemons: &[&Daemon]) -> Result<[Figure; 4]> {
        let service = json!({"metadata": {"name": "all"}, "spec": {"selector": {"app": "bench"}, "ports": [{"port": 80}]}});
        self.api.create("services", &service)?;
        self.api.watch("serviceaccounts", "default")?.until("the namespace can have pods", |_| true)?;

        eprintln!("  starting pods");
        let readers = self.start_untimed()?;
        let (timed, starts): (Vec<_>, _) =
            (0..self.samples).map(|index| self.time_start(index)).collect::<Result<_>>()?;
        eprintln!("  editing ConfigMaps");
        let edits = self.time_edits(&readers[..self.samples as usize])?;
        let memory = daemons.iter().map(|daemon| resident_bytes(daemon)).sum::<Result<_>>()?;
        eprintln!("  killing containers");
        let kills =
            (0..).zip(&timed).map(|(index, pod)| self.time_kill(index, pod)).collect::<Result<_>>()?;
        Ok([Figure::Times(starts), Figure::Times(kills), Figure::Times(edits), Figure::Bytes(memory)])
    }

    /// These also pull the images. Each mounts a ConfigMap of its own name.
    fn start_untimed(&self) -> Result<Vec<Value>> {
        let names: Vec<_> = (self.samples..self.pods).map(|index| format!("reader-{index}")).collect();
        for name in &names {
            let mut pod = pod(name);
            pod["spec"]["volumes"] = json!([{"name": "config", "configMap": {"name": name}}]);
            pod["spec"]["containers"][0]["volumeMounts"] =
                json!([{"name": "config", "mountPath": "/config"}]);
            self.api.create("configmaps", &config_map(&json!(name), "old"))?;
            self.api.create("pods", &pod)?;
        }
        names.iter().map(|name| self.api.watch("pods", name)?.until("a pod is ready", is_ready)).collect()
    }

    fn time_start(&self, index: u32) -> Result<(Value, Duration)> {
        let name = format!("timed-{index}");
        let mut watch = self.api.watch("pods", &name)?;
        sleep(RELIST_PERIOD * index / self.samples);
        let start = Instant::now();
        self.api.create("pods", &pod(&name))?;
        Ok((watch.until("a pod is ready", is_ready)?, start.elapsed()))
    }

    fn time_kill(&self, index: u32, pod: &Value) -> Result<Duration> {
        let is_listed = |endpoints: &Value| {
            let mut addresses = endpoints["subsets"][0]["addresses"].as_array().into_iter().flatten();
            addresses.any(|address| address["ip"] == pod["status"]["podIP"])
        };
        let (process, mut watch) = (File::open(self.process(pod)?)?, self.api.watch("endpoints", "all")?);
        watch.until("a pod is in Endpoints", is_listed)?;
        sleep(RELIST_PERIOD * index / self.samples);
        let start = Instant::now();
        pidfd_send_signal(process, Signal::KILL)?;
        watch.until("a pod is out of Endpoints", |endpoints| !is_listed(endpoints))?;
        Ok(start.elapsed())
    }

    /// Each edit is made once the earlier ones have reached their pods, or after its share of [`EDIT_SPAN`].
    fn time_edits(&self, pods: &[Value]) -> Result<Vec<Duration>> {
        let files = pods.iter().map(|pod| Ok((pod, self.process(pod)?.join("root/config/key"))));
        let mut unedited = files.collect::<Result<Vec<_>>>()?;
        let (mut awaited, mut times, mut latest) = (Vec::new(), Vec::new(), Instant::now());
        while times.len() < pods.len() {
            if (awaited.is_empty() || latest.elapsed() > EDIT_SPAN / self.samples)
                && let Some((pod, file)) = unedited.pop()
            {
                let name = &pod["metadata"]["name"];
                latest = Instant::now();
                self.api.replace(&format!("configmaps/{}", text(name)?), &config_map(name, "new"))?;
                awaited.push((file, latest));
            }
            let arrived = awaited.extract_if(.., |(file, _)| fs::read(file).is_ok_and(|text| text == b"new"));
            times.extend(arrived.map(|(_, start)| start.elapsed()));
            ensure!(latest.elapsed() < REFRESH_TIMEOUT, "an edit never reached its pod");
            sleep(POLL_INTERVAL);
        }
        Ok(times)
    }

    /// The entry in `/proc` of a pod's container.
    fn process(&self, pod: &Value) -> Result<PathBuf> {
        let id =
            text(&pod["status"]["containerStatuses"][0]["containerID"])?.trim_start_matches("containerd://");
        let tasks = self.node.ctr("tasks list").succeeds();
        let pid = tasks.lines().find_map(|task| task.strip_prefix(id)?.split_whitespace().next());
        Ok(self.node.path(format!("/proc/{}", pid.with_context(|| format!("containerd does not run {id}"))?)))
    }
}

fn pod(name: &str) -> Value {
    let container = json!({"name": "main", "image": BUSYBOX, "command": ["sh", "-c", SCRIPT]});
    json!({
        "metadata": {"name": name, "labels": {"app": "bench"}},
        "spec": {"containers": [container], "terminationGracePeriodSeconds": 0},
    })
}

fn config_map(name: &Value, value: &str) -> Value {
    json!({"metadata": {"name": name}, "data": {"key": value}})
}

fn text(value: &Value) -> Result<&str> {
    value.as_str().context("a pod lacks a field")
}

fn resident_bytes(daemon: &Daemon) -> Result<u64> {
    let sizes = fs::read_to_string(daemon.entry().join("statm")).context("a node's daemon has exited")?;
    let pages: u64 = sizes.split(' ').nth(1).unwrap_or_default().parse()?;
    Ok(pages * rustix::param::page_size() as u64)
}
