//! Follows the APIServices, and keeps the table and their `Available` conditions true.

use std::{collections::BTreeMap, mem, sync::Arc, time::Duration};

use flyball_api::{ApiError, FieldSelector, ObjectKey, Selector, SmolStr, kinds::EndpointSlice};
use futures::{
    FutureExt, StreamExt,
    future::{AbortHandle, abortable},
    stream::FuturesUnordered,
};
use serde_json::{Value, json};
use smol_str::format_smolstr;
use tokio::time::sleep;

use super::{Aggregator, Available, Extension, Unavailable, namespaces::DeletedNamespaces, probe::Probe};
use crate::{
    Change, ChangeKind, Detail, Progress, Selection, Target, WatchStart,
    clock::Clock,
    json::{set_condition, text},
    pki::FrontProxy,
    registry::{API_SERVICES, ENDPOINT_SLICES, NAMESPACES, SERVICES},
    retry,
    write::{Intent, Writer},
};

/// A server is also checked whenever its Service or its endpoints change.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// After a first failure, as when the server is still starting. It doubles up to [`CHECK_INTERVAL`].
const FIRST_RETRY_INTERVAL: Duration = Duration::from_millis(500);

pub struct Monitor<'a> {
    pub aggregator: &'a Aggregator,
    pub writer: &'a Arc<Writer>,
    pub clock: &'a Clock,
    pub front_proxy: &'a FrontProxy,
}

/// One state of an APIService's spec.
#[derive(Clone, PartialEq)]
struct Registration {
    key: ObjectKey,
    uid: String,
    api_version: SmolStr,
    spec: Value,
}

/// The work for one APIService. `deleted` outlives a change of its spec.
struct Follower {
    registration: Registration,
    deleted: Arc<DeletedNamespaces>,
    task: AbortHandle,
}

