//! An HTTP request less its body.

pub mod media;
mod query;

use http::{
    HeaderMap, HeaderName, Method,
    header::{AsHeaderName, HOST},
    request::Parts,
};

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

    /// As the client names this server. HTTP/2 carries it in the URL.
    pub fn host(&self) -> &str {
        self.parts.uri.authority().map_or(self.header(HOST), |host| host.as_str())
    }

    pub fn is_read(&self) -> bool {
        [Method::GET, Method::HEAD].contains(&self.parts.method)
    }
}

/// The items of a header that is a list, which may be spread over several lines.
pub fn list(headers: &HeaderMap, name: impl AsHeaderName) -> impl Iterator<Item = &str> {
    let lines = headers.get_all(name).into_iter().filter_map(|line| line.to_str().ok());
    lines.flat_map(|line| line.split(',')).map(str::trim).filter(|item| !item.is_empty())
}
