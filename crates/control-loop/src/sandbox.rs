//! Runs controllers in a test: their real handlers, queue and executor, on a clock that the test
//! moves, against a small stand-in for the API server that neither defaults nor validates.

mod objects;
#[cfg(test)]
mod tests;

use std::{cell::RefCell, future, pin::pin, thread, time::Duration};

use flyball_api::{ApiError, ErrorReason, Kind, ObjectKey};
use futures::FutureExt;
use jiff::Timestamp;
use serde_json::Value;

use self::objects::Objects;
use crate::{
    AnyChange, Controller, Interests, Snapshot, Write,
    effect::Effect,
    executor,
    worker::{AnyWorker, Inputs, PlanResult, WorkerFactory},
};

/// More plans than this without the clock moving are taken for a controller that never settles.
const MAX_PLANS: usize = 10_000;

type Admission = Box<dyn FnMut(&mut Write) -> Result<(), ApiError>>;

/// Runs controllers in a test, with no cluster: their real handlers, queue and executor, on a clock that
/// the test moves. The stand-in for the API server neither defaults nor validates. Effects are really made.
///
/// ```
/// # use flyball_control_loop::{kinds::*, *};
/// # #[derive(Clone)] struct Accounts;
/// # impl Controller for Accounts {
/// #     const NAME: &'static str = "accounts";
/// #     type Key = ObjectKey;
/// #     fn watches(watches: &mut Watches<Self>) {
/// #         watches.plans::<ServiceAccount>();
/// #         watches.owns::<ServiceAccount, ConfigMap>();
/// #     }
/// #     fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
/// #         let Some(account) = cx.cluster.get::<ServiceAccount>(key) else { return Plan::idle() };
/// #         let mut plan = Plan::about(account);
/// #         _ = plan.own::<ConfigMap>(cx.cluster, account, &key.name, json!({"data": {"mode": "on"}}));
/// #         plan
/// #     }
/// # }
/// let mut sandbox = Sandbox::new(Accounts);
/// sandbox.put::<ServiceAccount>("robot", json!({}));
/// assert_eq!(sandbox.settle(), "create ConfigMap robot: Missing");
/// sandbox.put::<ConfigMap>("robot", json!({"data": {"mode": "off"}}));
/// assert_eq!(sandbox.settle(), "patch ConfigMap robot: Drifted");
/// sandbox.converge();
/// ```
///
/// The clock starts at the Unix epoch. Objects are named as `name`, which for a namespaced kind is
/// in `default`, or as `namespace/name`. Its methods panic where a test has gone wrong.
#[derive(Default)]
pub struct Sandbox {
    objects: Objects,
    factories: Vec<Box<dyn WorkerFactory>>,
    workers: Vec<Box<dyn AnyWorker>>,
    interests: Interests,
    cluster: Snapshot,
    admission: Option<Admission>,
    events: Vec<String>,
    now: Timestamp,
    term_start: Timestamp,
}

impl Sandbox {
    /// An empty cluster with one controller.
    pub fn new(controller: impl Controller) -> Self {
        Self::default().and(controller)
    }

    /// Adds a controller, before any object is put in.
    pub fn and(mut self, controller: impl Controller) -> Self {
        controller.add_interests(&mut self.interests);
        self.factories.push(Box::new(controller));
        self.restart();
        self
    }

    /// Creates a `K` from its JSON, or merges the JSON into the `K` of that name. Returns its uid.
    pub fn put<K: Kind>(&mut self, name: &str, json: Value) -> String {
        let uid = self.objects.put(K::resource(), key::<K>(name), &json, self.now);
        self.deliver();
        uid
    }

    /// Answers a [`Query::Path`](crate::Query::Path) for exactly this path and query.
    pub fn serve(&mut self, path: &str, json: Value) {
        self.objects.documents.insert(path.into(), json);
    }

    /// Deletes as a user would: finalizers hold the object, and so does a pod's node.
    pub fn delete<K: Kind>(&mut self, name: &str) {
        self.objects.send(Write::delete(&self.get::<K>(name)), self.now).expect("the object was just read");
        self.deliver();
    }

    /// Takes an object away, whatever holds it.
    pub fn remove<K: Kind>(&mut self, name: &str) {
        self.objects.remove(&K::resource().id, &key::<K>(name));
        self.deliver();
    }

    /// The object, if it exists.
    pub fn find<K: Kind>(&self, name: &str) -> Option<K> {
        self.objects.get(&K::resource().id, &key::<K>(name)).map(decode)
    }

    /// The object, which must exist.
    pub fn get<K: Kind>(&self, name: &str) -> K {
        self.find(name).unwrap_or_else(|| panic!("there is no {} {name}", K::resource().kind))
    }

    /// The objects of every namespace.
    pub fn list<K: Kind>(&self) -> Vec<K> {
        self.objects.list(&K::resource().id).map(decode).collect()
    }

    /// Lets `admit` alter or refuse every later write of a controller.
    pub fn admit(&mut self, admit: impl FnMut(&mut Write) -> Result<(), ApiError> + 'static) {
        self.admission = Some(Box::new(admit));
    }

    /// Refuses every later write for which `refuses` holds.
    pub fn forbid(&mut self, refuses: impl Fn(&Write) -> bool + 'static) {
        self.admit(move |write| {
            if refuses(write) { Err(ApiError::new(ErrorReason::Forbidden, "forbidden")) } else { Ok(()) }
        });
    }

