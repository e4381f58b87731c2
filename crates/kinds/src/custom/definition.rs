//! The CustomResourceDefinition kind.

use std::collections::HashSet;

use flyball_api::Problem;
use flyball_api::names;
use flyball_cel::{Budget, Compiler, formats::Url};
use serde_json::{Value, json};

use super::json_path::JsonPath;
use super::node::{Node, SchemaType};
use super::{rule, structure};
use crate::admission_registration::{
    default_client_config, validate_client_config, validate_review_versions,
};
use crate::formats::require;
use crate::{Column, Edit, Field, Part, Rules};

const APPROVAL: &str = "api-approved.kubernetes.io";

pub struct CustomResourceDefinition;

impl Rules for CustomResourceDefinition {
    fn set_defaults(&self, definition: &mut Value) {
        let spec = definition.ensure("spec");
        if let Some(kind) = spec["names"]["kind"].as_str().filter(|kind| !kind.is_empty()).map(str::to_owned)
        {
            spec.ensure("names")
                .or_replace_zero("singular", kind.to_lowercase())
                .or_replace_zero("listKind", kind + "List");
        }
        spec.or_insert("conversion", json!({"strategy": "None"}));
        if let Some(webhook) = spec.at_mut("conversion.webhook") {
            default_client_config(webhook);
        }
    }

    fn initial_status(&self, _definition: Field) -> Value {
        json!({"acceptedNames": {"kind": "", "plural": ""}, "conditions": null, "storedVersions": null})
    }

    /// Notes the version in which objects are stored from now on.
    fn prepare_create(&self, definition: &mut Value) {
        let mut stored = definition["status"]["storedVersions"].as_array().cloned().unwrap_or_default();
        let mut versions = definition["spec"]["versions"].as_array().into_iter().flatten();
        let current = versions.find(|version| version["storage"] == true).map(|version| &version["name"]);
        if let Some(name) = current.filter(|name| !stored.contains(name)) {
            stored.push(name.clone());
            definition.ensure("status").set("storedVersions", stored);
        }
    }

    fn prepare_update(&self, new: &mut Value, _old: &Value, part: Part) {
        if part == Part::Object {
            self.prepare_create(new);
        }
    }

