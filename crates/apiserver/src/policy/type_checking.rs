//! A policy's `status.typeChecking`, which is stored by the same write as the spec that it is about.

use std::sync::Arc;

use flyball_kinds::expressions::{CheckedKind, type_warnings};
use flyball_kinds::{Document, Edit, Field};
use serde_json::json;

use super::parameters::ParamKind;
use crate::{Registry, Review, Served};

/// Each kind costs a compilation of the whole policy.
const MAX_KINDS: usize = 10;

pub fn update_status(review: &mut Review) {
    let generation = review.object["metadata"]["generation"].clone();
    if review.object["status"]["observedGeneration"] == generation {
        return;
    }
    let registry = review.cache.registry();
    let params = ParamKind::of(review.object).and_then(|kind| kind.resolve(review.cache).ok());
    let warnings = {
        let document = Document::new(review.object);
        let spec = document.root().get("spec");
        let kinds = named_kinds(&registry, spec.at("matchConstraints.resourceRules"));
        type_warnings(spec, &kinds, params.as_ref().map(checked))
    };
    let mut outcome = json!({});
    outcome.set("expressionWarnings", (!warnings.is_empty()).then_some(warnings));
    review.object.ensure("status").set("observedGeneration", generation).set("typeChecking", outcome);
}

/// The served kinds that the rules spell out. A wildcard or a subresource names none.
fn named_kinds<'a>(registry: &'a Registry, rules: Field) -> Vec<CheckedKind<'a>> {
    let names = |rule: &Field, served: &Served| {
        let resource = served.resource();
        let lists = |list: &'static str, wanted: &str| rule.get(list).strs().any(|it| it == wanted);
        lists("apiGroups", resource.group())
            && lists("apiVersions", resource.version())
            && lists("resources", resource.id.plural())
    };
    let named = registry.iter().filter(|served| rules.items().any(|rule| names(&rule, served)));
    named.take(MAX_KINDS).map(checked).collect()
}

fn checked(served: &Arc<Served>) -> CheckedKind<'_> {
    CheckedKind { resource: served.resource(), schema: &served.schema, custom_schema: served.custom_schema() }
}
