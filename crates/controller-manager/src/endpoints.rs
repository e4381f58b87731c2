//! Publishes where each Service's pods are, as EndpointSlices and as Endpoints. For a Service with
//! no selector, it mirrors the Endpoints that somebody else wrote into slices.

mod backends;
mod slices;
mod subsets;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use flyball_api::{
    Labels, ObjectKey, Selector,
    kinds::{EndpointSlice, Endpoints, Node, PodView, Service},
    placement::ZONE_LABEL,
    well_known::labels,
};
use flyball_control_loop::{
    Context, Controller, Index, Note, Outcome, Plan, Reason, Snapshot, Trigger, Watches, Write,
};

use self::slices::Source;
use crate::label_index;

const HEADLESS: &str = "service.kubernetes.io/headless";

static BY_SELECTOR: Index<Service> =
    Index(|service| label_index::terms(&service.metadata, selector(service)));

#[derive(Clone, Default)]
pub struct ServiceEndpoints {
    /// Endpoints whose Service was seen to go. Any others that lack one may be waiting for it.
    orphaned: BTreeSet<ObjectKey>,
}

#[derive(Debug)]
enum Why {
    Changed,
    Unneeded,
}

impl Reason for Why {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        let Outcome::Refused(error) = outcome else { return None };
        Some(Note::warning("FailedToUpdateEndpoints", error))
    }
}

impl Controller for ServiceEndpoints {
    const NAME: &'static str = "endpoint-controller";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.on::<Service>(|this, change, trigger| {
            let key = change.latest().metadata.key();
            if change.new.is_some() {
                this.orphaned.remove(&key);
            } else if trigger.cluster.get::<Endpoints>(&key).is_some() {
                this.orphaned.insert(key.clone());
            }
            trigger.queue(key);
        });
        watches.on::<Endpoints>(|this, change, trigger| {
            let key = change.latest().metadata.key();
            if change.old.is_none() || change.new.is_none() {
                this.orphaned.remove(&key);
            }
            trigger.queue(key);
        });
        watches.owns::<Service, EndpointSlice>();
        watches.on::<PodView>(|_, change, trigger| {
            change.states().for_each(|pod| queue_services_of(pod, trigger))
        });
        watches.on::<Node>(|_, change, trigger| {
            if change.affects(|node| node.metadata.label(ZONE_LABEL)) {
                let pods = trigger.cluster.pods_on(&change.latest().metadata.name);
                pods.into_iter().for_each(|pod| queue_services_of(pod, trigger));
            }
        });
    }

    fn plan(&mut self, key: &ObjectKey, Context { cluster, .. }: &Context) -> Plan {
        let listing = cluster.get::<Endpoints>(key);
        match cluster.get::<Service>(key) {
            // Slices have the Service as their owner, and go with it.
            None => {
                let unneeded =
                    listing.filter(|listing| subsets::is_ours(listing) || self.orphaned.contains(key));
                Plan::idle().with(unneeded.map(Write::delete_if_unchanged), Why::Unneeded)
            }
            Some(service) => plan(service, listing, cluster),
        }
    }
}

fn plan(service: &Service, listing: Option<&Endpoints>, cluster: &Snapshot) -> Plan {
    let mut plan = Plan::about(service);
    let is_alias = service.spec.type_.as_deref() == Some("ExternalName");
    let (source, backends) = match selector(service).filter(|_| !is_alias) {
        Some(selector) => {
            let backends = backends::of_pods(
                service,
                &cluster.matching(&service.metadata.namespace, &selector),
                cluster,
            );
            plan.write(subsets::publish(service, listing, &backends), Why::Changed);
            (Source::Pods, backends)
        }
        None => {
            let mirrored = listing
                .filter(|listing| !is_alias && listing.metadata.label(labels::SKIP_MIRROR) != Some("true"));
            (Source::Mirror, mirrored.map(backends::of_listing).unwrap_or_default())
        }
    };
    slices::publish(service, source, backends, cluster.controlled(&service.metadata), &mut plan);
    plan
}

fn queue_services_of(pod: &PodView, trigger: &mut Trigger<ObjectKey>) {
    if pod.status.pod_ip.is_none() {
        return;
    }
    let candidates = label_index::candidates(trigger.cluster, &BY_SELECTOR, &pod.metadata).into_iter();
    let selects = |service: &&Service| {
        service.spec.selector.iter().flatten().all(|(key, value)| pod.metadata.label(key) == Some(value))
    };
    trigger.queue_all(candidates.filter(selects).map(|service| service.metadata.key()));
}

pub fn selector(service: &Service) -> Option<Selector> {
    service.spec.selector.as_ref().filter(|labels| !labels.is_empty()).map(Selector::exactly)
}

/// A Service that a finalizer holds still gets traffic, so its slices and Endpoints are kept current. It gets
/// no new ones, which would delay its deletion.
fn may_create_for(service: &Service) -> bool {
    !service.metadata.is_deleting()
}

fn is_headless(service: &Service) -> bool {
    service.spec.cluster_ip.as_deref() == Some("None")
}

/// The Service's own labels, and `more`.
fn labels(service: &Service, more: &[(&str, &str)]) -> Labels {
    let mut labels = service.metadata.labels.clone();
    labels.remove(HEADLESS);
    for (key, value) in more.iter().copied().chain(is_headless(service).then_some((HEADLESS, ""))) {
        labels.insert(key, value);
    }
    labels
}
