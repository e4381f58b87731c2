//! One replica of a set of controllers: it keeps its cache current, stands for election, and leads.
//!
//! All planning happens on the manager's own task, between updates of the snapshot, so a plan sees
//! one revision and needs no lock. Dropping a running manager ends its term, which fences the writes
//! that it still had in flight.

mod debounce;
mod leadership;
mod options;

use std::{convert::Infallible, pin::pin};

use flyball_api::{ApiError, ErrorReason, Revision, proto};
use flyball_client::{Backoff, Client, is_worth_warning};
use futures::future::BoxFuture;
use tokio::time::sleep;
use tracing::{info, warn};

use self::leadership::Leadership;
pub(crate) use self::options::LeaseOptions;
pub use self::options::ManagerOptions;
use crate::{
    Clock, Controller, Informer, Interests, Recorder, election::Campaign, executor::Executor,
    metrics::GaugeShare, worker::WorkerFactory,
};

type OnReady<'a> = Box<dyn FnOnce() + Send + 'a>;

/// One replica of a set of controllers: it keeps its cache current, stands for election, and leads.
///
/// A [`Program`](crate::Program) makes one. Make it yourself to run controllers inside a program that has
/// its own `main`. Dropping a running manager ends its term, which fences the writes that it had in flight.
pub struct Manager {
    client: Client,
    candidacy: proto::Candidacy,
    clock: Clock,
    interests: Interests,
    factories: Vec<Box<dyn WorkerFactory>>,
}

impl Manager {
    /// The Lease's name is also the field manager of every write.
    pub fn new(client: Client, candidacy: proto::Candidacy, clock: Clock) -> Self {
        let mut interests = Interests::default();
        interests.progress();
        Self { client, candidacy, clock, interests, factories: Vec::new() }
    }

    /// Adds a controller. Each term starts with a fresh clone of it.
    pub fn add<C: Controller>(&mut self, controller: C) {
        self.add_factory(Box::new(controller));
    }

    pub(crate) fn add_factory(&mut self, factory: Box<dyn WorkerFactory>) {
        factory.add_interests(&mut self.interests);
        self.factories.push(factory);
    }

    /// Watches only one namespace, for the namespaced kinds of the controllers that have been added so far.
    pub(crate) fn restrict_to_namespace(&mut self, namespace: &str) {
        self.interests.restrict_to_namespace(namespace);
    }

    /// Runs until it is dropped. `ready` is called once the cache is full and the election entered.
    pub async fn run(self, ready: impl FnOnce() + Send) -> Infallible {
        self.run_boxed(Box::new(ready)).await
    }

    /// Boxed, so that the manager's async code is compiled once, here, and not in every crate that runs one.
    fn run_boxed(self, ready: OnReady<'_>) -> BoxFuture<'_, Infallible> {
        Box::pin(self.campaign_and_lead(ready))
    }

    async fn campaign_and_lead(mut self, ready: OnReady<'_>) -> Infallible {
        let mut leading = GaugeShare::of_leadership(&self.candidacy.lease);
        let mut informer = Informer::new(&self.client, self.interests.clone());
        informer.next().await;
        // A connection of its own, so that heartbeats never queue behind writes.
        let election_client = self.client.separate();
        let (mut ready, mut failures, mut revoked_term) = (Some(ready), 0_u32, None::<u64>);
        loop {
            let (candidacy, pause) = (self.candidacy.clone(), Backoff::RECONNECT.after(failures));
            let revoked = revoked_term.take();
            let election = async {
                if failures > 0 {
                    sleep(pause).await;
                }
                let mut campaign = Campaign::enter(&election_client, candidacy).await?;
                // A server also ends terms when it shuts down, but then it accepts no new campaign.
                if let Some(term) = revoked {
                    warn!(term, "deposed: the Lease expired, or was taken or deleted");
                }
                ready.take().into_iter().for_each(|ready| ready());
                Ok::<_, ApiError>((campaign.won().await?, campaign))
            };
            match while_watching(&mut informer, election).await {
                Ok((term, mut campaign)) => {
                    let number = term.revision;
                    info!(term = number, "leading");
                    leading.set(1);
                    let why = tokio::select! {
                        biased;
                        why = campaign.lost() => why,
                        why = self.lead(term, &mut informer) => why,
                    };
                    if can_follow_a_server_restart(&why) {
                        info!(%why, "no longer leading");
                    } else {
                        warn!(%why, "no longer leading");
                    }
                    leading.set(0);
                    (failures, revoked_term) = (1, (why.reason == ErrorReason::Deposed).then_some(number));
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

    /// Runs the controllers until the term is over or must be given up, and returns why.
    async fn lead(&mut self, term: proto::Term, informer: &mut Informer) -> ApiError {
        // Earlier terms cannot write after this one began, so from here on the snapshot shows all that they did.
        if let Err(why) = informer.catch_up(Revision(term.revision)).await {
            return why;
        }
        let options =
            proto::WriteOptions { field_manager: term.lease.clone(), term: Some(term), ..Default::default() };
        let recorder = Recorder::spawn(self.client.clone(), options.clone(), self.clock);
        let executor = Executor::new(self.client.clone(), options, recorder);
        let workers = self.factories.iter().map(|factory| factory.worker()).collect();
        Leadership::new(workers, self.interests.clone(), executor, self.clock).run(informer).await
    }
}

/// Whether a term can end like this in a healthy cluster, because its API server stops or restarts.
fn can_follow_a_server_restart(why: &ApiError) -> bool {
    use ErrorReason::{Deposed, Expired, ServiceUnavailable, Unreachable};
    matches!(why.reason, Deposed | Expired | ServiceUnavailable | Unreachable)
}

/// Keeps the informer's snapshot current until `future` is ready.
async fn while_watching<T>(informer: &mut Informer, future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        tokio::select! {
            biased;
            output = &mut future => return output,
            _ = informer.next() => {}
        }
    }
}
