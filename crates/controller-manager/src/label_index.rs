//! Finds the objects whose selectors may match a pod, without trying every one in its namespace.
//!
//! A selector is indexed under the path of its required labels in the order of their keys, and under each
//! prefix of that path. A search follows only the paths that the pod's labels form, so a label that many
//! selectors share costs nothing.

use flyball_api::{Kind, Meta, Selector, SmolStr};
use flyball_control_loop::{Index, Snapshot};
use smol_str::format_smolstr;

const MAX_PATH_LABELS: usize = 8;

/// The terms for an index of selecting objects.
pub fn terms(selecting: &Meta, selector: Option<Selector>) -> Vec<SmolStr> {
    let Some(selector) = selector else { return Vec::new() };
    let mut labels = Vec::from_iter(selector.required_labels());
    labels.sort();
    labels.dedup();
    let (mut terms, mut path) = (Vec::new(), selecting.namespace.clone());
    for label in labels.into_iter().take(MAX_PATH_LABELS) {
        path = extended(&path, label);
        terms.push(path.clone());
    }
    terms.push(ended(&path));
    terms
}

/// The objects of such an index that may select `selected`.
pub fn candidates<'a, K: Kind>(
    cluster: &'a Snapshot,
    index: &'static Index<K>,
    selected: &Meta,
) -> Vec<&'a K> {
    let mut found = Vec::new();
    if cluster.in_namespace::<K>(&selected.namespace).next().is_none() {
        return found;
    }
    let mut unvisited = vec![(selected.namespace.clone(), 0)];
    while let Some((path, passed)) = unvisited.pop() {
        found.extend(cluster.indexed(index, &ended(&path)));
        let later = selected.labels.iter().zip(1_usize..).skip(passed);
        let longer = later.map(|(label, passed)| (extended(&path, label), passed));
        unvisited.extend(longer.filter(|(path, _)| cluster.has_indexed(index, path)));
    }
    found
}

fn extended(path: &str, (key, value): (&SmolStr, &SmolStr)) -> SmolStr {
    format_smolstr!("{path},{key}={value}")
}

fn ended(path: &str) -> SmolStr {
    format_smolstr!("{path};")
}

#[cfg(test)]
mod tests {
    use flyball_api::{ObjectKey, kinds::ConfigMap};

    use super::*;

    static BY_ANNOTATION: Index<ConfigMap> =
        Index(|map| terms(&map.metadata, map.metadata.annotation("selects").unwrap().parse().ok()));

    #[test]
    fn a_selector_is_a_candidate_only_if_all_its_required_labels_are_there() {
        let named = |name: &str| Meta::named(&ObjectKey::new("shop", name));
        let mut cluster = Snapshot::default();
        for selector in
            ["app=a,tier=web", "app=b,tier=web", "tier=web", "app=a,zone=x", "app!=b", "app=a,app in (a)"]
        {
            let annotations = [("selects".into(), selector.into())].into();
            cluster.insert(ConfigMap {
                metadata: Meta { annotations, ..named(selector) },
                ..Default::default()
            });
        }
        let labels = [("app", "a"), ("hash", "1"), ("tier", "web")].into_iter().collect();
        let found = candidates(&cluster, &BY_ANNOTATION, &Meta { labels, ..named("pod") });
        let mut names = Vec::from_iter(found.iter().map(|map| map.metadata.name.as_str()));
        names.sort();
        assert_eq!(names, ["app!=b", "app=a,app in (a)", "app=a,tier=web", "tier=web"]);
    }
}
