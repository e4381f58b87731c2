use serde_json::json;

use super::*;

/// The list that is stored when a writer that saw `live` as `seen` has made it `edited`.
fn written(live: Value, seen: Value, edited: Value) -> Value {
    let [live, seen, mut patch] = [live, seen, edited].map(|list| json!({"spec": {"list": list}}));
    let seen = replaced_lists(&seen, &patch).unwrap();
    keep_unseen(&mut patch, &seen, &live);
    patch["spec"]["list"].take()
}

#[test]
fn an_item_keeps_what_the_view_lacks_wherever_it_moves() {
    let (a, b) = (json!({"name": "a", "size": 1, "more": "A"}), json!({"name": "b", "size": 2, "more": "B"}));
    let item = |name: &str, size: u8| json!({"name": name, "size": size, "zone": ""});
    for (edited, stored) in [
        (json!([item("b", 2)]), json!([b])),
        (json!([item("b", 2), item("a", 1)]), json!([b, a])),
        (json!([item("c", 3), item("a", 1), item("b", 2)]), json!([item("c", 3), a, b])),
        (json!([item("b", 9)]), json!([{"name": "b", "size": 9, "more": "B"}])),
        (json!([item("a", 1), item("z", 2)]), json!([a, {"name": "z", "size": 2, "more": "B"}])),
        (json!([{"name": "a", "zone": ""}]), json!([{"name": "a", "more": "A"}])),
        (json!([item("c", 1)]), json!([item("c", 1)])),
    ] {
        assert_eq!(written(json!([a, b]), json!([item("a", 1), item("b", 2)]), edited), stored);
    }
}

#[test]
fn items_that_look_alike_keep_their_own_fields() {
    let live = json!([{"key": "k", "seconds": 5}, {"key": "k"}]);
    let key = json!({"key": "k"});
    assert_eq!(
        written(live, json!([key, key]), json!([key, key, {"key": "new"}])),
        json!([{"key": "k", "seconds": 5}, {"key": "k"}, {"key": "new"}])
    );
}

#[test]
fn lists_within_items_and_items_without_a_name_are_kept_too() {
    let rules = |more: Value, weight: u8| {
        let mut target = json!({"weight": weight});
        target.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap());
        json!([{"targets": [target]}])
    };
    let more = json!({"host": "h"});
    assert_eq!(written(rules(more.clone(), 1), rules(json!({}), 1), rules(json!({}), 2)), rules(more, 2));
}

#[test]
fn a_list_that_has_changed_since_gives_no_item_anothers_fields() {
    let live = json!([{"type": "New", "more": 1}, {"type": "Old", "more": 2}]);
    assert_eq!(
        written(live, json!([{"type": "Old"}]), json!([{"type": "Old", "status": "True"}])),
        json!([{"type": "Old", "more": 2, "status": "True"}])
    );
}

#[test]
fn plain_values_and_emptied_lists_need_no_record() {
    let seen = json!({"finalizers": ["a"], "ports": [{"port": 1}], "size": 1});
    assert_eq!(replaced_lists(&seen, &json!({"finalizers": ["b"], "ports": [], "size": 2})), None);
}
