//! What a workload's ConfigMaps and Secrets held at its last write.
//!
//! Anybody who reads the workload sees the digests, so they are keyed: without the server's key, no guess
//! at a Secret's value can be tested against one, and equal data under two names looks different.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use flyball_api::{
    ObjectKey,
    references::Source,
    rollouts::{CONFIG_DIGESTS, Need, Workload, sources},
};
use ring::hmac;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Cache, Detail};

const DIGEST_BYTES: usize = 12;

#[derive(Default, Serialize, Deserialize)]
pub struct Digests {
    /// Tells one key from another. Digests under another key say nothing, and are started afresh.
    key: String,
    /// `None` for a source that has not existed yet.
    sources: BTreeMap<String, Option<String>>,
}

impl Digests {
    /// The digests as of now, and the sources whose change calls for a restart.
    ///
    /// A source that is gone keeps its digest, since a restart would only take it from the pods that have it.
    /// Pods that wait for a required one start by themselves when it comes.
    pub fn compute<'a>(
        cache: &Cache,
        key: &hmac::Key,
        workload: &'a impl Workload,
        namespace: &str,
    ) -> (Self, Vec<Source<'a>>) {
        let mut computed = Self { key: digest(key, &json!(CONFIG_DIGESTS)), ..Self::default() };
        let recorded = workload.meta().annotation(CONFIG_DIGESTS);
        let recorded = recorded.and_then(|json| serde_json::from_str::<Self>(json).ok());
        let mut recorded = recorded.filter(|recorded| recorded.key == computed.key).unwrap_or_default();
        let mut changed = Vec::new();
        for (source, need) in sources(workload.pod_template()) {
            let name = source.to_string();
            let before = recorded.sources.remove(&name);
            let now = contents(cache, namespace, source).map(|contents| digest(key, &contents));
            match (&before, &now) {
                (Some(Some(before)), Some(now)) if before != now => changed.push(source),
                (Some(None), Some(_)) if need == Need::Optional => changed.push(source),
                _ => {}
            }
            computed.sources.insert(name, now.or(before.flatten()));
        }
        (computed, changed)
    }
}

fn contents(cache: &Cache, namespace: &str, source: Source) -> Option<Value> {
    let object = cache.get(&source.kind.resource().id, &ObjectKey::new(namespace, source.name))?;
    let object = object.to_value(Detail::WithoutManagedFields);
    let [data, binary] =
        ["data", "binaryData"].map(|field| object[field].as_object().filter(|it| !it.is_empty()));
    Some(json!([namespace, source.to_string(), data, binary]))
}

fn digest(key: &hmac::Key, contents: &Value) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(&hmac::sign(key, contents.to_string().as_bytes()).as_ref()[..DIGEST_BYTES])
}
