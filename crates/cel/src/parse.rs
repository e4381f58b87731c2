//! From source text to the syntax tree of the `cel` crate.

use std::thread;

use cel::IdedExpr;

use crate::{MAX_NESTING, MAX_SOURCE_BYTES};

/// The generated parser takes tens of kilobytes of stack for each level, more than a worker thread has.
const STACK_BYTES: usize = 64 << 20;

pub fn parse(source: &str) -> Result<IdedExpr, String> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(format!("the expression is longer than {MAX_SOURCE_BYTES} bytes"));
    }
    thread::scope(|scope| {
        let parser =
            thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, || parse_here(source));
        let parsed = parser.map_err(|error| format!("cannot start the parser: {error}"))?.join();
        parsed.unwrap_or_else(|_| Err("the parser failed on this expression".into()))
    })
}

fn parse_here(source: &str) -> Result<IdedExpr, String> {
    // An empty environment leaves macros as calls, which the checker turns into comprehensions of its own.
    let parser = cel::Env::default().parser().max_recursion_depth(MAX_NESTING);
    parser.parse(source).map_err(|errors| match errors.errors.first() {
        Some(error) => format!("line {}, column {}: {}", error.pos.0, error.pos.1, error.msg),
        None => errors.to_string(),
    })
}
