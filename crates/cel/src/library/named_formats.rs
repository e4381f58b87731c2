//! `format.dns1123Label()` and the other named formats of text.

use flyball_api::names::{self, FormatResult, prefix_of, require};

use super::{Budget, EvalError, EvalResult, Signatures, Type, Val};
use crate::formats;

const FORMATS: &str = "dns1123Label dns1123Subdomain dns1035Label qualifiedName dns1123LabelPrefix \
    dns1123SubdomainPrefix dns1035LabelPrefix labelValue uri uuid byte date datetime";

pub fn declare(all: &mut Signatures) {
    use Type::*;
    all.global(&["format.named"], &[String], Type::optional(Format));
    for format in FORMATS.split(' ') {
        all.global(&[&format!("format.{format}")], &[], Format);
    }
    all.method(&["validate"], &[Format, String], Type::optional(Type::list(String)));
}

pub fn call<'a>(name: &str, arguments: &[Val<'a>], _: &Budget) -> EvalResult<'a> {
    use Val::*;
    Ok(match (name, arguments) {
        ("format.named", [String(name)]) => Val::optional(format_named(name)),
        (_, []) => name.strip_prefix("format.").and_then(format_named).ok_or(EvalError::NoOverload)?,
        ("validate", [Format(format), String(text)]) => {
            Val::optional(validate(format, text).err().map(|message| Val::list(vec![Val::text(message)])))
        }
        _ => return Err(EvalError::NoOverload),
    })
}

fn format_named<'a>(name: &str) -> Option<Val<'a>> {
    FORMATS.split(' ').find(|known| *known == name).map(Val::Format)
}

fn validate(format: &str, text: &str) -> FormatResult {
    let name_format: fn(&str) -> FormatResult = match format.trim_end_matches("Prefix") {
        "dns1123Label" => names::dns_label,
        "dns1123Subdomain" => names::dns_subdomain,
        "dns1035Label" => names::dns_1035_label,
        "qualifiedName" => names::qualified_name,
        "labelValue" => names::label_value,
        _ => {
            return require(
                formats::of_text(format).is_some_and(|fits| fits(text)),
                "does not match the format",
            );
        }
    };
    if format.ends_with("Prefix") { prefix_of(name_format, text) } else { name_format(text) }
}
