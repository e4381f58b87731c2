//! Takes an object through the steps of a write, as the API server does, and checks what it accepts.

use std::sync::LazyLock;

use flyball_api::kinds::{self, PartialObject};
use flyball_kinds::{Definition, Edit, Part};
use flyball_schema::{Schema, openapi};
use jiff::Timestamp;
use serde_json::Value;

use super::edits::{Edits, first_line};

pub const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

pub static BUILTIN: LazyLock<Vec<Kind>> =
    LazyLock::new(|| flyball_kinds::builtin().into_iter().map(Kind::builtin).collect());

pub struct Kind {
    pub definition: Definition,
    pub schema: Schema,
    open_api: Value,
    types: Value,
}

/// The object on the first line of an input, its built-in kind, and the bytes after it.
pub fn builtin_object(input: &[u8]) -> Option<(&'static Kind, Value, &[u8])> {
    let (object, rest) = first_line(input)?;
    let kind = BUILTIN.iter().find(|kind| kind.is_named_by(&object))?;
    Some((kind, object, rest))
}

impl Kind {
    fn builtin(definition: Definition) -> Self {
        let resource = &definition.resource;
        let served = openapi::Served {
            kind: &resource.kind,
            plural: "objects",
            namespaced: false,
            verbs: &["get"],
            subresources: Vec::new(),
            custom_schema: None,
        };
        let types = openapi::document(&resource.api_version, &[served])["components"]["schemas"].take();
        let mut all = types.as_object().into_iter().flat_map(|types| types.values());
        let open_api = all.find(|it| it["x-kubernetes-group-version-kind"][0]["kind"] == *resource.kind);
        Self {
            open_api: open_api.expect("a document describes its kind").clone(),
            schema: Schema::builtin(&resource.api_version, &resource.kind).expect("the table has each kind"),
            definition,
            types,
        }
    }

    pub fn custom(definition: Definition, open_api: &Value) -> Self {
        Self { definition, schema: Schema::custom(open_api), open_api: open_api.clone(), types: Value::Null }
    }

    fn is_named_by(&self, object: &Value) -> bool {
        let resource = &self.definition.resource;
        object["kind"] == *resource.kind && object["apiVersion"] == *resource.api_version
    }

    pub fn edited(&self, object: &Value, edits: &mut Edits) -> Value {
        let mut object = object.clone();
        edits.change(&mut object, &self.open_api, &self.types);
        let resource = &self.definition.resource;
        object.set("apiVersion", resource.api_version.as_str()).set("kind", resource.kind.as_str());
        object
    }

    /// Creates an edited `object`, then edits it again and updates first it and then its status.
    pub fn exercise(&self, object: &Value, edits: &mut Edits) {
        let Some(mut live) = self.create(self.edited(object, edits)) else { return };
        for part in [Part::Object].into_iter().chain(self.definition.has_status.then_some(Part::Status)) {
            live = self.update(self.edited(&live, edits), &live, part).unwrap_or(live);
        }
    }

    pub fn create(&self, object: Value) -> Option<Value> {
        let mut object = self.defaulted(object)?;
        let namespace = self.definition.resource.is_namespaced().then_some("default");
        let metadata = object.ensure("metadata").or_insert("name", "a").set("namespace", namespace);
        metadata.set("uid", "1").set("creationTimestamp", NOW.to_string());
        self.definition.prepare_create(&mut object);
        self.definition.validate_create(&object).ok()?;
        self.definition.warnings(&object, None);
        self.check_accepted(&object);
        Some(object)
    }

    fn update(&self, object: Value, old: &Value, part: Part) -> Option<Value> {
        let mut object = self.defaulted(object)?;
        self.definition.prepare_update(&mut object, old, part);
        self.definition.validate_update(&object, old, part).ok()?;
        self.check_accepted(&object);
        Some(object)
    }

    pub fn conformed(&self, mut object: Value) -> Option<Value> {
        self.schema.conform(&mut object).ok()?;
        let mut again = object.clone();
        assert!(self.schema.conform(&mut again).is_ok_and(|unknown| unknown.is_empty()));
        assert_eq!(again, object, "conforming twice differs from conforming once");
        Some(object)
    }

    fn defaulted(&self, object: Value) -> Option<Value> {
        let mut object = self.conformed(object)?;
        object.unset("metadata.resourceVersion");
        self.definition.rules.set_defaults(&mut object);
        Some(object)
    }

    /// What was accepted can be shown, and read by every daemon.
    fn check_accepted(&self, object: &Value) {
        let definition = &self.definition;
        assert_eq!(definition.cells(object, NOW).len(), definition.columns.len());
        assert_eq!(definition.selectable_values(object).len(), definition.selectable_fields.len());
        let mut stored = object.clone();
        if let Some(conversion) = &definition.conversion {
            conversion.write(&mut stored);
            conversion.read(&mut stored.clone());
        }
        if let Err(error) = decode_as_daemons_do(&stored) {
            panic!("a daemon cannot read an accepted object: {error} in {stored}");
        }
    }
}

fn decode_as_daemons_do(object: &Value) -> serde_json::Result<()> {
    fn decode<K: kinds::Kind>(object: &Value, json: &str) -> serde_json::Result<()> {
        let resource = K::resource();
        let is_its = object["kind"] == *resource.kind && object["apiVersion"] == *resource.api_version;
        if is_its { K::decode(json).map(drop) } else { Ok(()) }
    }
    let json = object.to_string();
    macro_rules! decode_as {
        ($($kind:ident)*) => { $(decode::<kinds::$kind>(object, &json)?;)* };
    }
    decode_as! {
        ConfigMap ControllerRevision CronJob DaemonSet Deployment EndpointSlice Endpoints Event
        HorizontalPodAutoscaler Job Lease LimitRange Namespace Node PersistentVolume PersistentVolumeClaim Pod
        PodDisruptionBudget PodView PriorityClass ReplicaSet ReplicationController ResourceQuota Secret Service
        ServiceAccount StatefulSet StorageClass
    }
    PartialObject::decode(&json).map(drop)
}
