//! The Common Expression Language, as Kubernetes uses it in CRDs, webhooks and admission policies.
//!
//! An [`Environment`] declares the variables, and any functions beyond Kubernetes' standard ones. A [`Compiler`]
//! checks an expression against it, and the [`Program`] is then evaluated any number of times.
//!
//! ```
//! use flyball_cel::{Budget, Compiler, Environment, Input, Type};
//!
//! let environment = Environment::default().variable("ports", Type::list(Type::Int));
//! let program = Compiler::default().compile("ports.all(p, p > 1023)", &environment, &Type::Bool).unwrap();
//! let ports = serde_json::json!([8080, 8443]);
//! assert_eq!(program.holds(&[Input::Json(&ports)], &Budget::default()), Ok(true));
//! ```
//!
//! The `cel` crate only parses here, since it neither checks types nor counts cost. Every step is charged to a
//! [`Budget`] before it is taken. One unit pays for one step, one new value or ten bytes, which bounds memory as
//! well as time. JSON is read in place.

mod budget;
mod check;
mod evaluate;
pub mod formats;
mod library;
mod parse;
mod program;
#[cfg(test)]
mod tests;
mod types;
mod value;

pub use self::{
    budget::Budget,
    library::{Library, Signatures},
    program::{Activation, Compiler, Environment, Input, Program},
    types::{Fields, ListType, Type, is_keyword},
    value::{EvalResult, Val},
};

const MAX_SOURCE_BYTES: usize = 100_000;
/// Parsing, checking and evaluation all recurse once for each level.
const MAX_NESTING: u16 = 100;
/// Each list, map or optional may wrap the one before, so this bounds how deep a value can get.
const MAX_CONTAINERS: u16 = 256;
/// An expression together with the definitions that it reads may reach this many times those two limits.
const DEFINITIONS_ALLOWANCE: u16 = 2;

/// Why an evaluation gave no value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EvalError {
    #[error("no such overload")]
    NoOverload,
    #[error("cost limit exceeded")]
    OverBudget,
    #[error("{0}")]
    Failed(String),
}

impl EvalError {
    fn because(cause: impl ToString) -> Self {
        Self::Failed(cause.to_string())
    }
}
