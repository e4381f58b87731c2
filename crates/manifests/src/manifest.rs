//! Parses manifests, and remembers where each came from.

#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, fmt};

use anyhow::{Context, Result, anyhow, bail, ensure};
use flyball_api::{ObjectKey, Resource, document};
use itertools::Itertools;
use serde_json::Value;

use crate::Session;

/// One object, which has an `apiVersion`, a `kind` and a name.
#[derive(Clone)]
pub struct Manifest {
    /// Such as `web.yaml, line 12`.
    pub origin: String,
    pub object: Value,
    /// The file of a Helm chart that it was rendered from.
    pub template: Option<String>,
    /// References to owners that are applied with it, and have no uid in the cluster yet.
    pub pending_owners: Vec<Value>,
}

impl Manifest {
    pub fn new(origin: String, object: Value) -> Self {
        Self { origin, object, template: None, pending_owners: Vec::new() }
    }

    /// Parses the YAML or JSON documents in `bytes`. Errors and warnings name them by `file`.
    pub fn parse(file: &str, bytes: &[u8], warnings: &mut Vec<String>) -> Result<Vec<Self>> {
        let (templates, mut manifests) = (helm_templates(bytes), Vec::new());
        for document in document::read_all(bytes).map_err(|error| anyhow!("{file}, {error}"))? {
            let origin = format!("{file}, line {}", document.line);
            warnings.extend(
                document.repeated.iter().map(|key| format!("{origin}: {key}; the last value counts")),
            );
            let first = manifests.len();
            unpack(origin, document.value, &mut manifests)?;
            let template = templates.range(..=document.line).next_back().map(|(_, path)| *path);
            manifests[first..].iter_mut().for_each(|manifest| manifest.template = template.map(String::from));
        }
        Ok(manifests)
    }

    pub fn name(&self) -> &str {
        self.field("metadata.name")
    }

    pub fn is_a(&self, resource: &Resource) -> bool {
        resource.is_named_by(self.field("apiVersion"), self.field("kind"))
    }

    /// Where in the cluster the object belongs.
    pub fn locate(&self, session: &Session) -> Result<(Resource, ObjectKey)> {
        let resource = session.catalog.by_kind(self.field("apiVersion"), self.field("kind"))?;
        let mut key = session.key(&resource, self.name());
        let own = self.field("metadata.namespace");
        if resource.is_namespaced() && !own.is_empty() {
            ensure!(
                !session.is_namespace_explicit || session.namespace == own,
                "metadata.namespace is {own:?}, but --namespace is {:?}",
                session.namespace
            );
            key.namespace = own.into();
        }
        Ok((resource, key))
    }

    fn field(&self, field: &str) -> &str {
        text(&self.object, field).ok().flatten().unwrap_or_default()
    }
}

/// The prefix of every message about the manifest.
impl fmt::Display for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({} {})", self.origin, self.field("kind"), self.name())
    }
}

/// The paths in the `# Source:` comments that `helm template` writes, by line number.
fn helm_templates(file: &[u8]) -> BTreeMap<usize, &str> {
    let pairs = str::from_utf8(file).unwrap_or_default().lines().tuple_windows();
    let openings = (2..).zip(pairs).filter(|(_, (above, _))| *above == "---");
    openings.filter_map(|(line, (_, text))| Some((line, text.strip_prefix("# Source: ")?))).collect()
}

/// Takes an object, or the objects of a list.
fn unpack(origin: String, mut object: Value, manifests: &mut Vec<Manifest>) -> Result<()> {
    ensure!(object.is_object(), "{origin}: expected an object with apiVersion, kind and metadata");
    let kind = required_text(&object, "kind").with_context(|| origin.clone())?.to_owned();
    let Some(item_kind) = kind.strip_suffix("List").filter(|_| object.get("items").is_some()) else {
        check_identity(&object).with_context(|| origin.clone())?;
        manifests.push(Manifest::new(origin, object));
        return Ok(());
    };
    let items = match object["items"].take() {
        Value::Array(items) => items,
        Value::Null => Vec::new(),
        _ => bail!("{origin}: items must be a list"),
    };
    for (index, mut item) in items.into_iter().enumerate() {
        // The items of a PodList, as the API returns it, do not say that they are Pods.
        if let Some(item) = item.as_object_mut().filter(|_| !item_kind.is_empty()) {
            item.entry("kind").or_insert_with(|| item_kind.into());
            item.entry("apiVersion").or_insert_with(|| object["apiVersion"].clone());
        }
        unpack(format!("{origin}, items[{index}]"), item, manifests)?;
    }
    Ok(())
}

fn check_identity(object: &Value) -> Result<()> {
    required_text(object, "apiVersion")?;
    ensure!(
        text(object, "metadata.name")?.is_some() || text(object, "metadata.generateName")?.is_none(),
        "metadata.name is missing; an object with only a generateName is for `kubectl create`"
    );
    required_text(object, "metadata.name")?;
    text(object, "metadata.namespace").map(drop)
}

fn required_text<'a>(object: &'a Value, field: &str) -> Result<&'a str> {
    text(object, field)?.with_context(|| format!("{field} is missing"))
}

fn text<'a>(object: &'a Value, field: &str) -> Result<Option<&'a str>> {
    match field.split('.').fold(object, |parent, key| &parent[key]) {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text.as_str()).filter(|text| !text.is_empty())),
        Value::Array(_) | Value::Object(_) => bail!("{field} must be text"),
        scalar => bail!("{field} must be text, but reads as {scalar}; put it in quotes"),
    }
}
