//! The condition `Dangling` of each FlowSchema, which says whether its priority level is missing.

use std::sync::Arc;

use flyball_api::{ApiError, ObjectKey};
use serde_json::json;

use crate::json::{set_condition, text};
use crate::registry::{FLOW_SCHEMAS, PRIORITY_LEVELS};
use crate::write::{Intent, Writer};
use crate::{Detail, Progress, Selection, Target, WatchStart, retry};

pub async fn run(writer: &Arc<Writer>) -> Result<(), ApiError> {
    let (cache, selections) = (writer.cache(), [FLOW_SCHEMAS, PRIORITY_LEVELS].map(Selection::all));
    let mut changes = cache.watch(selections.into(), WatchStart::Now, Progress::Never).await?;
    loop {
        for schema in cache.select(&Selection::all(FLOW_SCHEMAS)) {
            let before = schema.to_value(Detail::Full);
            let level = text(&before["spec"]["priorityLevelConfiguration"]["name"]);
            let (status, reason, verb) = match cache.get(&PRIORITY_LEVELS, &ObjectKey::cluster_wide(level)) {
                Some(_) => ("False", "Found", "exists"),
                None => ("True", "NotFound", "does not exist, so this FlowSchema is ignored"),
            };
            let message = format!("the PriorityLevelConfiguration {level:?} {verb}");
            let mut after = before.clone();
            let condition =
                json!({"type": "Dangling", "status": status, "reason": reason, "message": message});
            set_condition(&mut after, condition, writer.clock().now());
            if after != before {
                let target = Target::new(FLOW_SCHEMAS, schema.key().clone()).subresource("status");
                retry::ignore_stale(writer.write_as_server(target, Intent::Replace(after.into())).await)?;
            }
        }
        if changes.next().await.transpose()?.is_none() {
            return Ok(());
        }
    }
}
