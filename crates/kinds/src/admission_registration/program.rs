//! The expressions of a policy, compiled, and what they make of one request with one parameter.
//!
//! One compiler reads a policy to validate it, to check its types and to enforce it.

use flyball_api::ErrorReason;
use flyball_cel::{Activation, Budget, Environment, EvalError, Type, Val};

use super::expressions::{Compilation, Expression, Inputs, Purpose, all_hold};
use crate::{Field, formats::is_computed_message};

pub const REASONS: [ErrorReason; 3] =
    [ErrorReason::Forbidden, ErrorReason::Invalid, ErrorReason::RequestEntityTooLarge];
const MAX_ANNOTATION_BYTES: usize = 10 << 10;

pub struct PolicyProgram {
    environment: Environment,
    body: Body,
}

pub(super) struct Body {
    conditions: Vec<Expression>,
    validations: Vec<Validation>,
    /// Each with its key.
    annotations: Vec<(String, Expression)>,
}

struct Validation {
    condition: Expression,
    message: Option<String>,
    computed_message: Option<Expression>,
    reason: ErrorReason,
}

/// Empty if the policy has nothing to say.
#[derive(Debug, Default)]
pub struct Evaluation<'a> {
    pub violations: Vec<Violation>,
    /// The key and the value of each audit annotation, or why it has none.
    pub annotations: Vec<Result<(&'a str, String), String>>,
}

#[derive(Debug)]
pub struct Violation {
    /// The position of its validation. Zero for an error in the match conditions.
    pub index: usize,
    pub message: String,
    pub reason: ErrorReason,
    /// Whether an expression could not be evaluated, which the failure policy may ignore.
    pub is_error: bool,
}

impl Violation {
    fn error(index: usize, message: String) -> Self {
        Self { index, message, reason: ErrorReason::Invalid, is_error: true }
    }
}

impl PolicyProgram {
    /// Takes a policy's `spec`. What does not compile is reported on its field.
    pub fn compile(spec: Field) -> Self {
        let mut compilation = Compilation::new(Type::Dyn, spec.has("paramKind").then_some(Type::Dyn));
        Self { body: Body::compile(spec, &mut compilation), environment: compilation.finish() }
    }

    pub fn evaluate<'a>(&'a self, inputs: &Inputs) -> Evaluation<'a> {
        let activation = inputs.activate(&self.environment);
        match all_hold(&self.body.conditions, &activation) {
            Ok(true) => {}
            Ok(false) => return Evaluation::default(),
            Err(why) => {
                return Evaluation { violations: vec![Violation::error(0, why)], annotations: Vec::new() };
            }
        }
        let violations = self.body.violations(&activation);
        let budget = Budget::for_policy();
        let annotations = self.body.annotations.iter().filter_map(|(key, expression)| {
            let value = expression.evaluate(&activation, &budget, annotation_value).transpose()?;
            Some(value.map(|value| (key.as_str(), value)))
        });
        Evaluation { violations, annotations: annotations.collect() }
    }
}

impl Body {
    pub(super) fn compile<'a>(spec: Field<'a>, compilation: &mut Compilation<'a>) -> Self {
        // Match conditions come first, since they may not read the variables.
        let conditions = compilation.conditions(spec.get("matchConditions"));
        spec.get("variables").items().for_each(|variable| compilation.variable(variable));
        let validations =
            spec.get("validations").items().map(|it| Validation::compile(it, compilation)).collect();
        let annotations = spec.get("auditAnnotations").items().map(|it| {
            (
                it.get("key").str().into(),
                compilation.expression(it.get("valueExpression"), Purpose::Annotation),
            )
        });
        Self { conditions, validations, annotations: annotations.collect() }
    }

    /// Messages get what is left of the budget, so a costly one cannot change a verdict.
    fn violations<'a>(&'a self, activation: &Activation<'a>) -> Vec<Violation> {
        let budget = Budget::for_policy();
        let affordable = self.validations.iter().take_while(|_| !budget.is_spent());
        let verdicts: Vec<_> = affordable.map(|it| (it, it.condition.holds(activation, &budget))).collect();
        let violations =
            verdicts.into_iter().enumerate().filter_map(|(index, (validation, verdict))| match verdict {
                Ok(true) => None,
                Ok(false) => {
                    let message = validation.message(activation, &budget);
                    Some(Violation { index, message, reason: validation.reason, is_error: false })
                }
                Err(why) => Some(Violation::error(index, why)),
            });
        violations.collect()
    }
}

impl Validation {
    fn compile<'a>(validation: Field<'a>, compilation: &mut Compilation<'a>) -> Self {
        let given = |name| validation.get(name).unless_zero().present();
        let reason = REASONS.into_iter().find(|it| it.as_str() == validation.get("reason").str());
        Self {
            condition: compilation.expression(validation.get("expression"), Purpose::Condition),
            message: given("message").map(|message| message.str().trim().into()),
            computed_message: given("messageExpression")
                .map(|it| compilation.expression(it, Purpose::Message)),
            reason: reason.unwrap_or(ErrorReason::Invalid),
        }
    }

    fn message<'a>(&'a self, activation: &Activation<'a>, budget: &Budget) -> String {
        let read = |value| match value {
            Val::String(text) if is_computed_message(&text) => Ok(text.trim().to_owned()),
            _ => Err(EvalError::NoOverload),
        };
        let computed =
            self.computed_message.as_ref().and_then(|it| it.evaluate(activation, budget, read).ok());
        computed
            .or_else(|| self.message.clone())
            .unwrap_or_else(|| format!("failed expression: {}", self.condition.source))
    }
}

/// Null and a blank string mean no annotation.
fn annotation_value(value: Val) -> Result<Option<String>, EvalError> {
    match value {
        Val::Null => Ok(None),
        Val::String(text) => {
            let text = text.trim();
            Ok((!text.is_empty()).then(|| text[..text.floor_char_boundary(MAX_ANNOTATION_BYTES)].to_owned()))
        }
        _ => Err(EvalError::Failed("the value is neither a string nor null".into())),
    }
}
