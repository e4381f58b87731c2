//! What CustomResourceDefinitions wait for: a deleted one for its objects to go, and one whose names clash
//! for those names to come free.

use std::collections::BTreeSet;

use flyball_api::{ApiError, ErrorReason, ResourceId};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::persist;
use crate::admission::definitions::CLEANUP_FINALIZER;
use crate::json::{has_condition, remove_finalizer};
use crate::registry::DEFINITIONS;
use crate::write::{Intent, Write, delete_each};
use crate::{
    Api, ChangeKind, Deletion, Detail, Object, PatchType, Progress, Selection, User, WatchStart, WriteOptions,
};

pub async fn tend(api: Api) -> Result<(), ApiError> {
    let start = WatchStart::Snapshot { not_older_than: api.cache().revision() };
    let mut changes = api.cache().watch(vec![Selection::all(DEFINITIONS)], start, Progress::Never).await?;
    let (mut clashing, mut leaving, mut cleanups) = (BTreeSet::new(), BTreeSet::new(), JoinSet::new());
    while let Some(batch) = changes.next().await.transpose()? {
        for change in batch.changes {
            let (definition, is_gone) = (change.object, change.kind == ChangeKind::Deleted);
            let status = json!({"status": definition.stored().field("status")});
            if is_gone || has_condition(&status, "NamesAccepted") {
                clashing.remove(definition.key());
            } else {
                clashing.insert(definition.key().clone());
            }
            if is_gone {
                leaving.remove(definition.uid());
            } else if definition.is_deleting() && leaving.insert(definition.uid().clone()) {
                let chore = move |api| clean_up(api, definition.clone());
                cleanups.spawn(persist(api.clone(), "delete the objects of a custom kind", chore));
            }
        }
        while cleanups.try_join_next().is_some() {}
        // Admission judges a definition's names afresh on every write, even an empty one.
        for definition in clashing.iter().filter_map(|key| api.cache().get(&DEFINITIONS, key)) {
            patch(&api, &definition, json!({})).await?;
        }
    }
    Ok(())
}

/// No object can be created once its definition is marked, so what the cache shows is all there is.
async fn clean_up(api: Api, definition: Object) -> Result<(), ApiError> {
    let current =
        || api.cache().get(&DEFINITIONS, definition.key()).filter(|now| now.uid() == definition.uid());
    let id = ResourceId::from(definition.key().name.as_str());
    let served = api.registry().custom(&id).cloned();
    if let Some(served) = served.filter(|_| current().is_some()) {
        let objects = api.cache().select_as(served, &Selection::all(id.clone()))?;
        delete_each(api.clone(), User::system(), objects, Deletion::default(), WriteOptions::own()).await?;
    }
    // Objects with finalizers of their own go in their own time.
    let holds_objects = || api.registry().custom(&id).is_some() && !api.cache().is_empty(&id);
    api.cache().wait_until(|| current().is_none() || !holds_objects()).await;
    let Some(definition) = current() else { return Ok(()) };
    let mut object = definition.to_value(Detail::MetadataWithoutManagedFields);
    remove_finalizer(&mut object, CLEANUP_FINALIZER);
    let metadata =
        json!({"resourceVersion": definition.revision(), "finalizers": object["metadata"]["finalizers"]});
    patch(&api, &definition, json!({"metadata": metadata})).await
}

async fn patch(api: &Api, definition: &Object, patch: Value) -> Result<(), ApiError> {
    let intent = Intent::patch(PatchType::Merge, patch.into());
    match Write::of(api, &User::system(), definition, intent, WriteOptions::own()).run().await {
        Err(error) if error.reason != ErrorReason::NotFound => Err(error),
        _ => Ok(()),
    }
}
