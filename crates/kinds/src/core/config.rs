//! ConfigMaps, Secrets and ServiceAccounts. No error here shows the contents of a Secret.

use base64::prelude::{BASE64_STANDARD, Engine};
use flyball_api::{
    Problem,
    well_known::{annotations, secret_types},
};
use serde_json::Value;

use crate::{Column, Edit, Field, Part, Rules, Selectable, formats};

const MAX_BYTES: usize = 1 << 20;

pub struct ConfigMap;

impl Rules for ConfigMap {
    fn validate(&self, map: Field) {
        let (text, binary) = (map.get("data"), map.get("binaryData"));
        text.keys(formats::config_key);
        binary.keys(formats::config_key);
        for (key, _) in text.entries().filter(|(key, _)| binary.has(key)) {
            text.report_showing(Problem::Invalid, &key.into(), "duplicate of key present in binaryData");
        }
        validate_size(
            text,
            text.entries().map(|(_, value)| value.len()).sum::<usize>() + decoded_size(binary),
        );
    }

    fn validate_update(&self, new: Field, old: Field, _part: Part) {
        validate_immutable(new, old, &["immutable", "data", "binaryData"]);
    }

    fn columns(&self) -> Vec<Column> {
        vec![Column::count_of("Data", &["data", "binaryData"]), Column::age()]
    }
}

pub struct Secret;

impl Rules for Secret {
    fn set_defaults(&self, secret: &mut Value) {
        secret.or_replace_zero("type", "Opaque");
        if let Some(Value::Object(plain)) = secret.unset("stringData") {
            for (key, text) in plain {
                secret.ensure("data").set(&key, BASE64_STANDARD.encode(text.as_str().unwrap_or_default()));
            }
        }
    }

    fn validate(&self, secret: Field) {
        let data = secret.get("data").keys(formats::config_key);
        validate_size(data, decoded_size(data));
        let needs = |key| {
            if !data.has(key) {
                data.key(key).missing("");
            }
        };
        match secret.get("type").str() {
            secret_types::SERVICE_ACCOUNT_TOKEN => {
                secret.at("metadata.annotations").key(annotations::SERVICE_ACCOUNT_NAME).required();
            }
            "kubernetes.io/dockercfg" => validate_json(data.key(".dockercfg")),
            "kubernetes.io/dockerconfigjson" => validate_json(data.key(".dockerconfigjson")),
            "kubernetes.io/basic-auth" if !data.has("username") && !data.has("password") => {
                ["username", "password"].into_iter().for_each(needs);
            }
            "kubernetes.io/ssh-auth" => _ = data.key("ssh-privatekey").required(),
            "kubernetes.io/tls" => ["tls.crt", "tls.key"].into_iter().for_each(needs),
            _ => {}
        }
    }

    fn validate_update(&self, new: Field, old: Field, _part: Part) {
        new.get("type").immutable(old.get("type"));
        validate_immutable(new, old, &["immutable", "data"]);
    }

    fn columns(&self) -> Vec<Column> {
        vec![Column::text_at("Type", "type", ""), Column::count_of("Data", &["data"]), Column::age()]
    }

    fn selectable_fields(&self) -> Vec<Selectable> {
        vec![Selectable::at("type")]
    }
}

pub struct ServiceAccount;

impl Rules for ServiceAccount {
    fn prepare_create(&self, account: &mut Value) {
        for reference in account.each_mut("secrets").filter_map(Value::as_object_mut) {
            reference.retain(|field, _| field == "name");
        }
    }

    fn prepare_update(&self, new: &mut Value, _old: &Value, _part: Part) {
        self.prepare_create(new);
    }

    fn warn(&self, account: Field) {
        if let Some(flag) =
            account.at("metadata.annotations").key(annotations::ENFORCE_MOUNTABLE_SECRETS).present()
        {
            flag.warn("deprecated; use separate namespaces to isolate secrets");
        }
    }

    fn columns(&self) -> Vec<Column> {
        vec![Column::count_of("Secrets", &["secrets"]), Column::age()]
    }

    fn returns_deleted_object(&self) -> bool {
        true
    }
}

fn decoded_size(encoded: Field) -> usize {
    encoded.entries().map(|(_, value)| value.str().trim_end_matches('=').len() * 3 / 4).sum()
}

fn validate_size(data: Field, bytes: usize) {
    if bytes > MAX_BYTES {
        data.report(Problem::TooLong, format_args!("may not be more than {MAX_BYTES} bytes"));
    }
}

fn validate_json(encoded: Field) {
    let bytes = BASE64_STANDARD.decode(encoded.required().str()).unwrap_or_default();
    if !encoded.is_empty() && !formats::json(bytes).is_some_and(|json| json.is_object() || json.is_null()) {
        encoded.report(Problem::Invalid, "must hold a JSON object");
    }
}

fn validate_immutable(new: Field, old: Field, names: &[&str]) {
    if old.get("immutable").is_true() {
        for name in names.iter().filter(|name| new.get(name) != old.get(name)) {
            new.get(name).forbid("field is immutable when `immutable` is set");
        }
    }
}
