//! Conformance, defaults, validation and columns of built-in kinds. The input is an object on one line,
//! then edits to it.

use super::{edits::Edits, kind::builtin_object};

pub fn check(input: &[u8]) {
    if let Some((kind, object, edits)) = builtin_object(input) {
        kind.exercise(&object, &mut Edits::new(edits));
    }
}
