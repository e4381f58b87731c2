//! Server-side apply.

use flyball_api::{ApiError, ErrorCause, ErrorReason, StatusCause};
use serde_json::Value;

use super::field_set::FieldSet;
use super::managers::{Managers, Operation};
use super::merge::{Named, Ownership, merge, named_fields, release};
use super::position::Position;
use super::{Writer, kubectl, managed_fields, take_managed_fields};
use crate::conform::{ConformError, UnknownField};
use crate::schema::Schema;

/// The manager that is given the fields of an object without `managedFields`.
const BEFORE_FIRST_APPLY: &str = "before-first-apply";
const MAX_REPORTED_CONFLICTS: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ApplyError {
    /// Force would override these.
    #[error("{}", describe(.0))]
    Conflicts(Vec<Conflict>),
    #[error("{0}: each item of this list needs a key of its own")]
    AmbiguousItem(String),
    #[error("metadata.managedFields must be nil")]
    ManagedFieldsSent,
    #[error("{}", .0.iter().map(|it| format!(".{}: field not declared in schema", it.0)).collect::<Vec<_>>().join(", "))]
    UnknownFields(Vec<UnknownField>),
    #[error(transparent)]
    Nonconforming(#[from] ConformError),
}

/// A field that an apply would change and another manager owns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Conflict {
    /// Such as `"kubectl-edit" using apps/v1`.
    pub manager: String,
    pub path: String,
}

impl From<ApplyError> for ApiError {
    fn from(error: ApplyError) -> Self {
        let ApplyError::Conflicts(conflicts) = &error else { return Self::bad_request(error) };
        let causes = conflicts.iter().map(|Conflict { manager, path }| StatusCause {
            reason: ErrorCause::FieldManagerConflict.as_str(),
            message: format!("conflict with {manager}"),
            field: path.clone(),
        });
        let refusal = Self::new(ErrorReason::Conflict, &error).with_cause(ErrorCause::FieldManagerConflict);
        causes.fold(refusal, Self::with_status_cause)
    }
}

impl Schema {
    /// Applies `config` to `live`, or to nothing. The result is conformed and has its `managedFields`.
    pub fn apply(
        &self,
        live: Option<&Value>,
        config: &Value,
        writer: &Writer,
        force: bool,
    ) -> Result<Value, ApplyError> {
        let Named { fields: applied, nulls, .. } = self.applied_fields(config, writer)?;
        let mut managers = live.map(|live| self.managers_of(live, writer)).unwrap_or_default();
        let mut own = managers.take(Operation::Apply, writer);
        own.fields.add(kubectl::take_over(&mut managers, writer));
        let mut before = live.cloned().unwrap_or_else(|| self.blank());
        take_managed_fields(&mut before);

        let mut object = before.clone();
        merge(Position::root(self), &mut object, config, Some(own.fields.root()));
        let owned = all_owned(&managers, &applied);
        let ownership =
            Ownership { before: own.fields.root(), owned: Some(owned.root()), nulls: Some(nulls.root()) };
        release(Position::root(self), &mut object, ownership);
        let mut overwritten = self.changes(&before, &object, writer.scope).written;
        self.conform(&mut object)?;

        // Another spelling of the same value, such as 0.5 for 500m, changes nothing and so cannot conflict.
        let changes = self.changes(&before, &object, writer.scope);
        let removed = changes.removed.clone();
        overwritten.intersect(&changes.all());
        if !force {
            let mut contested = overwritten.clone();
            contested.subtract(&kubectl::fields_to_inherit(self, &before, writer));
            refuse_conflicts(&managers, &contested)?;
        }
        managers.disown(&overwritten);
        managers.disown(&removed);

        kubectl::refresh_last_applied(&mut object, config, writer);
        if object != before || own.fields != applied {
            own.fields = applied;
            own.touch(writer);
        }
        managers.0.push(own);
        managers.store_in(&mut object);
        Ok(object)
    }

    /// Refuses a configuration with an unknown field, or with a value of the wrong type.
    pub fn check_configuration(&self, config: &Value) -> Result<(), ApplyError> {
        let unknown = self.conform(&mut config.clone())?;
        if unknown.is_empty() { Ok(()) } else { Err(ApplyError::UnknownFields(unknown)) }
    }

    fn applied_fields(&self, config: &Value, writer: &Writer) -> Result<Named, ApplyError> {
        self.check_configuration(config)?;
        if !managed_fields(config).is_null() {
            return Err(ApplyError::ManagedFieldsSent);
        }
        let mut named = named_fields(Position::root(self), config);
        if let Some(path) = named.ambiguous.paths(1).pop() {
            return Err(ApplyError::AmbiguousItem(path));
        }
        writer.scope.restrict(&mut named.fields);
        Ok(named)
    }

    fn managers_of(&self, live: &Value, writer: &Writer) -> Managers {
        let mut managers = Managers::stored(managed_fields(live));
        if managers.is_empty() {
            let earlier = Writer { manager: BEFORE_FIRST_APPLY, ..*writer };
            managers.record_update(self.changes(&self.blank(), live, writer.scope), &earlier);
        }
        managers
    }
}

pub fn all_owned(others: &Managers, applied: &FieldSet) -> FieldSet {
    let mut owned = FieldSet::default();
    // The server's own part of the metadata is in no entry, yet must stay.
    owned.insert(|| "f:metadata".to_owned(), true, FieldSet::default());
    for fields in others.0.iter().map(|entry| &entry.fields).chain([applied]) {
        owned.add(fields.clone());
    }
    owned
}

pub fn refuse_conflicts(others: &Managers, contested: &FieldSet) -> Result<(), ApplyError> {
    let mut conflicts = Vec::new();
    for entry in &others.0 {
        let mut theirs = entry.fields.clone();
        theirs.intersect(contested);
        let paths = theirs.paths(MAX_REPORTED_CONFLICTS - conflicts.len());
        conflicts.extend(paths.into_iter().map(|path| Conflict { manager: entry.to_string(), path }));
    }
    conflicts.sort_by(|a, b| a.manager.cmp(&b.manager));
    if conflicts.is_empty() { Ok(()) } else { Err(ApplyError::Conflicts(conflicts)) }
}

fn describe(conflicts: &[Conflict]) -> String {
    if let [Conflict { manager, path }] = conflicts {
        return format!("Apply failed with 1 conflict: conflict with {manager}: {path}");
    }
    let groups = conflicts.chunk_by(|a, b| a.manager == b.manager).map(|group| {
        let paths: Vec<&str> = group.iter().map(|conflict| conflict.path.as_str()).collect();
        format!("conflicts with {}:\n- {}", group[0].manager, paths.join("\n- "))
    });
    format!("Apply failed with {} conflicts: {}", conflicts.len(), groups.collect::<Vec<_>>().join("\n"))
}