impl Monitor<'_> {
    /// Every follower is polled by this one task, so one that has been aborted can no longer change the table.
    pub async fn run(&self) -> Result<(), ApiError> {
        let (cache, selections) = (self.writer.cache(), [API_SERVICES, NAMESPACES].map(Selection::all));
        let mut changes = cache.watch(selections.into(), WatchStart::Now, Progress::Never).await?;
        let (mut followers, mut tasks) = (BTreeMap::<SmolStr, Follower>::new(), FuturesUnordered::new());
        loop {
            let mut earlier = mem::take(&mut followers);
            for object in cache.select(&Selection::all(API_SERVICES)) {
                let registration = Registration::of(object.to_value(Detail::WithoutManagedFields));
                let follower = match earlier.remove(&registration.api_version) {
                    Some(same) if same.registration == registration => same,
                    replaced => {
                        let deleted =
                            replaced.inspect(|it| it.task.abort()).map(|it| it.deleted).unwrap_or_default();
                        let (own, shared) = (registration.clone(), deleted.clone());
                        let (work, task) = abortable(async move {
                            retry::until_ok("check an aggregated server", || self.follow(&own, &shared))
                                .await;
                        });
                        tasks.push(work);
                        Follower { registration, deleted, task }
                    }
                };
                followers.insert(follower.registration.api_version.clone(), follower);
            }
            earlier.values().for_each(|gone| gone.task.abort());
            let known = self.aggregator.extensions();
            known
                .keys()
                .filter(|it| !followers.contains_key(*it))
                .for_each(|gone| self.aggregator.set(gone, None));

            let batch = loop {
                tokio::select! {
                    batch = changes.next() => break batch,
                    Some(_) = tasks.next() => {}
                }
            };
            let Some(batch) = batch.transpose()? else { return Ok(()) };
            for Change { object, kind, .. } in batch.changes {
                if object.served().resource().id == NAMESPACES
                    && (kind == ChangeKind::Deleted || object.is_deleting())
                {
                    followers.values().for_each(|follower| follower.deleted.add(&object.key().name));
                }
            }
        }
    }

    async fn follow(&self, registration: &Registration, deleted: &DeletedNamespaces) -> Result<(), ApiError> {
        let Registration { api_version, spec, .. } = registration;
        let cache = self.writer.cache();
        if !spec["service"].is_object() {
            self.aggregator.set(api_version, None);
            return self.report(registration, Ok(("Local", "Local APIServices are always available"))).await;
        }
        if cache.registry().is_builtin(api_version) {
            let message = format!("the API server serves {api_version} itself");
            return self.report(registration, Err(&Unavailable { reason: "BuiltIn", message })).await;
        }
        if self.aggregator.get(api_version).is_none() {
            let unchecked = Unavailable { reason: "Unchecked", message: "it has yet to be checked".into() };
            self.aggregator.set(api_version, Some(registration.extension(Err(unchecked))));
        }

        let service = ObjectKey::new(text(&spec["service"]["namespace"]), text(&spec["service"]["name"]));
        let mut changes = cache.watch(selections_of(&service), WatchStart::Now, Progress::Never).await?;
        let mut probe =
            Probe { cache, front_proxy: self.front_proxy, api_version, spec, service, last: None };
        let mut retry_interval = FIRST_RETRY_INTERVAL;
        loop {
            self.aggregator.set(api_version, Some(registration.extension(probe.check().await)));
            let Some(extension) = self.aggregator.get(api_version) else { return Ok(()) };
            self.report(registration, extension.state.as_ref().map(|_| ("Passed", "all checks passed")))
                .await?;
            let serve_until_failure = async {
                let Ok(server) = &extension.state else { return };
                while deleted.clear(cache, server, api_version).await {
                    deleted.added.notified().await;
                }
            };
            let interval = retry_interval;
            retry_interval = tokio::select! {
                () = serve_until_failure.then(|()| sleep(interval)) => CHECK_INTERVAL.min(2 * interval),
                () = sleep(CHECK_INTERVAL) => if extension.state.is_ok() { FIRST_RETRY_INTERVAL } else { interval },
                batch = changes.next() => {
                    let Some(_) = batch.transpose()? else { return Ok(()) };
                    FIRST_RETRY_INTERVAL
                }
            };
        }
    }

    /// Sets the `Available` condition, if it is not so already.
    async fn report(
        &self,
        registration: &Registration,
        state: Result<(&str, &str), &Unavailable>,
    ) -> Result<(), ApiError> {
        let (status, (reason, message)) = match state {
            Ok(why) => ("True", why),
            Err(Unavailable { reason, message }) => ("False", (*reason, message.as_str())),
        };
        let condition = json!({"type": "Available", "status": status, "reason": reason, "message": message});
        while let Some(stored) = self.writer.cache().get(&API_SERVICES, &registration.key) {
            let before = stored.to_value(Detail::Full);
            let mut after = before.clone();
            set_condition(&mut after, condition.clone(), self.clock.now());
            if after == before || Registration::of(before) != *registration {
                break;
            }
            let target = Target::new(API_SERVICES, registration.key.clone()).subresource("status");
            match self.writer.write_as_server(target, Intent::Replace(after.into())).await {
                Err(_)
                    if self
                        .writer
                        .cache()
                        .get(&API_SERVICES, &registration.key)
                        .is_none_or(|now| now.revision() != stored.revision()) => {}
                outcome => return outcome.map(drop),
            }
        }
        Ok(())
    }
}

impl Registration {
    fn of(mut object: Value) -> Self {
        let (spec, metadata) = (object["spec"].take(), &object["metadata"]);
        let api_version = match (text(&spec["group"]), text(&spec["version"])) {
            ("", version) => version.into(),
            (group, version) => format_smolstr!("{group}/{version}"),
        };
        Self {
            key: ObjectKey::cluster_wide(text(&metadata["name"])),
            uid: text(&metadata["uid"]).into(),
            api_version,
            spec,
        }
    }

    fn extension(&self, state: Result<Available, Unavailable>) -> Extension {
        let [group_priority, version_priority] = ["groupPriorityMinimum", "versionPriority"]
            .map(|field| self.spec[field].as_i64().unwrap_or_default());
        Extension { name: self.key.name.clone(), group_priority, version_priority, state }
    }
}

/// A Service and its endpoints.
fn selections_of(ObjectKey { namespace, name }: &ObjectKey) -> Vec<Selection> {
    let within = |resource| Selection { namespace: namespace.clone(), ..Selection::all(resource) };
    vec![
        Selection { fields: FieldSelector::equal("metadata.name", name), ..within(SERVICES) },
        Selection {
            labels: Selector::exactly([(EndpointSlice::SERVICE_NAME, name.clone())]),
            ..within(ENDPOINT_SLICES)
        },
    ]
}
