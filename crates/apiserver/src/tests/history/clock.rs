//! The history of a server whose clock is wrong for a while.

use jiff::SignedDuration;

use super::*;

const DAY: u64 = 24 * 3600;

/// Configurations whose clocks agree, but for the days that each is given.
fn clocks() -> impl Fn(i64) -> Config {
    let right = config().clock;
    move |days| {
        let right = right.clone();
        Config { clock: Arc::new(move || right() + SignedDuration::from_hours(24 * days)), ..config() }
    }
}

#[tokio::test(start_paused = true)]
async fn a_wrong_clock_destroys_no_record_and_confuses_nothing_afterwards() {
    for days in [400, -400] {
        let off_by = clocks();
        let first = Cluster::with(off_by(0)).await;
        first.create("configmaps a", data(1)).await.unwrap();
        first.patch("configmaps a", data(2)).await.unwrap();
        let early = first.records();

        let wrong = first.after_crash(off_by(days)).await;
        pass(5 * 3600).await;
        wrong.patch("configmaps a", data(3)).await.unwrap();
        assert_eq!(wrong.records().len(), 3);

        let right = wrong.after_crash(off_by(0)).await;
        pass(600).await;
        let since = |since_seconds| {
            let request = HistoryRequest { since_seconds, ..Default::default() };
            right.api.history(&user(), &request).unwrap().records.len()
        };
        assert_eq!([60, 3600, DAY].map(since), [0, 1, 3], "{days}");
        assert_eq!(right.records()[..2], early);
        right.undo("configmaps a").await.unwrap();
        assert_eq!(right.get("configmaps a").await.unwrap()["data"]["key"], "2");
    }
}

#[tokio::test(start_paused = true)]
async fn a_record_from_the_future_expires_as_any_other_across_restarts() {
    let off_by = clocks();
    let mut cluster = Cluster::with(off_by(400)).await;
    cluster.create("configmaps a", data(1)).await.unwrap();
    for day in 1..=8 {
        cluster.api.shut_down();
        cluster = cluster.after_crash(off_by(0)).await;
        pass(DAY + 1).await;
        let is_kept = day <= 7;
        assert_eq!(
            (!cluster.records().is_empty(), cluster.history_bytes().await > 0),
            (is_kept, is_kept),
            "{day}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_empty_history_writes_nothing_as_time_passes() {
    let cluster = Cluster::start().await;
    pass(60).await;
    let revision = cluster.api.cache().revision();
    pass(DAY).await;
    assert_eq!(cluster.api.cache().revision(), revision);
}
