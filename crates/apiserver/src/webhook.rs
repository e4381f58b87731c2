//! Admission and conversion webhooks: other people's servers, asked over HTTPS in the course of a request.
//!
//! No webhook is asked about what a cluster needs in order to get rid of it: Leases, the webhook
//! configurations themselves, the reviews by which callers learn their rights, and the server's own writes.

mod admission;
mod caller;
mod conversion;
mod hook;
mod review;
mod subject;
mod trust;

use std::sync::Arc;

use flyball_api::{ResourceId, Revision};
use parking_lot::Mutex;

pub use self::admission::Step;
use self::caller::Caller;
pub use self::conversion::ConversionWebhook;
use self::hook::Hook;
pub use self::subject::Verb;
use crate::registry::LEASES;
use crate::{Api, Cache, Detail, Selection, Served, User};

pub const MUTATING: ResourceId =
    ResourceId::from_static("mutatingwebhookconfigurations.admissionregistration.k8s.io");
pub const VALIDATING: ResourceId =
    ResourceId::from_static("validatingwebhookconfigurations.admissionregistration.k8s.io");
const REVIEW_GROUPS: [&str; 2] = ["authentication.k8s.io", "authorization.k8s.io"];

#[derive(Default)]
pub struct Webhooks {
    caller: Caller,
    configured: Mutex<Arc<Configured>>,
}

/// The admission webhooks, by the names of their configurations and then as those list them.
#[derive(Default)]
struct Configured {
    changed_at: [Revision; 2],
    mutating: Vec<Hook>,
    validating: Vec<Hook>,
}

impl Api {
    pub(crate) fn has_webhooks_for(&self, user: &User, served: &Served) -> bool {
        self.webhooks_for(user, served).is_some()
    }

    /// Nothing if there are none, or if the request is exempt.
    fn webhooks_for(&self, user: &User, served: &Served) -> Option<Arc<Configured>> {
        let resource = served.resource();
        if [LEASES, MUTATING, VALIDATING].contains(&resource.id) || REVIEW_GROUPS.contains(&resource.group())
        {
            return None;
        }
        let configured = self.0.webhooks.configured(self.cache());
        let is_empty = configured.mutating.is_empty() && configured.validating.is_empty();
        (!is_empty && *user != User::system()).then_some(configured)
    }
}

impl Webhooks {
    /// A configuration counts from the moment that its write is acknowledged.
    fn configured(&self, cache: &Cache) -> Arc<Configured> {
        let changed_at = [MUTATING, VALIDATING].map(|resource| cache.last_change(&resource));
        let mut configured = self.configured.lock();
        if configured.changed_at != changed_at {
            let [mutating, validating] = [MUTATING, VALIDATING].map(|resource| {
                let configurations = cache.select(&Selection::all(resource)).into_iter();
                configurations
                    .flat_map(|it| Hook::all_of(&it.to_value(Detail::WithoutManagedFields)))
                    .collect()
            });
            *configured = Arc::new(Configured { changed_at, mutating, validating });
        }
        configured.clone()
    }
}
