//! Bringing a deleted object back, with what the daemons deleted because of it: the contents of a namespace,
//! the objects of a custom kind, and dependents that no controller would make again.

mod casualties;
mod claim;
mod remake;

use flyball_api::{ApiError, ErrorReason, proto};
use flyball_kinds::Edit;
use futures::future::join_all;
use serde_json::Value;

use self::casualties::Casualties;
use super::age::current_entries;
use super::census::uncollected;
use super::reading::to_message;
use super::record::Record;
use super::undo::{NOT_KEPT, Undo};
use crate::registry::{DEFINITIONS, NAMESPACES, SERVICES};
use crate::write::Intent;
use crate::{Attributes, Object, Target};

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
const STILL_GOING: &str = "it is still being deleted; undo brings it back once it is gone";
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

impl Turn {
    fn of(record: &Record) -> Self {
        match record.target.resource.as_str() {
            "resourcequotas" => Self::Quota,
            _ if record.identity().is_some_and(|(_, owners)| !owners.is_empty()) => Self::Dependent,
            resource if PREREQUISITES.contains(&resource) => Self::Prerequisite,
            _ => Self::Ordinary,
        }
    }
}

impl Undo {
    pub(super) async fn revert_deletion(&self) -> Result<proto::UndoResponse, ApiError> {
        self.require_gone()?;
        let Casualties { records, missing } = Casualties::of(&self.record, &current_entries(&self.api));
        let mut failures = self.uncollected();
        failures.extend(missing.iter().map(|(resource, count)| {
            format!("{count} of its {resource}, which the history has no room for, or has not recorded")
        }));
        let (visible, hidden): (Vec<_>, Vec<_>) =
            records.into_iter().partition(|it| self.api.may_see(&self.user, it));
        failures.extend((!hidden.is_empty()).then(|| format!("{} that you may not read", hidden.len())));
        let mut casualties: Vec<_> = visible.into_iter().map(|record| (Turn::of(&record), record)).collect();
        casualties.sort_by_key(|(turn, _)| *turn);

        let mut caveats = self.recreate(&self.record).await?;
        caveats.extend(self.caveats_of_contents());
        let mut response = proto::UndoResponse { caveats, failures, ..Default::default() };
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

    /// The dependents that have no record yet, and are about to be deleted.
    fn uncollected(&self) -> Vec<String> {
        let Some((uid, _)) = self.record.identity() else { return Vec::new() };
        let describe = |dependent: Object| {
            let target = Target::new(dependent.served().storage().clone(), dependent.key().clone());
            let name = match self.api.authorize(&self.user, &Attributes::of("get", &target)) {
                Ok(()) => format!("{} {:?}", target.resource, target.key.name),
                Err(_) => "one that you may not read".into(),
            };
            format!("{name}: {STILL_GOING}")
        };
        uncollected(self.api.cache(), &self.record.target.key.namespace, &uid)
            .into_iter()
            .map(describe)
            .collect()
    }

    fn caveats_of_contents(&self) -> Vec<String> {
        let left_out = |(resource, count)| {
            format!("{count} of its {resource} had a controller, and are left for that to make again")
        };
        match &self.record.header.contents {
            Some(contents) => contents.controlled.iter().map(left_out).collect(),
            None if [NAMESPACES, DEFINITIONS].contains(&self.record.target.resource) => {
                vec!["its record does not count what it held, so some of that may be missing".into()]
            }
            None => Vec::new(),
        }
    }

    /// A dry run cannot try it, since its namespace or its kind may be what has not come back.
    async fn recreate_casualty(&self, record: &Record) -> Result<Vec<String>, ApiError> {
        if record.before().is_none() {
            Err(ApiError::new(ErrorReason::NotFound, NOT_KEPT))
        } else if self.dry_run {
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
            // The daemons are quick to give a namespace a blank one.
            Err(error) if error.reason == ErrorReason::AlreadyExists && self.is_default_account(target) => {
                self.api.authorize(&self.user, &Attributes::of("update", target)).map_err(|_| error)?;
                for field in ["uid", "resourceVersion", "creationTimestamp"] {
                    object.ensure("metadata").unset(field);
                }
                self.write(target.clone(), Intent::Replace(object.into()), record.id).await?
            }
            outcome => outcome?,
        };
        caveats.extend(self.rebind_claim(record, &written).await);
        caveats.extend(written.warnings);
        Ok(caveats)
    }

    fn is_default_account(&self, target: &Target) -> bool {
        self.record.target.resource == NAMESPACES
            && (target.resource.as_str(), target.key.name.as_str()) == ("serviceaccounts", "default")
    }

    /// What comes back can be read, so the right to create is not enough.
    fn authorize_creation(&self, record: &Record) -> Result<(), ApiError> {
        let mut attributes = Attributes { name: "", ..Attributes::of("create", &record.target) };
        if record.target.resource == NAMESPACES {
            attributes.namespace = "";
        }
        self.api.authorize(&self.user, &attributes)?;
        self.api
            .authorize_past(&self.user, "delete", record)
            .or_else(|_| self.api.may_change(&self.user, record))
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
            // The daemons are quick to give a namespace its root certificate.
            Err(error) if error.reason == ErrorReason::AlreadyExists => {
                match self.api.cache().get(resource, key).zip(record.before()) {
                    Some((live, _)) if live.is_deleting() => response.failures.push(about(STILL_GOING)),
                    Some((live, old)) if live.stored().body() == old.body() => {}
                    _ => response.caveats.push(about("it has been created anew, and stays as it is")),
                }
            }
            Err(error) => response.failures.push(about(&error.message)),
        }
    }
}
