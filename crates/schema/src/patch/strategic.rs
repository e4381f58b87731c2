//! Strategic merge patch: a merge patch in which the schema says which lists merge, and by what key, and in
//! which keys that start with `$` are directives.

mod three_way;

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use super::{Budget, PatchError};
use crate::schema::{Node, Tags};

const DIRECTIVE: &str = "$patch";
const RETAIN_KEYS: &str = "$retainKeys";
const SET_ORDER: &str = "$setElementOrder/";
const DELETE_FROM: &str = "$deleteFromPrimitiveList/";

/// A patch may name one item many times, and each time may cost as much as the item is large.
const MAX_REMERGED_BYTES: usize = 3 << 20;

type Object = Map<String, Value>;

pub fn apply(node: &Node, object: &mut Value, patch: &Object) -> Result<(), PatchError> {
    Merger(Budget::new(MAX_REMERGED_BYTES, "bytes merged repeatedly")).object(node, object, patch)
}

struct Merger(Budget);

impl Merger {
    fn object(&mut self, node: &Node, target: &mut Value, patch: &Object) -> Result<(), PatchError> {
        let mut fields = match (directive(patch)?, target.take()) {
            (Some(Directive::Delete), _) => {
                *target = Object::new().into();
                return Ok(());
            }
            (None, Value::Object(fields)) => fields,
            _ => Object::new(),
        };
        if let Some(retained) = patch.get(RETAIN_KEYS) {
            retain_keys(&mut fields, retained, patch)?;
        }
        for (key, value) in patch {
            if let Some(name) = key.strip_prefix(DELETE_FROM) {
                let unwanted: HashSet<&Value> = list(key, value)?.iter().collect();
                if let Some(Value::Array(items)) = fields.get_mut(name) {
                    items.retain(|item| !unwanted.contains(item));
                }
            } else if let Some(name) = key.strip_prefix(SET_ORDER) {
                if !patch.contains_key(name) && fields.get(name).is_some_and(Value::is_array) {
                    self.list(node, name, &mut fields[name], &[], Some(list(key, value)?))?;
                }
            } else if !is_directive(key) {
                self.field(node, &mut fields, key, patch)?;
            }
        }
        *target = fields.into();
        Ok(())
    }

    fn field(
        &mut self,
        node: &Node,
        fields: &mut Object,
        name: &str,
        patch: &Object,
    ) -> Result<(), PatchError> {
        let old = fields.remove(name);
        let existed = old.is_some();
        let mut value = old.unwrap_or_default();
        match &patch[name] {
            Value::Null => return Ok(()),
            Value::Object(inner) if !existed && directive(inner)? == Some(Directive::Delete) => return Ok(()),
            Value::Object(inner) => {
                if node.field(name).is_some_and(|field| field.tags.patch_strategy == Some("replace")) {
                    value = Value::Null;
                }
                self.object(node.child(name), &mut value, inner)?;
            }
            Value::Array(items) => {
                let order_key = format!("{SET_ORDER}{name}");
                let order = patch.get(&order_key).map(|order| list(&order_key, order)).transpose()?;
                self.list(node, name, &mut value, items, order)?;
            }
            scalar => value = scalar.clone(),
        }
        fields.insert(name.to_owned(), value);
        Ok(())
    }

    /// Patches the list that `parent` holds under `name`.
    fn list(
        &mut self,
        parent: &Node,
        name: &str,
        target: &mut Value,
        patch: &[Value],
        order: Option<&[Value]>,
    ) -> Result<(), PatchError> {
        let tags = parent.field(name).map(|field| &field.tags);
        let identity = Identity { list: name, merge_key: tags.and_then(|tags| tags.merge_key) };
        let ListPatch { additions, deletions, replaces } = ListPatch::new(patch)?;
        let replaces = replaces || !(tags.is_some_and(merges) || (order.is_some() && patch.is_empty()));
        let item_node = parent.child(name).item();

        let mut items = match target.take() {
            Value::Array(items) if !replaces && !items.is_empty() => items,
            _ => {
                let fresh = additions.iter().map(|addition| self.new_item(item_node, addition));
                *target = fresh.collect::<Result<_, _>>()?;
                return Ok(());
            }
        };
        let live_length = items.len();
        let deleted: HashSet<&Value> = identity.of_each(deletions)?.into_iter().collect();
        items.retain(|item| !deleted.contains(identity.of(item)));
        if identity.merge_key.is_none() && !additions.is_empty() {
            let mut seen = HashSet::new();
            items.retain(|item| seen.insert(item.clone()));
        }

        let added = identity.of_each(additions.iter().copied())?;
        let order = order.map(|order| identity.of_each(order)).transpose()?;
        if order.as_ref().is_some_and(|order| !order.is_empty() && !is_subsequence(&added, order)) {
            return Err(PatchError::Malformed(format!("{name:?} does not follow the order of {SET_ORDER}")));
        }
        let mut old_ranks = first_indexes(items.iter().map(|item| identity.of(item).clone()));
        let mut merged = HashMap::new();
        for (addition, id) in additions.iter().zip(&added) {
            let repeated = merged.get(id).copied();
            let position = repeated.or(old_ranks.get(id).copied()).unwrap_or(items.len());
            merged.insert(id, position);
            match (items.get_mut(position), addition) {
                (None, _) => items.push(self.new_item(item_node, addition)?),
                (Some(item), Value::Object(inner)) => {
                    self.0.spend(repeated.map_or(0, |_| item.to_string().len()))?;
                    self.object(item_node, item, inner)?;
                }
                (Some(_), _) => {}
            }
        }
        if order.is_some() {
            // As in Kubernetes, one new item for each deleted one counts as having been at the end.
            old_ranks = first_indexes(items.iter().take(live_length).map(|item| identity.of(item).clone()));
        }
        *target = arrange(items, &identity, &old_ranks, &first_indexes(order.unwrap_or(added))).into();
        Ok(())
    }

