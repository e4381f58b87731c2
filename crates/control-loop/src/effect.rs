//! Calls to systems outside the cluster. A plan only describes one, so planning stays pure.

use std::{error::Error, fmt, iter, panic::AssertUnwindSafe, time::Duration};

use flyball_api::ApiError;
use futures::{FutureExt, future::BoxFuture};
use tokio::time::timeout;

use crate::Write;

/// Without a timeout, a call that hangs would block its key for the rest of the term.
const TIMEOUT: Duration = Duration::from_secs(300);

/// How an [effect](crate::Plan::effect) ends: with a write that records what it learned, with nothing
/// to record, or with any error.
pub type EffectResult = Result<Option<Write>, Box<dyn Error + Send + Sync>>;

pub(crate) struct Effect {
    pub name: String,
    pub call: BoxFuture<'static, EffectResult>,
}

impl Effect {
    /// Every failure becomes an internal error, so that none ends the term or is mistaken for a conflict.
    pub async fn run(self) -> Result<Option<Write>, ApiError> {
        let why = match timeout(TIMEOUT, AssertUnwindSafe(self.call).catch_unwind()).await {
            Ok(Ok(Ok(record))) => return Ok(record),
            Ok(Ok(Err(error))) => {
                let causes = iter::successors(Some(&*error as &dyn Error), |error| (*error).source());
                causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
            }
            Ok(Err(_)) => "it panicked".into(),
            Err(_) => format!("no answer in {} s", TIMEOUT.as_secs()),
        };
        Err(ApiError::internal(format_args!("cannot {}: {why}", self.name)))
    }
}

impl fmt::Debug for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
