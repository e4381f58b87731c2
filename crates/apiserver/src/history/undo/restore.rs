//! Bringing a deleted object back, with what the daemons deleted because of it: the contents of a namespace,
//! the objects of a custom kind, and dependents that no controller would make again.

mod cascade;
mod claim;
mod prepare;

use flyball_api::{ApiError, ErrorReason, proto};
use flyball_kinds::Edit;
use futures::future::join_all;
use itertools::Itertools;
use serde_json::Value;

use self::cascade::Cascade;
use super::{NOT_KEPT, Undo};
use crate::history::{contents::uncollected, reader::to_message, record::Record};
use crate::json::{items, text};
use crate::registry::{DEFINITIONS, NAMESPACES, SERVICE_ACCOUNTS, SERVICES};
use crate::write::Intent;
use crate::{Attributes, Object, Target, resolve};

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
const STILL_DELETING: &str = "it is still being deleted; undo brings it back once it is gone";
/// So many creations share a flush.
const MAX_CONCURRENT_CREATIONS: usize = 32;

/// The order in which objects come back.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Prerequisite,
    Ordinary,
    /// One at a time, since one may own the next.
    Dependent,
    /// A new quota admits nothing until it has been counted.
    Quota,
}

impl Stage {
    fn of(record: &Record) -> Self {
        match record.target.resource.as_str() {
            "resourcequotas" => Self::Quota,
            _ if record.identity().is_some_and(|(_, owners)| !owners.is_empty()) => Self::Dependent,
            resource if PREREQUISITES.contains(&resource) => Self::Prerequisite,
            _ => Self::Ordinary,
        }
    }
}

pub(super) async fn restore(undo: &Undo) -> Result<proto::UndoResponse, ApiError> {
    require_gone(undo)?;
    let Cascade { records, missing } = Cascade::of(&undo.record, &undo.reader.history.entries());
    let mut failures = pending_dependents(undo);
    failures.extend(missing.iter().map(|(resource, count)| {
        format!("{count} of its {resource}, which the history has no room for, or has not recorded")
    }));
    let (visible, hidden): (Vec<_>, Vec<_>) = records.into_iter().partition(|it| undo.reader.may_see(it));
    failures.extend((!hidden.is_empty()).then(|| format!("{} that you may not read", hidden.len())));
    let mut dependents: Vec<_> = visible.into_iter().map(|record| (Stage::of(&record), record)).collect();
    dependents.sort_by_key(|(stage, _)| *stage);

    let mut caveats = recreate(undo, &undo.record).await?;
    caveats.extend(caveats_of_contents(undo));
    let mut response = proto::UndoResponse { caveats, failures, ..Default::default() };
    let mut rest = dependents.as_slice();
    while let Some(&(stage, _)) = rest.first() {
        let limit = if stage == Stage::Dependent { 1 } else { MAX_CONCURRENT_CREATIONS };
        let (batch, later) = rest.split_at(rest.iter().take(limit).take_while(|it| it.0 == stage).count());
        let mut creations = Vec::new();
        for (_, record) in batch {
            creations.push(recreate_dependent(undo, record));
        }
        for (outcome, (_, record)) in join_all(creations).await.into_iter().zip(batch) {
            report(undo, record, outcome, &mut response);
        }
        rest = later;
    }
    Ok(response)
}

/// The dependents that have no record yet, and are about to be deleted.
fn pending_dependents(undo: &Undo) -> Vec<String> {
    let Some((uid, _)) = undo.record.identity() else { return Vec::new() };
    let describe = |dependent: Object| {
        let target = Target::new(dependent.served().storage().clone(), dependent.key().clone());
        let name = match undo.reader.authorize("get", &target) {
            Ok(()) => format!("{} {:?}", target.resource, target.key.name),
            Err(_) => "one that you may not read".into(),
        };
        format!("{name}: {STILL_DELETING}")
    };
    uncollected(undo.cache(), &undo.record.target.key.namespace, &uid).into_iter().map(describe).collect()
}

