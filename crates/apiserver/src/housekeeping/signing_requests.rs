//! CertificateSigningRequests are deleted an hour after they were answered, and otherwise after a day.
//! Both count from the last write.

use std::{sync::Arc, time::Duration};

use flyball_api::ApiError;
use flyball_kinds::certificates::is_answered;

use crate::registry::SIGNING_REQUESTS;
use crate::{Detail, Object, Progress, Selection, WatchStart, write::Writer};

const KEEP_ANSWERED: Duration = Duration::from_hours(1);
const KEEP_UNANSWERED: Duration = Duration::from_hours(24);
/// Also how long a request is safe from a clock that is wrong as the server starts.
const SCAN_INTERVAL: Duration = Duration::from_mins(10);

pub async fn run(writer: &Arc<Writer>) -> Result<(), ApiError> {
    let (cache, all) = (writer.cache(), Selection::all(SIGNING_REQUESTS));
    loop {
        let mut changes = cache.watch(vec![all.clone()], WatchStart::Now, Progress::Never).await?;
        if cache.is_empty(&SIGNING_REQUESTS) && changes.next().await.transpose()?.is_none() {
            return Ok(());
        }
        drop(changes);
        tokio::time::sleep(SCAN_INTERVAL).await;
        let now = writer.clock().now().as_second();
        for request in cache.select(&all).iter().filter(|request| is_due(request, now)) {
            // The next scan tries again.
            if let Err(error) = super::delete_if_unchanged(writer, request).await {
                tracing::warn!(request = %request.key(), %error, "cannot delete an old signing request");
            }
        }
    }
}

fn is_due(request: &Object, now: i64) -> bool {
    let age = now.saturating_sub(request.stored().written_second).try_into().unwrap_or_default();
    let is_answered = is_answered(&request.to_value(Detail::WithoutManagedFields));
    let kept = if is_answered { KEEP_ANSWERED } else { KEEP_UNANSWERED };
    !request.is_deleting() && Duration::from_secs(age) >= kept
}
