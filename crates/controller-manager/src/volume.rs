//! Storage: binds claims to volumes one to one, provisions `local` volumes, attaches CSI ones,
//! reclaims released ones, and keeps claims and volumes from being deleted while they are in use.
//!
//! A binding is two writes. The volume is pointed at the claim first, at the revision that was seen,
//! so of two claims only one can win it; whoever leads next finishes a binding that was cut short.

mod attachments;
mod claims;
mod ephemeral;
mod local;
#[cfg(test)]
mod tests;
mod volumes;

use flyball_api::Kind;
use flyball_control_loop::Write;

pub use self::{attachments::Attachments, claims::Claims, ephemeral::EphemeralClaims, volumes::Volumes};

fn remove_finalizer<K: Kind + PartialEq>(object: &K, finalizer: &str) -> Option<Write> {
    Write::update(object, |object| object.meta_mut().finalizers.retain(|held| held != finalizer))
}
