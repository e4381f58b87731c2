use flyball_cel::{formats, formats::Pattern};
use flyball_schema::Schema;
use itertools::Itertools;
use serde_json::Value;

use super::custom;
use super::json_path::JsonPath;
use crate::testing::{create, invalid_fields, patched, update, warnings, yaml};
use crate::{Definition, Part};

const SPEC: &str = "spec.versions[0].schema.openAPIV3Schema.properties[spec]";

/// A definition whose one version has this schema for `spec`, and these further settings.
fn definition(spec: &str, settings: &str) -> Value {
    yaml(&format!(
        "{{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {{name: widgets.a.io}},
          spec: {{group: a.io, scope: Namespaced, names: {{kind: Widget, plural: widgets}}, versions: [{{
            name: v1, served: true, storage: true, schema: {{openAPIV3Schema: {{type: object, properties: {{
              spec: {spec}, status: {{type: object, x-kubernetes-preserve-unknown-fields: true}}}}}}}}, {settings}}}]}}}}"
    ))
}

fn serve(spec: &str, settings: &str) -> Definition {
    custom(&create(&definition(spec, settings)).unwrap()).remove(0)
}

fn widget(fields: &str) -> Value {
    yaml(&format!("{{apiVersion: a.io/v1, kind: Widget, metadata: {{name: one, namespace: a}}, {fields}}}"))
}

fn judge(kind: &Definition, new: &str, old: Option<&str>) -> String {
    let with_spec = |spec| widget(&format!("spec: {spec}"));
    let verdict = match old {
        None => kind.validate_create(&with_spec(new)),
        Some(old) => kind.validate_update(&with_spec(new), &with_spec(old), Part::Object),
    };
    verdict.err().into_iter().flatten().join("; ")
}

#[test]
fn a_definition_is_defaulted_and_its_names_are_checked() {
    let widgets = definition("{type: string}", "");
    let stored = create(&widgets).unwrap();
    assert_eq!(
        stored["spec"]["names"],
        yaml("{kind: Widget, listKind: WidgetList, plural: widgets, singular: widget}")
    );
    for (patch, fields) in [
        ("spec: {names: {plural: other}}", "metadata.name"),
        (
            "spec: {names: {listKind: Widget, shortNames: [W]}}",
            "spec.names.listKind spec.names.shortNames[0]",
        ),
        ("spec: {scope: Everywhere, versions: []}", "spec.scope spec.versions"),
        (
            "{metadata: {name: widgets.k8s.io}, spec: {group: k8s.io}}",
            "metadata.annotations[api-approved.kubernetes.io]",
        ),
        (
            "spec: {conversion: {strategy: Webhook}}",
            "spec.conversion.webhook.conversionReviewVersions spec.conversion.webhook.clientConfig",
        ),
    ] {
        assert_eq!(invalid_fields(create(&patched(&widgets, patch))), fields, "{patch}");
    }
    let hook = "spec: {conversion: {strategy: Webhook, webhook: {conversionReviewVersions: [v1], clientConfig: {url: 'https://a.io'}}}}";
    assert_eq!(invalid_fields(create(&patched(&widgets, hook))), "");
}

#[test]
fn a_version_stays_declared_while_objects_may_be_stored_in_it() {
    let versions = |storage: &str, all: &[&str]| {
        let one = |name| {
            format!(
                "{{name: {name}, served: true, storage: {}, schema: {{openAPIV3Schema: {{type: object}}}}}}",
                name == storage
            )
        };
        format!("spec: {{versions: [{}]}}", all.iter().copied().map(one).join(","))
    };
    let first = create(&definition("{type: string}", "")).unwrap();
    let second =
        update(&first, &versions("v2", &["other", "v1", "v3alpha1", "v2", "v1beta2", "v10"]), Part::Object)
            .unwrap();
    assert_eq!(second["status"]["storedVersions"], yaml("[v1, v2]"));
    let served = custom(&second).iter().map(|one| one.resource.version()).join(" ");
    assert_eq!(served, "v10 v2 v1 v1beta2 v3alpha1 other");
    assert_eq!(
        invalid_fields(update(&second, &versions("v2", &["v2"]), Part::Object)),
        "status.storedVersions[0]"
    );
    let migrated = update(&second, "status: {storedVersions: [v2]}", Part::Status).unwrap();
    assert_eq!(invalid_fields(update(&migrated, &versions("v2", &["v2"]), Part::Object)), "");
}

