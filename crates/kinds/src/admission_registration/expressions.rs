//! What the expressions of webhooks and policies may name, and how one is compiled and evaluated.

use flyball_cel::{Activation, Budget, Compiler, Environment, EvalError, Fields, Input, Program, Type, Val};
use flyball_schema::Schema;
use serde_json::Value;

use super::authorizer::{self, AUTHORIZER, AccessCheck, RESOURCE_CHECK};
use super::matching::MAX_MATCH_CONDITIONS;
use crate::{Field, cel_type};

const PARAMS: &str = "params";
const VARIABLES: &str = "variables";
const ACCESS_VARIABLES: [&str; 2] = ["authorizer", "authorizer.requestResource"];

/// The values of the variables. Each is null where it does not apply.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub object: &'a Value,
    pub old_object: &'a Value,
    /// As in an AdmissionReview.
    pub request: &'a Value,
    pub namespace_object: &'a Value,
    pub params: &'a Value,
    pub access: &'a AccessCheck,
}

impl<'a> Inputs<'a> {
    pub(super) fn activate(&self, environment: &'a Environment) -> Activation<'a> {
        let json = [self.object, self.old_object, self.request, self.namespace_object, self.params];
        let access = authorizer::values(self.access, self.request).map(Input::Value);
        let inputs = json.map(Input::Json).into_iter().chain(access).chain([Input::Absent]);
        Activation::new(environment, inputs.collect())
    }
}

/// Declares the variables in the order of [`Inputs::activate`].
fn environment(object: Type, params: Type) -> Environment {
    let namespace = Schema::builtin("v1", "Namespace").map_or(Type::Dyn, |it| cel_type::of_builtin(&it));
    Environment::default()
        .variable("object", object.clone())
        .variable("oldObject", object)
        .variable("request", request_type())
        .variable("namespaceObject", namespace)
        .variable(PARAMS, params)
        .variable(ACCESS_VARIABLES[0], Type::Opaque(AUTHORIZER))
        .variable(ACCESS_VARIABLES[1], Type::Opaque(RESOURCE_CHECK))
        .variable(VARIABLES, Type::Object(Fields::new().into()))
        .library(authorizer::LIBRARY)
}

fn request_type() -> Type {
    let object = |texts: &[&str], others: &[(&str, &Type)]| {
        let fields = texts.iter().map(|name| (*name, &Type::String)).chain(others.iter().copied());
        Type::Object(fields.map(|(name, of)| (name.to_owned(), of.clone())).collect::<Fields>().into())
    };
    let [kind, resource] = ["kind", "resource"].map(|last| object(&["group", "version", last], &[]));
    let texts = Type::list(Type::String);
    let user = object(
        &["username", "uid"],
        &[("groups", &texts), ("extra", &Type::map(Type::String, texts.clone()))],
    );
    object(
        &["name", "namespace", "operation", "subResource", "requestSubResource"],
        &[
            ("kind", &kind),
            ("requestKind", &kind),
            ("resource", &resource),
            ("requestResource", &resource),
            ("userInfo", &user),
            ("dryRun", &Type::Bool),
            ("options", &Type::Dyn),
        ],
    )
}

/// What an expression is for, which decides what it may name and must yield.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Condition,
    Message,
    Annotation,
    Variable,
}

/// Compiles the expressions of one webhook or policy.
pub struct Compilation<'a> {
    compiler: Compiler,
    environment: Environment,
    has_params: bool,
    /// Each expression that did not compile, with the reason.
    pub failures: Vec<(Field<'a>, String)>,
}

impl<'a> Compilation<'a> {
    /// Without a type for `params`, no expression may name them.
    pub fn new(object: Type, params: Option<Type>) -> Self {
        Self {
            compiler: Compiler::default(),
            has_params: params.is_some(),
            environment: environment(object, params.unwrap_or(Type::Dyn)),
            failures: Vec::new(),
        }
    }

