//! The time of day. It comes from the server's configuration, so that a test or a simulation can set it.

use std::sync::Arc;

use jiff::Timestamp;

#[derive(Clone)]
pub struct Clock(Arc<dyn Fn() -> Timestamp + Send + Sync>);

impl Clock {
    pub fn new(now: Arc<dyn Fn() -> Timestamp + Send + Sync>) -> Self {
        Self(now)
    }

    pub fn now(&self) -> Timestamp {
        (self.0)()
    }
}
