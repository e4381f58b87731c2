//! Admission and conversion webhooks: other people's servers, called over HTTPS in the course of a request.

mod admission;
mod client;
mod conversion;
mod hook;
mod review;

use flyball_api::ResourceId;

pub use self::admission::AdmissionWebhooks;
pub use self::client::WebhookClient;
pub use self::conversion::Converter;

pub const MUTATING: ResourceId =
    ResourceId::from_static("mutatingwebhookconfigurations.admissionregistration.k8s.io");
pub const VALIDATING: ResourceId =
    ResourceId::from_static("validatingwebhookconfigurations.admissionregistration.k8s.io");
