//! One configured admission webhook.

use std::time::Duration;

use flyball_kinds::{Document, Field, expressions::MatchConditions};
use serde_json::Value;

use super::client::Endpoint;
use crate::admission::matching::Matcher;

pub struct Hook {
    pub name: String,
    pub endpoint: Endpoint,
    pub fails_open: bool,
    /// Whether it is asked once more if others change the object after it.
    pub is_reinvoked: bool,
    pub matcher: Matcher,
    pub conditions: Option<MatchConditions>,
}

impl Hook {
    pub fn all_of(configuration: &Value) -> Vec<Self> {
        Document::new(configuration).root().get("webhooks").items().map(Self::new).collect()
    }

    fn new(webhook: Field) -> Self {
        let timeout = Duration::from_secs(webhook.get("timeoutSeconds").int().unsigned_abs());
        Self {
            name: webhook.get("name").str().into(),
            endpoint: Endpoint::new(webhook.value(), "admissionReviewVersions", timeout),
            fails_open: webhook.get("failurePolicy").str() == "Ignore",
            is_reinvoked: webhook.value()["reinvocationPolicy"] == "IfNeeded",
            matcher: Matcher::of_webhook(webhook),
            conditions: MatchConditions::compile(webhook.get("matchConditions")),
        }
    }
}