fn caveats_of_contents(undo: &Undo) -> Vec<String> {
    let left_out = |(resource, count)| {
        format!("{count} of its {resource} had a controller, and are left for that to make again")
    };
    match &undo.record.header.contents {
        Some(contents) => contents.controlled.iter().map(left_out).collect(),
        None if [NAMESPACES, DEFINITIONS].contains(&undo.record.target.resource) => {
            vec!["its record does not count what it held, so some of that may be missing".into()]
        }
        None => Vec::new(),
    }
}

/// A dry run cannot try it, since its namespace or its kind may be what has not come back.
async fn recreate_dependent(undo: &Undo, record: &Record) -> Result<Vec<String>, ApiError> {
    if record.before().is_none() {
        Err(ApiError::new(ErrorReason::NotFound, NOT_KEPT))
    } else if undo.dry_run {
        authorize_creation(undo, record).map(|()| Vec::new())
    } else {
        recreate(undo, record).await
    }
}

/// Returns what is not as it was.
async fn recreate(undo: &Undo, record: &Record) -> Result<Vec<String>, ApiError> {
    authorize_creation(undo, record)?;
    let target = &record.target;
    let served = resolve::target(undo.cache(), "create", target)?;
    let mut object = undo.decode(&served, record.before()).await?;
    let mut caveats = prepare::for_creation(undo.cache(), target, &mut object);
    let create = |object: Value| undo.write(target.clone(), Intent::Create(object.into()), record.id);
    let written = match create(object.clone()).await {
        Err(error) if target.resource == SERVICES && error.reason == ErrorReason::Invalid => {
            caveats.push(prepare::give_up_addresses(&mut object));
            create(object).await?
        }
        // A controller may already have given the new namespace a blank one.
        Err(error) if error.reason == ErrorReason::AlreadyExists && is_default_account(undo, target) => {
            undo.reader.authorize("update", target).map_err(|_| error)?;
            for field in ["uid", "resourceVersion", "creationTimestamp"] {
                object.ensure("metadata").unset(field);
            }
            undo.write(target.clone(), Intent::Replace(object.into()), record.id).await?
        }
        outcome => outcome?,
    };
    caveats.extend(claim::rebind(undo, record, &written).await);
    caveats.extend(written.warnings);
    Ok(caveats)
}

fn is_default_account(undo: &Undo, target: &Target) -> bool {
    undo.record.target.resource == NAMESPACES
        && target.resource == SERVICE_ACCOUNTS
        && target.key.name == "default"
}

/// What comes back can be read, so the right to create is not enough.
fn authorize_creation(undo: &Undo, record: &Record) -> Result<(), ApiError> {
    let mut attributes = Attributes { name: "", ..Attributes::of("create", &record.target) };
    if record.target.resource == NAMESPACES {
        attributes.namespace = "";
    }
    undo.reader.check(&attributes)?;
    undo.reader.authorize_past("delete", record).or_else(|_| undo.reader.may_change(record))
}

fn report(
    undo: &Undo,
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
        // A controller may already have created it, as with a namespace's root certificate.
        Err(error) if error.reason == ErrorReason::AlreadyExists => {
            match undo.cache().get(resource, key).zip(record.before()) {
                Some((live, _)) if live.is_deleting() => response.failures.push(about(STILL_DELETING)),
                Some((live, old)) if live.stored().body() == old.body() => {}
                _ => response.caveats.push(about("it has been created anew, and stays as it is")),
            }
        }
        Err(error) => response.failures.push(about(&error.message)),
    }
}

/// Refuses if the deleted object's name is taken, by itself or by another.
fn require_gone(undo: &Undo) -> Result<(), ApiError> {
    let Target { resource, key, .. } = &undo.record.target;
    let Some(live) = undo.cache().get(resource, key) else { return Ok(()) };
    if !live.is_deleting() {
        return Err(undo.refusal("an object of that name has been created since it was deleted"));
    }
    let finalizers = live.stored().field("metadata.finalizers").unwrap_or_default();
    let held = match items(&finalizers) {
        [] => String::new(),
        names => format!(" (held by {})", names.iter().map(text).join(", ")),
    };
    Err(undo.refusal(format_args!(
        "it is still being deleted{held}, which cannot be called off; undo brings it back once it is gone"
    )))
}
