//! Custom kinds: the CustomResourceDefinition itself, and the definitions that one gives rise to.
//!
//! One compiler reads a schema both to validate it and to serve it, so what was accepted can be served.
//! Pruning and defaults are the `schema` crate's, and conditions the API server's.

mod definition;
mod json_path;
mod node;
mod resource;
mod rule;
mod structure;
#[cfg(test)]
mod tests;
mod values;

use std::cmp::Reverse;

use flyball_api::{Resource, ResourceId, Scope, SmolStr};
use flyball_cel::{Compiler, Type};
use itertools::Itertools;
use serde_json::Value;

use self::resource::CustomKind;
use crate::{Definition, Document, Field, Scale};

const VERBS: &[&str] = &["delete", "deletecollection", "get", "list", "patch", "create", "update", "watch"];

/// The served versions of a valid CustomResourceDefinition, the preferred one first.
///
/// None has a [`Conversion`](crate::Conversion): a webhook is the API server's to call. This compiles every pattern and rule.
pub fn custom(definition: &Value) -> Vec<Definition> {
    let document = Document::new(definition);
    let spec = document.root().get("spec");
    let mut compiler = Compiler::default();
    let served = spec.get("versions").items().filter(|version| version.get("served").is_true());
    let served = served.sorted_by_key(|version| precedence(version.get("name").str()));
    served.map(|version| serve(spec, version, &mut compiler)).collect()
}

/// The type that expressions give to the objects of an `openAPIV3Schema`.
pub fn cel_type(schema: &Value) -> Type {
    node::Node::root(Document::new(schema).root(), &mut Compiler::default()).cel_type
}

pub fn definitions() -> Vec<Definition> {
    let id = "customresourcedefinitions.apiextensions.k8s.io";
    let resource = Resource::new("apiextensions.k8s.io/v1", "CustomResourceDefinition", id, Scope::Cluster);
    let definition = Definition::new(resource, definition::CustomResourceDefinition);
    vec![definition.short_name("crd").short_name("crds").category("api-extensions").with_status()]
}

fn serve(spec: Field, version: Field, compiler: &mut Compiler) -> Definition {
    let (group, names) = (spec.get("group").str(), spec.get("names"));
    let resource = Resource {
        id: ResourceId::new(group, names.get("plural").str()),
        api_version: format!("{group}/{}", version.get("name").str()).into(),
        kind: names.get("kind").str().into(),
        scope: if spec.get("scope").str() == "Cluster" { Scope::Cluster } else { Scope::Namespaced },
    };
    let scale = version.at("subresources.scale").present().map(|scale| {
        let path = |name| scale.get(name).str().strip_prefix('.').map(SmolStr::from);
        Scale {
            spec_replicas: path("specReplicasPath").unwrap_or_default(),
            status_replicas: path("statusReplicasPath").unwrap_or_default(),
            selector: path("labelSelectorPath"),
        }
    });
    let rules = CustomKind::new(&resource, version, scale.clone(), compiler);
    let plain = Definition::new(resource, rules);
    Definition {
        singular: names.get("singular").as_str().map_or(plain.singular, SmolStr::from),
        short_names: names.get("shortNames").strs().map(SmolStr::from).collect(),
        categories: names.get("categories").strs().map(SmolStr::from).collect(),
        verbs: VERBS,
        has_status: version.get("subresources").has("status"),
        scale,
        ..plain
    }
}

/// Sorts stable before beta before alpha, higher numbers first, and other names last.
fn precedence(version: &str) -> impl Ord {
    let numbered = version.strip_prefix('v').and_then(|rest| {
        let unstable =
            |word, stability| rest.split_once(word).map(|(major, minor)| (stability, major, minor));
        let (stability, major, minor) =
            unstable("alpha", 0).or(unstable("beta", 1)).unwrap_or((2, rest, "0"));
        Some((stability, major.parse::<u64>().ok()?, minor.parse::<u64>().ok()?))
    });
    (Reverse(numbered), version)
}
