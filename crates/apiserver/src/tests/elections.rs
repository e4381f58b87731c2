use futures::StreamExt;
use futures::channel::mpsc;
use futures::stream::BoxStream;

use super::*;

const LEASE: &str = "leases.coordination.k8s.io kube-system/boss";

struct Candidate {
    heartbeats: mpsc::UnboundedSender<()>,
    terms: BoxStream<'static, Term>,
}

impl Candidate {
    /// With a lease of 15 seconds.
    async fn enter(cluster: &Cluster, identity: &str) -> Self {
        let candidacy =
            Candidacy { lease: cluster.target(LEASE).key, identity: identity.into(), duration_seconds: 15 };
        let (heartbeats, heard) = mpsc::unbounded();
        Self { heartbeats, terms: cluster.api.campaign(&user(), candidacy, heard.boxed()).await.unwrap() }
    }

    /// The cluster, written to under the term that this candidate is about to win.
    async fn leading(&mut self, cluster: &Cluster) -> Cluster {
        let term = soon(self.terms.next()).await.unwrap().unwrap();
        cluster.using(|options| options.term = Some(term))
    }

    async fn is_still_waiting(&mut self) -> bool {
        futures::poll!(self.terms.next()).is_pending()
    }
}

async fn live_for(seconds: u64, candidates: &[&Candidate]) {
    for _ in 0..seconds {
        candidates.iter().for_each(|candidate| candidate.heartbeats.unbounded_send(()).unwrap());
        pass(1).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_leader_keeps_its_term_and_a_standby_wins_the_instant_it_goes() {
    let cluster = Cluster::start().await;
    let mut first = Candidate::enter(&cluster, "first").await;
    let old = first.leading(&cluster).await;
    let mut second = Candidate::enter(&cluster, "second").await;
    live_for(60, &[&first, &second]).await;
    assert!(second.is_still_waiting().await);
    old.create("configmaps a", json!({})).await.unwrap();
    let lease = cluster.get(LEASE).await.unwrap();
    assert_eq!(lease["spec"]["holderIdentity"], "first");
    assert!(text(&lease["spec"]["renewTime"]).starts_with("2030-01-01T00:00:59."));

    drop(first);
    let new = second.leading(&cluster).await;
    assert_eq!(cluster.get(LEASE).await.unwrap()["spec"]["leaseTransitions"], 1);
    new.create("configmaps b", json!({})).await.unwrap();
    let refusals = [
        refusal(old.create("configmaps c", json!({})).await),
        refusal(old.patch("configmaps a", json!({})).await),
        refusal(old.delete("configmaps a").await),
    ];
    assert_eq!(refusals, [ErrorReason::Deposed; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_frozen_leader_is_replaced_and_commits_nothing() {
    let cluster = Cluster::start().await;
    let mut frozen = Candidate::enter(&cluster, "frozen").await;
    let old = frozen.leading(&cluster).await;
    let mut standby = Candidate::enter(&cluster, "standby").await;
    live_for(14, &[&standby]).await;
    assert!(standby.is_still_waiting().await);
    live_for(1, &[&standby]).await;
    standby.leading(&cluster).await;
    assert_eq!(frozen.terms.next().await, None);
    assert_eq!(refusal(old.create("configmaps a", json!({})).await), ErrorReason::Deposed);
}

#[tokio::test(start_paused = true)]
async fn a_silent_standby_is_skipped() {
    let cluster = Cluster::start().await;
    let mut leader = Candidate::enter(&cluster, "leader").await;
    leader.leading(&cluster).await;
    let mut silent = Candidate::enter(&cluster, "silent").await;
    live_for(10, &[&leader]).await;
    drop(leader);
    assert_eq!(silent.terms.next().await, None);
    assert_eq!(cluster.get(LEASE).await.unwrap()["spec"]["holderIdentity"], Value::Null);
}

#[tokio::test(start_paused = true)]
async fn a_holders_clock_has_no_effect() {
    for renewed in ["2029-12-31T23:00:00.000000Z", "2030-01-01T01:00:00.000000Z"] {
        let cluster = Cluster::start().await;
        let spec = json!({"holderIdentity": "elsewhere", "leaseDurationSeconds": 20, "renewTime": renewed});
        cluster.create(LEASE, json!({"spec": spec})).await.unwrap();
        let mut standby = Candidate::enter(&cluster, "standby").await;
        live_for(19, &[&standby]).await;
        assert!(standby.is_still_waiting().await);
        live_for(1, &[&standby]).await;
        standby.leading(&cluster).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_lease_handed_to_somebody_else_ends_the_term() {
    let cluster = Cluster::start().await;
    let mut leader = Candidate::enter(&cluster, "leader").await;
    let old = leader.leading(&cluster).await;
    cluster.patch(LEASE, json!({"spec": {"holderIdentity": "usurper"}})).await.unwrap();
    assert_eq!(soon(leader.terms.next()).await, Some(None));
    assert_eq!(refusal(old.create("configmaps a", json!({})).await), ErrorReason::Deposed);
    assert_eq!(cluster.get(LEASE).await.unwrap()["spec"]["holderIdentity"], "usurper");
}

#[tokio::test(start_paused = true)]
async fn a_restart_releases_the_terms_of_that_server_only() {
    let cluster = Cluster::start().await;
    let mut leader = Candidate::enter(&cluster, "leader").await;
    let options = leader.leading(&cluster).await.options;
    let other = cluster.after_crash(Config { server_name: "other".into(), ..config() }).await;
    Cluster { options: options.clone(), ..other }.create("configmaps a", json!({})).await.unwrap();

    let same = cluster.after_crash(config()).await;
    let old = Cluster { options, ..same.clone() };
    assert_eq!(refusal(old.create("configmaps a", json!({})).await), ErrorReason::Deposed);
    Candidate::enter(&same, "next").await.leading(&same).await;
}

#[tokio::test(start_paused = true)]
async fn a_campaign_that_could_never_be_won_is_refused() {
    let cluster = Cluster::start().await;
    for (namespace, name, duration_seconds, reason) in [
        ("absent", "boss", 15, ErrorReason::NotFound),
        ("default", "Not A Name", 15, ErrorReason::Invalid),
        ("default", "boss", 0, ErrorReason::BadRequest),
        ("default", "boss", u32::MAX, ErrorReason::BadRequest),
    ] {
        let candidacy =
            Candidacy { lease: ObjectKey::new(namespace, name), identity: "me".into(), duration_seconds };
        let campaign = cluster.api.campaign(&user(), candidacy, futures::stream::pending().boxed()).await;
        assert_eq!(refusal(campaign.map(drop)), reason);
    }
}
