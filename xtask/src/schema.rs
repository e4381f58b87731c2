//! Generates the schema table, whose format `crates/schema/src/table.rs` describes.
//!
//! A Kubernetes server's OpenAPI documents decide which types and fields exist and how they merge. Go's struct
//! tags add what OpenAPI leaves out: protobuf numbers, and when an empty value is written.

mod go;
mod row;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Shell, cmd};

const DOCUMENTS: &[&str] = &[
    "api/v1",
    "apis/admissionregistration.k8s.io/v1",
    "apis/apiextensions.k8s.io/v1",
    "apis/apiregistration.k8s.io/v1",
    "apis/apps/v1",
    "apis/authentication.k8s.io/v1",
    "apis/authorization.k8s.io/v1",
    "apis/autoscaling/v1",
    "apis/autoscaling/v2",
    "apis/batch/v1",
    "apis/certificates.k8s.io/v1",
    "apis/coordination.k8s.io/v1",
    "apis/discovery.k8s.io/v1",
    "apis/events.k8s.io/v1",
    "apis/flowcontrol.apiserver.k8s.io/v1",
    "apis/networking.k8s.io/v1",
    "apis/node.k8s.io/v1",
    "apis/policy/v1",
    "apis/rbac.authorization.k8s.io/v1",
    "apis/scheduling.k8s.io/v1",
    "apis/storage.k8s.io/v1",
];

/// Kinds of those documents that Flyball never reads.
const UNUSED_KINDS: &[&str] = &["ComponentStatus", "WatchEvent"];

const PRIMITIVES: &[&str] = &["bool", "bytes", "double", "int32", "int64", "string"];

#[derive(clap::Args)]
pub struct Args {
    /// The `k8s.io` folder of Debian's golang-k8s-api-dev and golang-k8s-apimachinery-dev, 0.34 or later.
    #[arg(long, value_name = "DIR", default_value = "/usr/share/gocode/src/k8s.io")]
    go_sources: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    let shell = Shell::new()?;
    let definitions = fetch_definitions(&shell)?;
    let mut sources = go::Sources::new(&args.go_sources);
    let mut blocks: BTreeMap<&str, String> =
        PRIMITIVES.iter().map(|name| (*name, format!("{name} {name}\n"))).collect();
    for name in reachable_from_kinds(&definitions) {
        let block = row::block(name, &definitions[name], &mut sources);
        blocks.insert(name, block.with_context(|| format!("describing {name}"))?);
    }
    let table = Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates/schema/table.txt");
    shell.write_file(table, blocks.into_values().collect::<Vec<_>>().join("\n"))?;
    Ok(())
}

/// Every type of every document, by its name in the table.
fn fetch_definitions(shell: &Shell) -> Result<BTreeMap<String, Value>> {
    let mut definitions = BTreeMap::new();
    for path in DOCUMENTS {
        let document: Value =
            serde_json::from_str(&cmd!(shell, "kubectl get --raw /openapi/v3/{path}").read()?)?;
        let schemas = document["components"]["schemas"].as_object().context("a document has no schemas")?;
        definitions
            .extend(schemas.iter().map(|(name, schema)| (table_name(name).to_owned(), schema.clone())));
    }
    Ok(definitions)
}

fn reachable_from_kinds(definitions: &BTreeMap<String, Value>) -> BTreeSet<&str> {
    let is_used = |kind: &str| !kind.ends_with("List") && !UNUSED_KINDS.contains(&kind);
    let mut pending: Vec<&str> = definitions
        .iter()
        .filter(|(_, schema)| {
            schema["x-kubernetes-group-version-kind"][0]["kind"].as_str().is_some_and(is_used)
        })
        .map(|(name, _)| name.as_str())
        .collect();
    let mut reached = BTreeSet::new();
    while let Some(name) = pending.pop() {
        if reached.insert(name) {
            collect_references(&definitions[name], &mut pending);
        }
    }
    reached
}

fn collect_references<'a>(schema: &'a Value, names: &mut Vec<&'a str>) {
    names.extend(reference(schema));
    for child in schema.as_object().into_iter().flat_map(|children| children.values()) {
        collect_references(child, names);
    }
}

/// The type that a schema refers to.
fn reference(schema: &Value) -> Option<&str> {
    schema["$ref"].as_str().or(schema["allOf"][0]["$ref"].as_str()).map(table_name)
}

fn table_name(openapi_name: &str) -> &str {
    openapi_name.trim_start_matches("#/components/schemas/").trim_start_matches("io.k8s.")
}