#[test]
fn invalid_schemas_are_refused() {
    let rule = |rule: &str| format!("{{type: integer, x-kubernetes-validations: [{rule}]}}");
    for (schema, field) in [
        ("{minimum: 1}", "type"),
        ("{type: array}", "items"),
        ("{type: string, pattern: '('}", "pattern"),
        ("{type: string, $ref: a}", "$ref"),
        ("{type: integer, default: a}", "default"),
        ("{type: object, default: {stray: 1}}", "default"),
        ("{type: string, anyOf: [{type: string}]}", "anyOf[0].type"),
        ("{type: object, x-kubernetes-embedded-resource: true}", "properties"),
        ("{type: array, items: {type: object}, x-kubernetes-list-type: map}", "x-kubernetes-list-map-keys"),
        (&rule("{rule: self.a}"), "x-kubernetes-validations[0].rule"),
        (&rule("{rule: self > 0, messageExpression: self}"), "x-kubernetes-validations[0].messageExpression"),
        (&rule("{rule: self > 0, fieldPath: .a}"), "x-kubernetes-validations[0].fieldPath"),
        (
            &format!("{{type: array, items: {}}}", rule("{rule: self > oldSelf}")),
            "items.x-kubernetes-validations[0].rule",
        ),
    ] {
        assert_eq!(invalid_fields(create(&definition(schema, ""))), format!("{SPEC}.{field}"), "{schema}");
    }
}

#[test]
fn each_keyword_accepts_valid_values_and_refuses_others() {
    for (schema, good, bad) in [
        ("{type: integer}", "1", "1.5"),
        ("{type: integer, format: int32}", "1", "4294967296"),
        ("{type: number, minimum: 1, exclusiveMinimum: true}", "1.5", "1"),
        ("{type: number, multipleOf: 0.1}", "0.3", "0.35"),
        ("{type: string, maxLength: 2}", "éé", "abc"),
        ("{type: string, enum: [a]}", "a", "b"),
        ("{type: string, format: date}", "'2024-02-29'", "soon"),
        ("{x-kubernetes-int-or-string: true, pattern: '%$'}", "1", "a"),
        ("{type: array, items: {type: string}}", "[a]", "[null]"),
        ("{type: array, items: {type: string, nullable: true}, minItems: 1}", "[null]", "[]"),
        ("{type: array, items: {type: string}, x-kubernetes-list-type: set}", "[a, b]", "[a, a]"),
        ("{type: object, additionalProperties: {type: boolean}}", "{a: true}", "{a: 1}"),
        ("{type: object, properties: {a: {type: string}}, required: [a]}", "{a: ''}", "{}"),
        ("{type: integer, oneOf: [{minimum: 1}, {minimum: 5}]}", "1", "5"),
        ("{type: integer, anyOf: [{maximum: 1}, {minimum: 5}]}", "5", "3"),
        ("{type: integer, allOf: [{not: {enum: [2]}}]}", "1", "2"),
        (
            "{type: object, x-kubernetes-embedded-resource: true, x-kubernetes-preserve-unknown-fields: true}",
            "{apiVersion: v1, kind: A}",
            "{kind: A}",
        ),
    ] {
        let kind = serve(schema, "");
        assert_eq!(judge(&kind, good, None), "", "{schema}");
        assert!(judge(&kind, bad, None).starts_with("spec"), "{schema}");
    }
}

#[test]
fn rules_say_what_is_wrong_and_where() {
    let kind = serve(
        "{type: object, properties: {a: {type: integer}}, x-kubernetes-validations: [
            {rule: self.a != 1},
            {rule: self.a != 2, message: two, reason: FieldValueForbidden, fieldPath: .a},
            {rule: self.a != 3, messageExpression: \"'not ' + string(self.a)\"},
            {rule: oldSelf.hasValue() || self.a != 4, optionalOldSelf: true, message: not at first}]}",
        "",
    );
    for (new, old, errors) in [
        ("{a: 1}", None, "spec: Invalid value: failed rule: self.a != 1"),
        ("{a: 2}", None, "spec.a: Forbidden: two"),
        ("{a: 3}", None, "spec: Invalid value: not 3"),
        ("{a: 4}", None, "spec: Invalid value: not at first"),
        ("{a: 4}", Some("{a: 0}"), ""),
        ("{a: 1}", Some("{a: 1}"), ""),
    ] {
        assert_eq!(judge(&kind, new, old), errors);
    }
}

