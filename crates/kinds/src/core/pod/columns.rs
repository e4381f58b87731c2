//! `kubectl get pods`, which sums up many states of containers in one word.

use std::collections::HashSet;

use super::status::is_finished;
use crate::{
    Column, Field,
    pod_spec::is_sidecar,
    workload::{condition, holds},
};

pub fn all() -> Vec<Column> {
    vec![
        Column::text("Ready", ready),
        Column::text("Status", status),
        Column::new("Restarts", "string", |pod, now| {
            let counted = Progress::of(pod).counted;
            let count = counted
                .iter()
                .fold(0_i64, |sum, status| sum.saturating_add(status.get("restartCount").int()));
            match counted
                .iter()
                .filter_map(|status| status.at("lastState.terminated.finishedAt").time())
                .max()
            {
                Some(last) if count != 0 => format!("{count} ({} ago)", Column::elapsed(last, now)).into(),
                _ => count.to_string().into(),
            }
        }),
        Column::age(),
        Column::text_at("IP", "status.podIP", "<none>").wide(),
        Column::text_at("Node", "spec.nodeName", "<none>").wide(),
        Column::text_at("Nominated Node", "status.nominatedNodeName", "<none>").wide(),
        Column::text("Readiness Gates", readiness_gates).wide(),
    ]
}

/// How far a pod has come through its init containers.
struct Progress<'a> {
    /// The init container that the pod waits for, with its position.
    awaited: Option<(usize, Field<'a>)>,
    is_initialized: bool,
    /// The statuses of the containers whose restarts matter at this stage.
    counted: Vec<Field<'a>>,
    ready: usize,
}

impl<'a> Progress<'a> {
    fn of(pod: Field<'a>) -> Self {
        let sidecars = sidecar_names(pod);
        let of_sidecar = |status: &Field| sidecars.contains(status.get("name").str());
        let is_up = |status: &Field| of_sidecar(status) && status.get("started").is_true();
        let init = pod.at("status.initContainerStatuses").items();
        let awaited = init.clone().enumerate().find(|(_, status)| !has_succeeded(*status) && !is_up(status));

        let mut counted: Vec<_> =
            init.take(awaited.map_or(usize::MAX, |(position, _)| position + 1)).collect();
        let mut ready =
            counted.iter().filter(|status| is_up(status) && status.get("ready").is_true()).count();
        let is_initialized = awaited.is_none() || holds(pod, "Initialized");
        if is_initialized {
            let main = pod.at("status.containerStatuses").items();
            ready += main.clone().filter(|status| is_serving(*status)).count();
            counted.retain(of_sidecar);
            counted.extend(main);
        }
        Self { awaited, is_initialized, counted, ready }
    }
}

fn ready(pod: Field) -> String {
    format!("{}/{}", Progress::of(pod).ready, pod.at("spec.containers").len() + sidecar_names(pod).len())
}

fn status(pod: Field) -> String {
    let reason = pod.at("status.reason").as_str();
    if pod.at("metadata.deletionTimestamp").is_set() {
        if reason == Some("NodeLost") {
            return "Unknown".into();
        } else if !is_finished(pod) {
            return "Terminating".into();
        }
    }
    let progress = Progress::of(pod);
    let of_main = progress.is_initialized.then(|| main_status_reason(pod)).flatten();
    let of_init = || progress.awaited.map(|(position, status)| init_status_reason(pod, position, status));
    of_main.or_else(of_init).unwrap_or_else(|| {
        let is_gated =
            condition(pod, "PodScheduled").is_some_and(|it| it.get("reason").str() == "SchedulingGated");
        if is_gated { "SchedulingGated" } else { reason.unwrap_or(pod.at("status.phase").str()) }.into()
    })
}

fn init_status_reason(pod: Field, position: usize, status: Field) -> String {
    match status_reason(status).filter(|reason| reason != "PodInitializing") {
        Some(reason) => format!("Init:{reason}"),
        None => format!("Init:{position}/{}", pod.at("spec.initContainers").len()),
    }
}

/// The first container's reason, though `Completed` is overridden by one that still runs or has failed.
fn main_status_reason(pod: Field) -> Option<String> {
    let mut statuses = pod.at("status.containerStatuses").items();
    let reason = statuses.clone().find_map(status_reason)?;
    if reason != "Completed" {
        return Some(reason);
    }
    let is_running = statuses.clone().any(is_serving);
    if is_running && holds(pod, "Ready") {
        return Some("Running".into());
    }
    let failure =
        statuses.find(|status| status.at("state.terminated.exitCode").int() != 0).and_then(status_reason);
    failure.or(Some(if is_running { "NotReady".into() } else { reason }))
}

/// Why a container is not running.
fn status_reason(status: Field) -> Option<String> {
    if let Some(reason) = status.at("state.waiting.reason").as_str() {
        return Some(reason.into());
    }
    let end = status.at("state.terminated").present()?;
    Some(match (end.get("reason").as_str(), end.get("signal").as_int()) {
        (Some(reason), _) => reason.into(),
        (None, Some(signal)) => format!("Signal:{signal}"),
        (None, None) => format!("ExitCode:{}", end.get("exitCode").int()),
    })
}

fn readiness_gates(pod: Field) -> String {
    let gates = pod.at("spec.readinessGates");
    if gates.is_empty() {
        return "<none>".into();
    }
    let conditions = pod.at("status.conditions").items().filter(|it| it.get("status").str() == "True");
    let met: HashSet<_> = conditions.map(|condition| condition.get("type").str()).collect();
    format!(
        "{}/{}",
        gates.items().filter(|gate| met.contains(gate.get("conditionType").str())).count(),
        gates.len()
    )
}

fn sidecar_names(pod: Field<'_>) -> HashSet<&str> {
    let sidecars = pod.at("spec.initContainers").items().filter(|container| is_sidecar(*container));
    sidecars.map(|sidecar| sidecar.get("name").str()).collect()
}

fn has_succeeded(status: Field) -> bool {
    status.at("state.terminated.exitCode").as_int() == Some(0)
}

fn is_serving(status: Field) -> bool {
    status.get("ready").is_true() && status.at("state.running").is_set()
}
