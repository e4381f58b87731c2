//! Volumes, the claims on them, and the kinds of `storage.k8s.io/v1`.

mod claim;

pub use self::claim::{Claim, default_claim_spec, validate_claim_spec};
