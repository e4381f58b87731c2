//! Strategic, merge and JSON patches. The input is an object on one line, then a patch.

use flyball_api::document::{MAX_DEPTH, read_json};
use flyball_schema::Patch;
use serde_json::Value;

use super::{document::depth, kind::builtin_object};

pub fn check(input: &[u8]) {
    let Some((kind, object, patch)) = builtin_object(input) else { return };
    let Ok(patch) = read_json(patch).map(|document| document.value) else { return };
    let Some(object) = kind.conformed(object).filter(|object| depth(object) <= MAX_DEPTH) else { return };
    let patched = |object: &Value, patch: &Patch| {
        let mut object = object.clone();
        patch.apply(&kind.schema, &mut object).ok().map(|()| object)
    };

    let nothing = Patch::Strategic(Value::Object(<_>::default()));
    assert_eq!(patched(&object, &nothing).as_ref(), Some(&object));
    for patch in [Patch::Strategic, Patch::Merge, Patch::Json].map(|form| form(patch.clone())) {
        let Some(once) = patched(&object, &patch) else { continue };
        assert!(depth(&once) <= MAX_DEPTH);
        // A strategic patch is not idempotent: an item whose key it clears is added each time.
        if matches!(patch, Patch::Merge(_)) {
            assert_eq!(patched(&once, &patch).as_ref(), Some(&once));
        }
        kind.conformed(once);
    }
}