#[test]
fn updates_are_validated_by_key_and_only_where_they_change() {
    let kind = serve(
        "{type: array, x-kubernetes-list-type: map, x-kubernetes-list-map-keys: [id], items: {type: object, required: [id],
          properties: {id: {type: string}, size: {type: integer, maximum: 5, x-kubernetes-validations: [{rule: self >= oldSelf}]}}}}",
        "",
    );
    let old = Some("[{id: a, size: 9}, {id: b, size: 2}]");
    for (new, errors) in [
        ("[{id: c, size: 0}, {id: b, size: 3}, {id: a, size: 9}]", ""),
        ("[{id: b, size: 1}]", "spec[0].size: Invalid value: 1: failed rule: self >= oldSelf"),
        ("[{id: a, size: 10}]", "spec[0].size: Invalid value: 10: should be less than or equal to 5"),
        ("[{id: c}, {id: c}]", r#"spec[1]: Duplicate value: {"id":"c"}"#),
    ] {
        assert_eq!(judge(&kind, new, old), errors);
    }
}

#[test]
fn a_status_write_changes_nothing_else() {
    let kind = serve("{type: integer}", "subresources: {status: {}}");
    let mut old = widget("spec: 1, status: {a: 1}");
    kind.prepare_create(&mut old);
    let written = |part| {
        let mut new = old.clone();
        let patch = yaml("{metadata: {labels: {a: b}}, spec: 2, status: {a: 2}}");
        flyball_schema::Patch::Merge(patch).apply(&Schema::custom(&Value::Null), &mut new).unwrap();
        kind.prepare_update(&mut new, &old, part);
        [&new["spec"], &new["status"], &new["metadata"]["labels"], &new["metadata"]["generation"]]
            .iter()
            .join(" ")
    };
    assert_eq!(written(Part::Status), r#"1 {"a":2} null 1"#);
    assert_eq!(written(Part::Object), r#"2 null {"a":"b"} 2"#);
}

#[test]
fn columns_selectors_and_scale_follow_their_paths() {
    let kind = serve(
        "{type: object, properties: {size: {type: integer}}}",
        "selectableFields: [{jsonPath: .spec.size}], deprecated: true,
         subresources: {scale: {specReplicasPath: .spec.size, statusReplicasPath: .status.size}},
         additionalPrinterColumns: [{name: Size, type: integer, jsonPath: .spec.size}, {name: All, type: string, jsonPath: .spec},
           {name: Since, type: date, jsonPath: .status.at}, {name: Up, type: boolean, jsonPath: .status.up}]",
    );
    let object = widget("spec: {size: 7}, status: {at: '2025-01-01T00:00:00Z'}");
    let cells = kind.cells(&object, "2025-01-01T00:01:30Z".parse().unwrap());
    assert_eq!(Value::from(cells), yaml(r#"[one, 7, '{"size":7}', 90s, null]"#));
    assert_eq!(kind.selectable_values(&object), ["7"]);
    assert_eq!(kind.warnings(&object, None), ["a.io/v1 Widget is deprecated"]);
    assert!(judge(&kind, "{size: -1}", None).starts_with("spec.size"));
}

#[test]
fn no_text_panics_a_parser() {
    const PIECES: &str =
        r". .. [ ] [' '] [?( )] @ == * : - \ \Q \E \p{ { } , ^ [: :] ( ) 0 9 a é % / // ? # h T Z";
    let (pieces, mut random) = (PIECES.split(' ').collect_vec(), fastrand::Rng::with_seed(1));
    let formats = ["uri", "duration", "date-time", "isbn", "creditcard", "mac", "uuid", "rgbcolor", "cidr"];
    let mut accepted = [0; 3];
    for _ in 0..3000 {
        let text = (0..random.usize(1..8)).filter_map(|_| random.choice(&pieces)).join("");
        accepted[0] +=
            JsonPath::parse(&text).map(|path| path.first(&yaml("a: [{a: 1}]")).is_some()).iter().count();
        accepted[1] += Pattern::new(&text).map(|pattern| pattern.find_all("aé0").count()).iter().count();
        accepted[2] += formats.iter().filter(|format| formats::of_text(format).unwrap()(&text)).count();
    }
    assert!(accepted.iter().all(|count| (1..3000).contains(count)), "{accepted:?}");
}

#[test]
fn a_column_that_cannot_be_read_is_warned_of() {
    let column = "additionalPrinterColumns: [{name: A, type: string, jsonPath: '.spec['}]";
    assert!(warnings(&definition("{type: string}", column))[0].contains("its column stays empty"));
}
