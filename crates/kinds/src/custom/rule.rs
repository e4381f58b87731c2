//! One entry of `x-kubernetes-validations`.

use flyball_api::Problem;
use flyball_cel::{Budget, Compiler, Environment, Input, Program, Type};
use serde_json::Value;

use super::json_path::JsonPath;
use super::node::{Node, SchemaType};
use crate::Field;
use crate::formats::{is_computed_message, is_one_line};

const REASONS: [Problem; 4] = [Problem::Duplicate, Problem::Forbidden, Problem::Invalid, Problem::Required];
const OLD_SELF: &str = "oldSelf";

pub struct Rule {
    condition: Program,
    /// Whether a rule that reads `oldSelf` runs when there is none.
    old_is_optional: bool,
    message: String,
    computed_message: Option<Program>,
    reason: Problem,
    /// From the value that the rule is about to the field that an error names.
    field_path: Vec<String>,
}

impl Rule {
    pub fn compile(
        entry: Field,
        node: &Node,
        is_correlatable: bool,
        compiler: &mut Compiler,
    ) -> Option<Self> {
        let (source, message, optional) =
            (entry.get("rule").required(), entry.get("message"), entry.get("optionalOldSelf"));
        let (of, old_is_optional) = (&node.cel_type, optional.is_true());
        let old_type = if old_is_optional { Type::optional(of.clone()) } else { of.clone() };
        let environment = Environment::default().variable("self", of.clone()).variable(OLD_SELF, old_type);
        let mut program = |source: Field, result| {
            let compiled = compiler.compile(source.as_str()?, &environment, result);
            compiled.map_err(|why| source.invalid(format_args!("compilation failed: {why}"))).ok()
        };
        let computed_message = program(entry.get("messageExpression"), &Type::String);
        let condition = program(source, &Type::Bool)?;

        message.must(is_one_line(message.str()), "must be one line that is not blank");
        if !is_one_line(source.str()) && !message.is_set() && computed_message.is_none() {
            message.missing("message must be specified if rule contains line breaks");
        }
        source.must(
            is_correlatable || !condition.uses(OLD_SELF),
            "oldSelf cannot be used in a list whose items have no keys",
        );
        optional.must(condition.uses(OLD_SELF), "may not be set if oldSelf is not used in rule");
        let reason = entry.get("reason").one_of(&REASONS.map(Problem::reason)).str();
        let path = entry.get("fieldPath");
        let field_path = field_names(path.str()).filter(|names| node.descend(names).is_some());
        path.must(
            field_path.is_some(),
            "must be a path to a field of this schema, such as .a.b or .a['b.c']",
        );
        Some(Self {
            condition,
            old_is_optional,
            message: message
                .as_str()
                .map_or_else(|| format!("failed rule: {}", source.str().trim()), |text| text.trim().into()),
            computed_message,
            reason: REASONS.into_iter().find(|known| known.reason() == reason).unwrap_or(Problem::Invalid),
            field_path: field_path.unwrap_or_default(),
        })
    }

    pub fn enforce(&self, new: Field, old: Option<&Value>, is_unchanged: bool, budget: &Budget) {
        let applies =
            if self.condition.uses(OLD_SELF) { old.is_some() || self.old_is_optional } else { !is_unchanged };
        if !applies {
            return;
        }
        let type_name = || SchemaType::of_value(new.value()).map(SchemaType::name).into();
        let inputs = [Input::Json(new.value()), old.map_or(Input::Absent, Input::Json)];
        match self.condition.holds(&inputs, budget) {
            Ok(true) => {}
            Ok(false) => {
                let computed =
                    self.computed_message.as_ref().and_then(|message| message.text(&inputs, budget).ok());
                let computed = computed.filter(|text| is_computed_message(text));
                let shown = match new.value() {
                    Value::Array(_) | Value::Object(_) => &Value::Null,
                    _ if matches!(self.reason, Problem::Required | Problem::Forbidden) => &Value::Null,
                    scalar => scalar,
                };
                let target = self.field_path.iter().fold(new, |field, name| field.key(name));
                target.report_showing(
                    self.reason,
                    shown,
                    computed.as_deref().unwrap_or(&self.message).trim(),
                );
            }
            Err(error) => {
                let rule = self.message.strip_prefix("failed rule: ").unwrap_or(&self.message);
                new.report_showing(
                    Problem::Invalid,
                    &type_name(),
                    format_args!("{error} evaluating rule: {rule}"),
                );
            }
        }
    }
}

/// The names in a path such as `.a['b.c']`.
pub fn field_names(path: &str) -> Option<Vec<String>> {
    JsonPath::parse(path)?.into_fields()
}

impl Node {
    pub fn descend(&self, names: &[String]) -> Option<&Self> {
        names.iter().try_fold(self, |node, name| node.child(name))
    }
}
