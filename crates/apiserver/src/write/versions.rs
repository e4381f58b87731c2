//! The part of an apply that concerns other versions, in which the same field may have another path: fields that
//! its manager last applied there and has dropped, and conflicts with the managers there.
//!
//! The stored version must stay writable while a conversion webhook is down, so a failed conversion only warns.

use std::collections::BTreeSet;

use flyball_api::ApiError;
use flyball_schema::EarlierApply;
use serde_json::Value;

use super::{Draft, Write, intent::Intent};
use crate::{
    json::{items, text},
    registry::Served,
};

impl Write {
    pub(super) async fn apply_in_other_versions(
        &self,
        old: Option<&Value>,
        draft: &mut Draft,
    ) -> Result<(), ApiError> {
        let (Intent::Apply { force, .. }, Some(old)) = (&self.intent, old) else { return Ok(()) };
        let own = &self.served;
        let entries = items(&old["metadata"]["managedFields"]).iter();
        let versions = entries.map(|entry| text(&entry["apiVersion"]));
        let versions: BTreeSet<_> =
            versions.filter(|version| *version != own.resource().api_version).collect();
        let shares_paths = own.is_custom() && own.conversion_webhook().is_none();
        if versions.is_empty() || shares_paths || draft.object == *old {
            return Ok(());
        }
        let registry = self.cache().registry();
        let others: Vec<_> = registry
            .iter()
            .filter(|it| {
                it.storage() == own.storage() && versions.contains(it.resource().api_version.as_str())
            })
            .collect();
        if let Some(earlier) = EarlierApply::of(old, &self.field_manager())
            && let Some(other) = others.iter().find(|it| it.resource().api_version == earlier.api_version)
            && let Err(error) = self.remove_dropped_fields(&earlier, other, &mut draft.object).await
        {
            let version = &earlier.api_version;
            draft
                .warnings
                .push(format!("fields that were applied in {version} and dropped may remain: {error}"));
        }
        for other in others {
            let version = &other.resource().api_version;
            if !items(&draft.object["metadata"]["managedFields"])
                .iter()
                .any(|it| it["apiVersion"] == **version)
            {
                continue;
            }
            let convert = |object: &Value| self.writer.converter.convert(object.clone(), own, other);
            match futures::future::try_join(convert(old), convert(&draft.object)).await {
                Ok((old, new)) => other.schema.apply_in_version(
                    version,
                    (&old, &new),
                    &mut draft.object,
                    &self.field_manager(),
                    *force,
                )?,
                Err(error) => draft.warnings.push(format!("not checked for conflicts in {version}: {error}")),
            }
        }
        Ok(())
    }

    async fn remove_dropped_fields(
        &self,
        earlier: &EarlierApply,
        version: &Served,
        object: &mut Value,
    ) -> Result<(), ApiError> {
        let (own, converter) = (&self.served, &self.writer.converter);
        let mut pruned = converter.convert(object.clone(), own, version).await?;
        if earlier.prune(&version.schema, &mut pruned, object) {
            let pruned = converter.convert(pruned, version, own).await?;
            let mut merged = object.clone();
            own.schema.keep_owned(&mut merged, &pruned)?;
            own.definition.rules.set_defaults(&mut merged);
            *object = merged;
        }
        Ok(())
    }
}
