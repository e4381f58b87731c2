//! Times a small read and a small write, over each protocol in turn. Calls begin on a schedule, so a stall shows
//! in every call that it would delay.

use std::time::Duration;

use anyhow::Result;
use flyball_tests::raw::{Call, Caller, Protocol, target};
use futures::future::try_join_all;
use serde_json::json;
use tokio::{
    runtime::Builder,
    task::spawn_blocking,
    time::{Instant, sleep_until},
};

use crate::objects::NAMESPACE;

const NAME: &str = "small";
/// For the flood to get under way.
const WARM_UP: Duration = Duration::from_millis(500);
const INTERVAL: Duration = Duration::from_millis(20);

/// The p99 of each.
pub struct Latencies {
    pub read: Duration,
    pub write: Duration,
}

pub async fn prepare(user: &Caller) -> Result<()> {
    let create = Protocol::Http.create(target("configmaps", NAMESPACE, NAME), json!({}));
    user.connect().await?.succeed(&create).await.map(drop)
}

/// It runs on a thread of its own, so that the work of sending the flood is not timed.
pub async fn time(user: Caller, rounds: u16) -> Result<Latencies> {
    spawn_blocking(move || {
        Builder::new_current_thread().enable_all().build()?.block_on(time_rounds(&user, rounds))
    })
    .await?
}

async fn time_rounds(user: &Caller, rounds: u16) -> Result<Latencies> {
    let (connection, start) = (user.connect().await?, Instant::now() + WARM_UP);
    let time_at = async |round: u16, call: Call| {
        let due = start + INTERVAL * round.into();
        sleep_until(due).await;
        connection.succeed(&call).await.map(|_| due.elapsed())
    };
    let p99 = async |call: fn(Protocol, u16) -> Call| {
        let protocols = Protocol::BOTH.into_iter().cycle();
        let calls = (0..rounds).zip(protocols).map(|(round, protocol)| time_at(round, call(protocol, round)));
        let mut times = try_join_all(calls).await?;
        times.sort();
        anyhow::Ok(times[(times.len() * 99).div_ceil(100) - 1])
    };
    let (read, write) = tokio::try_join!(
        p99(|protocol, _| protocol.get(target("configmaps", NAMESPACE, NAME))),
        p99(|protocol, round| {
            protocol
                .merge(target("configmaps", NAMESPACE, NAME), &json!({"data": {"round": round.to_string()}}))
        }),
    )?;
    Ok(Latencies { read, write })
}
