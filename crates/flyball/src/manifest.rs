//! Reads manifests from files, folders and standard input, and remembers where each came from.

#[cfg(test)]
mod tests;

use std::{
    fmt, fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use flyball_api::{ObjectKey, Resource, document};
use itertools::Itertools;
use serde_json::Value;

use crate::{
    helm,
    session::{Scope, Session},
    terminal,
};

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];
/// Stops a device or an endless pipe from filling the memory.
const MAX_FILE_BYTES: u64 = 256 << 20;

#[derive(clap::Args)]
pub struct Sources {
    /// A YAML or JSON file, a folder of them, or - for standard input; may be repeated
    #[arg(short, long = "filename", value_name = "PATH")]
    pub files: Vec<PathBuf>,

    /// Also read the folders inside a folder
    #[arg(short = 'R', long)]
    recursive: bool,
}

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

impl Sources {
    pub fn read(&self) -> Result<Vec<Manifest>> {
        let mut manifests = Vec::new();
        for path in &self.files {
            self.read_path(path, &mut manifests)?;
        }
        let names = self.files.iter().map(|path| describe(path));
        ensure!(!manifests.is_empty(), "there are no objects in {}", names.format(", "));
        Ok(manifests)
    }

    fn read_path(&self, path: &Path, manifests: &mut Vec<Manifest>) -> Result<()> {
        let unreadable = || format!("cannot read {}", describe(path));
        if path == "-" || !path.is_dir() {
            return parse(&describe(path), &read_bytes(path).with_context(unreadable)?, manifests);
        }
        let entries: Vec<_> = fs::read_dir(path).and_then(Iterator::collect).with_context(unreadable)?;
        for entry in entries.iter().sorted_by_cached_key(|entry| entry.file_name()) {
            let path = entry.path();
            // Links to folders are left alone, since they can form a loop.
            let is_folder = entry.file_type().with_context(unreadable)?.is_dir();
            if (is_folder && self.recursive) || is_manifest_file(&path) {
                self.read_path(&path, manifests)?;
            }
        }
        Ok(())
    }
}

fn is_manifest_file(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)) && !path.is_dir()
}

fn describe(path: &Path) -> String {
    if path == "-" { "standard input".into() } else { path.display().to_string() }
}

fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let source: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(fs::File::open(path)?) };
    let mut bytes = Vec::new();
    let length = source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(length as u64 <= MAX_FILE_BYTES, "it is larger than {} MiB", MAX_FILE_BYTES >> 20);
    Ok(bytes)
}

fn parse(file: &str, bytes: &[u8], manifests: &mut Vec<Manifest>) -> Result<()> {
    let templates = helm::Templates::named_in(bytes);
    for document in document::read_all(bytes).map_err(|error| anyhow::anyhow!("{file}, {error}"))? {
        let origin = format!("{file}, line {}", document.line);
        for repeat in document.repeated {
            terminal::remark(format_args!("warning: {origin}: {repeat}; the last value counts"));
        }
        let first = manifests.len();
        unpack(origin, document.value, manifests)?;
        manifests[first..].iter_mut().for_each(|manifest| manifest.template = templates.at(document.line));
    }
    Ok(())
}

/// Takes an object, or the objects of a list.
fn unpack(origin: String, mut object: Value, manifests: &mut Vec<Manifest>) -> Result<()> {
    ensure!(object.is_object(), "{origin}: expected an object with apiVersion, kind and metadata");
    let kind = required_text(&object, "kind").with_context(|| origin.clone())?.to_owned();
    let Some(item_kind) = kind.strip_suffix("List").filter(|_| object.get("items").is_some()) else {
        check_identity(&object).with_context(|| origin.clone())?;
        manifests.push(Manifest { origin, object, template: None, pending_owners: Vec::new() });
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

impl Manifest {
    pub fn name(&self) -> &str {
        self.field("metadata.name")
    }

    pub fn is_a(&self, resource: &Resource) -> bool {
        resource.is_named_by(self.field("apiVersion"), self.field("kind"))
    }

    /// Where in the cluster the object belongs.
    pub fn locate(&self, session: &Session, scope: &Scope) -> Result<(Resource, ObjectKey)> {
        let resource = session.catalog.by_kind(self.field("apiVersion"), self.field("kind"))?;
        let mut key = session.key(&resource, self.name());
        let own = self.field("metadata.namespace");
        if resource.is_namespaced() && !own.is_empty() {
            if let Some(asked) = scope.namespace.as_ref().filter(|asked| *asked != own) {
                bail!("metadata.namespace is {own:?}, but --namespace is {asked:?}");
            }
            key.namespace = own.into();
        }
        Ok((resource, key))
    }

    fn field(&self, field: &str) -> &str {
        text(&self.object, field).ok().flatten().unwrap_or_default()
    }
}

/// Opens every message about the manifest.
impl fmt::Display for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({} {})", self.origin, self.field("kind"), self.name())
    }
}
