//! One replica of a set of controllers: it keeps a warm cache, stands for election, and leads.
//!
//! All planning happens on the manager's own task, between updates of the snapshot, so a plan sees
//! one revision and needs no lock. Dropping a running manager ends its term, which fences whatever
//! it still had in flight.

mod rest;

use std::{future, path::PathBuf, pin::pin, time::Duration};

use flyball_api::{ApiError, proto};
use flyball_client::{Backoff, Client, is_worth_warning};
use futures::FutureExt;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};
use tracing::{info, warn};

use crate::{
    AnyChange, Clock, Controller, Informer, Interests, Note, Recorder, Snapshot,
    election::Campaign,
    executor::{Executor, ends_term},
    metrics::{Meters, Share},
    stored_times::JumpDetector,
    worker::{Moment, Performance, Ticket, Work, Worker},
};

/// For each controller, before the manager turns to the watch again.
const PLANS_PER_TURN: usize = 64;
/// Updates that have arrived are taken before planning, so that one plan answers many changes.
const UPDATES_PER_TURN: usize = 256;

/// The flags of Flyball's own elected daemons.
#[doc(hidden)]
#[derive(Clone, Debug, clap::Args)]
pub struct ManagerOptions {
    /// The API server's address, and this daemon's credentials
    #[arg(long, env = "FLYBALL_KUBECONFIG", value_name = "FILE")]
    pub kubeconfig: PathBuf,

    /// This replica's name, shown as the holder of the Lease
    #[arg(long, env = "FLYBALL_IDENTITY", value_name = "NAME")]
    pub identity: String,

    #[command(flatten)]
    lease: LeaseOptions,
}

#[derive(Clone, Debug, clap::Args)]
pub(crate) struct LeaseOptions {
    /// How long a frozen leader keeps the Lease. One that has died loses it at once
    #[arg(long, env = "FLYBALL_LEASE_SECONDS", default_value_t = 15, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=3600))]
    pub lease_seconds: u32,
}

impl ManagerOptions {
    pub fn candidacy(&self, namespace: &str, lease: &str) -> proto::Candidacy {
        proto::Candidacy {
            namespace: namespace.into(),
            lease: lease.into(),
            identity: self.identity.clone(),
            duration_seconds: self.lease.lease_seconds,
        }
    }
}

/// One replica of a set of controllers: it keeps a warm cache, stands for election, and leads.
///
/// A [`Program`](crate::Program) makes one. Make it yourself to run controllers inside a program that has
/// its own `main`. Dropping a running manager ends its term, which fences whatever it had in flight.
pub struct Manager {
    client: Client,
    candidacy: proto::Candidacy,
    clock: Clock,
    interests: Interests,
    hires: Vec<Box<dyn FnMut() -> Box<dyn Work> + Send>>,
}

impl Manager {
    /// The Lease's name is also the field manager of every write.
    pub fn new(client: Client, candidacy: proto::Candidacy, clock: Clock) -> Self {
        let mut interests = Interests::default();
        interests.progress();
        Self { client, candidacy, clock, interests, hires: Vec::new() }
    }

    /// Adds a controller, which is cloned afresh for each term.
    pub fn add<C: Controller>(&mut self, controller: C) {
        Worker::new(controller.clone(), &mut self.interests);
        self.hires
            .push(Box::new(move || Box::new(Worker::new(controller.clone(), &mut Interests::default()))));
    }

    /// Narrows the watch of the namespaced kinds that the controllers have named so far.
    pub(crate) fn confine_to(&mut self, namespace: &str) {
        self.interests.confine_to(namespace);
    }

    /// Runs until it is dropped. `ready` is called once the cache is full and the election entered.
    pub async fn run(mut self, ready: impl FnOnce() + Send) -> std::convert::Infallible {
        let mut leading = Share::of_leadership(&self.candidacy.lease);
        let mut informer = Informer::new(&self.client, self.interests.clone());
        informer.next().await;
        let (ballot_box, mut ready, mut failures) = (self.client.separate(), Some(ready), 0_u32);
        loop {
            let (candidacy, pause) = (self.candidacy.clone(), Backoff::RECONNECT.after(failures));
            let election = async {
                if failures > 0 {
                    sleep(pause).await;
                }
                let mut campaign = Campaign::enter(&ballot_box, candidacy).await?;
                ready.take().into_iter().for_each(|ready| ready());
                Ok::<_, ApiError>((campaign.won().await?, campaign))
            };
            match keeping_warm(&mut informer, election).await {
                Ok((term, mut campaign)) => {
                    info!(term = term.revision, "leading");
                    leading.set(1);
                    let why = tokio::select! {
                        biased;
                        why = campaign.lost() => why,
                        why = self.lead(term, &mut informer) => why,
                    };
                    info!(%why, "no longer leading");
                    leading.set(0);
                    failures = 1;
                }
                Err(error) => {
                    failures = failures.saturating_add(1);
                    if is_worth_warning(&error, failures) {
                        warn!(%error, failures, "cannot stand for election");
                    }
                }
            }
        }
    }

    /// Waits until the snapshot holds every write that an earlier term could make.
    async fn reach(&mut self, term: &proto::Term, informer: &mut Informer) -> Result<(), ApiError> {
        while informer.snapshot().revision().0 < term.revision {
            informer.next().await;
        }
        // A higher revision could be from before the store was put back. The server then refuses to resume there.
        let resume_after = informer.snapshot().revision().0;
        if resume_after > term.revision {
            self.client.watch(proto::WatchRequest { resume_after, ..self.interests.request() }).await?;
        }
        Ok(())
    }

