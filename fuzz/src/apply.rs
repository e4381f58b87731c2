//! Server-side apply and `managedFields`. The input is a live object on one line, with its entries, then
//! edits that make configurations of it for two managers.

use flyball_kinds::Edit;
use flyball_schema::{ApplyError, Scope, Writer, is_unchanged};

use super::{
    edits::Edits,
    kind::{NOW, builtin_object},
};

pub fn check(input: &[u8]) {
    let Some((kind, mut base, edits)) = builtin_object(input) else { return };
    let Some(mut live) = kind.conformed(base.clone()) else { return };
    let (schema, mut edits) = (&kind.schema, Edits::new(edits));
    let writer = |manager| Writer {
        manager,
        api_version: &kind.definition.resource.api_version,
        subresource: None,
        scope: Scope::Everything,
        now: NOW,
    };
    schema.track(None, &mut live, &writer("creator"));
    base.unset("metadata.managedFields");

    for _ in 0..3 {
        let writer = writer(["helm", "kubectl"][edits.below(2)]);
        let (config, force) = (kind.edited(&base, &mut edits), edits.below(2) == 0);
        match schema.apply(Some(&live), &config, &writer, force) {
            Ok(applied) => live = applied,
            Err(error) => {
                assert!(!(force && matches!(error, ApplyError::Conflicts(_))));
                continue;
            }
        }
        let again = schema.apply(Some(&live), &config, &writer, false).expect("it has just applied");
        assert!(is_unchanged(&live, &again), "applying {config} again made {live} into {again}");
        let mut rewritten = live.clone();
        schema.track(Some(&live), &mut rewritten, &writer);
        assert!(is_unchanged(&live, &rewritten), "writing {live} back made it {rewritten}");
    }
}
