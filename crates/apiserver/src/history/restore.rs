//! Bringing a deleted object back, with what the daemons deleted because of it: the contents of a namespace,
//! the objects of a custom kind, and dependents that no controller would make again.

mod claim;
mod remake;

use std::collections::HashSet;

use flyball_api::{ApiError, ErrorReason, Uid, proto};
use futures::future::join_all;
use serde_json::Value;

use super::reading::to_message;
use super::record::{Entry, Record};
use super::undo::Undo;
use crate::json::{items, text};
use crate::registry::{DEFINITIONS, NAMESPACES, SERVICES};
use crate::write::Intent;
use crate::{Attributes, Stored, Target, layout};

/// What pods and bindings expect to find, and so comes back first.
const PREREQUISITES: [&str; 8] = [
    "configmaps",
    "limitranges",
    "networkpolicies.networking.k8s.io",
    "persistentvolumeclaims",
    "roles.rbac.authorization.k8s.io",
    "secrets",
    "serviceaccounts",
    "services",
];
/// How many creations share a flush.
const CREATIONS_AT_ONCE: usize = 32;

/// The order in which objects come back.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    Prerequisite,
    Ordinary,
    /// One at a time, since one may own the next.
    Dependent,
    /// A new quota admits nothing until it has been counted.
    Quota,
}

impl Undo {
    pub(super) async fn revert_deletion(&self) -> Result<proto::UndoResponse, ApiError> {
        self.require_gone()?;
        let casualties = self.casualties();
        let mut response =
            proto::UndoResponse { caveats: self.recreate(&self.record).await?, ..Default::default() };
        let mut rest = casualties.as_slice();
        while let Some(&(turn, _)) = rest.first() {
            let most = if turn == Turn::Dependent { 1 } else { CREATIONS_AT_ONCE };
            let (batch, later) = rest.split_at(rest.iter().take(most).take_while(|it| it.0 == turn).count());
            let mut creations = Vec::new();
            for (_, record) in batch {
                creations.push(self.recreate_casualty(record));
            }
            for (outcome, (_, record)) in join_all(creations).await.into_iter().zip(batch) {
                self.report(record, outcome, &mut response);
            }
            rest = later;
        }
        Ok(response)
    }

    /// The deletions that followed from this one, as far as the caller may see them.
    fn casualties(&self) -> Vec<(Turn, Record)> {
        let Target { resource, key, .. } = &self.record.target;
        let Some(uid) = self.record.before().map(|deleted| deleted.uid.clone()) else { return Vec::new() };
        let entries = Entry::under(self.api.cache(), layout::HISTORY);
        let mut seen = HashSet::new();
        let later = entries.iter().take_while(|entry| entry.id > self.record.id);
        let last_of_each: Vec<Record> = later
            .filter_map(|entry| {
                let record = entry.read().filter(|record| !record.is_part_of_a_deletion())?;
                seen.insert(entry.object()).then_some(record)
            })
            .collect();

        let (mut gone, mut casualties) = (HashSet::from([uid.clone()]), Vec::new());
        for record in last_of_each.into_iter().rev() {
            if !(record.header.by_daemon && record.is_deletion() && self.api.may_see(&self.user, &record)) {
                continue;
            }
            let state = record.before();
            let owners = state.as_ref().map(owners_of).unwrap_or_default();
            if record.header.namespace_uid.as_ref() == Some(&uid)
                || (*resource == DEFINITIONS && record.target.resource.as_str() == key.name.as_str())
                || owners.iter().any(|owner| gone.contains(owner))
            {
                gone.extend(state.map(|state| state.uid.clone()));
                let turn = match record.target.resource.as_str() {
                    "resourcequotas" => Turn::Quota,
                    _ if !owners.is_empty() => Turn::Dependent,
                    resource if PREREQUISITES.contains(&resource) => Turn::Prerequisite,
                    _ => Turn::Ordinary,
                };
                casualties.push((turn, record));
            }
        }
        casualties.sort_by_key(|(turn, _)| *turn);
        casualties
    }

    /// A dry run cannot try it, since its namespace or its kind may be what has not come back.
    async fn recreate_casualty(&self, record: &Record) -> Result<Vec<String>, ApiError> {
        if self.dry_run {
            self.authorize_creation(record).map(|()| Vec::new())
        } else {
            self.recreate(record).await
        }
    }

    /// Returns what is not as it was.
    async fn recreate(&self, record: &Record) -> Result<Vec<String>, ApiError> {
        self.authorize_creation(record)?;
        let target = &record.target;
        let served = self.api.resolve("create", target)?;
        let mut object = self.past(&served, record.before()).await?;
        let mut caveats = remake::prepare(&self.api, target, &mut object);
        let create = |object: Value| self.write(target.clone(), Intent::Create(object.into()), record.id);
        let written = match create(object.clone()).await {
            Err(error) if target.resource == SERVICES && error.reason == ErrorReason::Invalid => {
                caveats.push(remake::give_up_addresses(&mut object));
                create(object).await?
            }
            outcome => outcome?,
        };
        caveats.extend(self.rebind_claim(record, &written).await);
        caveats.extend(written.warnings);
        Ok(caveats)
    }

    fn authorize_creation(&self, record: &Record) -> Result<(), ApiError> {
        let mut attributes = Attributes { name: "", ..Attributes::of("create", &record.target) };
        if record.target.resource == NAMESPACES {
            attributes.namespace = "";
        }
        self.api.authorize(&self.user, &attributes)
    }

    fn report(
        &self,
        record: &Record,
        outcome: Result<Vec<String>, ApiError>,
        response: &mut proto::UndoResponse,
    ) {
        let Target { resource, key, .. } = &record.target;
        let about = |remark: &str| format!("{resource} {:?}: {remark}", key.name);
        match outcome {
            Ok(caveats) => {
                response.restored.push(to_message(&record.target));
                response.caveats.extend(caveats.iter().map(|caveat| about(caveat)));
            }
            // The daemons are quick to give a namespace its default ServiceAccount and root certificate.
            Err(error) if error.reason == ErrorReason::AlreadyExists => {
                let states = self.api.cache().get(resource, key).zip(record.before());
                if states.is_none_or(|(live, old)| live.stored().body() != old.body()) {
                    response.caveats.push(about("it has been created anew, and stays as it is"));
                }
            }
            Err(error) => response.failures.push(about(&error.message)),
        }
    }
}

fn owners_of(state: &Stored) -> Vec<Uid> {
    let owners = state.field("metadata.ownerReferences").unwrap_or_default();
    items(&owners).iter().map(|owner| Uid::from(text(&owner["uid"]))).collect()
}
