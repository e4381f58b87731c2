//! Declaring what an expression may use, compiling it, and evaluating it.

use std::cell::OnceCell;
use std::collections::HashMap;

use itertools::Itertools;
use serde_json::Value;

use crate::check::{Checker, Definition, Expr, Extent, Variable};
use crate::evaluate::{Definitions, Evaluator};
use crate::formats::Patterns;
use crate::parse::parse;
use crate::{Budget, EvalError, EvalResult, Library, Signatures, Type, Val};

/// What an expression may name, besides the standard functions.
#[derive(Default)]
pub struct Environment {
    variables: Vec<Variable>,
    functions: Signatures,
    definitions: HashMap<String, Definition>,
    /// Those of the definitions, each with its name.
    programs: Vec<(String, Result<Program, String>)>,
}

impl Environment {
    /// Declares a variable. A program takes its inputs in the order of these calls.
    ///
    /// The name may be that of another variable, a dot and a word.
    pub fn variable(mut self, name: &str, of: Type) -> Self {
        self.variables.push(Variable::new(name, of));
        self
    }

    /// Adds functions, such as the methods of an [opaque](Type::Opaque) variable.
    pub fn library(mut self, library: Library) -> Self {
        self.functions.include(library);
        self
    }

    /// Lets later expressions read the value of `program`, which was compiled in this environment, as
    /// `variable.field`. They must be evaluated in an [`Activation`]. One that did not compile fails when it is read.
    ///
    /// As in Kubernetes, the objects in its value lose their types.
    pub fn define(&mut self, variable: &str, field: &str, program: Result<Program, String>) {
        let (of, extent) = program
            .as_ref()
            .map_or((Type::Dyn, Extent::default()), |it| (it.result.without_objects(), it.extent));
        let name = format!("{variable}.{field}");
        self.definitions.insert(name.clone(), Definition { index: self.programs.len(), of, extent });
        self.programs.push((name, program));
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
        let mut checker = Checker::new(
            environment.variables.clone(),
            &environment.definitions,
            &environment.functions,
            &mut self.patterns,
        );
        let (root, found) = checker.check(&self.parsed[source])?;
        if found.join(result).is_none() {
            return Err(format!("the expression must evaluate to a {result}, not to {found}"));
        }
        Ok(Program { root, result: found, extent: checker.extent()?, variables: checker.variables })
    }
}

/// A checked expression.
pub struct Program {
    root: Expr,
    result: Type,
    extent: Extent,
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
    /// The type of its value.
    pub fn result(&self) -> &Type {
        &self.result
    }

    /// Whether the expression mentions this variable.
    pub fn uses(&self, name: &str) -> bool {
        self.variables.iter().any(|variable| variable.is_used && variable.name == name)
    }

    /// # Panics
    /// Unless there is one input for each variable of the environment.
    pub fn evaluate<'a>(&'a self, inputs: &[Input<'a>], budget: &Budget) -> EvalResult<'a> {
        self.run(
            inputs,
            &|_| Err(EvalError::because("a definition has no value outside an activation")),
            budget,
        )
    }

    fn run<'a>(
        &'a self,
        inputs: &[Input<'a>],
        definitions: Definitions<'a, '_>,
        budget: &Budget,
    ) -> EvalResult<'a> {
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
        Evaluator::new(values.try_collect()?, definitions, budget).evaluate(&self.root)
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

/// One set of inputs for the programs of an environment. Each of its definitions is evaluated at most once, when
/// a program first reads it.
pub struct Activation<'a> {
    environment: &'a Environment,
    inputs: Vec<Input<'a>>,
    values: Vec<OnceCell<EvalResult<'a>>>,
}

impl<'a> Activation<'a> {
    pub fn new(environment: &'a Environment, inputs: Vec<Input<'a>>) -> Self {
        Self { environment, inputs, values: vec![OnceCell::new(); environment.programs.len()] }
    }

    /// # Panics
    /// If `program` is of another environment, or unless there is one input for each variable.
    pub fn evaluate(&self, program: &'a Program, budget: &Budget) -> EvalResult<'a> {
        program.run(&self.inputs, &|index| self.defined(index, budget), budget)
    }

    /// A definition reads only earlier ones, so it never waits for itself.
    fn defined(&self, index: usize, budget: &Budget) -> EvalResult<'a> {
        let (name, program) = &self.environment.programs[index];
        let evaluate = || {
            let program = program.as_ref().map_err(EvalError::because);
            program.and_then(|it| budget.nested(|| self.evaluate(it, budget))).map_err(|error| match error {
                EvalError::OverBudget => error,
                _ => EvalError::because(format_args!("{name}: {error}")),
            })
        };
        self.values[index].get_or_init(evaluate).clone()
    }
}
