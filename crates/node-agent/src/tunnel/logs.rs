//! Sends a container's log, and follows it.

use std::{io, pin::pin, time::Duration};

use anyhow::bail;
use flyball_api::proto::LogRequest;
use flyball_files::blocking;
use flyball_node::pod::{ContainerStatus, State};
use flyball_runtime::{RunId, log};
use futures::{FutureExt, future::FusedFuture};

use super::{Reply, latest_pod};
use crate::context::Context;

/// How often a log is looked at while someone follows it.
const FOLLOW_PERIOD: Duration = Duration::from_millis(100);

pub async fn send(context: &Context, request: &LogRequest, reply: &mut Reply) -> anyhow::Result<()> {
    let pod = latest_pod(context, &request.pod_uid).await?;
    let status = pod.status.container(&request.container).cloned().unwrap_or_default();
    let attempt = logged_attempt(&status, request, &pod.metadata.name)?;
    let run = RunId { pod: pod.metadata.uid.clone(), container: status.name, attempt };
    let Some(path) = context.runtime.log_file(&run) else { return reply.accept().await };
    let options = request.clone();
    let mut reader = blocking(move || log::Reader::open(path, &options)).await?;
    reply.accept().await?;
    let mut exit = pin!(context.runtime.wait_container(&run).fuse());
    while !reader.has_reached_limit() {
        let text;
        (text, reader) = blocking(move || io::Result::Ok((reader.read()?, reader))).await?;
        if !text.is_empty() {
            reply.send_data(text).await?;
        } else if request.follow && !exit.is_terminated() {
            let _ = tokio::time::timeout(FOLLOW_PERIOD, &mut exit).await;
        } else {
            break;
        }
    }
    Ok(())
}

/// The run that the user means, going by the status that they can see.
fn logged_attempt(status: &ContainerStatus, request: &LogRequest, pod: &str) -> anyhow::Result<u32> {
    let container = &request.container;
    match (&status.state, &status.last_state, request.previous) {
        (State::Waiting(_), State::Terminated(_), _) => Ok(status.restart_count),
        (_, State::Terminated(_), true) => Ok(status.restart_count.saturating_sub(1)),
        (_, _, true) => bail!("previous terminated container {container:?} in pod {pod:?} not found"),
        (State::Waiting(failure), ..) => {
            bail!("container {container:?} in pod {pod:?} is waiting to start: {}", failure.reason)
        }
        (State::Unknown {}, ..) => bail!("container {container:?} in pod {pod:?} is waiting to start"),
        _ => Ok(status.restart_count),
    }
}
