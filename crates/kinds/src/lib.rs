//! What sets each kind apart: its defaults, validation and table columns.
//!
//! The API server sees a kind as a [`Definition`]; a kind is written as [`Rules`]. Objects are JSON
//! that already conforms to its schema, read through a [`Field`] and changed through [`Edit`].

mod address;
mod apps;
mod batch;
mod cells;
mod column;
mod coordination;
mod core;
mod definition;
mod edit;
mod events;
mod field;
mod formats;
mod metadata;
mod pod_spec;
mod rbac;
mod rules;
mod selectable;
mod storage;
#[cfg(test)]
mod testing;
mod workload;

pub use column::Column;
pub use definition::{Conversion, Definition, Scale, Subresource};
pub use edit::Edit;
pub use field::{Document, Field, Format};
pub use rules::{Part, Rules};
pub use selectable::Selectable;

/// Every built-in resource, in the order of discovery.
pub fn builtin() -> Vec<Definition> {
    let groups = [
        // One list for each API group.
        core::definitions(),
        apps::definitions(),
        batch::definitions(),
        events::definitions(),
        rbac::definitions(),
        coordination::definitions(),
    ];
    groups.into_iter().flatten().collect()
}
