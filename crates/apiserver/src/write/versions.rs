//! Conflicts between an apply and the managers of other versions, in which the same field may have another path.

use std::collections::BTreeSet;

use flyball_api::ApiError;
use serde_json::Value;

use super::{Draft, Write, intent::Intent};
use crate::json::{items, text};

impl Write {
    pub(super) async fn apply_in_other_versions(
        &self,
        old: Option<&Value>,
        draft: &mut Draft,
    ) -> Result<(), ApiError> {
        let (Intent::Apply { force, .. }, Some(old)) = (&self.intent, old) else { return Ok(()) };
        let own = &self.served;
        let entries = items(&draft.object["metadata"]["managedFields"]).iter();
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
        for other in others {
            let version = &other.resource().api_version;
            let convert = |object: &Value| self.writer.converter.convert(object.clone(), own, other);
            match futures::future::try_join(convert(old), convert(&draft.object)).await {
                Ok((old, new)) => other.schema.apply_in_version(
                    version,
                    (&old, &new),
                    &mut draft.object,
                    &self.field_manager(),
                    *force,
                )?,
                // The stored version must stay writable while the webhook is down.
                Err(error) => draft.warnings.push(format!("not checked for conflicts in {version}: {error}")),
            }
        }
        Ok(())
    }
}
