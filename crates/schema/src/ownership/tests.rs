use flyball_api::ApiError;
use jiff::{SignedDuration, Timestamp};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::field_set::FieldSet;
use super::{ApplyError, EarlierApply, Scope, Writer, is_unchanged, managed_fields, take_managed_fields};
use crate::Schema;
use crate::fixtures::{any_object, any_pod, conformed, container_names, custom, pod, pod_with, seeded};
use crate::nesting::{MAX_DEPTH, depth};

/// One object as a server would hold it. Each write takes a second.
struct Stored {
    schema: Schema,
    object: Value,
    writer: Writer<'static>,
}

impl Stored {
    fn new(schema: Schema) -> Self {
        let now = Timestamp::UNIX_EPOCH;
        let writer =
            Writer { manager: "", api_version: "v1", subresource: None, scope: Scope::AllButStatus, now };
        Self { schema, object: Value::Null, writer }
    }

    fn write_as<'a>(&mut self, manager: &'a str) -> Writer<'a> {
        self.writer.now += SignedDuration::from_secs(1);
        Writer { manager, ..self.writer }
    }

    fn live(&self) -> Option<&Value> {
        Some(&self.object).filter(|object| !object.is_null())
    }

    fn update(&mut self, manager: &str, merge_patch: Value) {
        let mut new = self.object.clone();
        json_patch::merge(&mut new, &merge_patch);
        let (mut new, writer) = (conformed(&self.schema, new), self.write_as(manager));
        self.schema.track(self.live(), &mut new, &writer);
        self.object = new;
    }

    fn try_apply(&mut self, manager: &str, config: Value, force: bool) -> Result<(), ApplyError> {
        let writer = self.write_as(manager);
        self.object = self.schema.apply(self.live(), &config, &writer, force)?;
        Ok(())
    }

    fn apply(&mut self, manager: &str, config: Value) {
        self.try_apply(manager, config, false).unwrap();
    }

    fn refusal(&mut self, manager: &str, config: Value) -> String {
        self.try_apply(manager, config, false).unwrap_err().to_string()
    }

    fn entries(&self) -> impl Iterator<Item = &Value> {
        managed_fields(&self.object).as_array().into_iter().flatten()
    }

    fn managers(&self) -> Vec<&str> {
        self.entries().map(|entry| entry["manager"].as_str().unwrap()).collect()
    }

    fn owned_by(&self, manager: &str) -> Vec<String> {
        let entries = self.entries().filter(|entry| entry["manager"] == manager);
        entries
            .flat_map(|entry| FieldSet::parse(entry["fieldsV1"].clone()).unwrap().paths(usize::MAX))
            .collect()
    }
}

