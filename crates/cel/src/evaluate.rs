//! Evaluates a checked expression, and charges each step to the budget.

use cel::common::ast::LiteralValue;
use itertools::Itertools;

use super::check::{Access, Accumulator, Comprehension, Element, Expr};
use super::value::{EvalResult, MapBuilder, Text, Val};
use super::{Budget, EvalError};

pub struct Evaluator<'a, 'm> {
    variables: Vec<Val<'a>>,
    definitions: Definitions<'a, 'm>,
    budget: &'m Budget,
}

/// Gives the value of the definition at a position.
pub type Definitions<'a, 'm> = &'m dyn Fn(usize) -> EvalResult<'a>;

/// An index or key, and the value there.
type Step<'a> = Result<(Val<'a>, Val<'a>), EvalError>;

impl<'a, 'm> Evaluator<'a, 'm> {
    pub fn new(variables: Vec<Val<'a>>, definitions: Definitions<'a, 'm>, budget: &'m Budget) -> Self {
        Self { variables, definitions, budget }
    }

    pub fn evaluate(&mut self, expr: &'a Expr) -> EvalResult<'a> {
        self.budget.charge(if matches!(expr, Expr::Literal(_)) { 0 } else { 1 })?;
        match expr {
            Expr::Literal(literal) => self.literal(literal),
            Expr::Pattern(pattern) => Ok(Val::Pattern(pattern)),
            Expr::TypeName(name) => Ok(Val::Name(name)),
            Expr::Variable(slot) => Ok(self.variables[*slot].clone()),
            Expr::Defined(index, access) => (self.definitions)(*index).map(|value| match access {
                Access::Required => value,
                Access::Optional => Val::optional(Some(value)),
                Access::Presence => Val::Bool(true),
            }),
            Expr::Member(operand, key, access) => self.member(operand, key, *access),
            Expr::List(elements) => {
                self.budget.charge(elements.len())?;
                elements
                    .iter()
                    .filter_map(|element| self.element(element).transpose())
                    .try_collect()
                    .map(Val::list)
            }
            Expr::Map(entries) => self.map(entries),
            Expr::Logic(decisive, operands) => {
                logical(*decisive, operands.iter().map(|side| self.evaluate(side)))
            }
            Expr::Conditional(parts) => {
                let branch = if self.evaluate(&parts[0])?.to_bool()? { 1 } else { 2 };
                self.evaluate(&parts[branch])
            }
            Expr::Fallback { unwrap, operands } => match optional_content(self.evaluate(&operands[0])?)? {
                Some(value) if *unwrap => Ok(value),
                Some(value) => Ok(Val::optional(Some(value))),
                None => self.evaluate(&operands[1]),
            },
            Expr::Comprehension(comprehension) => self.comprehension(comprehension),
            Expr::Call(function, arguments) => {
                let arguments: Vec<_> =
                    arguments.iter().map(|argument| self.evaluate(argument)).try_collect()?;
                function.call(&arguments, self.budget)
            }
        }
    }

    fn literal(&self, literal: &'a LiteralValue) -> EvalResult<'a> {
        Ok(match literal {
            LiteralValue::Null => Val::Null,
            LiteralValue::Boolean(flag) => Val::Bool(**flag),
            LiteralValue::Int(number) => Val::Int(**number),
            LiteralValue::UInt(number) => Val::Uint(**number),
            LiteralValue::Double(number) => Val::Double(**number),
            LiteralValue::String(text) => Val::String(Text::Viewed(text.inner())),
            LiteralValue::Bytes(bytes) => {
                self.budget.charge_bytes(bytes.inner().len())?;
                Val::Bytes(bytes.inner().into())
            }
        })
    }

    fn member(&mut self, operand: &'a Expr, key: &'a Expr, access: Access) -> EvalResult<'a> {
        let (operand, key) = (self.evaluate(operand)?, self.evaluate(key)?);
        let (holder, may_lack) = match &operand {
            Val::Optional(inner) => (inner.as_deref(), true),
            other => (Some(other), access != Access::Required),
        };
        // Null and scalars have no members, which `has` and `?` may ask about, as in `has(oldObject.spec)`.
        let holder =
            holder.filter(|it| !may_lack || matches!(it, Val::List(_) | Val::Map(_) | Val::Object(..)));
        let found = holder.map(|it| it.member(&key, self.budget)).transpose()?.flatten();
        match (access, operand) {
            (Access::Presence, _) => Ok(Val::Bool(found.is_some())),
            (Access::Optional, _) | (_, Val::Optional(_)) => Ok(Val::optional(found)),
            (_, Val::List(_)) => found.ok_or_else(|| EvalError::because("index out of bounds")),
            _ => found.ok_or_else(|| match key {
                Val::String(name) => EvalError::because(format_args!("no such key: {:.100}", &*name)),
                _ => EvalError::because("no such key"),
            }),
        }
    }

    fn element(&mut self, element: &'a Element) -> Result<Option<Val<'a>>, EvalError> {
        let value = self.evaluate(&element.value)?;
        if element.optional { optional_content(value) } else { Ok(Some(value)) }
    }

    fn map(&mut self, entries: &'a [(Expr, Element)]) -> EvalResult<'a> {
        let mut map = MapBuilder::default();
        for (key, element) in entries {
            if let Some(value) = self.element(element)? {
                map.insert(self.evaluate(key)?, value, self.budget)?;
            }
        }
        Ok(map.finish())
    }

    fn comprehension(&mut self, comprehension: &'a Comprehension) -> EvalResult<'a> {
        let (range, budget) = (self.evaluate(&comprehension.range)?, self.budget);
        let steps: Box<dyn Iterator<Item = Step<'a>>> = match &range {
            Val::List(items) => {
                Box::new(items.iter(budget).enumerate().map(|(at, item)| Ok((Val::count(at), item?))))
            }
            Val::Map(entries) if comprehension.has_two_variables => Box::new(entries.iter(budget)),
            Val::Map(entries) => Box::new(entries.iter(budget).map_ok(|(key, _)| (Val::Null, key))),
            Val::Optional(inner) => Box::new(inner.iter().map(|value| Ok((Val::Null, (**value).clone())))),
            _ => return Err(EvalError::NoOverload),
        };
        let results =
            steps.filter_map(|step| step.and_then(|step| self.step(comprehension, step)).transpose());
        accumulate(comprehension.accumulator, results, budget)
    }

    /// The key and what the body makes of one step, unless the filter drops it.
    fn step(
        &mut self,
        comprehension: &'a Comprehension,
        (key, value): (Val<'a>, Val<'a>),
    ) -> Result<Option<(Val<'a>, Val<'a>)>, EvalError> {
        let outside = self.variables.len();
        self.variables.extend(comprehension.has_two_variables.then(|| key.clone()));
        self.variables.push(value);
        let kept = comprehension.filter.as_ref().map_or(Ok(true), |filter| self.evaluate(filter)?.to_bool());
        let result = kept.and_then(|kept| kept.then(|| self.evaluate(&comprehension.body)).transpose());
        self.variables.truncate(outside);
        Ok(result?.map(|result| (key, result)))
    }
}

fn accumulate<'a>(
    accumulator: Accumulator,
    mut results: impl Iterator<Item = Step<'a>>,
    budget: &Budget,
) -> EvalResult<'a> {
    let value = |step: Step<'a>| step.map(|(_, value)| value);
    match accumulator {
        Accumulator::All | Accumulator::Any => logical(accumulator == Accumulator::Any, results.map(value)),
        Accumulator::One => {
            let matches = results.map(|step| value(step)?.to_bool().map(usize::from));
            Ok(Val::Bool(matches.sum::<Result<usize, _>>()? == 1))
        }
        Accumulator::List => results.map(value).try_collect().map(Val::list),
        Accumulator::Optional => results.next().map(value).transpose().map(Val::optional),
        Accumulator::FlatOptional => results.next().map_or(Ok(Val::Optional(None)), value),
        Accumulator::Map | Accumulator::Entries => {
            let mut map = MapBuilder::default();
            for step in results {
                match step? {
                    (key, value) if accumulator == Accumulator::Map => map.insert(key, value, budget)?,
                    (_, Val::Map(entries)) => entries.iter(budget).try_for_each(|entry| {
                        entry.and_then(|(key, value)| map.insert(key, value, budget))
                    })?,
                    _ => return Err(EvalError::NoOverload),
                }
            }
            Ok(map.finish())
        }
    }
}

/// `&&` and `||` are commutative in CEL: a `decisive` operand gives the result even after one that failed.
fn logical<'a>(decisive: bool, operands: impl Iterator<Item = EvalResult<'a>>) -> EvalResult<'a> {
    let mut failure = None;
    for operand in operands {
        match operand.and_then(|operand| operand.to_bool()) {
            Ok(truth) if truth == decisive => return Ok(Val::Bool(decisive)),
            Ok(_) => {}
            Err(EvalError::OverBudget) => return Err(EvalError::OverBudget),
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    failure.map_or(Ok(Val::Bool(!decisive)), Err)
}

fn optional_content(optional: Val<'_>) -> Result<Option<Val<'_>>, EvalError> {
    match optional {
        Val::Optional(inner) => Ok(inner.as_deref().cloned()),
        _ => Err(EvalError::NoOverload),
    }
}
