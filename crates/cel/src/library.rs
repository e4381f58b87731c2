//! The functions and operators that expressions can call.
//!
//! Every call is charged here for reading its text arguments once. A function charges any further work itself,
//! before it does it.

mod collections;
mod conversions;
mod formatting;
mod named_formats;
mod network;
mod operators;
mod quantities;
mod strings;
mod time;
mod versions;

use std::collections::HashMap;
use std::ptr;
use std::sync::LazyLock;

use flyball_api::SmolStr;
use itertools::Itertools;

pub use self::conversions::type_named;
use super::value::{EvalResult, Text, Val};
use super::{Budget, EvalError, Type};

type Call = for<'a> fn(&str, &[Val<'a>], &Budget) -> EvalResult<'a>;

/// A group of functions.
#[derive(Clone, Copy)]
pub struct Library {
    /// Lists the signatures, for the type checker.
    pub declare: fn(&mut Signatures),
    /// Runs the function of the given name. A method's receiver is the first argument. Values of type `dyn` are
    /// not checked beforehand, so it answers arguments that fit no signature with [`EvalError::NoOverload`].
    pub call: Call,
}

const STANDARD_LIBRARIES: [Library; 10] = [
    Library { declare: operators::declare, call: operators::call },
    Library { declare: conversions::declare, call: conversions::call },
    Library { declare: collections::declare, call: collections::call },
    Library { declare: strings::declare, call: strings::call },
    Library { declare: formatting::declare, call: formatting::call },
    Library { declare: time::declare, call: time::call },
    Library { declare: network::declare, call: network::call },
    Library { declare: quantities::declare, call: quantities::call },
    Library { declare: versions::declare, call: versions::call },
    Library { declare: named_formats::declare, call: named_formats::call },
];

const A: Type = Type::Parameter(0);
const B: Type = Type::Parameter(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    Global,
    /// Written after its first argument.
    Method,
}

struct Signature {
    style: Style,
    parameters: Vec<Type>,
    result: Type,
}

/// The declared functions and methods of some libraries.
#[derive(Default)]
pub struct Signatures {
    /// Each overload comes with the position of its library in `implementations`.
    by_name: HashMap<String, Vec<(usize, Signature)>>,
    implementations: Vec<Call>,
}

static STANDARD: LazyLock<Signatures> = LazyLock::new(|| {
    let mut signatures = Signatures::default();
    STANDARD_LIBRARIES.into_iter().for_each(|library| signatures.include(library));
    signatures
});

impl Signatures {
    /// Declares a function under each of the names.
    pub fn global(&mut self, names: &[&str], parameters: &[Type], result: Type) {
        self.add(Style::Global, names, parameters, result);
    }

    /// Declares a method under each of the names. The first parameter is its receiver.
    pub fn method(&mut self, names: &[&str], parameters: &[Type], result: Type) {
        self.add(Style::Method, names, parameters, result);
    }

    fn add(&mut self, style: Style, names: &[&str], parameters: &[Type], result: Type) {
        for name in names {
            let signature = Signature { style, parameters: parameters.to_vec(), result: result.clone() };
            self.by_name.entry((*name).to_owned()).or_default().push((self.implementations.len(), signature));
        }
    }

    pub(crate) fn include(&mut self, library: Library) {
        (library.declare)(self);
        self.implementations.push(library.call);
    }

    fn overloads(&self, name: &str) -> impl Iterator<Item = (Call, &Signature)> {
        let overloads = self.by_name.get(name).into_iter().flatten();
        overloads.map(|(library, signature)| (self.implementations[*library], signature))
    }

    /// The function, standard or declared here, that takes `arguments`, and the type of its result.
    pub(crate) fn resolve(
        &self,
        name: &str,
        style: Style,
        arguments: &[Type],
    ) -> Result<(Function, Type), String> {
        let overloads: Vec<_> = STANDARD.overloads(name).chain(self.overloads(name)).collect();
        if overloads.is_empty() {
            return Err(format!("undeclared reference to '{name}'"));
        }
        let (mut implementations, results): (Vec<_>, Vec<_>) = overloads
            .into_iter()
            .filter_map(|(call, signature)| Some((call, signature.result_for(style, arguments)?)))
            .unzip();
        implementations.dedup_by(|a, b| ptr::fn_addr_eq(*a, *b));
        let result =
            results.into_iter().reduce(|a, b| if a == b { a } else { Type::Dyn }).ok_or_else(|| {
                format!(
                    "found no matching overload for '{name}' applied to '({})'",
                    arguments.iter().join(", ")
                )
            })?;
        Ok((Function { name: name.into(), implementations }, result))
    }
}

impl Signature {
    /// The type of the result, if the arguments fit.
    fn result_for(&self, style: Style, arguments: &[Type]) -> Option<Type> {
        let mut bindings = [None, None];
        let fits = self.style == style
            && self.parameters.len() == arguments.len()
            && self
                .parameters
                .iter()
                .zip(arguments)
                .all(|(wanted, found)| wanted.accepts(found, &mut bindings));
        fits.then(|| self.result.bound(&bindings))
    }
}

/// A name, and the libraries that may have an overload of it for the arguments.
pub struct Function {
    name: SmolStr,
    implementations: Vec<Call>,
}

impl Function {
    pub fn call<'a>(&self, arguments: &[Val<'a>], budget: &Budget) -> EvalResult<'a> {
        // Comparisons and tests of either end stop with the shorter argument.
        let sizes = arguments.iter().map(Val::bytes);
        let stops_early = matches!(&*self.name, "_==_" | "_!=_" | "startsWith" | "endsWith");
        budget.charge_bytes(if stops_early { sizes.min().unwrap_or(0) } else { sizes.sum() })?;
        let mut outcomes = self.implementations.iter().map(|call| call(&self.name, arguments, budget));
        outcomes
            .find(|outcome| !matches!(outcome, Err(EvalError::NoOverload)))
            .unwrap_or(Err(EvalError::NoOverload))
    }

    /// Refuses a literal argument on which every call would fail.
    pub fn check_literal(&self, literal: &str) -> Result<(), String> {
        let outcome = self.call(&[Val::String(Text::Viewed(literal))], &Budget::default());
        outcome.map(drop).map_err(|error| format!("invalid {} argument: {error}", self.name))
    }
}

fn or_fail<T>(value: Option<T>, cause: &str) -> Result<T, EvalError> {
    value.ok_or_else(|| EvalError::because(cause))
}