#[test]
fn an_apply_in_another_version_removes_what_it_drops_under_another_name() {
    let keyed = |name: &str| {
        let item =
            json!({"type": "object", "properties": {"id": {"type": "integer"}, "note": {"type": "string"}}});
        let list = json!({"type": "array", "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["id"], "items": item});
        custom(json!({"type": "object", "properties": {name: list}}))
    };
    let convert = |mut object: Value, from: &str, to: &str| {
        let list = object["spec"].as_object_mut().unwrap().remove(from);
        object["spec"].as_object_mut().unwrap().extend(list.map(|list| (to.to_owned(), list)));
        object
    };
    let mut stored = Stored::new(keyed("old"));
    stored.apply("me", json!({"spec": {"old": [{"id": 1, "note": "a"}, {"id": 2}, {"id": 3}]}}));
    stored.apply("other", json!({"spec": {"old": [{"id": 3}]}}));

    let live = convert(stored.object, "old", "new");
    let writer = Writer { manager: "me", api_version: "v2", ..stored.writer };
    let config = json!({"spec": {"new": [{"id": 1}]}});
    let mut applied = keyed("new").apply(Some(&live), &config, &writer, false).unwrap();
    let mut pruned = convert(applied.clone(), "new", "old");
    assert!(EarlierApply::of(&live, &writer).unwrap().prune(&keyed("old"), &mut pruned, &applied));
    keyed("new").keep_owned(&mut applied, &convert(pruned, "old", "new")).unwrap();
    assert_eq!(applied["spec"], json!({"new": [{"id": 1}, {"id": 3}]}));
    assert!(EarlierApply::of(&applied, &writer).is_none());
}

fn config_map() -> Stored {
    Stored::new(Schema::builtin("v1", "ConfigMap").unwrap())
}

fn data(data: Value) -> Value {
    json!({ "metadata": { "name": "one" }, "data": data })
}

#[test]
fn a_create_owns_what_it_sets() {
    let mut stored = Stored::new(pod());
    let container = json!({ "name": "a", "ports": [{ "containerPort": 80, "protocol": "TCP" }] });
    let metadata = json!({ "name": "one", "uid": "1", "finalizers": ["x"] });
    let spec = json!({ "containers": [container], "nodeSelector": { "a": "b" } });
    stored.update(
        "me",
        json!({ "kind": "Pod", "metadata": metadata, "spec": spec, "status": { "phase": "Pending" } }),
    );
    let port = json!({ ".": {}, "f:containerPort": {}, "f:protocol": {} });
    let ports = json!({ ".": {}, r#"k:{"containerPort":80,"protocol":"TCP"}"#: port });
    let container = json!({ ".": {}, "f:name": {}, "f:ports": ports, "f:resources": {} });
    let entry = json!({
        "manager": "me", "operation": "Update", "apiVersion": "v1", "time": "1970-01-01T00:00:01Z",
        "fieldsType": "FieldsV1",
        "fieldsV1": {
            "f:metadata": { "f:finalizers": { ".": {}, r#"v:"x""#: {} } },
            "f:spec": { "f:containers": { r#"k:{"name":"a"}"#: container }, "f:nodeSelector": {} },
        },
    });
    assert_eq!(*managed_fields(&stored.object), json!([entry]));
}

#[test]
fn an_update_takes_what_it_changes_and_frees_what_it_removes() {
    let mut stored = config_map();
    stored.apply("alice", data(json!({ "a": "1", "b": "1", "c": "1" })));
    stored.update("editor", data(json!({ "a": "2", "b": null, "c": "1" })));
    assert_eq!(
        (stored.owned_by("alice"), stored.owned_by("editor")),
        (vec![".data.c".into()], vec![".data.a".into()])
    );
    stored.update("editor", data(json!({ "c": null })));
    assert_eq!(stored.managers(), ["editor"]);
}

#[test]
fn writes_that_change_nothing_keep_their_times() {
    let mut stored = config_map();
    stored.apply("alice", data(json!({ "a": "1" })));
    stored.update("editor", data(json!({ "b": "1" })));
    let before = stored.object.clone();
    stored.apply("alice", data(json!({ "a": "1" })));
    stored.update("editor", json!({ "metadata": { "managedFields": null } }));
    assert_eq!(stored.object, before);

    stored.update("editor", data(json!({ "b": "2" })));
    assert!(!is_unchanged(&before, &stored.object));
    stored.update("editor", data(json!({ "b": "1" })));
    assert!(stored.object != before && is_unchanged(&before, &stored.object));
    stored.apply("bob", data(json!({ "a": "1" })));
    assert!(!is_unchanged(&before, &stored.object));
}

#[test]
fn entries_can_be_rewritten_or_reset_but_not_broken() {
    let mut stored = config_map();
    let entries = |entries: Value| json!({ "metadata": { "managedFields": entries } });
    stored.update("first", data(json!({ "a": "1" })));
    let mut entry = managed_fields(&stored.object)[0].clone();
    entry["manager"] = "renamed".into();
    stored.update("editor", entries(json!([entry])));
    entry["fieldsV1"] = json!({ "f:data": 1 });
    stored.update("editor", entries(json!([entry])));
    stored.writer.subresource = Some("status");
    stored.update("editor", entries(json!([{}])));
    assert_eq!(stored.managers(), ["renamed"]);

    stored.writer.subresource = None;
    stored.update("editor", entries(json!([{}])));
    stored.update("editor", data(json!({ "b": "1" })));
    assert!(stored.managers().is_empty());
    assert!(stored.refusal("alice", data(json!({ "b": "2" }))).contains(r#""before-first-apply" using v1"#));
}

#[test]
fn the_oldest_updaters_are_merged() {
    let mut stored = config_map();
    for name in ('a'..='l').map(String::from) {
        stored.update(&name, data(json!({ &name: "1" })));
    }
    assert_eq!(stored.managers(), ["ancient-changes", "d", "e", "f", "g", "h", "i", "j", "k", "l"]);
    assert_eq!(stored.owned_by("ancient-changes"), [".data", ".data.a", ".data.b", ".data.c"]);
}

#[test]
fn subresources_have_entries_and_scopes_of_their_own() {
    let mut stored = Stored::new(Schema::builtin("apps/v1", "Deployment").unwrap());
    let replicas = |count| json!({ "spec": { "replicas": count }, "status": { "replicas": count } });
    stored.apply("team", replicas(1));
    assert_eq!(stored.owned_by("team"), [".spec.replicas"]);
    stored.writer.subresource = Some("scale");
    stored.update("hpa", replicas(2));
    (stored.writer.subresource, stored.writer.scope) = (Some("status"), Scope::Status);
    stored.update("controller", replicas(3));
    assert_eq!(stored.owned_by("controller"), [".status.replicas"]);
    (stored.writer.subresource, stored.writer.scope) = (None, Scope::AllButStatus);
    assert_eq!(
        stored.refusal("team", replicas(1)),
        r#"Apply failed with 1 conflict: conflict with "hpa" with subresource "scale" using v1: .spec.replicas"#
    );
}

#[test]
fn conflicts_are_listed_and_force_overrides_them() {
    let mut stored = config_map();
    stored.apply("alice", data(json!({ "a": "1", "b": "1", "d": "1" })));
    stored.update("editor", data(json!({ "c": "1" })));
    let config = data(json!({ "a": "2", "b": "2", "c": "2" }));
    let status = ApiError::from(stored.try_apply("bob", config.clone(), false).unwrap_err()).to_status();
    let message = "Apply failed with 3 conflicts: conflicts with \"alice\":\n- .data.a\n- .data.b\n\
                   conflicts with \"editor\" using v1:\n- .data.c";
    assert_eq!((&status["code"], &status["message"]), (&json!(409), &json!(message)));
    let cause =
        json!({ "reason": "FieldManagerConflict", "message": "conflict with \"alice\"", "field": ".data.a" });
    assert_eq!(status["details"]["causes"][0], cause);

    stored.try_apply("bob", config, true).unwrap();
    assert_eq!((stored.managers(), stored.owned_by("alice")), (vec!["alice", "bob"], vec![".data.d".into()]));
}

#[test]
fn a_field_is_removed_when_its_last_owner_drops_it() {
    let mut stored = config_map();
    let labelled = json!({ "metadata": { "name": "one", "labels": { "a": "1" } } });
    stored.apply("alice", labelled.clone());
    stored.apply("bob", labelled);
    stored.apply("alice", json!({}));
    assert_eq!(stored.object["metadata"]["labels"], json!({ "a": "1" }));
    stored.apply("bob", json!({}));
    assert_eq!(stored.object, json!({ "metadata": { "name": "one" } }));
}

#[test]
fn a_nulled_or_emptied_block_goes() {
    let with = |spec: Value| json!({ "spec": spec });
    let rules =
        json!({ "nodeAffinity": { "preferredDuringSchedulingIgnoredDuringExecution": [{ "weight": 1 }] } });
    for (second, expected) in [
        (json!({ "affinity": null }), None),
        (json!({ "affinity": {} }), None),
        (json!({}), None),
        (json!({ "affinity": { "nodeAffinity": null } }), Some(json!({}))),
        (json!({ "affinity": { "nodeAffinity": {} } }), Some(json!({}))),
    ] {
        let mut stored = Stored::new(pod());
        stored.apply("me", with(json!({ "affinity": rules })));
        for _ in 0..2 {
            stored.apply("me", with(second.clone()));
            assert_eq!(stored.object["spec"].get("affinity"), expected.as_ref(), "{second}");
        }
    }
}

#[test]
fn null_removes_an_empty_block_but_no_part_that_another_owns() {
    let context = |context: Value| json!({ "spec": { "securityContext": context } });
    let mut stored = Stored::new(pod());
    stored.apply("me", context(json!({})));
    stored.apply("me", context(Value::Null));
    assert_eq!(stored.object["spec"].get("securityContext"), None);

    stored.apply("me", context(json!({ "runAsUser": 1 })));
    stored.apply("other", context(json!({ "fsGroup": 2 })));
    stored.apply("me", context(Value::Null));
    assert_eq!(stored.object["spec"]["securityContext"], json!({ "fsGroup": 2 }));
}

#[test]
fn null_in_a_custom_object_follows_its_schema() {
    let block = |more: Value| {
        let mut block = json!({ "properties": { "a": {} } });
        json_patch::merge(&mut block, &more);
        block
    };
    for (schema, nulled) in [
        (block(json!({})), None),
        (block(json!({ "properties": { "b": { "default": 2 } } })), None),
        (block(json!({ "nullable": true })), Some(Value::Null)),
        (block(json!({ "default": { "a": 2 } })), Some(json!({ "a": 2 }))),
        (json!({ "additionalProperties": {} }), None),
    ] {
        let mut stored = Stored::new(custom(schema.clone()));
        stored.apply("me", json!({ "spec": { "a": 1 } }));
        stored.apply("me", json!({ "spec": null }));
        assert_eq!(stored.object.get("spec"), nulled.as_ref(), "{schema}");

        stored.apply("me", json!({ "spec": { "a": 1 } }));
        stored.apply("me", json!({ "spec": {} }));
        assert!(stored.object["spec"].is_object() && stored.object["spec"]["a"].is_null(), "{schema}");
    }
}

#[test]
fn ports_are_told_apart_by_their_defaulted_protocol() {
    let mut stored = Stored::new(Schema::builtin("v1", "Service").unwrap());
    let port = |port: Value| json!({ "spec": { "ports": [port] } });
    stored.apply("alice", port(json!({ "port": 53, "name": "tcp" })));
    stored.apply("bob", port(json!({ "port": 53, "protocol": "UDP" })));
    assert_eq!(stored.object["spec"]["ports"].as_array().unwrap().len(), 2);
    let refusal = stored.refusal("carol", port(json!({ "port": 53, "protocol": "TCP", "name": "other" })));
    assert!(refusal.ends_with(r#".spec.ports[port=53,protocol="TCP"].name"#), "{refusal}");
}

#[test]
fn an_item_is_known_by_its_key_however_that_is_spelt() {
    let mut stored = Stored::new(Schema::builtin("v1", "Service").unwrap());
    for port in [json!({ "port": 53 }), json!({ "port": 53.0 }), json!({ "port": 53, "protocol": "" })] {
        stored.apply(&port.to_string(), json!({ "spec": { "ports": [port] } }));
        assert_eq!(stored.object["spec"]["ports"].as_array().unwrap().len(), 1, "{port}");
    }
    let mut stored = Stored::new(Schema::builtin("v1", "ServiceAccount").unwrap());
    assert!(stored.refusal("me", json!({ "secrets": [{ "name": "" }] })).ends_with("a key of its own"));

    let mut stored = Stored::new(custom(json!({
        "type": "array", "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["id"],
        "items": { "type": "object", "properties": { "id": { "type": "integer" } } },
    })));
    stored.apply("alice", json!({ "spec": [{ "id": 0 }] }));
    stored.apply("bob", json!({ "spec": [{ "id": 0.0 }] }));
    assert_eq!(stored.object["spec"], json!([{ "id": 0 }]));
}

#[test]
fn applied_items_are_ordered_as_kubernetes_does() {
    for (live, config, result) in
        [("ab", "x", "abx"), ("abc", "xb", "axbc"), ("asbt", "ba", "sbta"), ("asb", "axb", "asxb")]
    {
        let mut stored = Stored::new(pod());
        stored.update("other", pod_with(live));
        stored.apply("me", pod_with(config));
        assert_eq!(container_names(&stored.object), result);
    }
}

#[test]
fn spellings_of_one_value_are_shared_but_a_zero_value_can_conflict() {
    let mut stored = Stored::new(pod());
    stored.apply(
        "alice",
        json!({ "spec": { "overhead": { "cpu": "500m" }, "hostPID": true, "hostIPC": false } }),
    );
    stored.apply("bob", json!({ "spec": { "overhead": { "cpu": 0.5 }, "hostIPC": false } }));
    assert!(stored.refusal("bob", json!({ "spec": { "hostPID": false } })).ends_with(".spec.hostPID"));
}

#[test]
fn custom_schemas_say_what_is_atomic() {
    let mut stored =
        Stored::new(custom(json!({ "x-kubernetes-preserve-unknown-fields": true, "properties": {
            "whole": { "additionalProperties": {}, "x-kubernetes-map-type": "atomic" },
            "set": { "items": {}, "x-kubernetes-list-type": "set" },
            "keyed": {
                "items": { "properties": { "id": { "default": 0 } } },
                "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["id"],
            },
        }})));
    stored.apply(
        "me",
        json!({ "spec": { "whole": { "a": 1 }, "set": [1], "keyed": [{}], "free": { "list": [1] } } }),
    );
    assert_eq!(
        stored.owned_by("me"),
        [".spec.free", ".spec.free.list", ".spec.keyed[id=0]", ".spec.set[=1]", ".spec.whole"]
    );
}

#[test]
fn bad_configurations_are_refused() {
    for (config, refusal) in [
        (pod_with("aa"), r#".spec.containers[name="a"]: each item of this list needs a key of its own"#),
        (
            json!({ "spec": { "containers": [{}] } }),
            ".spec.containers[]: each item of this list needs a key of its own",
        ),
        (json!({ "metadata": { "managedFields": [] } }), "metadata.managedFields must be nil"),
        (json!({ "spec": { "typo": 1 } }), ".spec.typo: field not declared in schema"),
        (json!({ "spec": { "hostname": 1 } }), "spec.hostname: expected a string, found a number"),
    ] {
        assert_eq!(Stored::new(pod()).refusal("me", config), refusal);
    }
}

#[test]
fn an_update_may_repeat_a_key_and_an_apply_removes_the_duplicate() {
    let mut stored = Stored::new(pod());
    stored.update("editor", pod_with("aab"));
    assert_eq!(
        stored.owned_by("editor")[..2],
        [r#".spec.containers[name="a"]"#, r#".spec.containers[name="b"]"#]
    );
    stored.try_apply("me", pod_with("a"), true).unwrap();
    assert_eq!(container_names(&stored.object), "ab");
    stored.update("editor", pod_with("aab"));
    assert_eq!(stored.managers(), ["editor"]);
}

#[test]
fn kubectl_inherits_what_it_applied_client_side() {
    const ANNOTATION: &str = "kubectl.kubernetes.io/last-applied-configuration";
    let mut stored = config_map();
    let mut object = data(json!({ "a": "1", "b": "1" }));
    object["metadata"]["annotations"] = json!({ ANNOTATION: object.to_string() });
    stored.update("kubectl-client-side-apply", object);
    stored.update("editor", data(json!({ "b": "2" })));

    assert!(stored.refusal("helm", data(json!({ "a": "3" }))).ends_with(".data.a"));
    let refusal = stored.refusal("kubectl", data(json!({ "a": "3", "b": "3" })));
    assert_eq!(refusal, r#"Apply failed with 1 conflict: conflict with "editor" using v1: .data.b"#);
    stored.apply("kubectl", data(json!({ "a": "3" })));
    assert_eq!(
        stored.object["metadata"]["annotations"][ANNOTATION],
        format!("{}\n", data(json!({ "a": "3" })))
    );
}

#[test]
fn entries_never_make_an_object_deeper_than_the_limit() {
    let mut stored = Stored::new(custom(json!({ "x-kubernetes-preserve-unknown-fields": true })));
    stored.update("me", (0..MAX_DEPTH).fold(json!(1), |inner, _| json!({ "spec": inner })));
    assert_eq!((stored.managers(), depth(&stored.object)), (vec!["me"], MAX_DEPTH));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_sole_applier_gets_what_it_last_applied(first in any_pod(), second in any_pod()) {
        let mut stored = Stored::new(pod());
        stored.apply("me", first);
        stored.apply("me", second.clone());
        take_managed_fields(&mut stored.object);
        prop_assert_eq!(stored.object, conformed(&pod(), second));
    }

    #[test]
    fn after_a_forced_apply_the_same_apply_changes_nothing(theirs in any_pod(), edit in any_pod(), mine in any_pod()) {
        let mut stored = Stored::new(pod());
        stored.apply("other", theirs);
        stored.update("editor", edit);
        stored.try_apply("me", mine.clone(), true).unwrap();
        let once = stored.object.clone();
        stored.apply("me", mine);
        prop_assert_eq!(stored.object, once);
    }

    #[test]
    fn an_apply_without_force_takes_nothing_from_others(theirs in any_pod(), mine in any_pod()) {
        let mut stored = Stored::new(pod());
        stored.apply("other", theirs.clone());
        let owned = stored.owned_by("other");
        if stored.try_apply("me", mine, false).is_ok() {
            stored.apply("me", json!({}));
            prop_assert_eq!(stored.owned_by("other"), owned);
            prop_assert_eq!(container_names(&stored.object).len(), container_names(&theirs).len());
        }
    }

    #[test]
    fn any_configuration_is_refused_or_gives_a_conformed_object(live in any_pod(), config in any_object()) {
        let mut stored = Stored::new(pod());
        stored.apply("kubectl", live);
        if stored.try_apply("kubectl", config, true).is_ok() {
            prop_assert_eq!(conformed(&pod(), stored.object.clone()), stored.object);
        }
    }
}

#[test]
fn only_so_many_conflicts_are_reported() {
    let labelled = |value: &str| {
        let labels: Value = (0..1001).map(|number| (number.to_string(), value)).collect();
        json!({ "metadata": { "labels": labels } })
    };
    let mut stored = Stored::new(pod());
    stored.apply("first", labelled("a"));
    let refusal = stored.try_apply("second", labelled("b"), false);
    assert!(matches!(refusal, Err(ApplyError::Conflicts(conflicts)) if conflicts.len() == 1000));
}