    /// The time that planners are told.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// Moves the clock on. Nothing is planned until the next [`step`](Self::step).
    pub fn advance(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
    }

    /// Sets the clock, forwards or back. As in a cluster, that starts a new term.
    pub fn set_clock(&mut self, now: Timestamp) {
        self.now = now;
        self.restart();
    }

    /// Starts a new term: the controllers forget all, and plan everything again.
    pub fn restart(&mut self) {
        self.workers = self.factories.iter().map(|factory| factory.worker()).collect();
        self.term_start = self.now;
        self.observe(&self.cluster.additions());
    }

    /// Makes and performs the next plan that is due, and returns it as text.
    pub fn step(&mut self) -> Option<String> {
        self.observe(&[]);
        let inputs = inputs(&self.cluster, self.now, self.term_start);
        let mut workers = self.workers.iter_mut().enumerate();
        let planned = workers.find_map(|(position, worker)| Some((position, worker.plan_next(inputs)?)));
        propagate_panics(&mut self.workers);
        let (position, (id, plan)) = planned?;
        let text = plan.to_string();
        if let Some(query) = plan.query {
            self.workers[position].finish(
                id,
                PlanResult::answered(self.objects.answer(&query), query),
                inputs,
            );
            return Some(text);
        }

        let (server, events) =
            (RefCell::new((&mut self.objects, &mut self.admission)), RefCell::new(&mut self.events));
        let send = |mut write: Write| {
            let (objects, admission) = &mut *server.borrow_mut();
            let admitted = admission.as_mut().map_or(Ok(()), |admit| admit(&mut write));
            future::ready(admitted.and_then(|()| objects.send(write, inputs.now)))
        };
        let performed = executor::perform(
            plan,
            send,
            |effect| future::ready(call(effect)),
            |subject, note| {
                events.borrow_mut().push(format!("{} {}: {}", subject.key.name, note.reason, note.message));
            },
        );
        let result = complete(performed);
        self.workers[position].finish(id, result, inputs);
        self.deliver();
        Some(text)
    }

    /// Steps until nothing is due. Returns the plans one after another, without the idle ones and
    /// without a plan that repeats the one before.
    pub fn settle(&mut self) -> String {
        let mut plans: Vec<_> = std::iter::from_fn(|| self.step()).take(MAX_PLANS).collect();
        assert!(plans.len() < MAX_PLANS, "the controllers never settle: {}", plans[MAX_PLANS - 1]);
        plans.retain(|plan| plan != "idle");
        plans.dedup();
        if plans.is_empty() { "idle".into() } else { plans.join("\n") }
    }

    /// Settles, and checks that a new leader would find nothing to write.
    pub fn converge(&mut self) {
        self.settle();
        let revision = self.objects.writes_seen();
        self.restart();
        let plans = self.settle();
        assert_eq!(self.objects.writes_seen(), revision, "planning again wrote:\n{plans}");
    }

    /// The events since the last call, each as `subject Reason: message`.
    pub fn events(&mut self) -> Vec<String> {
        std::mem::take(&mut self.events)
    }

    fn deliver(&mut self) {
        let mut changes = Vec::new();
        for (resource, object) in self.objects.take_changes() {
            if self.interests.covers(&resource) {
                let state =
                    (!object.json.is_empty()).then(|| self.interests.decode(&resource, &object)).flatten();
                changes.extend(self.cluster.set(resource, object.key(), state));
            }
        }
        (self.cluster.revision, self.cluster.served) = (self.objects.revision(), self.objects.served());
        self.observe(&changes);
    }

    fn observe(&mut self, changes: &[AnyChange]) {
        let inputs = inputs(&self.cluster, self.now, self.term_start);
        self.workers.iter_mut().for_each(|worker| worker.observe(changes, inputs));
        propagate_panics(&mut self.workers);
    }
}

/// A worker catches its controller's panics, but in a test they must fail the test.
fn propagate_panics(workers: &mut [Box<dyn AnyWorker>]) {
    for worker in workers {
        if let Some(why) = worker.take_panic() {
            panic!("{} panicked: {why}", worker.name());
        }
    }
}

/// On a thread and a runtime of its own, since the test may or may not be in one.
fn call(effect: Effect) -> Result<Option<Write>, ApiError> {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.map_err(ApiError::internal)?.block_on(effect.run())
    };
    thread::spawn(run).join().expect("an effect's panic is caught")
}

/// No future in a sandbox waits, but `FuturesUnordered` yields when many are ready at once.
fn complete<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        if let Some(output) = future.as_mut().now_or_never() {
            return output;
        }
    }
}

fn inputs(cluster: &Snapshot, now: Timestamp, term_start: Timestamp) -> Inputs<'_> {
    Inputs { cluster, now, uptime: now.duration_since(term_start).unsigned_abs() }
}

fn key<K: Kind>(name: &str) -> ObjectKey {
    let default_namespace = if K::resource().is_namespaced() { "default" } else { "" };
    let (namespace, name) = name.split_once('/').unwrap_or((default_namespace, name));
    ObjectKey::new(namespace, name)
}

fn decode<K: Kind>(json: &Value) -> K {
    K::decode(&json.to_string()).unwrap_or_else(|error| panic!("not a {}: {error}", K::resource().kind))
}