    fn validate(&self, definition: Field) {
        let spec = definition.get("spec");
        let (name, group) = (definition.at("metadata.name"), spec.get("group"));
        let expected = format!("{}.{}", spec.at("names.plural").str(), group.str());
        name.must(name.str() == expected, r#"must be spec.names.plural+"."+spec.group"#);
        group
            .required()
            .format(names::dns_subdomain)
            .must(group.str().contains('.'), "should be a domain with at least one dot");
        spec.get("scope").required().one_of(&["Cluster", "Namespaced"]);
        spec.get("preserveUnknownFields")
            .must(false, "set x-kubernetes-preserve-unknown-fields in the schema instead");
        validate_approval(definition);
        validate_names(spec.get("names"));
        validate_conversion(spec.get("conversion"));
        let versions = spec.get("versions").unique("name");
        if versions.items().filter(|version| version.get("storage").is_true()).count() != 1 {
            versions.report(Problem::Invalid, "must have exactly one version marked as storage version");
        }
        validate_stored_versions(definition);
    }

    fn validate_create(&self, definition: Field) {
        validate_versions(definition.at("spec.versions"));
    }

    fn validate_update(&self, new: Field, old: Field, _part: Part) {
        let is_established = |condition: Field| {
            condition.get("type").str() == "Established" && condition.get("status").str() == "True"
        };
        let fixed = if old.at("status.conditions").items().any(is_established) { 4 } else { 2 };
        for path in &["spec.group", "spec.names.plural", "spec.scope", "spec.names.kind"][..fixed] {
            new.at(path).immutable(old.at(path));
        }
        if new.at("spec.versions") != old.at("spec.versions") {
            validate_versions(new.at("spec.versions"));
        }
    }

    fn validate_status(&self, new: Field, _old: Field) {
        validate_stored_versions(new);
    }

    fn warn(&self, definition: Field) {
        let spec = definition.get("spec");
        let columns =
            spec.get("versions").items().flat_map(|version| version.get("additionalPrinterColumns").items());
        for path in
            columns.map(|column| column.get("jsonPath")).filter(|path| JsonPath::parse(path.str()).is_none())
        {
            path.warn("this path cannot be read, so its column stays empty");
        }
    }

    fn columns(&self) -> Vec<Column> {
        vec![Column::created_at()]
    }

    fn counts_generations(&self) -> bool {
        true
    }

    fn allows_unconditional_update(&self) -> bool {
        false
    }
}

fn validate_approval(definition: Field) {
    let group = format!(".{}", definition.at("spec.group").str());
    if group.ends_with(".k8s.io") || group.ends_with(".kubernetes.io") {
        let approval = definition.at("metadata.annotations").key(APPROVAL).required();
        let is_link = Url::parse_request(approval.str()).is_some_and(|url| !url.host.is_empty());
        approval.must(
            is_link || approval.str().starts_with("unapproved"),
            "must be a URL, or a reason that starts with \"unapproved\"",
        );
    }
}

fn validate_names(given: Field) {
    for name in ["plural", "singular"] {
        given.get(name).required().format(names::dns_1035_label);
    }
    for name in ["kind", "listKind"] {
        given.get(name).required().format(|kind| names::dns_1035_label(&kind.to_lowercase()));
    }
    given
        .get("listKind")
        .must(given.get("listKind") != given.get("kind"), "kind and listKind may not be the same");
    given.get("shortNames").each_has_format(names::dns_1035_label);
    given.get("categories").each_has_format(names::dns_1035_label);
}

fn validate_stored_versions(definition: Field) {
    let (stored, versions) = (definition.at("status.storedVersions"), definition.at("spec.versions").items());
    let declared: HashSet<_> = versions.clone().map(|version| version.get("name").str()).collect();
    for version in stored.items() {
        version.must(
            declared.contains(version.str()),
            "must appear in spec.versions, since objects may be stored in it",
        );
    }
    let current =
        versions.filter(|version| version.get("storage").is_true()).map(|version| version.get("name")).next();
    if current.is_some_and(|current| stored.items().all(|version| version != current)) {
        stored.invalid("must have the storage version");
    }
}

fn validate_conversion(conversion: Field) {
    let webhook = conversion.get("webhook");
    if conversion.get("strategy").required().one_of(&["None", "Webhook"]).str() != "Webhook" {
        webhook.get("clientConfig").forbidden("should not be set when strategy is not set to Webhook");
        webhook
            .get("conversionReviewVersions")
            .forbidden("should not be set when strategy is not set to Webhook");
        return;
    }
    validate_review_versions(webhook.get("conversionReviewVersions"));
    validate_client_config(webhook.get("clientConfig"));
}

fn validate_versions(versions: Field) {
    let (mut compiler, budget) = (Compiler::default(), Budget::default());
    for version in versions.items() {
        version.get("name").format(names::dns_1035_label);
        let warning = version.get("deprecationWarning");
        warning
            .must(version.get("deprecated").is_true(), "can only be set for deprecated versions")
            .max_bytes(256)
            .must(!warning.is_empty() && !warning.str().contains(char::is_control), "must be printable text");
        version.get("additionalPrinterColumns").items().for_each(validate_column);
        version.at("subresources.scale").present().into_iter().for_each(validate_scale);
        if let Some(schema) = version.at("schema.openAPIV3Schema").required().present() {
            let compiled = Node::root(schema, &mut compiler);
            structure::validate(schema, &compiled, version.get("subresources").has("status"), &budget);
            validate_selectable(version.get("selectableFields"), &compiled);
        }
    }
}

fn validate_column(column: Field) {
    column.get("name").required();
    column.get("type").required().one_of(&["boolean", "date", "integer", "number", "string"]);
    column.get("format").one_of(&[
        "byte",
        "date",
        "date-time",
        "double",
        "float",
        "int32",
        "int64",
        "password",
    ]);
    column
        .get("jsonPath")
        .required()
        .format(|path| require(path.starts_with('.'), "must be a simple json path starting with ."));
}

fn validate_scale(scale: Field) {
    scale
        .get("specReplicasPath")
        .required()
        .format(|path| require(path.starts_with(".spec."), "should be a json path under .spec"));
    scale
        .get("statusReplicasPath")
        .required()
        .format(|path| require(path.starts_with(".status."), "should be a json path under .status"));
    scale.get("labelSelectorPath").unless_zero().format(|path| {
        require(
            path.starts_with(".spec.") || path.starts_with(".status."),
            "should be a json path under either .spec or .status",
        )
    });
}

fn validate_selectable(fields: Field, schema: &Node) {
    for field in fields.max_items(8).unique("jsonPath").items() {
        let path = field.get("jsonPath").required();
        let names = rule::field_names(path.str()).filter(|_| !path.str().contains('[')).unwrap_or_default();
        let type_ = schema.descend(&names).map(|node| node.type_);
        path.must(
            names.first().is_none_or(|name| name != "metadata"),
            "must not point to fields in metadata",
        )
        .must(
            matches!(type_, Some(SchemaType::Boolean | SchemaType::Integer | SchemaType::String)),
            "must point to a field of type string, boolean or integer",
        );
    }
}
