//! The types that expressions give to whole objects.

use flyball_cel::{Fields, Type};
use flyball_schema::{Form, Schema};
use serde_json::Value;

use crate::custom;

pub fn of_builtin(schema: &Schema) -> Type {
    within(schema, &[])
}

/// Unlike a definition's own rules, a policy sees all of the metadata, which `schema` describes.
pub fn of_custom(schema: &Schema, open_api: &Value) -> Type {
    let Type::Object(fields) = custom::cel_type(open_api) else { return Type::Dyn };
    let mut fields = Fields::clone(&fields);
    fields.extend(schema.field("metadata").map(|metadata| ("metadata".into(), of_builtin(metadata))));
    Type::Object(fields.into())
}

/// A struct that contains itself, and so is among the `enclosing` ones, is not looked into again.
fn within(schema: &Schema, enclosing: &[Option<&str>]) -> Type {
    let member = |member: Option<&Schema>| member.map_or(Type::Dyn, |it| within(it, enclosing));
    match schema.form() {
        Form::Bool => Type::Bool,
        Form::Bytes => Type::Bytes,
        Form::Double => Type::Double,
        Form::Int32 | Form::Int64 => Type::Int,
        Form::String => Type::String,
        Form::Time | Form::MicroTime => Type::Timestamp,
        Form::List => Type::list(member(schema.items())),
        Form::Map => Type::map(Type::String, member(schema.values())),
        Form::Struct if !enclosing.contains(&schema.name()) => {
            let enclosing = [enclosing, &[schema.name()]].concat();
            let fields = schema.fields().map(|(name, field)| (name.to_owned(), within(field, &enclosing)));
            Type::Object(fields.collect::<Fields>().into())
        }
        Form::Struct | Form::IntOrString | Form::Quantity | Form::Raw | Form::Union | Form::Custom => {
            Type::Dyn
        }
    }
}
