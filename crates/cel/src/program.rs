//! Declaring what an expression may use, compiling it, and evaluating it.

use std::collections::HashMap;

use itertools::Itertools;
use serde_json::Value;

use crate::check::{Checker, Expr, Variable};
use crate::evaluate::Evaluator;
use crate::formats::Patterns;
use crate::parse::parse;
use crate::{Budget, EvalError, EvalResult, Library, Signatures, Type, Val};

/// What an expression may name, besides the standard functions.
#[derive(Default)]
pub struct Environment {
    variables: Vec<Variable>,
    functions: Signatures,
}

impl Environment {
    /// Declares a variable. A program takes its inputs in the order of these calls.
    pub fn variable(mut self, name: &str, of: Type) -> Self {
        self.variables.push(Variable::new(name, of));
        self
    }

    /// Adds functions, such as the methods of an [opaque](Type::Opaque) variable.
    pub fn library(mut self, library: Library) -> Self {
        self.functions.include(library);
        self
    }
}

/// Compiles the expressions of one CRD or policy. It parses a repeated expression only once, and limits the
/// memory of all their regular expressions together.
#[derive(Default)]
pub struct Compiler {
    parsed: HashMap<String, cel::IdedExpr>,
    pub patterns: Patterns,
}

impl Compiler {
    /// The error is a message for the expression's author.
    pub fn compile(
        &mut self,
        source: &str,
        environment: &Environment,
        result: &Type,
    ) -> Result<Program, String> {
        if !self.parsed.contains_key(source) {
            self.parsed.insert(source.to_owned(), parse(source)?);
        }
        let mut checker =
            Checker::new(environment.variables.clone(), &environment.functions, &mut self.patterns);
        let (root, found) = checker.check(&self.parsed[source])?;
        if found.join(result).is_none() {
            return Err(format!("the expression must evaluate to a {result}, not to {found}"));
        }
        Ok(Program { root, variables: checker.variables })
    }
}

/// A checked expression.
pub struct Program {
    root: Expr,
    variables: Vec<Variable>,
}

/// The value of one variable.
pub enum Input<'a> {
    /// Read as the variable's type. If that is an optional, this is its content.
    Json(&'a Value),
    /// An empty optional if the variable's type is one, and otherwise `null`.
    Absent,
    /// The result of another program, or an [opaque](Val::Opaque) value.
    Value(Val<'a>),
}

impl Program {
    /// Whether the expression mentions this variable.
    pub fn uses(&self, name: &str) -> bool {
        self.variables.iter().any(|variable| variable.is_used && variable.name == name)
    }

    /// # Panics
    /// Unless there is one input for each variable of the environment.
    pub fn evaluate<'a>(&'a self, inputs: &[Input<'a>], budget: &Budget) -> EvalResult<'a> {
        budget.start_evaluation()?;
        let values =
            self.variables.iter().zip_eq(inputs).map(|(variable, input)| match (input, &variable.of) {
                _ if !variable.is_used => Ok(Val::Null),
                (Input::Json(json), Type::Optional(of)) => {
                    Val::view(json, of, budget).map(Some).map(Val::optional)
                }
                (Input::Json(json), of) => Val::view(json, of, budget),
                (Input::Absent, Type::Optional(_)) => Ok(Val::optional(None)),
                (Input::Absent, _) => Ok(Val::Null),
                (Input::Value(value), _) => Ok(value.clone()),
            });
        Evaluator::new(values.try_collect()?, budget).evaluate(&self.root)
    }

    /// Evaluates a condition.
    pub fn holds<'a>(&'a self, inputs: &[Input<'a>], budget: &Budget) -> Result<bool, EvalError> {
        self.evaluate(inputs, budget)?.to_bool()
    }

    /// Evaluates a message.
    pub fn text<'a>(&'a self, inputs: &[Input<'a>], budget: &Budget) -> Result<String, EvalError> {
        match self.evaluate(inputs, budget)? {
            Val::String(text) => Ok(text.to_string()),
            _ => Err(EvalError::NoOverload),
        }
    }
}
