//! The kit for writing controllers. Flyball's own are built from it.
//!
//! ```text
//! one watch ─ Informer ─ Snapshot ─ handlers ─ work queue ─ Controller::plan ─ executor ─ API server
//! ```
//!
//! A [`Controller`] says what it [`Watches`], and turns a [`Snapshot`] of the cluster into a [`Plan`].
//! It does nothing itself, so it is tested without a cluster, in a [`Sandbox`].
//!
//! ```
//! use flyball_control_loop::{kinds::ConfigMap, schemars::JsonSchema, *};
//! use serde::{Deserialize, Serialize};
//!
//! #[derive(CustomKind, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
//! #[kind(group = "example.com", version = "v1")]
//! struct GreetingSpec {
//!     name: String,
//! }
//!
//! /// Keeps a ConfigMap beside each Greeting.
//! #[derive(Clone)]
//! struct Greeter;
//!
//! impl Controller for Greeter {
//!     const NAME: &'static str = "greeter";
//!     type Key = ObjectKey;
//!
//!     fn watches(watches: &mut Watches<Self>) {
//!         watches.plans::<Greeting>();
//!         watches.owns::<Greeting, ConfigMap>();
//!     }
//!
//!     fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
//!         let Some(greeting) = cx.cluster.get::<Greeting>(key) else { return Plan::idle() };
//!         let wanted = json!({"data": {"text": format!("Hello, {}", greeting.spec.name)}});
//!         let mut plan = Plan::about(greeting);
//!         _ = plan.own::<ConfigMap>(cx.cluster, greeting, &key.name, wanted);
//!         plan
//!     }
//! }
//!
//! let mut sandbox = Sandbox::new(Greeter);
//! sandbox.put::<Greeting>("first", json!({"spec": {"name": "world"}}));
//! assert_eq!(sandbox.settle(), "create ConfigMap first: Missing");
//! assert_eq!(sandbox.get::<ConfigMap>("first").data["text"], "Hello, world");
//! ```
//!
//! | To | See |
//! |---|---|
//! | Define a kind | [`CustomKind`](macro@CustomKind) |
//! | Write `main` | [`Program`] |
//! | Keep objects that yours owns | [`Plan::own`] |
//! | Act outside the cluster, and clean up there | [`Plan::effect`], [`Plan::with_finalizer`] |
//! | Tell users what happened | [`Reason`], [`Write::update_status`] |
//! | Only hear of changes | [`Observer`], [`Informer`] |
//! | Make plain requests | [`connect`], [`Api`] |
//!
//! What this reference shows is the kit's public API. Items that are hidden from it are for Flyball's own
//! programs, and may change in any release.

#![warn(missing_docs)]

// Lets the derive name this crate in the same way inside it and outside.
#[cfg(test)]
extern crate self as flyball_control_loop;

mod api;
mod clock;
mod controller;
mod credentials;
mod custom;
mod effect;
mod election;
mod events;
mod executor;
mod informer;
mod manager;
mod metrics;
mod observer;
mod plan;
mod program;
mod query;
mod queue;
mod sandbox;
mod snapshot;
mod worker;
mod write;

pub use api::Api;
pub use clock::Clock;
pub use controller::{Context, Controller, Refusal, Trigger, Watches};
pub use credentials::connect;
pub use custom::CustomKind;
pub use effect::EffectResult;
pub use events::{Note, Recorder, Subject};
pub use flyball_api::{
    ApiError, Condition, ConditionStatus, Conditions, ErrorCause, ErrorReason, Kind, Meta, Object, ObjectKey,
    Resource, Selector, kinds, proto, time::after_seconds,
};
pub use flyball_client::{ApiPath, Client};
/// Makes a kind out of its spec: for `WebsiteSpec`, a struct `Website` with `metadata`, `spec` and perhaps
/// `status`, which has a [definition](CustomKind::definition) and works wherever a [`Kind`] does.
///
/// ```
/// use flyball_control_loop::{CustomKind, Kind, schemars::{self, JsonSchema}};
/// use serde::{Deserialize, Serialize};
///
/// /// Doc comments become the text of `kubectl explain`.
/// #[derive(CustomKind, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
/// #[kind(group = "example.com", version = "v1", status = PoolStatus, short_name = "pl")]
/// #[kind(scale(spec = ".spec.size", status = ".status.size"))]
/// #[kind(column(name = "Size", path = ".status.size"))]
/// struct PoolSpec {
///     #[schemars(range(max = 100))]
///     size: u16,
/// }
///
/// #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
/// struct PoolStatus {
///     size: u16,
/// }
///
/// assert_eq!(Pool::new("small", PoolSpec { size: 2 }).encode()["apiVersion"], "example.com/v1");
/// assert_eq!(Pool::definition()["metadata"]["name"], "pools.example.com");
/// ```
///
/// | In `#[kind(...)]` | Meaning |
/// |---|---|
/// | `group = "example.com"`, `version = "v1"` | Required |
/// | `name = Website` | The kind's name. The default is the spec's, less `Spec` |
/// | `plural = "websites"` | The default adds `s`, `es` or `ies` |
/// | `cluster_wide` | Its objects are in no namespace |
/// | `status = WebsiteStatus` | The type of `status`, which is then a subresource |
/// | `scale(spec = "...", status = "...", selector = "...")` | The paths for `kubectl scale`. An autoscaler also needs `selector` |
/// | `column(name = "...", path = "...", wide)` | A column of `kubectl get`, or with `wide` of `-o wide`. May be repeated |
/// | `short_name = "ws"`, `category = "all"` | May be repeated |
///
/// The spec and the status both derive all that `PoolStatus` does above. Their `serde` and `schemars`
/// attributes give the schema its names, defaults and limits, and
/// `#[schemars(extend("x-kubernetes-validations" = [{"rule": "self >= oldSelf"}]))]` adds a rule.
/// Where a structural schema cannot describe a type, such as one that contains itself, any value is accepted.
///
/// A mistake in the attributes is an error at compile time:
///
/// ```compile_fail
/// # use flyball_control_loop::{CustomKind, schemars::{self, JsonSchema}};
/// #[derive(CustomKind, Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize, JsonSchema)]
/// #[kind(group = "Example", version = "v1")] // expected a domain in lower case, such as `example.com`
/// struct PoolSpec {}
/// ```
pub use flyball_control_loop_derive::CustomKind;
pub use informer::{Informer, Interests};
#[doc(no_inline)]
pub use jiff::{self, Timestamp};
#[doc(no_inline)]
pub use k8s_openapi;
pub use manager::Manager;
pub use observer::Observer;
pub use plan::{NameTaken, Outcome, Plan, Reason};
pub use program::Program;
pub use query::{Answer, Query};
pub use sandbox::Sandbox;
#[doc(no_inline)]
pub use schemars;
#[doc(no_inline)]
pub use serde_json::{self, json};
pub use snapshot::{AnyChange, Change, Index, Snapshot};
pub use write::{Verb, Write};

/// For Flyball's own daemons and simulator. It is not public API, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::{events::COMBINED_EVENT_PREFIX, manager::ManagerOptions};
}

/// For the derive's output. It is not public API.
#[doc(hidden)]
pub mod __private {
    pub use flyball_api::{
        Scope,
        kinds::{encode, is_default},
    };
    pub use serde;

    pub use crate::custom::{Column, Definition, Scale, structural};
}