    /// An item that has nothing to merge with, without its directives.
    fn new_item(&mut self, node: &Node, patch: &Value) -> Result<Value, PatchError> {
        let Value::Object(inner) = patch else { return Ok(patch.clone()) };
        let mut item = Value::Null;
        self.object(node, &mut item, inner)?;
        Ok(item)
    }
}

/// Puts the items that the patch names in its order. An item that it does not name stays ahead of those that
/// it was ahead of, as far as that order allows, and yields to new items.
fn arrange(
    items: Vec<Value>,
    identity: &Identity,
    old_ranks: &HashMap<Value, usize>,
    patch_ranks: &HashMap<&Value, usize>,
) -> Vec<Value> {
    let old_rank = |item: &Value| old_ranks.get(identity.of(item)).copied();
    let patch_rank = |item: &Value| patch_ranks.get(identity.of(item)).copied();
    let mut arranged = Vec::with_capacity(items.len());
    let (mut named, mut unnamed): (Vec<_>, Vec<_>) =
        items.into_iter().partition(|item| patch_rank(item).is_some());
    named.sort_by_cached_key(patch_rank);
    unnamed.sort_by_cached_key(old_rank);
    let mut unnamed = unnamed.into_iter().peekable();
    for item in named {
        let rank = old_rank(&item);
        arranged.extend(std::iter::from_fn(|| unnamed.next_if(|other| old_rank(other) < rank)));
        arranged.push(item);
    }
    arranged.extend(unnamed);
    arranged
}

/// The first position of each distinct identity.
fn first_indexes<T: Eq + std::hash::Hash>(identities: impl IntoIterator<Item = T>) -> HashMap<T, usize> {
    let mut ranks = HashMap::new();
    for (rank, identity) in identities.into_iter().enumerate() {
        ranks.entry(identity).or_insert(rank);
    }
    ranks
}

fn is_subsequence(part: &[&Value], whole: &[&Value]) -> bool {
    let mut rest = whole.iter();
    part.iter().all(|wanted| rest.any(|candidate| candidate == wanted))
}

/// What tells the items of one list apart: their merge key, or else their whole value.
struct Identity<'a> {
    list: &'a str,
    merge_key: Option<&'a str>,
}

impl Identity<'_> {
    fn of<'v>(&self, item: &'v Value) -> &'v Value {
        self.merge_key.map_or(item, |key| &item[key])
    }

    /// Refuses an item of the patch that lacks its key.
    fn of_each<'v>(&self, items: impl IntoIterator<Item = &'v Value>) -> Result<Vec<&'v Value>, PatchError> {
        let identify = |item| match (self.of(item), self.merge_key) {
            (Value::Null, Some(key)) => {
                Err(PatchError::Malformed(format!("an item of {:?} lacks its merge key {key:?}", self.list)))
            }
            (identity, _) => Ok(identity),
        };
        items.into_iter().map(identify).collect()
    }
}

/// The items of a patch's list, sorted by what they ask for.
#[derive(Default)]
struct ListPatch<'a> {
    additions: Vec<&'a Value>,
    deletions: Vec<&'a Value>,
    replaces: bool,
}

impl<'a> ListPatch<'a> {
    fn new(items: &'a [Value]) -> Result<Self, PatchError> {
        let mut patch = Self::default();
        for item in items {
            match item.as_object().map(directive).transpose()?.flatten() {
                None => patch.additions.push(item),
                Some(Directive::Delete) => patch.deletions.push(item),
                Some(Directive::Replace) => patch.replaces = true,
            }
        }
        Ok(patch)
    }
}

#[derive(PartialEq)]
enum Directive {
    Delete,
    Replace,
}

fn directive(patch: &Object) -> Result<Option<Directive>, PatchError> {
    match patch.get(DIRECTIVE).map(Value::as_str) {
        None => Ok(None),
        Some(Some("delete")) => Ok(Some(Directive::Delete)),
        Some(Some("replace")) => Ok(Some(Directive::Replace)),
        Some(_) => Err(PatchError::Malformed(format!("{DIRECTIVE} must be \"delete\" or \"replace\""))),
    }
}

fn is_directive(key: &str) -> bool {
    [DIRECTIVE, RETAIN_KEYS].contains(&key) || key.starts_with(SET_ORDER) || key.starts_with(DELETE_FROM)
}

fn merges(tags: &Tags) -> bool {
    tags.patch_strategy.is_some_and(|strategy| strategy.split(',').any(|word| word == "merge"))
}

fn retain_keys(fields: &mut Object, retained: &Value, patch: &Object) -> Result<(), PatchError> {
    let retained: HashSet<&str> = list(RETAIN_KEYS, retained)?.iter().filter_map(Value::as_str).collect();
    let mut set_by_patch = patch.iter().filter(|(key, value)| !value.is_null() && !is_directive(key));
    if let Some((key, _)) = set_by_patch.find(|(key, _)| !retained.contains(key.as_str())) {
        return Err(PatchError::Malformed(format!("{key:?} is set, but {RETAIN_KEYS} leaves it out")));
    }
    fields.retain(|key, _| retained.contains(key.as_str()));
    Ok(())
}

fn list<'a>(directive: &str, value: &'a Value) -> Result<&'a [Value], PatchError> {
    let items =
        value.as_array().ok_or_else(|| PatchError::Malformed(format!("{directive:?} must be a list")))?;
    Ok(items)
}