    pub fn expression(&mut self, source: Field<'a>, purpose: Purpose) -> Expression {
        let program = self.program(source.str(), purpose);
        self.failures.extend(program.as_ref().err().map(|why| (source, why.clone())));
        Expression { source: source.str().trim().into(), program }
    }

    pub fn conditions(&mut self, conditions: Field<'a>) -> Vec<Expression> {
        let conditions = conditions.items().take(MAX_MATCH_CONDITIONS);
        conditions.map(|it| self.expression(it.get("expression"), Purpose::Condition)).collect()
    }

    /// The expressions that are compiled from now on may read it.
    pub fn variable(&mut self, variable: Field<'a>) {
        let program = self.expression(variable.get("expression"), Purpose::Variable).program;
        self.environment.define(VARIABLES, variable.get("name").str(), program);
    }

    /// Reports the failures on their fields.
    pub fn finish(self) -> Environment {
        for (source, why) in self.failures {
            match source.str().trim() {
                "" => source.missing("the expression is blank"),
                _ => source.invalid(format_args!("compilation failed: {why}")),
            }
        }
        self.environment
    }

    fn program(&mut self, source: &str, purpose: Purpose) -> Result<Program, String> {
        let result = match purpose {
            Purpose::Condition => Type::Bool,
            Purpose::Message => Type::String,
            Purpose::Annotation | Purpose::Variable => Type::Dyn,
        };
        let program = self.compiler.compile(source, &self.environment, &result)?;
        if !self.has_params && program.uses(PARAMS) {
            return Err("undeclared reference to 'params', which takes a policy with a paramKind".into());
        }
        match (purpose, program.result()) {
            (Purpose::Message, _) if ACCESS_VARIABLES.iter().any(|name| program.uses(name)) => {
                Err("undeclared reference to 'authorizer', which a message may not use".into())
            }
            (Purpose::Annotation, found) if !matches!(found, Type::String | Type::Null | Type::Dyn) => {
                Err(format!("the expression must evaluate to a string or null, not to {found}"))
            }
            _ => Ok(program),
        }
    }
}

pub struct Expression {
    pub source: String,
    /// An error only for what another version has stored, and this one cannot compile.
    program: Result<Program, String>,
}

impl Expression {
    /// Evaluates it, and passes the value to `read`. The error is in Kubernetes' words.
    pub fn evaluate<'a, T>(
        &'a self,
        activation: &Activation<'a>,
        budget: &Budget,
        read: impl FnOnce(Val<'a>) -> Result<T, EvalError>,
    ) -> Result<T, String> {
        let program = self.program.as_ref().map_err(|why| format!("compilation error: {why}"))?;
        let outcome = activation.evaluate(program, budget).and_then(read);
        outcome.map_err(|error| format!("expression '{}' resulted in error: {error}", self.source))
    }

    pub fn holds<'a>(&'a self, activation: &Activation<'a>, budget: &Budget) -> Result<bool, String> {
        self.evaluate(activation, budget, |value| value.to_bool())
    }
}

/// A condition that is false decides, even beside one that cannot be evaluated.
pub fn all_hold<'a>(conditions: &'a [Expression], activation: &Activation<'a>) -> Result<bool, String> {
    let (budget, mut outcome) = (Budget::for_match_conditions(), Ok(true));
    for condition in conditions {
        match condition.holds(activation, &budget) {
            Ok(false) => return Ok(false),
            other => outcome = outcome.and(other),
        }
    }
    outcome
}

/// A webhook's `matchConditions`.
pub struct MatchConditions {
    environment: Environment,
    conditions: Vec<Expression>,
}

impl MatchConditions {
    /// Nothing if there are none. What does not compile is reported on its field.
    pub fn compile(conditions: Field) -> Option<Self> {
        let mut compilation = (!conditions.is_empty()).then(|| Compilation::new(Type::Dyn, None))?;
        Some(Self { conditions: compilation.conditions(conditions), environment: compilation.finish() })
    }

    pub fn hold(&self, inputs: &Inputs) -> Result<bool, String> {
        all_hold(&self.conditions, &inputs.activate(&self.environment))
    }
}
