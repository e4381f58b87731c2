//! The functions and operators that rules can call.
//!
//! Each library lists its signatures for the checker and has one `call` for the machine. A call is
//! charged here for reading its text arguments once; a function pays for anything beyond that
//! before it does it.

mod collections;
mod conversions;
mod formatting;
mod measures;
mod network;
mod operators;
mod strings;
mod time;

use std::collections::HashMap;
use std::sync::LazyLock;

use itertools::Itertools;

pub use self::conversions::type_named;
use super::value::{Outcome, Text, Val};
use super::{Fault, Meter, Type};

type Call = for<'a> fn(&str, &[Val<'a>], &Meter) -> Outcome<'a>;
type Declare = fn(&mut Signatures);

const LIBRARIES: [(Declare, Call); 8] = [
    (operators::declare, operators::call),
    (conversions::declare, conversions::call),
    (collections::declare, collections::call),
    (strings::declare, strings::call),
    (formatting::declare, formatting::call),
    (time::declare, time::call),
    (network::declare, network::call),
    (measures::declare, measures::call),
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
    library: usize,
}

#[derive(Default)]
struct Signatures {
    by_name: HashMap<String, Vec<Signature>>,
    /// The one that is declaring.
    library: usize,
}

static SIGNATURES: LazyLock<Signatures> = LazyLock::new(|| {
    let mut signatures = Signatures::default();
    for (declare, _) in LIBRARIES {
        declare(&mut signatures);
        signatures.library += 1;
    }
    signatures
});

impl Signatures {
    fn global(&mut self, names: &[&str], parameters: &[Type], result: Type) {
        self.add(Style::Global, names, parameters, result);
    }

    fn method(&mut self, names: &[&str], parameters: &[Type], result: Type) {
        self.add(Style::Method, names, parameters, result);
    }

    fn add(&mut self, style: Style, names: &[&str], parameters: &[Type], result: Type) {
        for name in names {
            let (parameters, result) = (parameters.to_vec(), result.clone());
            let signature = Signature { style, parameters, result, library: self.library };
            self.by_name.entry((*name).to_owned()).or_default().push(signature);
        }
    }
}

/// A name, and the libraries that may have an overload of it for the arguments.
pub struct Function {
    name: &'static str,
    libraries: Vec<usize>,
}

/// The function that takes `arguments`, and the type of its result.
pub fn resolve(name: &str, style: Style, arguments: &[Type]) -> Result<(Function, Type), String> {
    let (name, signatures) =
        SIGNATURES.by_name.get_key_value(name).ok_or_else(|| format!("undeclared reference to '{name}'"))?;
    let fitting = signatures.iter().filter_map(|signature| {
        let mut bindings = [None, None];
        let fits = signature.style == style
            && signature.parameters.len() == arguments.len()
            && signature
                .parameters
                .iter()
                .zip(arguments)
                .all(|(wanted, found)| wanted.accepts(found, &mut bindings));
        fits.then(|| (signature.library, signature.result.bound(&bindings)))
    });
    let (mut libraries, results): (Vec<_>, Vec<_>) = fitting.unzip();
    libraries.dedup();
    let result = results.into_iter().reduce(|a, b| if a == b { a } else { Type::Dyn }).ok_or_else(|| {
        format!("found no matching overload for '{name}' applied to '({})'", arguments.iter().join(", "))
    })?;
    Ok((Function { name, libraries }, result))
}

impl Function {
    pub fn call<'a>(&self, arguments: &[Val<'a>], meter: &Meter) -> Outcome<'a> {
        // Comparisons and tests of either end stop with the shorter argument.
        let sizes = arguments.iter().map(Val::bytes);
        let stops_early = matches!(self.name, "_==_" | "_!=_" | "startsWith" | "endsWith");
        meter.charge_bytes(if stops_early { sizes.min().unwrap_or(0) } else { sizes.sum() })?;
        let mut outcomes =
            self.libraries.iter().map(|library| LIBRARIES[*library].1(self.name, arguments, meter));
        outcomes.find(|outcome| !matches!(outcome, Err(Fault::NoOverload))).unwrap_or(Err(Fault::NoOverload))
    }

    /// Refuses a literal argument on which every run would fail.
    pub fn try_on(&self, literal: &str) -> Result<(), String> {
        let outcome = self.call(&[Val::String(Text::Viewed(literal))], &Meter::default());
        outcome.map(drop).map_err(|fault| format!("invalid {} argument: {fault}", self.name))
    }
}

fn or_fail<T>(value: Option<T>, cause: &str) -> Result<T, Fault> {
    value.ok_or_else(|| Fault::because(cause))
}