    /// Plans and performs until a write shows that the term is over, or must be.
    async fn lead(&mut self, term: proto::Term, informer: &mut Informer) -> ApiError {
        if let Err(why) = self.reach(&term, informer).await {
            return why;
        }
        let options =
            proto::WriteOptions { field_manager: term.lease.clone(), term: Some(term), ..Default::default() };
        let recorder = Recorder::spawn(self.client.clone(), options.clone(), self.clock);
        let workers: Vec<_> = self.hires.iter_mut().map(|hire| hire()).collect();
        let mut office = Office {
            meters: workers.iter().map(|worker| Meters::new(worker.name())).collect(),
            workers,
            interests: self.interests.clone(),
            executor: Executor::new(self.client.clone(), options, recorder),
            performing: JoinSet::new(),
            clock: self.clock,
            since: Instant::now(),
            jumps: JumpDetector::new(self.clock.now()),
        };
        office.observe(&informer.snapshot().changes_since(&Snapshot::default()), informer.snapshot());
        loop {
            if let Err(why) = office.turn(informer).await {
                return why;
            }
        }
    }
}

async fn keeping_warm<T>(informer: &mut Informer, wait: impl Future<Output = T>) -> T {
    let mut wait = pin!(wait);
    loop {
        tokio::select! {
            biased;
            outcome = &mut wait => return outcome,
            _ = informer.next() => {}
        }
    }
}

/// All that lasts for one term.
struct Office {
    workers: Vec<Box<dyn Work>>,
    /// One for each worker.
    meters: Vec<Meters>,
    interests: Interests,
    executor: Executor,
    performing: JoinSet<(Errand, Performance)>,
    clock: Clock,
    since: Instant,
    jumps: JumpDetector,
}

/// A plan that is under way.
struct Errand {
    /// The position of its worker.
    worker: usize,
    ticket: Ticket,
    began: Instant,
    rests_until: Duration,
}

impl Office {
    async fn turn(&mut self, informer: &mut Informer) -> Result<(), ApiError> {
        // Every wake-up, and every time that a controller remembers, went by the clock as it was.
        if let Some(jump) = self.jumps.jump(self.clock.now(), self.since.elapsed()) {
            return Err(ApiError::internal(format_args!("the clock has jumped by {} s", jump.as_secs())));
        }
        self.plan(informer.snapshot());
        let due = self.workers.iter().filter_map(|worker| worker.next_due()).min();
        let mut performed = None;
        tokio::select! {
            biased;
            Some(joined) = self.performing.join_next() => performed = Some(joined),
            changes = informer.next() => self.observe(&changes, informer.snapshot()),
            () = until(self.since, due) => {}
        }
        for _ in 0..UPDATES_PER_TURN {
            let Some(changes) = informer.next().now_or_never() else { break };
            self.observe(&changes, informer.snapshot());
        }
        while let Some(joined) = performed.take().or_else(|| self.performing.try_join_next()) {
            let (errand, performance) = joined.map_err(ApiError::internal)?;
            if let Some(failure) = performance.failure.as_ref().filter(|failure| ends_term(&failure.error)) {
                return Err(failure.error.clone());
            }
            self.finish(errand, performance, self.moment(informer.snapshot()));
        }
        self.observe(&[], informer.snapshot());
        Ok(())
    }

    fn observe(&mut self, changes: &[AnyChange], cluster: &Snapshot) {
        let moment = self.moment(cluster);
        self.workers.iter_mut().for_each(|worker| worker.observe(changes, moment));
        for subject in changes.iter().filter_map(|change| self.interests.unreadable(change)) {
            let message = "A controller cannot read this object as its type, and leaves it alone";
            self.executor.recorder.record("informer", &subject, Note::warning("Unreadable", message));
        }
    }

    fn plan(&mut self, cluster: &Snapshot) {
        let moment = self.moment(cluster);
        let mut performances = Vec::new();
        for worker in 0..self.workers.len() {
            for _ in 0..PLANS_PER_TURN {
                let (began, listed) = (Instant::now(), cluster.listed());
                let Some((ticket, plan)) = self.workers[worker].plan_next(moment) else { break };
                let rests_until = moment.uptime + rest::after(&plan, cluster.listed().wrapping_sub(listed));
                let errand = Errand { worker, ticket, began, rests_until };
                if plan.is_inert() {
                    self.finish(errand, Performance::default(), moment);
                } else {
                    let (executor, source) = (self.executor.clone(), self.workers[worker].name());
                    performances.push(async move { (errand, executor.perform(plan, source).await) });
                }
            }
            self.meters[worker].queue_depth.set(self.workers[worker].queue_depth());
        }
        // Begun together, their writes travel together.
        self.performing.extend(performances);
    }

    fn finish(&mut self, errand: Errand, performance: Performance, moment: Moment) {
        let Errand { worker, ticket, began, rests_until } = errand;
        let (meters, worker) = (&self.meters[worker], &mut self.workers[worker]);
        meters.time(began.elapsed());
        match &performance.failure {
            Some(failure) if failure.error.is_stale_view() => _ = meters.conflicts.inc(),
            failure if failure.is_some() || worker.has_panicked(ticket) => _ = meters.errors.inc(),
            _ => {}
        }
        worker.finish(ticket, Performance { rests_until, ..performance }, moment);
    }

    fn moment<'a>(&self, cluster: &'a Snapshot) -> Moment<'a> {
        Moment { cluster, now: self.clock.now(), uptime: self.since.elapsed() }
    }
}

async fn until(since: Instant, uptime: Option<Duration>) {
    match uptime {
        Some(uptime) if uptime <= since.elapsed() => tokio::task::yield_now().await,
        Some(uptime) => sleep_until(since + uptime).await,
        None => future::pending().await,
    }
}
