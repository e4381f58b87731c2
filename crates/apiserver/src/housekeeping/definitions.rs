//! What CustomResourceDefinitions wait for: a deleted one for its objects to go, and one whose names conflict
//! for those names to come free.

use std::{collections::BTreeSet, sync::Arc};

use flyball_api::{ApiError, ErrorReason, ResourceId};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::admission::definitions::CLEANUP_FINALIZER;
use crate::json::{has_condition, remove_finalizer};
use crate::registry::DEFINITIONS;
use crate::write::{Intent, Write, Writer};
use crate::{
    ChangeKind, Deletion, Detail, Object, Progress, Selection, User, WatchStart, WriteOptions, retry,
};

pub async fn run(writer: &Arc<Writer>) -> Result<(), ApiError> {
    let start = WatchStart::Snapshot { not_older_than: writer.cache().revision() };
    let mut changes = writer.cache().watch(vec![Selection::all(DEFINITIONS)], start, Progress::Never).await?;
    let (mut conflicting, mut terminating, mut cleanups) = (BTreeSet::new(), BTreeSet::new(), JoinSet::new());
    while let Some(batch) = changes.next().await.transpose()? {
        for change in batch.changes {
            let (definition, is_gone) = (change.object, change.kind == ChangeKind::Deleted);
            let status = json!({"status": definition.stored().field("status")});
            if is_gone || has_condition(&status, "NamesAccepted") {
                conflicting.remove(definition.key());
            } else {
                conflicting.insert(definition.key().clone());
            }
            if is_gone {
                terminating.remove(definition.uid());
            } else if definition.is_deleting() && terminating.insert(definition.uid().clone()) {
                let writer = writer.clone();
                cleanups.spawn(async move {
                    retry::until_ok("delete the objects of a custom kind", || clean_up(&writer, &definition))
                        .await;
                });
            }
        }
        while cleanups.try_join_next().is_some() {}
        // Admission checks a definition's names afresh on every write, even an empty one.
        for definition in conflicting.iter().filter_map(|key| writer.cache().get(&DEFINITIONS, key)) {
            patch(writer, &definition, json!({})).await?;
        }
    }
    Ok(())
}

/// No object can be created once its definition is marked, so what the cache shows is all there is.
async fn clean_up(writer: &Arc<Writer>, definition: &Object) -> Result<(), ApiError> {
    let current =
        || writer.cache().get(&DEFINITIONS, definition.key()).filter(|now| now.uid() == definition.uid());
    let id = ResourceId::from(definition.key().name.as_str());
    let served = writer.cache().registry().custom(&id).cloned();
    if let Some(served) = served.filter(|_| current().is_some()) {
        let objects = writer.cache().select_as(served, &Selection::all(id.clone()))?;
        writer.clone().delete_each(User::system(), objects, Deletion::default(), WriteOptions::own()).await?;
    }
    // Objects with finalizers of their own stay until those are removed.
    let holds_objects = || writer.cache().registry().custom(&id).is_some() && !writer.cache().is_empty(&id);
    writer.cache().wait_until(|| current().is_none() || !holds_objects()).await;
    let Some(definition) = current() else { return Ok(()) };
    let mut object = definition.to_value(Detail::MetadataWithoutManagedFields);
    remove_finalizer(&mut object, CLEANUP_FINALIZER);
    let metadata =
        json!({"resourceVersion": definition.revision(), "finalizers": object["metadata"]["finalizers"]});
    patch(writer, &definition, json!({"metadata": metadata})).await
}

async fn patch(writer: &Arc<Writer>, definition: &Object, patch: Value) -> Result<(), ApiError> {
    match Write::of(writer, &User::system(), definition, Intent::merge(patch), WriteOptions::own())
        .run()
        .await
    {
        Err(error) if error.reason != ErrorReason::NotFound => Err(error),
        _ => Ok(()),
    }
}
