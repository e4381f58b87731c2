//! Times single-object calls on pods. Rounds begin on a schedule, so a stall shows in every call that it would delay.

use std::{fmt, time::Duration};

use anyhow::Result;
use flyball_api::{kinds::PodView, proto::GetRequest};
use futures::future::try_join_all;
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use crate::{
    objects,
    simulated::{Simulated, target},
};

const VERBS: [&str; 4] = ["create", "get", "patch", "delete"];
const ROUND_INTERVAL: Duration = Duration::from_millis(20);

pub struct Latency {
    verb: &'static str,
    median: Duration,
    pub p99: Duration,
    longest: Duration,
}

/// There must be at least one round.
pub async fn time(cluster: &Simulated, rounds: u16) -> Result<Vec<Latency>> {
    let began = Instant::now();
    let rounds = try_join_all((0..u32::from(rounds)).map(|index| async move {
        sleep_until(began + ROUND_INTERVAL * index).await;
        round(cluster, &format!("probe-{index}")).await
    }))
    .await?;
    let latency = |(column, verb): (usize, &'static str)| {
        let mut times: Vec<_> = rounds.iter().map(|round| round[column]).collect();
        times.sort();
        let percentile = |rank: usize| times[(times.len() * rank).div_ceil(100) - 1];
        Latency { verb, median: percentile(50), p99: percentile(99), longest: percentile(100) }
    };
    Ok(VERBS.into_iter().enumerate().map(latency).collect())
}

async fn round(cluster: &Simulated, name: &str) -> Result<[Duration; VERBS.len()]> {
    let pod = json!({"metadata": {"name": name}, "spec": objects::pod_spec()});
    let label = json!({"metadata": {"labels": {"patched": "true"}}});
    let get = GetRequest { target: target::<PodView>(name), ..Default::default() };
    Ok([
        timed(cluster.create::<PodView>(pod)).await?,
        timed(cluster.client.get(get)).await?,
        timed(cluster.merge::<PodView>(name, label)).await?,
        timed(cluster.delete::<PodView>(name)).await?,
    ])
}

async fn timed<T, E>(call: impl Future<Output = Result<T, E>>) -> Result<Duration, E> {
    let began = Instant::now();
    call.await.map(|_| began.elapsed())
}

impl fmt::Display for Latency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { verb, median, p99, longest } = self;
        write!(f, "{verb} takes {median:.1?} at p50, {p99:.1?} at p99 and {longest:.1?} at most")
    }
}
