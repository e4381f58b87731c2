//! An HTTP request less its body.

pub mod media;
mod query;

use http::{HeaderName, Method, request::Parts};

pub use self::query::Query;
use crate::Target;

pub struct Head {
    pub parts: Parts,
    pub query: Query,
    /// What the path names, if it names a resource.
    pub target: Option<Target>,
}

impl Head {
    /// Empty if it is absent or no text.
    pub fn header(&self, name: HeaderName) -> &str {
        self.parts.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    pub fn is_read(&self) -> bool {
        [Method::GET, Method::HEAD].contains(&self.parts.method)
    }
}
