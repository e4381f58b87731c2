//! `flyball/restart-on-config-change`: has the API server look at a workload whenever a ConfigMap or
//! Secret of its pods may have changed.
//!
//! This controller sees only metadata. It sends an empty patch. The server compares the data on every write to
//! such a workload, and turns the patch into a restart or into nothing. So an extra patch does no harm, and a
//! new leader sends one for each workload.

use std::{
    collections::{BTreeMap, BTreeSet},
    marker::PhantomData,
};

use flyball_api::{
    Meta, ObjectKey,
    kinds::{ConfigMap, Secret},
    references::SourceKind,
    rollouts::{CONFIG_DIGESTS, RESTART_ON_CONFIG_CHANGE, Restart, sources},
};
use flyball_control_loop::{
    Change, Context, Controller, Note, Outcome, Plan, Reason, Trigger, Watches, Write, after_seconds,
};
use jiff::Timestamp;
use serde_json::json;

use super::kinds::RolloutKind;

/// Long enough for the objects of one `kubectl apply` to share a rollout.
const DEBOUNCE_SECONDS: i64 = 1;

#[derive(Clone, Default)]
pub struct Restarts<K> {
    /// Each source with the workloads that restart for it.
    users: BTreeMap<(SourceKind, ObjectKey), BTreeSet<ObjectKey>>,
    debounced_until: BTreeMap<ObjectKey, Timestamp>,
    /// The causes of the restarts that have had no event yet.
    unreported: BTreeMap<ObjectKey, String>,
    kind: PhantomData<K>,
}

#[derive(Debug)]
enum Why {
    ConfigMayHaveChanged,
    MoreMayChange,
    Restarted(String),
}

impl Reason for Why {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        match (self, outcome) {
            (Self::Restarted(cause), _) => Some(Note::normal(
                "ConfigChanged",
                format_args!("The pods have a new template, because {cause}"),
            )),
            (Self::ConfigMayHaveChanged, Outcome::Refused(error)) => {
                Some(Note::warning("FailedRestart", format_args!("Cannot follow the configuration: {error}")))
            }
            _ => None,
        }
    }
}

impl<K: RolloutKind> Controller for Restarts<K> {
    const NAME: &'static str = K::RESTART_CONTROLLER;
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.on::<K>(|this, change, trigger| this.on_workload(&change, trigger));
        watches.on_metadata::<ConfigMap>(|this, change, trigger| {
            this.on_source(SourceKind::ConfigMap, change.new, trigger)
        });
        watches.on_metadata::<Secret>(|this, change, trigger| {
            this.on_source(SourceKind::Secret, change.new, trigger)
        });
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        let (until, unreported) = (self.debounced_until.remove(key), self.unreported.remove(key));
        let Some(workload) = cx.cluster.get::<K>(key).filter(|workload| restarts(*workload)) else {
            return Plan::idle();
        };
        let mut plan = Plan::about(workload);
        if let Some(cause) = unreported {
            plan.wait(Why::Restarted(cause));
        }
        if let Some(until) = until.filter(|until| cx.now < *until) {
            self.debounced_until.insert(key.clone(), until);
            plan.wake_at(until, Why::MoreMayChange);
            return plan;
        }
        let empty = Write::patch(K::resource(), workload.meta(), json!({})).at_any_revision();
        plan.with(empty, Why::ConfigMayHaveChanged)
    }
}

impl<K: RolloutKind> Restarts<K> {
    /// The digests name the sources. When they change the workload is checked again, since a source may have
    /// changed after the server read it and before this controller learned that it is used.
    fn on_workload(&mut self, change: &Change<K>, trigger: &mut Trigger<ObjectKey>) {
        let [old, new] = [change.old, change.new].map(|state| state.filter(|workload| restarts(*workload)));
        let followed = Change { old, new };
        if !followed.affects(|workload| workload.meta().annotation(CONFIG_DIGESTS)) {
            return;
        }
        let key = change.latest().meta().key();
        for source in old.into_iter().flat_map(source_keys) {
            if self.users.get_mut(&source).is_some_and(|users| users.remove(&key) && users.is_empty()) {
                self.users.remove(&source);
            }
        }
        for source in new.into_iter().flat_map(source_keys) {
            self.users.entry(source).or_default().insert(key.clone());
        }
        if let Some((old, new)) = old.zip(new)
            && let Some(restart) = Restart::of(new.pod_template())
            && restart.generation > old.meta().generation
            && Restart::of(old.pod_template()) != Some(restart)
        {
            self.unreported.insert(key.clone(), restart.cause.into());
        }
        trigger.queue(key);
    }

    fn on_source(&mut self, kind: SourceKind, source: Option<&Meta>, trigger: &mut Trigger<ObjectKey>) {
        for user in source.and_then(|source| self.users.get(&(kind, source.key()))).into_iter().flatten() {
            self.debounced_until.entry(user.clone()).or_insert(after_seconds(trigger.now, DEBOUNCE_SECONDS));
            trigger.queue(user.clone());
        }
    }
}

fn restarts(workload: &impl RolloutKind) -> bool {
    workload.asks_for(RESTART_ON_CONFIG_CHANGE) && !workload.meta().is_deleting()
}

fn source_keys<K: RolloutKind>(workload: &K) -> Vec<(SourceKind, ObjectKey)> {
    let key = workload.meta().key();
    sources(workload.pod_template())
        .into_keys()
        .map(|source| (source.kind, key.sibling(source.name)))
        .collect()
}
